"""Concurrency, failures and limits, on a real engine."""

import asyncio
import sys
import threading
from time import monotonic
from types import SimpleNamespace

import numpy as np
import pytest

from tensorgate.core.tensors import from_strings
from tensorgate.engine import ServerCore
from tensorgate.errors import Code, DeadlineExceeded, Error, InvalidArgument
from tensorgate.pipelines.pipeline import LOOP_COPY_BYTES
from tests.support.models import write
from tests.support.pipelines import MODELS, SPLIT, call, floats, node, pipeline, write_config
from tests.support.server import PATIENCE_S, eventually

FUNCTIONS = """
import numpy as np
from numpy.typing import NDArray
from pipeline_controls import controls

SLOTS = 4
Floats = NDArray[np.float32]

def meet(x: Floats) -> Floats:
    controls.barrier.wait()
    return x

def hold(x: Floats) -> Floats:
    controls.entered.set()
    controls.gate.wait(90)
    return x

def fail(x: Floats) -> Floats:
    controls.entered.wait(90)
    raise ValueError("no")

def head(x: Floats) -> Floats: return x[:, : int(x[0, 0])]
def repeat(x: Floats) -> Floats: return np.stack([x] * int(x[0, 0]))
def scribble(x: Floats) -> Floats:
    x[:] = 0
    return x

def words(text: str, separator: str) -> list[str]: return text.split(separator)
def shout(word: NDArray[np.str_], times: int = 1, end: str = "!") -> str:
    return word.item().upper() * times + end
"""
V = {"x": "request.v"}
AFTER = node("after", "twice", {"x": "a.output"})


def python(name, function, inputs=V, **more):
    return node(name, f"f.py:{function}", inputs, "output", **more)


PIPELINES = [
    pipeline("branches", [python("a", "meet"), python("b", "meet")], {"r": "a.output", "s": "b.output"}),
    pipeline("shards", [python("a", "meet")], {"r": "a.output"}, split=-1),
    pipeline("held", [python("a", "hold"), AFTER], {"r": "after.y"}),
    pipeline("failing", [python("a", "hold"), AFTER, python("b", "fail")], {"r": "after.y", "s": "b.output"}),
    pipeline("ragged", [python("a", "head")], {"r": "a.output"}, split=-1),
    pipeline("misfit", [python("a", "head"), AFTER], {"r": "after.y"}),
    pipeline("miscounted", [python("a", "repeat", split=2), AFTER], {"r": "after.y"}),
    pipeline("scribbling", [python("a", "scribble")], {"r": "a.output"}),
    pipeline("shared", [SPLIT, node("m", "minus", {"p": "split.part", "q": "request.v"}, "d")], {"r": "m.d"}),
    pipeline("large", [python("a", "head")], {"r": "a.output"}, split=2),
    pipeline(
        "runtimes",
        [node("a", "openvino", V), node("b", "twice", {"x": "a.y"}), node("c", "openvino", {"x": "b.y"})],
        {"r": "c.y", "s": "a.y"},
        split=-1,
    ),
    pipeline("batched", [node("a", "batching", V)], {"r": "a.y"}, split=-1),
    pipeline("narrow", [node("a", "short_queue", V)], {"r": "a.y"}, split=-1),
    pipeline(
        "text",
        [
            python("a", "words", {"text": "request.v"}, split=-1, params={"separator": ", "}),
            python("b", "shout", {"word": "a.output"}, params={"times": "2"}),
        ],
        {"r": "b.output"},
    ),
]
SETTINGS = {
    "openvino": {"nireq": 1, "runtime": "openvino"},
    # A wait keeps even a tiny model from running on the event loop, past its queue.
    "batching": {"nireq": 1, "batching": {"max_size": 64, "max_wait_s": 0.001}},
    "short_queue": {"nireq": 1, "batching": {"max_size": 2, "max_wait_s": 0.001}, "queue": {"requests": 3}},
}
ROW = floats([[1, 2]])


@pytest.fixture(scope="module")
def controls():
    """What the nodes' code shares with the tests."""
    sys.modules["pipeline_controls"] = module = SimpleNamespace(controls=SimpleNamespace())
    yield module.controls
    del sys.modules["pipeline_controls"]


@pytest.fixture(autouse=True)
def fresh_controls(controls):
    controls.barrier = threading.Barrier(2, timeout=PATIENCE_S)
    controls.entered, controls.gate = threading.Event(), threading.Event()
    yield
    controls.gate.set()


@pytest.fixture(scope="module")
def engine(tmp_path_factory, controls):
    folder = tmp_path_factory.mktemp("running")
    write(folder / "f.py", FUNCTIONS)
    models = MODELS | dict.fromkeys(SETTINGS, MODELS["rows"])
    with ServerCore(write_config(folder, PIPELINES, models, settings=SETTINGS), poll_seconds=0) as started:
        assert not started.repository.problems()
        yield started


def answer(engine, name, v, **options):
    return asyncio.run(call(engine, name, {"v": v}, **options))["r"]


