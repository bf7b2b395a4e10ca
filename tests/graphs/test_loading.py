"""Graph files and calculators, with no server."""

import asyncio
import json
import sys
import threading

import numpy as np
import pytest
from msgspec import Struct

import tensorgate
from tensorgate import graphs
from tensorgate.config.graphs import graph_spec
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import IN_PROCESS, Call
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, FailedPrecondition, InvalidArgument
from tests.support.graphs import LOOPBACK, handler, python_graph, python_node, streams
from tests.support.models import write

ENDS = 'input_stream: "x" output_stream: "y"\n'
PASS = 'node { calculator: "PassThroughCalculator" input_stream: "x" output_stream: "y" %s }\n'


@pytest.fixture
def load(tmp_path):
    loaded = []

    def load(text=None, stats=None):
        if text is not None:
            write(tmp_path / "graph.pbtxt", text)
        spec, _ = graph_spec("g", tmp_path, ModelSpec(name=""))
        loaded.append(graphs.build(spec, None, stats or Stats("g", 1, "GraphSpec"), ThreadPool(1), None))
        return loaded[-1]

    yield load
    for graph in loaded:
        graph.close()


def call(graph, x, **parameters):
    return asyncio.run(graph.infer({"x": np.asarray(x)}, Call(parameters=parameters)))["y"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"', "'").replace(" / ", "/").replace("]:", "]"),
        lambda text: text.replace(
            'input_stream: "OVMS_PY_TENSOR0:x"', 'input_stream: ["OVMS_PY_TENSOR:0:x"],'
        ),
        lambda text: f'# OVMS_GRAPH_QUEUE_MAX_SIZE: AUTO\n# calculator: "Old"\nnum_threads: 4\n{text}',
    ],
)
def test_every_spelling_gives_the_same_graph(load, tmp_path, spell):
    python_graph(tmp_path, "return [Tensor('y', np.array(inputs[0]) + 1)]")
    assert call(load(spell((tmp_path / "graph.pbtxt").read_text())), [1]).tolist() == [2]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "at least one input_stream"),
        (ENDS + "max_queue: 1", "line 2.*did you mean 'max_queue_size'"),
        (ENDS + PASS.replace("PassThrough", "IrisRenderer") % "", "no calculator 'IrisRendererCalculator'"),
        (ENDS + PASS % "node_options { [type.googleapis.com/mediapipe.Other] {} }", "mediapipe.Other"),
        (ENDS, "nothing produces the graph's output stream 'y'"),
        (ENDS + PASS % 'input_stream: "z" output_stream: "w"', "stream 'z', which nothing produces"),
        (ENDS + PASS % "" + PASS % "", "'y' comes from both"),
        (ENDS + PASS % 'input_stream: "A:z" output_stream: "A:z"', "form a cycle"),
        (ENDS + PASS % 'input_stream: "A:x" input_stream: "A:x"', "'A' is used twice"),
        (ENDS + PASS % 'input_stream: "a:X"', "not a connection"),
        (ENDS + PASS % 'input_stream_info { tag_index: "B:0" back_edge: true }', "tag_index 'B'"),
        (ENDS + PASS % 'input_stream_handler { input_stream_handler: "Fixed" }', "no input_stream_handler"),
        ('input_stream: "TFLITE_TENSOR:x" output_stream: "x"', "TFLITE_TENSOR"),
        (ENDS + python_node().replace('handler_path: "model.py"', ""), "handler_path"),
        (ENDS + python_node(handler="absent.py"), "absent.py"),
        (ENDS + python_node(extra=LOOPBACK.partition("input_stream_handler")[0]), "loopback is incomplete"),
        (ENDS + PASS.replace("PassThrough", "NonMaxSuppression") % "", "carries detections, and a client"),
        (ENDS + PASS.replace("PassThrough", "ImageTransformation") % "", r"expected \['IMAGE'\]"),
    ],
)
def test_a_broken_graph_fails_its_load_with_the_cause(load, text, says):
    with pytest.raises(ConfigError, match=says):
        load(text)


def test_a_handler_is_initialized_once_and_finalized_even_if_the_load_fails(load, tmp_path, capfd):
    more = """
        def initialize(self, kwargs): note(__import__('json').dumps(kwargs))
        def finalize(self): note('"finalized"')"""
    write(tmp_path / "code/good.py", handler("yield []", more))
    write(tmp_path / "bad.py", handler("pass", "def initialize(self, kwargs): 1 / 0"))
    nodes = python_node("x", "w", "code/good.py", LOOPBACK) + python_node("w", "y", "bad.py")
    with pytest.raises(ConfigError, match=r"node 'y_node'.*bad\.py, line \d+: ZeroDivisionError"):
        load(ENDS + nodes)
    assert list(map(json.loads, capfd.readouterr().err.splitlines())) == [
        {
            "node_name": "w_node",
            "input_names": ["x", "loopback"],
            "output_names": ["w", "loopback"],
            "base_path": str(tmp_path / "code"),
        },
        "finalized",
    ]


def test_inputs_come_sorted_by_tag(load, tmp_path):
    write(tmp_path / "model.py", handler("return [Tensor('y', ''.join(t.name for t in inputs).encode())]"))
    graph = load(streams("xz", "y") + python_node(extra='input_stream: "A:z"'))
    inputs = {"x": np.zeros(1), "z": np.zeros(1)}
    assert asyncio.run(graph.infer(inputs, Call()))["y"].tobytes() == b"zx"


