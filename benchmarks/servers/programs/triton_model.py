"""An ONNX model on Triton's Python backend."""

import json

import numpy as np
import triton_python_backend_utils as triton
from onnx_session import Session


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.session = Session(parameters["path"]["string_value"], int(parameters["threads"]["string_value"]))

    def execute(self, requests: list) -> list:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return [respond(self.session.run(each)) for each in inputs]


def respond(outputs: dict[str, np.ndarray]) -> object:
    return triton.InferenceResponse([triton.Tensor(name, y) for name, y in outputs.items()])
