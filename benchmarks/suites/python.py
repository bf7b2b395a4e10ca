"""A Python function that adds one: in a runner process as by default, in the server, and on the peers."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.calls import kserve_grpc
from benchmarks.cases import Case, Target
from benchmarks.load import under_load
from benchmarks.models import floats
from benchmarks.process import Server
from benchmarks.servers import mlserver, tensorgate, triton

NAME = "add_one"
OURS = """
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    return {"y": x + 1}
"""
TRITON = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        sums = (request.inputs()[0].as_numpy() + 1 for request in requests)
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in sums]
"""
TRITON_CONFIG = """
backend: "python"
instance_group { kind: KIND_CPU count: 1 }
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }
"""
MLSERVER = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class AddOne(MLModel):
    async def predict(self, payload):
        y = NumpyCodec.decode_input(payload.inputs[0]) + 1
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])
"""


def _ours(name: str, *flags: str) -> Server:
    def arguments(folder: Path) -> list[str | Path]:
        (file := folder / f"{NAME}.py").write_text(OURS)
        return [file, *flags]

    return tensorgate.server(arguments, name)


def _mlserver_settings(folder: Path) -> dict:
    (folder / f"{NAME}.py").write_text(MLSERVER)
    return {"implementation": f"{NAME}.AddOne"}


def cases() -> Iterator[Case]:
    servers = [
        _ours("tensorgate"),
        _ours("uncontained", "--isolation", "none"),
        triton.server("triton-python", lambda root: triton.add_model(root, NAME, TRITON_CONFIG, TRITON)),
        mlserver.server(NAME, _mlserver_settings),
    ]
    for name, count, in_flight, targets in [
        ("small", 10, 32, [Target("triton-python", at_least=1.3), Target("mlserver", at_least=2)]),
        ("large", 3 * 224 * 224, 4, [Target("triton-python", at_least=1), Target("mlserver")]),
    ]:
        inputs = floats(count)
        call = kserve_grpc(NAME, inputs, lambda x=inputs["x"]: {"y": x + 1})
        yield Case(
            name,
            f"Python function, gRPC, {count:,} floats, {in_flight} in flight",
            [under_load(server, call, in_flight) for server in servers],
            [*targets, Target("uncontained")],
        )
