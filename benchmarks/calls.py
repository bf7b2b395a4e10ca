"""Requests that know their right answer, and their KServe v2 forms."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np
from tritonclient import http
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor, triton_to_np_dtype

from benchmarks import BenchmarkError
from benchmarks.models import Model, Tensors


@dataclass(frozen=True)
class Call:
    """`body`, and the reply that `check` raises on if it is wrong, are JSON or an unframed gRPC message."""

    protocol: Literal["rest", "grpc"]
    path: str
    body: bytes
    check: Callable[[bytes], None]
    headers: Mapping[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})
    """Of a REST call."""


def compare(got: Tensors, expected: Tensors) -> None:
    if got.keys() != expected.keys():
        raise BenchmarkError(f"the reply has outputs {sorted(got)}; expected {sorted(expected)}")
    for name, want in expected.items():
        np.testing.assert_allclose(got[name], want, rtol=1e-4, atol=1e-5, strict=True, err_msg=name)


def kserve_rest(name: str, inputs: Tensors, expected: Callable[[], Tensors]) -> Call:
    tensors = [
        {"name": key, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.ravel().tolist()}
        for key, x in inputs.items()
    ]

    def check(reply: bytes) -> None:
        got = {
            y["name"]: np.array(y["data"], triton_to_np_dtype(y["datatype"])).reshape(y["shape"])
            for y in json.loads(reply)["outputs"]
        }
        compare(got, expected())

    body = json.dumps({"inputs": tensors}, separators=(",", ":")).encode()
    return Call("rest", f"/v2/models/{name}/infer", body, check)


def kserve_binary(name: str, inputs: Tensors, expected: Callable[[], Tensors]) -> Call:
    """REST with binary tensors both ways, as tritonclient sends it."""
    tensors = [
        http.InferInput(key, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for key, x in inputs.items()
    ]
    body, json_size = http.InferenceServerClient.generate_request_body(tensors)

    def check(reply: bytes) -> None:
        header, size = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
        result = http.InferenceServerClient.parse_response_body(reply, header_length=size)
        compare({y["name"]: result.as_numpy(y["name"]) for y in header["outputs"]}, expected())

    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(json_size)}
    return Call("rest", f"/v2/models/{name}/infer", body, check, headers)


def kserve_grpc(name: str, inputs: Tensors, expected: Callable[[], Tensors]) -> Call:
    request = service_pb2.ModelInferRequest(model_name=name)
    for key, x in inputs.items():
        request.inputs.add(name=key, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
        request.raw_input_contents.append(
            serialize_byte_tensor(x).item() if x.dtype == object else x.tobytes()
        )

    def check(reply: bytes) -> None:
        response = service_pb2.ModelInferResponse.FromString(reply)
        got = {
            y.name: np.frombuffer(raw, triton_to_np_dtype(y.datatype)).reshape(y.shape)
            for y, raw in zip(response.outputs, response.raw_output_contents, strict=True)
        }
        compare(got, expected())

    return Call("grpc", "/inference.GRPCInferenceService/ModelInfer", request.SerializeToString(), check)


def infer(protocol: Literal["rest", "grpc"], model: Model, inputs: Tensors) -> Call:
    """A KServe call whose reply must match the runtime's own answer."""
    encode = kserve_rest if protocol == "rest" else kserve_grpc
    return encode(model.name, inputs, cache(lambda: model.answer(inputs)))
