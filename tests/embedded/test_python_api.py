"""`tensorgate.Engine`, as an application uses it."""

import asyncio
import json
import logging
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import uvicorn
from onnx import TensorProto
from starlette.applications import Starlette
from starlette.routing import Mount

import tensorgate
from tensorgate.errors import ConfigError, DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from tests.support import models
from tests.support.pipelines import node, pipeline, write_config
from tests.support.server import eventually

X = np.array([[1, 2]], np.float32)
COUNTER = """
from collections.abc import Iterator
from pathlib import Path

def predict(n: int, marker: str) -> Iterator[int]:
    try:
        yield from range(n)
    finally:
        Path(marker).touch()
"""
GATED = """
import os, time

def predict(gate: str) -> int:
    while not os.path.exists(gate):
        time.sleep(0.01)
    return 1
"""
ADDRESS = """
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.float32]) -> int:
    return x.ctypes.data
"""
GRAPH = """
input_stream: "in" output_stream: "out"
node { calculator: "PassThroughCalculator" input_stream: "in" output_stream: "out" }
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedded")
    doubled = pipeline("doubled", [node("n", "twice", {"x": "request.v"})], {"y": "n.y"}, split=-1)
    write_config(root, [doubled])
    models.write(root / "relay/graph.pbtxt", GRAPH)
    files = {
        "add.onnx": models.add(),
        "text.onnx": models.identity(TensorProto.STRING),
        "bytes.onnx": models.identity(TensorProto.UINT8),
        "slow.onnx": models.slow(),
        "counter.py": COUNTER,
        "gated.py": GATED,
        "address.py": ADDRESS,
    }
    return [
        root / "config.json",
        root / "relay",
        *(models.write(root / name, text) for name, text in files.items()),
    ]


@pytest.fixture(scope="module")
def engine(sources):
    with tensorgate.Engine(*sources) as running:
        yield running


def test_threads_and_event_loops_share_an_engine(engine):
    def call(step):
        answers = []
        for name, inputs in (("add", {"x": X + step}), ("doubled", {"v": np.stack([X + step] * 3)})):
            answers += [engine.infer(name, inputs), asyncio.run(engine.infer_async(name, inputs))]
        return answers

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(200)))
    for step, answers in enumerate(results):  # checked only now, so an overwritten result would show
        expected = [(X + step + 1).tolist()] * 2 + [[(2 * (X + step)).tolist()] * 3] * 2
        assert [answer["y"].tolist() for answer in answers] == expected


def test_inputs_reach_the_model_without_a_copy(engine):
    [address] = engine.infer("address", {"x": X}).values()
    assert address == X.ctypes.data


def test_lists_strings_and_strided_arrays_are_taken_and_nothing_is_wrapped(engine):
    assert engine.infer("add", {"x": [[1, 2.5]]})["y"].tolist() == [[2, 3.5]]
    assert engine.infer("add", {"x": np.arange(6, dtype="f4").reshape(2, 3).T[::2]})["y"].tolist() == [
        [1, 4],
        [3, 6],
    ]
    assert engine.infer("text", {"x": ["é", b"a\0"]})["y"].tolist() == ["é".encode(), b"a\0"]
    for bad, message in (
        ([300], "does not fit UINT8"),
        ([1.5], "type FP64"),
        ([[1], []], "ragged"),
        ([None], "None"),
    ):
        with pytest.raises(InvalidArgument, match=message):
            engine.infer("bytes", {"x": bad})


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_runtime_writes_into_the_callers_buffer_itself(tmp_path, runtime, monkeypatch):
    with tensorgate.Engine(models.write(tmp_path / "add.onnx", models.add()), runtime=runtime) as engine:
        monkeypatch.setattr(np, "copyto", lambda *_: pytest.fail("the result was copied"))
        buffer = np.zeros((1, 2), np.float32)
        assert engine.infer("add", {"x": X}, out={"y": buffer})["y"] is buffer
        engine.infer("add", {"x": X + 5})
        assert buffer.tolist() == [[2, 3]]
        with pytest.raises(InvalidArgument, match="buffer for output 'y'"):
            engine.infer("add", {"x": X}, out={"y": np.zeros((1, 3), np.float32)})


def test_buffers_work_for_a_gather_in_place_and_with_a_timeout(engine):
    gathered, in_place, timed = np.zeros((3, 1, 2), np.float32), X.copy(), np.zeros_like(X)
    assert engine.infer("doubled", {"v": np.stack([X] * 3)}, out={"y": gathered})["y"] is gathered
    engine.infer("add", {"x": in_place}, out={"y": in_place})
    engine.infer("add", {"x": X}, out={"y": timed}, timeout=60)
    assert (gathered.tolist(), in_place.tolist(), timed.tolist()) == ([[[2, 4]]] * 3, [[2, 3]], [[2, 3]])


@pytest.mark.parametrize(
    "buffer",
    [
        np.zeros(1),
        np.zeros(2, "f4"),
        np.zeros((1, 1), "f4"),
        np.zeros(4, "f4")[::2],
        np.frombuffer(bytes(4), "f4"),
        [0.0],
    ],
)
def test_a_wrong_buffer_is_refused_before_a_run_that_would_never_end(engine, buffer):
    with pytest.raises(InvalidArgument, match="buffer for output 'y'"):
        engine.infer("slow", {"x": [1], "steps": 10**9}, out={"y": buffer})


def test_a_timeout_ends_the_wait(engine, tmp_path):
    assert engine.infer("slow", {"x": [1], "steps": 1}, timeout=float("inf"))["y"].tolist() == [1]
    inputs = {"gate": [str(gate := tmp_path / "go")]}
    try:
        with pytest.raises(DeadlineExceeded):
            engine.infer("gated", inputs, timeout=0.01)
        with pytest.raises(DeadlineExceeded):
            asyncio.run(engine.infer_async("gated", inputs, timeout=0.01))
    finally:
        gate.touch()
    assert engine.infer("gated", inputs)["output"].tolist() == [1]


def test_a_stream_yields_each_answer_and_closing_it_closes_the_generator(engine, tmp_path):
    whole = engine.stream("counter", {"n": [3], "marker": [str(tmp_path / "whole")]})
    assert [array.item() for outputs in whole for array in outputs.values()] == [0, 1, 2]
    endless = engine.stream("counter", {"n": [10**12], "marker": [str(tmp_path / "closed")]})
    next(endless)
    endless.close()
    eventually((tmp_path / "closed").exists)
    with pytest.raises(InvalidArgument, match="missing"):
        list(engine.stream("counter", {}))


def test_a_session_streams_both_ways_through_a_graph(engine):
    async def frames():
        for step in range(3):
            yield tensorgate.Message({"in": X + step}, timestamp=10 * step)

    async def main():
        return [
            (reply.timestamp, reply.tensors["out"].tolist())
            async for reply in engine.session("relay", frames())
        ]

    assert asyncio.run(main()) == [(10 * step, (X + step).tolist()) for step in range(3)]


def test_reload_applies_changes_and_reports_what_is_wrong(tmp_path):
    models.write(tmp_path / "m/1/model.onnx", models.add(1))
    with tensorgate.Engine(tmp_path, poll_seconds=0) as engine:
        models.write(tmp_path / "m/2/model.onnx", models.add(2, shape=[1, 2]))
        models.write(tmp_path / "broken/1/model.onnx", b"no")
        assert engine.models() == {"m": [1]}
        [problem] = engine.reload()
        assert "'broken' version 1" in str(problem)
        assert engine.models() == {"m": [2]}
        assert engine.metadata("m").signature().inputs["x"].shape == (1, 2)
        assert engine.infer("m", {"x": X}, version=2)["y"].tolist() == [[3, 4]]
        with pytest.raises(NotFound, match="cannot load"):
            engine.infer("broken", {"x": X})
    with pytest.raises(ConfigError, match="nothing could be loaded"):
        tensorgate.Engine(tmp_path / "broken")


def test_closing_one_of_two_engines_leaves_nothing_of_it_behind(engine, sources, tmp_path):
    def is_tracker(child):
        with suppress(psutil.NoSuchProcess):  # it has just ended
            return "resource_tracker" in str(child.cmdline())

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        children = [child for child in psutil.Process().children() if not is_tracker(child)]
        return {
            *threading.enumerate(),
            *children,
            *handlers,
            *logging.root.handlers,
            *logging.getLogger("tensorgate").handlers,
        }

    entry = {"name": "apart", "base_path": "m.onnx", "isolation": "process"}
    config = json.dumps({"model_config_list": [{"config": entry}]})
    models.write(tmp_path / "m.onnx", models.add())
    before = state()
    other = tensorgate.Engine(*sources, models.write(tmp_path / "config.json", config))
    other.infer("apart", {"x": X})
    other.infer("doubled", {"v": X[None]}, timeout=60)
    left_open = other.stream("counter", {"n": [9], "marker": [str(tmp_path / "closed")]})
    next(left_open)
    other.close(timeout=1)
    eventually(lambda: state() <= before)  # a thread reports the end of its work just before its own
    assert (tmp_path / "closed").exists()
    for use in (lambda: other.infer("add", {"x": X}), lambda: next(left_open), other.reload):
        with pytest.raises(Unavailable, match="closed"):
            use()
    assert engine.infer("add", {"x": X})["y"].tolist() == [[2, 3]]


def test_the_server_can_be_mounted_in_an_applications_own(engine):
    app = Starlette(routes=[Mount("/ml", engine.asgi_app())])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(server.run, [listener])
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/ml", timeout=60
            ) as http:
                assert http.post("/v2/models/add/infer", json=body).json()["outputs"][0]["data"] == [2, 3]
                assert http.post("/v2/repository/models/add/unload").status_code == 403
        finally:
            server.should_exit = True


def test_importing_the_package_loads_no_runtime_and_no_server():
    heavy = {"onnxruntime", "openvino", "tensorflow", "httptools", "grpc", "tensorgate.server"}
    check = f"import sys, tensorgate; tensorgate.Engine; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_the_example_reads_its_digit():
    example = Path(__file__).parents[2] / "examples/embedded/classify.py"
    assert subprocess.check_output([sys.executable, example], text=True).startswith("This is a 3,")