def stats(engine, name):
    return engine.catalog.entries[name].stats[1].snapshot()


def test_independent_nodes_run_at_the_same_time(engine):
    np.testing.assert_array_equal(answer(engine, "branches", ROW), ROW)


def test_shards_run_at_the_same_time(engine):
    np.testing.assert_array_equal(answer(engine, "shards", floats([1, 2])), [1, 2])


def test_a_shard_can_read_an_unsplit_tensor(engine):
    np.testing.assert_array_equal(answer(engine, "shared", ROW), [[[0, 0]], [[10, 10]], [[20, 20]]])


def test_strings_are_passed_split_and_gathered(engine):
    result = answer(engine, "text", from_strings(["a, ñ".encode()], (1,)))
    assert result.tolist() == [[b"AA!"], ["ÑÑ!".encode()]]


def test_a_node_cannot_change_a_tensor_that_others_read(engine):
    v = ROW.copy()
    with pytest.raises(Error, match="read-only"):
        answer(engine, "scribbling", v)
    np.testing.assert_array_equal(v, ROW)


def test_shards_of_many_requests_share_batches_and_never_overflow_the_queue(engine):
    requests = [floats(range(index, index + 600), (300, 1, 2)) for index in range(40)]

    async def all_at_once():
        return await asyncio.gather(*(call(engine, "batched", {"v": v}) for v in requests))

    for v, outputs in zip(requests, asyncio.run(all_at_once()), strict=True):
        np.testing.assert_array_equal(outputs["r"], 2 * v)
    after = stats(engine, "batching")
    assert [(via.api, code) for via, code in after.outcomes] == [("Pipeline", Code.OK)]
    assert after.batch_rows.sum / after.batch_rows.count > 8


def test_shards_wait_for_a_short_queue(engine):
    v = floats(range(200), (100, 1, 2))
    np.testing.assert_array_equal(answer(engine, "narrow", v), 2 * v)


def test_nodes_may_mix_runtimes_and_no_result_is_overwritten(engine):
    v = floats(range(600), (300, 1, 2))
    outputs = asyncio.run(call(engine, "runtimes", {"v": v}))
    np.testing.assert_array_equal(answer(engine, "runtimes", -v), -8 * v)
    np.testing.assert_array_equal(outputs["r"], 8 * v)
    np.testing.assert_array_equal(outputs["s"], 2 * v)


def test_a_gather_too_large_for_the_loop_keeps_its_order(engine):
    v = floats(np.arange(LOOP_COPY_BYTES) + LOOP_COPY_BYTES, (2, 1, -1))
    np.testing.assert_array_equal(answer(engine, "large", v), v, strict=True)


def test_a_gather_fills_the_callers_array(engine):
    out = np.zeros((3, 1, 2), np.float32)
    assert answer(engine, "shared", ROW, out={"r": out}) is out
    assert out[2, 0, 0] == 20


def test_a_node_that_no_wanted_output_needs_does_not_run(engine, controls):
    controls.gate.set()
    np.testing.assert_array_equal(answer(engine, "failing", ROW, outputs=("r",)), 2 * ROW)


@pytest.mark.parametrize("cause", ["deadline", "departure", "failure"])
def test_the_remaining_nodes_never_start(engine, controls, cause):
    async def interrupted():
        deadline = monotonic() + 0.3 if cause == "deadline" else None
        name = "failing" if cause == "failure" else "held"
        request = asyncio.create_task(call(engine, name, {"v": ROW}, deadline=deadline))
        if cause == "departure":
            await asyncio.to_thread(controls.entered.wait, PATIENCE_S)
            request.cancel()
        try:
            await request
        finally:
            assert asyncio.all_tasks() == {asyncio.current_task()}

    before = stats(engine, "twice").outcomes
    errors = {"deadline": DeadlineExceeded, "departure": asyncio.CancelledError, "failure": Error}
    with pytest.raises(errors[cause]):
        asyncio.run(interrupted())
    controls.gate.set()
    eventually(lambda: not any(each.in_flight for each in engine.catalog.stats()))
    assert stats(engine, "twice").outcomes == before


@pytest.mark.parametrize(
    ("name", "v", "message"),
    [
        ("ragged", [[[1, 0]], [[2, 0]]], r"'response': cannot gather 'r': .* shard 1 is FP32 \[1, 2\]"),
        ("miscounted", [[3, 0]], r"'a': cannot split 'output' \[3, 1, 2\]; expected 2"),
    ],
)
def test_shards_that_do_not_match_are_an_error(engine, name, v, message):
    with pytest.raises(Error, match=f"pipeline '{name}', node {message}") as refusal:
        answer(engine, name, floats(v))
    assert refusal.value.code == Code.UNKNOWN


def test_a_tensor_is_checked_again_before_a_model(engine):
    with pytest.raises(
        InvalidArgument, match=r"node 'after': input 'x' has shape \[1, 1\]; expected \[1, 2\]"
    ):
        answer(engine, "misfit", ROW)
