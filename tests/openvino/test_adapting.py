import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

from tensorgate.backends.openvino import adapting
from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import Call, run_blocking
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, DeadlineExceeded, FailedPrecondition, InvalidArgument, Overloaded
from tests.support import ir_models as ir


def ones(**shapes):
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


class Compilations:
    """Counts them, and holds them back while `allowed` is clear."""

    def __init__(self, monkeypatch):
        self.count = 0
        self.allowed = threading.Event()
        self.allowed.set()
        real = Compiler.compile

        def compile_when_allowed(*arguments, **options):
            self.count += 1
            self.allowed.wait()
            return real(*arguments, **options)

        monkeypatch.setattr(Compiler, "compile", compile_when_allowed)


@pytest.fixture
def compilations(monkeypatch):
    yield (watched := Compilations(monkeypatch))
    watched.allowed.set()


def test_auto_shape_follows_requests_and_metadata_shows_the_current_one(tmp_path, compilations):
    runner = ir.load(ir.save(tmp_path, ir.add((1, 2))), shape="auto")
    for shape in [(3, 4), (1, 2), (0, 5), (3, 4)]:
        np.testing.assert_array_equal(runner.run(ones(x=shape), Call())["y"], np.full(shape, 2))
        signature = runner.description.signature()
        assert signature.inputs["x"].shape == signature.outputs["y"].shape == shape
    assert compilations.count == 3
    assert runner.description.adapts_shape
    assert runner.traits.mixes_rows


@pytest.mark.parametrize(
    ("options", "good", "bad", "expected"),
    [
        ({"shape": "auto"}, {"a": (2, 5), "b": (3, 3)}, {"a": (2,), "b": (1, 3)}, r"\[-1, -1\]"),
        (
            {"shape": {"a": "auto", "b": "(-1,3)"}},
            {"a": (2, 5), "b": (7, 3)},
            {"a": (1, 2), "b": (1, 4)},
            r"\[-1, 3\]",
        ),
        ({"batch_size": "auto"}, {"a": (4, 2), "b": (4, 3)}, {"a": (4, 5), "b": (4, 3)}, r"\[4, 2\]"),
        ({"batch_size": "auto"}, {"a": (4, 2), "b": (4, 3)}, {"a": (4, 2), "b": (1, 3)}, r"\[4, 3\]"),
        ({"batch_size": "auto"}, {"a": (4, 2), "b": (4, 3)}, {"a": (), "b": (1, 3)}, r"\[-1, 2\]"),
    ],
)
def test_only_what_is_auto_may_vary(tmp_path, options, good, bad, expected):
    runner = ir.load(ir.save(tmp_path, ir.two_ways()), **options)
    assert runner.run(ones(**good), Call())["negated"].shape == good["b"]
    with pytest.raises(InvalidArgument, match=f"expected {expected}"):
        runner.run(ones(**bad), Call())


def test_a_shape_that_cannot_be_compiled_fails_only_its_request(tmp_path):
    runner = ir.load(ir.save(tmp_path, ir.add((2,), [1, 2])), shape="auto")
    for _ in range(2):
        with pytest.raises(FailedPrecondition, match=r"cannot apply shape \[3\] to input 'x'"):
            runner.run(ones(x=3), Call())
    assert runner.description.signature().inputs["x"].shape == (2,)
    assert runner.run(ones(x=2), Call())["y"].tolist() == [2, 3]


def test_the_least_used_shapes_are_freed_but_not_under_a_waiting_request(tmp_path, compilations):
    earlier = set(threading.enumerate())
    runner = ir.load(ir.save(tmp_path, ir.add((1,))), shape="auto")
    held = runner.prepare(ones(x=100))
    held.result()  # or its compilation could be counted after the others
    made = [
        weakref.ref(runner.prepare(ones(x=size)).result()) for size in range(2, 4 + 2 * adapting.MAX_KEPT)
    ]
    before = compilations.count
    runner.run(ones(x=100), Call())
    assert compilations.count == before
    assert runner.prepare(ones(x=100)) is held
    gc.disable()  # memory must not wait for a collection
    try:
        assert (
            sum(reference() is not None for reference in made)
            <= adapting.MAX_KEPT + adapting.COMPILING_THREADS
        )
        runner.close()
        assert not any(reference() for reference in made)
    finally:
        gc.enable()
    assert not [thread for thread in set(threading.enumerate()) - earlier if "compile" in thread.name]


def test_too_many_new_shapes_at_once_are_refused(tmp_path, compilations, monkeypatch):
    monkeypatch.setattr(adapting, "MAX_PENDING", 3)
    runner = ir.load(ir.save(tmp_path, ir.add((1,))), shape="auto")
    compilations.allowed.clear()
    waiting = [runner.prepare(ones(x=size)) for size in (2, 3, 4, 4)]
    with pytest.raises(Overloaded, match="3 shapes"):
        runner.prepare(ones(x=5))
    compilations.allowed.set()
    assert all(future.result() for future in waiting)
    assert runner.run(ones(x=5), Call())["y"].shape == (5,)


def test_a_compilation_blocks_no_other_request_even_with_one_slot(tmp_path, compilations):
    async def infer(size, **call):
        with engine.lease("model", None, Call(**call)) as lease:
            return len((await lease.infer(ones(x=size)))["y"])

    async def scenario():
        await infer(2)
        compilations.allowed.clear()
        leaver, *stayers = (asyncio.create_task(infer(3)) for _ in range(3))
        await asyncio.sleep(0)
        assert [await infer(1), await infer(2)] == [1, 2]
        leaver.cancel()
        with pytest.raises(DeadlineExceeded):
            run_blocking(infer(3, blocking=True, deadline=asyncio.get_running_loop().time() + 0.02))
        compilations.allowed.set()
        assert await asyncio.gather(*stayers) == [3, 3]

    settings = ModelSpec(name="", slots=1, openvino=OpenVINOOptions(shape="auto"))
    with ServerCore(ir.save(tmp_path, ir.add((1,))), defaults=settings) as engine:
        try:
            asyncio.run(asyncio.wait_for(scenario(), 60))
        finally:
            compilations.allowed.set()
    assert compilations.count == 3


def test_a_stateful_model_cannot_be_auto(tmp_path):
    with pytest.raises(ConfigError, match="stateful model cannot have an auto"):
        ir.load(ir.save(tmp_path, ir.horner()), spec={"sequences": SequenceLimits()}, batch_size="auto")
