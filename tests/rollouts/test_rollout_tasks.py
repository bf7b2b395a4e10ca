"""A canary takes its share of any task's calls, whether they stream or not, and its errors count."""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress

import numpy as np
import pytest

from tensorgate import backends
from tensorgate.backends import registry
from tensorgate.config.rollouts import Steer
from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import Call
from tensorgate.core.tasks import TENSORS
from tensorgate.engine import ServerCore
from tensorgate.server.app import App
from tests.support.handlers import handler
from tests.support.memory import fetch_from
from tests.support.models import write
from tests.support.ovms import write_config
from tests.support.rollouts import command, engine_for, good, held, put, short, status
from tests.support.server import eventually
from tests.support.toy_encoders import toy_embedder

ANSWER = backends.Task("answer", str, str)
SPELL = backends.Task("spell", str, str, streams=True)


class Word(backends.Runner):
    """Says the word in its file, and fails where that has a `!`."""

    def __init__(self, file, context):
        task, self.word = file.read_text().split()
        self.description = backends.Description.of_tasks("word", {"answer": ANSWER, "spell": SPELL}[task])

    def run(self, request, call):
        return self.letters() if call.task.streams else "".join(self.letters())

    def letters(self):
        for letter in self.word:
            if letter == "!":
                raise ValueError("a bad word")
            yield letter


@pytest.fixture(autouse=True)
def word_backend(monkeypatch):
    installed = {**registry.installed(), "word": backends.Backend("word", backends.by_suffix(".word"), Word)}
    monkeypatch.setattr(registry, "installed", lambda: installed)


def say(engine, task, request="", show="".join):
    async def call():
        with engine.lease("m", None, Call()) as model:
            if task is ANSWER:
                said = [await model.run(task, request)]
            else:
                async with aclosing(model.stream(task, request)) as results:
                    said = [result async for result in results]
            return model.version, show(said)

    return asyncio.run(call())


@pytest.mark.parametrize("task", [ANSWER, SPELL], ids=lambda task: task.name)
def test_a_failing_canary_is_rolled_back_and_a_good_one_promoted(tmp_path, task):
    def offer(version, word):
        write(tmp_path / f"m/{version}/model.word", f"{task.name} {word}")

    offer(1, "old")
    with engine_for(tmp_path / "m", canary_percent=50, promote_after=80) as engine:
        offer(2, "ba!")
        assert not engine.reload()
        for _ in range(200):
            with suppress(ValueError):
                assert say(engine, task) == (1, "old")
        assert (status(engine)["serving"], held(engine)) == ([1], {2: "trial"})

        offer(3, "new")
        engine.reload()
        answers = Counter(say(engine, task) for _ in range(60))
        assert answers.keys() == {(1, "old"), (3, "new")}
        assert status(engine)["trial"]["answered"] == answers[3, "new"]
        command(engine, Steer(100))
        assert {say(engine, task) for _ in range(80)} == {(3, "new")}
        eventually(lambda: status(engine)["serving"] == [3])
        assert not any(stats.in_flight for stats in engine.stats())


def test_a_version_that_drops_a_task_is_held_back(tmp_path):
    write(tmp_path / "m/1/model.word", "answer old")
    with engine_for(tmp_path / "m", canary_percent=50) as engine:
        write(tmp_path / "m/2/model.word", "spell new")
        assert "task 'answer' is gone" in str(*engine.reload())


def test_a_model_that_streams_tensors_has_a_canary(tmp_path):
    code = "def predict(x: Floats) -> Iterator[Floats]: yield from (x, x + %d)"
    handler(tmp_path / "m/1/model.py", code % 1)
    with engine_for(tmp_path / "m", canary_percent=100) as engine:
        handler(tmp_path / "m/2/model.py", code % 2)
        engine.reload()
        answer = say(engine, TENSORS, {"x": np.float32([0])}, lambda said: said[-1]["output"].item())
        assert (answer, status(engine)["trial"]["answered"]) == ((2, 2), 1)


def test_the_old_version_steps_in_for_a_single_result_that_is_asked_for_as_a_stream(tmp_path):
    put(tmp_path / "m", 1, good(1))
    with engine_for(tmp_path / "m", canary_percent=100) as engine:
        put(tmp_path / "m", 2, short(2))
        engine.reload()
        answer = say(engine, TENSORS, {"x": np.float32([5])}, lambda said: said[0]["y"].item())
        assert (answer, status(engine)["trial"]["failed"]) == ((1, 1), 1)


def test_an_embedding_model_has_a_canary(tmp_path):
    def embed():
        request = {"model": "m", "input": "a"}
        return fetch_from(app, "/v1/embeddings", "POST", json=request).json()["data"][0]["embedding"][0] > 0

    toy_embedder(tmp_path / "m/1")
    entry = {"name": "m", "base_path": "m", "task": "embeddings", "rollout": {"canary_percent": 50}}
    with ServerCore(write_config(tmp_path / "config.json", entry), poll_seconds=0) as engine:
        app = App(engine, ServerSettings(None))
        toy_embedder(tmp_path / "m/2", body="vectors = Neg(plain)")
        assert not engine.reload()
        answers = Counter(embed() for _ in range(40))
        assert (answers.keys(), status(engine)["trial"]["answered"]) == ({True, False}, answers[False])
