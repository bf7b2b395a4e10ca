"""Every mistake is found at load, and its message says where it is."""

import re

import pytest

from tensorgate.core.tensors import Span
from tensorgate.engine import ServerCore
from tensorgate.pipelines.topology import schedule
from tests.support.models import write
from tests.support.pipelines import (
    DIAMOND,
    DIAMOND_OUTPUTS,
    JOIN,
    MODELS,
    SPLIT,
    WORK,
    node,
    pipeline,
    write_config,
)

V = {"x": "request.v"}
ONE = node("a", "twice", V)
OUT = {"r": "a.y"}
MORE_MODELS = {
    "whole": "(int64[1,2] x) => (int64[1,2] y) { y = Add(x, x) }",
    "wide": "(float[1,3] x) => (float[1,3] y) { y = Add(x, x) }",
    "adapting": MODELS["twice"],
}
FUNCTIONS = """
from collections.abc import Iterator
from typing import Annotated
import numpy as np
from numpy.typing import NDArray

def few(x: Annotated[NDArray[np.float32], (range(1, 6), 2)]) -> NDArray[np.float32]: return x
def many(x: Annotated[NDArray[np.float32], (range(3, 10), -1)]) -> NDArray[np.float32]: return x
def scale(x: NDArray[np.float32], by: int) -> NDArray[np.float32]: return x * by
def stream(x: NDArray[np.float32]) -> Iterator[int]: yield 1
"""


def function(name, **more):
    return [node("a", f"f.py:{name}", V, "output:y", **more)]


def wrong(at, message, nodes, outputs=OUT, **more):
    return at, message, nodes, outputs, more