@pytest.mark.parametrize(
    ("execute", "logged"),
    [
        ("return None", "gave NoneType"),
        ("return [b'1']", "a list with bytes"),
        ("return [Tensor('z', b'1')]", "gave 'z'"),
        ("return [Tensor('y', b'1')] * 2", "at most one each"),
        ("return iter([])", "needs LOOPBACK"),
    ],
)
def test_a_wrong_result_is_explained_in_the_log_and_counted(load, tmp_path, caplog, execute, logged):
    python_graph(tmp_path, execute)
    with pytest.raises(InvalidArgument, match="y_node"):
        call(load(stats=(stats := Stats("g", 1, "GraphSpec"))), [1])
    assert logged in caplog.text
    assert stats.counts == {
        ("accepted", IN_PROCESS): 1,
        ("graph_error", IN_PROCESS): 1,
        ("current_graphs", None): 0,
    }


class RepeatOptions(Struct):
    step: int = 1


class Repeat(graphs.Calculator):
    """Counts to the side packet, as a package's calculator might."""

    Options = RepeatOptions
    keeps_time = False
    finished = threading.Event()

    def __init__(self, node, host):
        super().__init__(node, host)
        self.expect({"": graphs.TENSOR}, {"": graphs.TENSOR}, side_inputs=["TIMES"])

    async def process(self, context):
        context.state = "begun"
        for number in range(context.side["TIMES"]):
            Repeat.emitted = number
            context.emit("", context.inputs[""] + number * self.node.options.step, context.timestamp + number)
            await context.flush()

    def finish(self, context):
        self.finished.set()


@pytest.fixture
def repeating(load, tmp_path, monkeypatch):
    info = tmp_path / "site/repeat-1.dist-info"
    write(info / "METADATA", "Name: repeat\nVersion: 1\n")
    write(info / "entry_points.txt", "[tensorgate.calculators]\nRepeatCalculator = repeat:Repeat\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setitem(sys.modules, "repeat", sys.modules[__name__])
    more = 'input_side_packet: "TIMES:times" node_options { [a.b/mediapipe.RepeatOptions] { step: 10 } }'
    more = more.replace("a.b", "type.googleapis.com")
    return load("max_queue_size: 2\n" + ENDS + PASS.replace("PassThrough", "Repeat") % more)


def test_a_package_adds_a_calculator_and_parameters_are_its_side_packets(repeating):
    async def read():
        return [
            out["y"].item()
            async for out in repeating.stream({"x": np.ones(1)}, Call(parameters={"times": 5}))
        ]

    assert asyncio.run(read()) == [1, 11, 21, 31, 41]
    with pytest.raises(FailedPrecondition, match="side packet 'times'"):
        call(repeating, [1])


def test_an_async_calculator_waits_for_its_reader_and_is_cancelled_with_it(repeating):
    async def read_one():
        answers = repeating.stream({"x": np.ones(1)}, Call(parameters={"times": 10**9}))
        await anext(answers)
        for _ in range(100):
            await asyncio.sleep(0)
        Repeat.finished.clear()
        await answers.aclose()
        assert await asyncio.to_thread(Repeat.finished.wait, 60)

    asyncio.run(read_one())
    assert Repeat.emitted == 2


def test_a_config_file_declares_graphs_in_both_lists(tmp_path):
    write(tmp_path / "one/graph.pbtxt", ENDS + PASS % "")
    write(tmp_path / "elsewhere/other.pbtxt", ENDS + PASS % "")
    config = {
        "model_config_list": [{"config": {"name": "one"}}],
        "mediapipe_config_list": [{"name": "two", "base_path": "elsewhere", "graph_path": "other.pbtxt"}],
    }
    with ServerCore(write(tmp_path / "config.json", json.dumps(config))) as engine:
        for name in ("one", "two"):
            with engine.lease(name) as graph:
                assert asyncio.run(graph.infer({"x": np.arange(2)}))["y"].tolist() == [0, 1]


def test_a_unary_call_to_one_node_gives_what_the_scheduler_gives(load, tmp_path):
    execute = "return [Tensor('unread', b'1'), Tensor('y', np.array(inputs[0]) + 1)]"
    write(tmp_path / "model.py", handler(execute))
    graph = load(streams("xz", "y") + python_node("x", ["y", "unread"]))
    inputs = {"x": np.arange(2), "z": np.zeros(1)}
    unary, streamed = (Call(parameters={"OVMS_MP_TIMESTAMP": 7}) for _ in range(2))

    async def both():
        return [await graph.infer(inputs, unary)], [each async for each in graph.stream(inputs, streamed)]

    np.testing.assert_equal(asyncio.run(both()), ([{"y": [1, 2]}],) * 2)
    assert unary.reply == streamed.reply == {"OVMS_MP_TIMESTAMP": 7}


def test_handlers_that_block_all_run_at_once(load, tmp_path):
    python_graph(
        tmp_path, "self.all.wait(60)\nreturn [Tensor('y', inputs[0])]", more="all = threading.Barrier(40)"
    )
    graph = load()

    async def together():
        return await asyncio.gather(*(graph.infer({"x": np.array(n)}, Call()) for n in range(40)))

    assert [outputs["y"] for outputs in asyncio.run(together())] == list(range(40))


def test_the_in_process_api_calls_a_graph_with_arrays(tmp_path):
    python_graph(tmp_path / "g", "return [Tensor('y', inputs[0], inputs[0].shape, 'BYTES')]")
    with tensorgate.Engine(tmp_path / "g") as engine:
        assert engine.infer("g", {"x": np.array([b"a", b"bc"], object)})["y"].tolist() == [b"a", b"bc"]
