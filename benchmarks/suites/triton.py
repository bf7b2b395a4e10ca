"""One repository of Triton's Python models, unchanged, on Triton and on Tensorgate."""

import math
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks import BenchmarkError
from benchmarks.calls import Call, kserve_grpc
from benchmarks.cases import RATE, Case, Contender, Sample, Target
from benchmarks.load import GRPC_PREFIX_BYTES, REPLY_TIMEOUT_S, h2load, under_load
from benchmarks.process import HOST, Launch, Server
from benchmarks.servers import tensorgate, triton

STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
RESPONSES = 100
STREAMS = 8
LINKS = ("first", "second", "third")

TENSORS = """
input { name: "a" data_type: TYPE_FP32 dims: 16 }
input { name: "b" data_type: TYPE_FP32 dims: 16 }
output { name: "sum" data_type: TYPE_FP32 dims: 16 }
output { name: "difference" data_type: TYPE_FP32 dims: 16 }
"""
PYTHON = f'backend: "python" instance_group {{ kind: KIND_CPU }} {TENSORS}'
HEAD = """
import triton_python_backend_utils as pb

def add_sub(request):
    a, b = (pb.get_input_tensor_by_name(request, name).as_numpy() for name in "ab")
    return pb.InferenceResponse([pb.Tensor("sum", a + b), pb.Tensor("difference", a - b)])

class TritonPythonModel:
    def execute(self, requests):
"""
ADD_SUB = f"{HEAD}        return [add_sub(request) for request in requests]"
CHAIN = f"""{HEAD}        return [self.chain(request.inputs()) for request in requests]

    def chain(self, inputs):
        for name in {LINKS[:2]}:
            wanted = ["sum", "difference"]
            request = pb.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=wanted)
            response = request.exec()
            outputs = (pb.get_output_tensor_by_name(response, each).as_numpy() for each in wanted)
            inputs = [pb.Tensor(*pair) for pair in zip("ab", outputs)]
        return pb.InferenceResponse(response.output_tensors())
"""
REPEAT = f"""{HEAD}        for request in requests:
            sender = request.get_response_sender()
            for _ in range({RESPONSES}):
                sender.send(add_sub(request))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def _ensemble() -> str:
    tensors = [("a", "b"), ("a1", "b1"), ("a2", "b2"), ("sum", "difference")]
    steps = [
        f'step {{ model_name: "{name}" model_version: -1 '
        f'input_map [{{ key: "a" value: "{a}" }}, {{ key: "b" value: "{b}" }}] '
        f'output_map [{{ key: "sum" value: "{c}" }}, {{ key: "difference" value: "{d}" }}] }}'
        for name, (a, b), (c, d) in zip(LINKS, tensors, tensors[1:], strict=False)
    ]
    return f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {" ".join(steps)} }}'


MODELS = {
    **dict.fromkeys(LINKS, (PYTHON, ADD_SUB)),
    "chain": (PYTHON, CHAIN),
    "ensemble": (_ensemble(), None),
    "repeat": (f"{PYTHON} model_transaction_policy {{ decoupled: true }}", REPEAT),
}


def _fill_theirs(repository: Path) -> None:
    for name, model in MODELS.items():
        triton.add_model(repository, name, *model)


def _fill_ours(folder: Path) -> list[Path]:
    """The same files, without the line that tells Triton's interpreter where NumPy is."""
    for name, (config, code) in MODELS.items():
        version = triton.add_model(folder / "models", name, config)
        if code:
            (version / "model.py").write_text(code)
    return [folder / "models"]


def _call(model: str, steps: int) -> Call:
    inputs = dict(zip("ab", np.random.default_rng(0).random((2, 16), np.float32), strict=True))
    a, b = inputs.values()
    for _ in range(steps):
        a, b = a + b, a - b
    return kserve_grpc(model, inputs, lambda: {"sum": a, "difference": b})


def _stream_bytes(launch: Launch, call: Call) -> int:
    """Checks every response to one request, and returns their size with their prefixes."""
    with grpc.insecure_channel(f"{HOST}:{launch.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.stream_stream(STREAM)
        replies = list(method(iter([call.body]), timeout=REPLY_TIMEOUT_S, wait_for_ready=True))
    if len(replies) != RESPONSES:
        raise BenchmarkError(f"a request brought {len(replies)} responses; expected {RESPONSES}")
    for reply in replies:
        call.check(service_pb2.ModelStreamInferResponse.FromString(reply).infer_response.SerializeToString())
    return sum(GRPC_PREFIX_BYTES + len(reply) for reply in replies)


def streaming(server: Server, call: Call) -> Contender:
    """The rate is of responses, and the latency is of a whole stream."""
    streams_per_s = 0.0

    def measure(seconds: float) -> Sample:
        nonlocal streams_per_s
        with server.turn() as launch:
            size = _stream_bytes(launch, call) - GRPC_PREFIX_BYTES
            count = STREAMS * max(2, math.ceil(streams_per_s * seconds / STREAMS))
            sample = h2load(launch, Call("grpc", STREAM, call.body, call.check), size, STREAMS, count)
            streams_per_s = float(sample[RATE])
            return sample | {RATE: streams_per_s * RESPONSES} | server.memory()

    return Contender(server.name, measure, server.stop)


def cases() -> Iterator[Case]:
    servers = [tensorgate.server(_fill_ours), triton.server("triton-python", _fill_theirs)]
    targets = [Target("triton-python", at_least=1.5)]
    for name, title, call in [
        ("add-sub", "Triton's add-and-subtract model", _call(LINKS[0], 1)),
        ("bls", "A Triton model that calls two others in turn", _call("chain", 2)),
        ("ensemble", "An ensemble of three Python models", _call("ensemble", 3)),
    ]:
        contenders = [under_load(server, call, 32) for server in servers]
        yield Case(name, f"{title}, gRPC, 32 in flight", contenders, targets)
    yield Case(
        "decoupled",
        f"A decoupled model, {RESPONSES} responses to a request, {STREAMS} gRPC streams",
        [streaming(server, _call("repeat", 1)) for server in servers],
        targets,
    )
