"""A graph of one Python node that adds one: unary, on a stream, and with 1,000 idle streams."""

import asyncio
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2

from benchmarks import BenchmarkError
from benchmarks.calls import Call, kserve_grpc
from benchmarks.cases import RATE, RSS, Case, Contender, Sample, Target
from benchmarks.load import GRPC_PREFIX_BYTES, REPLY_TIMEOUT_S, ask, under_load
from benchmarks.models import floats
from benchmarks.process import HOST, Launch, Server
from benchmarks.servers import mlserver, tensorgate, triton
from benchmarks.suites.python import MLSERVER, NAME, TRITON, TRITON_CONFIG

STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
MESSAGES = 2000
IDLE_STREAMS = 1000
ADDED_MB, ADDED_THREADS = "added RSS MB", "added threads"

GRAPH = """
input_stream: "OVMS_PY_TENSOR:x"
output_stream: "OVMS_PY_TENSOR:y"
node {
  name: "add_one"
  calculator: "PythonExecutorCalculator"
  input_side_packet: "PYTHON_NODE_RESOURCES:py"
  input_stream: "X:x"
  output_stream: "Y:y"
  node_options {
    [type.googleapis.com/mediapipe.PythonExecutorCalculatorOptions] { handler_path: "model.py" }
  }
}
"""
HANDLER = """
import numpy as np
from pyovms import Tensor

class OvmsPythonModel:
    def execute(self, inputs):
        return [Tensor("y", np.asarray(inputs[0]) + 1)]
"""


def _graph(folder: Path) -> list[Path]:
    (home := folder / NAME).mkdir()
    (home / "graph.pbtxt").write_text(GRAPH)
    (home / "model.py").write_text(HANDLER)
    return [home]


def _mlserver_settings(folder: Path) -> dict:
    (folder / f"{NAME}.py").write_text(MLSERVER)
    return {"implementation": f"{NAME}.AddOne"}


def _channel(launch: Launch) -> grpc.aio.Channel:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"{HOST}:{launch.grpc_port}", options)


async def _exchange(stream: grpc.aio.StreamStreamCall, call: Call) -> int:
    """Sends one message, checks the reply and returns its size."""
    await stream.write(call.body)
    reply = await asyncio.wait_for(stream.read(), REPLY_TIMEOUT_S)
    call.check(service_pb2.ModelStreamInferResponse.FromString(reply).infer_response.SerializeToString())
    return len(reply)


async def _reply_size(launch: Launch, call: Call) -> int:
    async with _channel(launch) as channel:
        size = await _exchange(stream := channel.stream_stream(STREAM)(wait_for_ready=True), call)
        await stream.done_writing()
        await stream.code()
        return size


def streamed(server: Server, call: Call) -> Contender:
    """h2load sends a stream's messages as fast as flow control lets it, and half-closes."""

    def measure(seconds: float) -> Sample:
        with server.turn() as launch, tempfile.NamedTemporaryFile() as body:
            expected = MESSAGES * (GRPC_PREFIX_BYTES + asyncio.run(_reply_size(launch, call)))
            Path(body.name).write_bytes((len(call.body).to_bytes(GRPC_PREFIX_BYTES) + call.body) * MESSAGES)
            command = [
                *("h2load", f"--data={body.name}", f"--connection-inactivity-timeout={REPLY_TIMEOUT_S}"),
                *("--header=content-type: application/grpc", "--header=te: trailers"),
                f"http://{HOST}:{launch.grpc_port}{STREAM}",
            ]
            began, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                output = subprocess.check_output(command, text=True)
                if not re.search(rf"\({expected}\) data", output):
                    raise BenchmarkError(f"a stream should have brought {expected} bytes: {output}")
                count += MESSAGES
            return {RATE: count / elapsed} | server.memory()

    return Contender(server.name, measure, server.stop)


def idle(server: Server, call: Call) -> Contender:
    """What a fresh server gains from streams that have each had one answer, and stay open."""

    def threads(launch: Launch) -> int:
        [process] = (p for p in psutil.Process().children() if str(launch.grpc_port) in p.cmdline())
        return process.num_threads()

    async def hold(launch: Launch) -> Sample:
        ask(launch, call)
        memory, threads_before = float(server.memory()[RSS]), threads(launch)
        channels = [_channel(launch) for _ in range(10)]
        try:
            streams = [channels[n % 10].stream_stream(STREAM)() for n in range(IDLE_STREAMS)]
            for stream in streams:
                await _exchange(stream, call)
            added = float(server.memory()[RSS]) - memory
            return {ADDED_MB: added, ADDED_THREADS: threads(launch) - threads_before}
        finally:
            await asyncio.gather(*(channel.close() for channel in channels))

    def measure(_seconds: float) -> Sample:
        try:
            server.stop()
            server.start()
            return asyncio.run(hold(server.launch))
        finally:
            server.stop()

    return Contender(server.name, measure)


def cases() -> Iterator[Case]:
    inputs = floats(10)
    call = kserve_grpc(NAME, inputs, lambda: {"y": inputs["x"] + 1})
    ours = tensorgate.server(_graph)
    theirs = triton.server("triton-python", lambda root: triton.add_model(root, NAME, TRITON_CONFIG, TRITON))
    yield Case(
        "unary",
        "Python node, gRPC, 10 floats, 32 in flight",
        [
            under_load(server, call, 32)
            for server in (ours, theirs, mlserver.server(NAME, _mlserver_settings))
        ],
        [Target("triton-python", at_least=1), Target("mlserver", at_least=2)],
    )
    yield Case(
        "streamed",
        "Python node, one gRPC stream, 10 floats a message",
        [streamed(server, call) for server in (ours, theirs)],
        [Target("triton-python", at_least=1)],
    )
    allowance = Contender("allowance", lambda _: {ADDED_MB: 100, ADDED_THREADS: 64})
    yield Case(
        "idle",
        f"{IDLE_STREAMS:,} idle streams, against a fixed allowance",
        [idle(ours, call), allowance],
        [Target("allowance", at_most=1, metric=metric) for metric in (ADDED_MB, ADDED_THREADS)],
    )
