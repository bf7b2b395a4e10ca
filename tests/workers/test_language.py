"""Generative models are loaded once, and answer through every worker."""

import os
import re
import signal
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.hub_models import FIRST_PULL_S, SMOLLM2, WHISPER, pulled
from tests.support.language import write_llm_graph
from tests.support.server import eventually
from tests.support.workers import metric, replace, to_each, with_workers, workers

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    graph = write_llm_graph(tmp_path_factory.mktemp("workers") / "chat", pulled(SMOLLM2))
    with with_workers(graph, f"whisper={pulled(WHISPER)}") as running:
        yield running


def api(client):
    return openai.OpenAI(
        base_url=client.base_url.join("/v1"), api_key="unused", max_retries=0, http_client=client
    )


def homes(server):
    return [int(pid) for pid in re.findall(r"model 'chat' is running in process (\d+)", server.output)]


def test_one_llm_answers_through_every_worker_and_outlives_one(server):
    with to_each(server) as clients:
        whole = api(clients[0]).chat.completions.create(**CHAT)
        chunks = api(clients[1]).chat.completions.create(**CHAT, stream=True)
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            == whole.choices[0].message.content
        )
        assert whole.usage.completion_tokens == 4
        eventually(lambda: "tensorgate_generated_tokens_total{" in clients[0].get("/metrics").text)
        eventually(lambda: metric(clients[0], "tensorgate_generated_tokens_total", "chat") == 8)
        with pytest.raises(openai.BadRequestError, match="context length") as refusal:
            api(clients[1]).chat.completions.create(**CHAT | {"max_tokens": 10_000})
        assert refusal.value.code == "context_length_exceeded"
    replace(server, workers(server)[0])
    with to_each(server) as clients:
        assert api(clients[0]).chat.completions.create(**CHAT).choices == whole.choices
    assert len(homes(server)) == 1
    assert len(psutil.Process(server.process.pid).children(recursive=True)) == 4


def test_speech_is_transcribed(server):
    recording = Path(__file__).parents[1] / "speech/spanish.mp3"
    with to_each(server) as clients:
        assert "una casa" in api(clients[1]).audio.transcriptions.create(model="whisper", file=recording).text


def test_every_worker_knows_when_the_llm_is_down_and_unloading_ends_its_process(server):
    def is_down():
        """The first restart is at once, and calls wait for it. Each later one comes after a longer wait."""
        for pid in set(homes(server)) - killed:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        return len(killed) > 1 and not any(each.get("/v2/models/chat/ready").is_success for each in clients)

    killed = set()
    with to_each(server) as clients:
        assert clients[0].post("/v2/repository/models/whisper/unload").is_success
        eventually(lambda: len(psutil.Process(server.process.pid).children()) == 3)
        eventually(is_down)
