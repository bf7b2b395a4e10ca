"""Clients that leave, a full queue, a dying engine, speculation and metrics."""

import os
import re
import signal
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.support.hub_models import FIRST_PULL_S
from tests.support.language import EXACT, metrics, openai_client, write_llm_graph
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, Server, eventually, serve

# The warning is the client's word on completions.
pytestmark = [
    pytest.mark.system,
    pytest.mark.filterwarnings("ignore:deprecated"),
    pytest.mark.timeout(FIRST_PULL_S),
]

ENDLESS = {"model": "chat", "prompt": "Once", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
WAITS = {"stream": True, "extra_body": {"repetition_penalty": 1.1}}


def idle(server):
    now = metrics(server)
    busy = ("generation_running", "generation_waiting", "kv_cache_use_ratio", "requests_in_flight")
    return not any(now[name] for name in busy)


def hello(api):
    return api.completions.create(model="chat", prompt="Hello,", temperature=0, max_tokens=3).choices[0].text


def test_a_departed_stream_stops_and_frees_its_cache(api, server):
    with api.completions.create(stream=True, **ENDLESS):
        busy = eventually(lambda: (now := metrics(server))["generation_running"] and now)
        assert 0 < busy["kv_cache_use_ratio"] <= 1 == busy["generation_running"]
    eventually(lambda: idle(server))


def test_a_client_that_leaves_while_its_prompt_is_read_spoils_no_later_answer(api, server):
    long = {"model": "chat", "prompt": "red green blue " * 2000, "max_tokens": 1000, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json=long, timeout=httpx.Timeout(PATIENCE_S, read=0.3))
    eventually(lambda: idle(server))
    prompt = "red green blue " * 40 + "red"
    assert (
        api.completions.create(model="chat", prompt=prompt, temperature=0, max_tokens=2).choices[0].text
        == " green blue"
    )


def test_a_full_queue_refuses_at_once_and_recovers(api, server):
    before = hello(api)
    with api.completions.create(**ENDLESS | {"prompt": ["a"] * 64}, n=16, stream=True):
        with pytest.raises(openai.RateLimitError, match="queue of model 'chat' is full"):
            hello(api)
        eventually(lambda: metrics(server)["generation_waiting"])
    eventually(lambda: idle(server))
    assert hello(api) == before


def test_the_queue_has_the_limit_of_any_models(smollm):
    with serve(f"chat={smollm}", "--max-queue", 1) as server, openai_client(server) as api:
        stepwise = ENDLESS | {"logprobs": 2, "stream": True}
        with ExitStack() as streams:
            for _ in range(4):  # as many as run at once
                next(streams.enter_context(api.completions.create(**stepwise)))
            streams.enter_context(api.responses.create(model="chat", input="Hi", **WAITS))
            with pytest.raises(openai.RateLimitError, match="at its limit of 1 requests"):
                hello(api)
        eventually(lambda: idle(server))
        assert hello(api)


def test_tokens_and_their_times_are_counted(api, server):
    # The engine reports once a second. When this request shows, all before it have been counted.
    earlier = metrics(server)["prompt_tokens_total"]
    api.completions.create(**ENDLESS | {"prompt": [5] * 100, "max_tokens": 1})
    eventually(lambda: metrics(server)["prompt_tokens_total"] >= earlier + 100 and idle(server))
    names = ["prompt_tokens_total", "generated_tokens_total"]
    names += ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]
    before = metrics(server)
    api.completions.create(**ENDLESS | {"prompt": "a b c", "max_tokens": 5})
    eventually(lambda: [metrics(server)[name] - before[name] for name in names] == [3, 5, 1, 4])
    assert metrics(server)["kv_cache_bytes"] > 0
    for name in ("queue_seconds", "inference_seconds"):
        assert metrics(server)[f"{name}_count"] == before[f"{name}_count"] + 1
        assert metrics(server)[f"{name}_sum"] > before[f"{name}_sum"]


def test_when_the_engine_dies_open_requests_fail_and_it_restarts(api, server):
    before, seen = hello(api), len(server.lines)
    pid = int(re.search(r"process (\d+)", server.wait_for("model 'chat' is running in process"))[1])
    chunks = api.completions.create(stream=True, **ENDLESS)
    events = api.responses.create(model="chat", input="Hi", stream=True, extra_body={"ignore_eos": True})
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(openai.APIError, match="died of signal 9"):
        list(chunks)
    assert list(events)[-1].response.status == "failed"
    server.wait_for("model 'chat' is running in process", after=seen)
    del server.lines[:]  # other tests look there for restarts
    eventually(lambda: server.http.get("/v2/models/chat/ready").is_success)  # a slow restart is an outage
    assert hello(api) == before


def test_speculation_changes_no_greedy_answer(api, smollm, tmp_path):
    write_llm_graph(tmp_path / "draft", smollm, f'draft_models_path: "{smollm}", enable_prefix_caching: true')
    write_llm_graph(tmp_path / "lookup", smollm, plugin_config=EXACT.replace("{", '{"prompt_lookup": true, '))
    options = {"prompt": "one two three four. one two three four. one", "temperature": 0, "max_tokens": 13}
    expected = api.completions.create(model="chat", **options).choices[0].text
    with serve(tmp_path) as server, openai_client(server) as speculating:
        for model in ("draft", "lookup"):
            whole = speculating.completions.create(model=model, **options)
            assert (whole.choices[0].text, whole.usage.completion_tokens) == (expected, 13)
            pieces = [
                chunk.choices[0].text
                for chunk in speculating.completions.create(model=model, stream=True, **options)
            ]
            assert "".join(pieces) == expected
            assert len(pieces) < 8  # steps that each took several tokens
            stopped = speculating.completions.create(model=model, stop=" four", **options)
            assert stopped.choices[0].text == expected.partition(" four")[0]
        assert "'draft': prefix caching is off" in server.output
        assert "restarting" not in server.output


def test_ovms_serves_a_graph_folder_behind_its_key_and_counts_it_as_a_graph(smollm, tmp_path):
    folder = write_llm_graph(tmp_path / "llm", smollm, plugin_config="{}")
    flags = ["--model_name", "chat", "--model_path", folder, "--metrics_enable"]
    flags += ["--rest_port", reserved_port(), "--rest_bind_address", "127.0.0.1"]
    with Server("ovms", *flags, env=os.environ | {"API_KEY": "unused"}) as server:
        with openai_client(server, "v3") as api:
            assert hello(api)
            with pytest.raises(openai.AuthenticationError):
                hello(api.with_options(api_key="wrong"))
        page = server.http.get("/metrics", headers={"authorization": "Bearer unused"}).text
        assert re.search(r'ovms_requests_accepted{api="V3".*"Unary".*} 1', page)
