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
        if len(inputs) == 1:
            return [respond(self.session.run(inputs[0]))]
        # Dynamic batching hands over the requests one by one, and leaves the merging to the model.
        names = self.session.inputs
        merged = self.session.run({name: np.concatenate([each[name] for each in inputs]) for name in names})
        ends = np.cumsum([len(each[names[0]]) for each in inputs])
        return [
            respond({name: y[start:end] for name, y in merged.items()})
            for start, end in zip([0, *ends], ends, strict=False)
        ]


def respond(outputs: dict[str, np.ndarray]) -> object:
    return triton.InferenceResponse([triton.Tensor(name, y) for name, y in outputs.items()])
