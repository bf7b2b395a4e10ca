"""Libraries with the C interface. This one counts what it allocates, and what comes back."""

import asyncio
import ctypes
import os
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from tensorgate.engine import ServerCore
from tensorgate.errors import Code, Error
from tests.support.pipelines import call, compile_library, floats, node, pipeline, write_config
from tests.support.server import eventually

pytestmark = pytest.mark.system

SOURCE = Path(__file__).with_name("counting.c")
EMPTY, WAIT = -12, -13
PLUS = node("plus", "library:counting", {"x": "request.v"}, "y spare")
OUT = {"r": "plus.y"}
PIPELINES = [
    pipeline("one", [PLUS], OUT),
    pipeline("each", [PLUS, node("next", "twice", {"x": "plus.y"})], {"r": "next.y"}, split=-1),
    pipeline("splits", [PLUS | {"demultiply_count": -1}], OUT),
]


class Ledger:
    def __init__(self, path):
        self.path = path

    @cached_property
    def library(self):
        """The server's private copy, which is named for its original."""
        targets = {}
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):  # another thread has closed it
                targets[link] = str(link.readlink())
        [copy] = [link for link, target in targets.items() if target.startswith(f"/memfd:{self.path}")]
        return ctypes.CDLL(copy, os.RTLD_NOLOAD | os.RTLD_LAZY)

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def assert_settled(self):
        assert self.allocated == self.released > 0
        assert self.wrongly_released == 0


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return compile_library(SOURCE, tmp_path_factory.mktemp("library") / "counting.so", "-Wl,-z,lazy")


@pytest.fixture
def ledger(compiled, tmp_path):
    """A copy, whose counters start at zero."""
    return Ledger(shutil.copy(compiled, tmp_path))


def start(folder, pipelines):
    config = write_config(folder, pipelines, libraries={"counting": "counting.so"})
    return ServerCore(config, poll_seconds=0, threads=2)


@pytest.fixture
def engine(ledger, tmp_path):
    with start(tmp_path, PIPELINES) as started:
        yield started
    ledger.assert_settled()
    assert ledger.initialized == ledger.deinitialized >= len(PIPELINES)


def answer(engine, name, v):
    return asyncio.run(call(engine, name, {"v": v}))["r"]


def test_every_shard_is_answered_and_released(engine, ledger):
    v = floats(range(400), (200, 1, 2))
    before = ledger.allocated
    np.testing.assert_array_equal(answer(engine, "each", v), 2 * (v + 1), strict=True)
    assert ledger.released - before == 200 * 5


def test_a_library_gets_contiguous_data(engine):
    v = floats(range(6), (2, 3)).T
    np.testing.assert_array_equal(answer(engine, "one", v), v + 1, strict=True)


def test_an_empty_output_needs_no_data(engine):
    assert answer(engine, "splits", floats([[EMPTY, 0]])).shape == (0, 2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (-1, "execute returned 5"),
        (-2, "returned no tensors"),
        (-3, "returned no tensors"),
        (-4, "name is NULL"),
        (-5, "'y' the precision 0"),
        (-6, "data is NULL"),
        (-7, "'y' 7 bytes; expected 8"),
        (-8, "without output 'y'"),
        (-9, "dims is NULL"),
        (-10, "the limit is 32"),
    ],
)
def test_a_bad_result_is_refused_and_still_released(engine, ledger, fault, message):
    with pytest.raises(Error, match=f"pipeline 'one', node 'plus': .*{message}") as refusal:
        answer(engine, "one", floats([[fault, 0]]))
    assert refusal.value.code == Code.UNKNOWN
    ledger.assert_settled()


def test_a_result_that_contradicts_the_metadata_is_internal(engine):
    with pytest.raises(Error, match="INT32") as refusal:
        answer(engine, "one", floats([[-11, 0]]))
    assert refusal.value.code == Code.INTERNAL


def test_one_failed_shard_leaks_nothing_of_the_others(engine):
    v = floats(range(200), (100, 1, 2))
    v[50] = -7
    with pytest.raises(Error, match="node 'plus', shard 50"):
        answer(engine, "each", v)


def test_a_context_outlives_a_run_whose_caller_has_gone(engine, ledger, tmp_path):
    async def abandon():
        request = asyncio.create_task(call(engine, "each", {"v": floats([WAIT, 0] * 5, (5, 1, 2))}))
        await asyncio.to_thread(eventually, lambda: ledger.waiting == 2)  # side by side, and off the loop
        request.cancel()
        await asyncio.wait([request])

        write_config(tmp_path, [PIPELINES[0], PIPELINES[2]], libraries={"counting": "counting.so"})
        removal = asyncio.create_task(asyncio.to_thread(engine.repository.sync))
        await asyncio.to_thread(eventually, lambda: not engine.catalog.entries["each"].serving)
        assert ledger.deinitialized == 0
        ledger.library.open_gate()
        ledger.library.open_gate()
        await removal

    before = ledger.allocated
    asyncio.run(abandon())
    assert eventually(lambda: ledger.deinitialized) == 1
    assert ledger.released - before == 2 * 5  # the three shards that were queued never ran


@pytest.mark.parametrize(
    ("fault", "message"),
    [("initialize", "initialize .* returned 3"), ("info", "getOutputsInfo returned 4"), ("precision", "'y'")],
)
def test_a_failed_load_closes_every_context(ledger, tmp_path, fault, message):
    bad = node("bad", "library:counting", {"x": "plus.y"}, params={"fault": fault})
    with start(tmp_path, [pipeline("p", [PLUS, bad], {"r": "bad.y"})]) as engine:
        with pytest.raises(Error, match=f"node 'bad': .*{message}"):
            engine.repository.load("p")
        assert ledger.initialized == ledger.deinitialized > 0
        ledger.assert_settled()


def test_a_library_must_exist_and_export_everything(tmp_path):
    with start(tmp_path, PIPELINES[:1]) as engine:
        assert "counting.so" in str(engine.repository.problems("one")[0])
        compile_library(SOURCE, tmp_path / "counting.so", "-Wl,-z,lazy", "-DWITHOUT_RELEASE")
        [problem] = engine.repository.sync()
        assert "node 'plus': 'counting.so' does not export ['release']" in str(problem)