MISTAKES = {
    "same name": wrong("a", "two nodes have this name", [ONE, ONE]),
    "reserved name": wrong("response", "reserved", [node("response", "twice", V)]),
    "no model": wrong("a", "no model named 'absent'", [node("a", "absent", V)]),
    "no version": wrong("a", "'twice' has no version 7", [node("a", "twice", V, version=7)]),
    "no model_name": wrong("a", "needs 'model_name'", [node("a", "twice", V, model_name=None)]),
    "stray key": wrong("a", "takes no 'library_name'", [node("a", "twice", V, library_name="l")]),
    "pipeline as node": wrong("a", "'diamond' .* is a pipeline", [node("a", "diamond", {"v": "request.v"})]),
    "auto": wrong("a", "'adapting' .* 'auto'", [node("a", "adapting", V)]),
    "no library": wrong("a", "no library 'absent'", [node("a", "library:absent", V)]),
    "no node": wrong("a", "'x' reads 'y' of 'b', which is not", [node("a", "twice", {"x": "b.y"})]),
    "from response": wrong("a", "'x' reads 'r' of 'response'", [node("a", "twice", {"x": "response.r"})]),
    "no request input": wrong("a", r"'w' .* inputs are \['v'\]", [node("a", "twice", {"x": "request.w"})]),
    "real name": wrong("response", r"'y' of 'a', but .* alias.* \['z'\]", [node("a", "twice", V, "y:z")]),
    "no output": wrong("a", r"output 'q', but the outputs are \['y'\]", [node("a", "twice", V, "q:y")]),
    "alias twice": wrong("a", "alias 'y' stands for more than one", [node("a", "twice", V, "y q:y")]),
    "no input": wrong("a", "no input 'z'", [node("a", "twice", V | {"z": "request.v"})]),
    "not fed": wrong("a", "nothing feeds input 'q'", [node("a", "minus", {"p": "request.v"}, "d:y")]),
    "fed twice": wrong("a", "'x' is fed twice", [ONE | {"inputs": ONE["inputs"] * 2}]),
    "no outputs": wrong("response", "no outputs", [], {}),
    "type": wrong(
        "a", "'x' .*'b'.* takes INT64.* gets FP32", [node("b", "twice", V), node("a", "whole", {"x": "b.y"})]
    ),
    "size": wrong(
        "a",
        r"'x' .* \[1, 3\], but gets FP32 \[1, 2\]",
        [node("b", "twice", V), node("a", "wide", {"x": "b.y"})],
    ),
    "rank": wrong("a", r"gets FP32 \[3, 1, 2\]", [node("b", "fan", V), node("a", "twice", {"x": "b.y"})]),
    "shared input": wrong(
        "b", r"'v' .* \[1, 3\], but other .* \[1, 2\]", [ONE, node("b", "wide", V)], OUT | {"s": "b.y"}
    ),
    "untyped": wrong("response", "'s' .* has no type", [ONE], OUT | {"s": "request.w"}, inputs=["v", "w"]),
    "cycle": wrong(
        "[ab]", "'x' .* cycle", [node("a", "twice", {"x": "b.y"}), node("b", "twice", {"x": "a.y"})]
    ),
    "dead end": wrong("b", r"nothing reads its outputs \['y'\]", [ONE, node("b", "twice", V)]),
    "dynamic and fixed": wrong("request", "only split.*'split'", [SPLIT, WORK], {"r": "work.big"}, split=-1),
    "count": wrong(
        "split",
        r"'y' is FP32 \[3, 1, 2\].* 4 shards",
        [SPLIT | {"demultiply_count": 4}, WORK],
        {"r": "work.big"},
    ),
    "gather count": wrong(
        "a", "'x' .* cannot gather 2 shards", [node("a", "total", V, gather="request")], split=2
    ),
    "gather no split": wrong(
        "join",
        "gather_from_node is 'work'",
        [SPLIT, WORK, JOIN | {"gather_from_node": "work"}],
        {"r": "join.sum"},
    ),
    "gather outer first": wrong(
        "join",
        r"\['x'\] are split by 'request' and then 'split'",
        [SPLIT, WORK, JOIN | {"gather_from_node": "request"}],
        {"r": "join.sum"},
        split=3,
    ),
    "mixed response": wrong(
        "response",
        "'r' .* not split and 's' .* split by 'split'",
        [SPLIT, WORK, JOIN],
        {"r": "join.sum", "s": "work.big"},
    ),
    "two splits meet": wrong(
        "a",
        "'p' .* split by 'split' and 'q' .* split by 'other'",
        [SPLIT, SPLIT | {"name": "other"}, node("a", "minus", {"p": "split.part", "q": "other.part"}, "d:y")],
    ),
    "too many shards": wrong("a", "the limit is 1000000", function("few", split=1000), split=10_000),
    "no function": wrong("a", "no function or class named 'absent'", function("absent")),
    "no file": wrong("a", "absent.py", [node("a", "absent.py:f", V)]),
    "generator": wrong("a", "generator", function("stream")),
    "unknown param": wrong("a", "param 'bye'", function("scale", params={"bye": "2"})),
    "fraction": wrong("a", "param 'by' is '2.5'.*INT64", function("scale", params={"by": "2.5"})),
    "word": wrong("a", "param 'by' is 'two'", function("scale", params={"by": "two"})),
    "param and link": wrong("a", "'x' is fed twice", function("scale", params={"x": "2"})),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wiring")
    write(folder / "f.py", FUNCTIONS)
    ranges = [node(name, f"f.py:{name}", V, "output") for name in ("few", "many")]
    side_by_side = [ONE, node("b", "twice", {"x": "a.y"}), node("c", "twice", {"x": "a.y"})]
    pipelines = [
        pipeline("diamond", DIAMOND, DIAMOND_OUTPUTS),
        pipeline("ranges", ranges, {"few": "few.output", "many": "many.output", "echo": "request.v"}),
        pipeline("kite", [*side_by_side, node("d", "minus", {"p": "b.y", "q": "c.y"}, "d")], {"r": "d.d"}),
        *(pipeline(name, nodes, outputs, **more) for name, (_, _, nodes, outputs, more) in MISTAKES.items()),
    ]
    settings = {"adapting": {"batch_size": "auto"}}
    with ServerCore(
        write_config(folder, pipelines, MODELS | MORE_MODELS, settings=settings), poll_seconds=0
    ) as up:
        yield up


def plan_of(engine, name):
    with engine.lease(name) as leased:
        return leased.servable.topology


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_pipeline_node_and_tensor(engine, name):
    at, message, *_ = MISTAKES[name]
    [problem] = engine.repository.problems(name)
    assert re.search(f"pipeline '{name}', node '{at}': .*{message}", str(problem))
    assert not engine.catalog.entries[name].serving


def test_an_alias_that_nothing_reads_may_be_wrong_but_is_reported(tmp_path, caplog):
    config = write_config(tmp_path, [pipeline("p", [node("a", "twice", V, "y q:spare")], OUT)])
    with ServerCore(config, poll_seconds=0) as engine:
        assert not engine.repository.problems()
    assert "pipeline 'p', node 'a': alias 'spare' stands for output 'q'" in caplog.text


def test_a_shared_input_takes_what_all_its_readers_take(engine):
    signature = plan_of(engine, "ranges").signature
    assert signature.inputs["v"].shape == signature.outputs["echo"].shape == (Span(3, 5), 2)


def test_only_independent_nodes_share_a_stage(engine):
    def stages(name, wanted):
        return [
            ({job.step.name for job in stage.jobs}, set(stage.spent))
            for stage in schedule(plan_of(engine, name), wanted)
        ]

    assert stages("kite", ["r"]) == [({"a"}, {"request"}), ({"b", "c"}, {"a"}), ({"d"}, {"b", "c"})]
    assert stages("diamond", DIAMOND_OUTPUTS) == [
        ({"n1"}, set()),
        ({"n2"}, set()),
        ({"n3"}, {"n2", "request"}),
    ]
    assert stages("diamond", ["double"]) == [({"n1"}, {"request"})]
