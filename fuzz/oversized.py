"""A request past each limit on input, and the refusal that it must get. Tests and benchmarks send them."""

import gzip
import io
import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from onnx import TensorProto
from PIL import Image

from tensorgate.core.protos.wire import field_header
from tensorgate.core.tensors import pack_strings
from tensorgate.protocols.kserve.grpc_codec import pb as kserve
from tensorgate.protocols.tfserving.grpc_codec import pb as tfserving
from tests.support import graphs, models, pipelines
from tests.support.server import PATIENCE_S

MIB = 2**20
MAX_REQUEST_BYTES = 80 * MIB
"""Above the fixed limits that lie within a request."""

INFER = "/inference.GRPCInferenceService/ModelInfer"
PREDICTION = "/tensorflow.serving.PredictionService"
REST_INFER = "/v2/models/echo/infer"
GZIP, JSON = {"content-encoding": "gzip"}, {"content-type": "application/json"}
EXHAUSTED, INVALID = "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"


class Oversized(NamedTuple):
    path: str
    body: Callable[[], bytes]
    status: int | str
    """A name for gRPC."""
    message: str
    headers: Mapping[str, str] = {}
    method: str = "POST"

    def send(self, address: str, body: bytes) -> None:
        """Raises unless it is refused as it should be."""
        status: int | str
        if isinstance(self.status, int):
            with closing(HTTPConnection(address, timeout=PATIENCE_S)) as connection:
                with suppress(ConnectionError):  # the refusal need not wait for the whole body
                    connection.request(self.method, self.path, body, self.headers)
                reply = connection.getresponse()
                status, text = reply.status, reply.read().decode()
        else:
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                call = channel.unary_unary(self.path).future(body, PATIENCE_S)
                status, text = call.code().name, call.details()
        if status != self.status or self.message not in text:
            raise AssertionError(f"got {status} {text!r:.300}; expected {self.status} {self.message!r}")


def arguments(folder: Path) -> list[str | Path]:
    """Writes the models that the requests name, and returns what follows `tensorgate serve`."""
    served = {
        "echo": models.identity(TensorProto.FLOAT),
        "flags": models.identity(TensorProto.BOOL),
        "strings": models.identity(TensorProto.STRING),
        "text": models.identity(TensorProto.UINT8, ("n", "width")),
        "pictures": models.identity(TensorProto.FLOAT, ("n", 1024, 1024, 1)),
        "twice": pipelines.MODELS["twice"],
    }
    work = pipelines.node("work", "twice", {"x": "request.v"})
    split = pipelines.pipeline("split", [work], {"y": "work.y"}, split=-1)
    graphs.python_graph(folder / "graph", "return inputs")
    config = pipelines.write_config(folder, [split], served)
    return [config, folder / "graph", "--batching=off", f"--max-request-bytes={MAX_REQUEST_BYTES}"]


def _json(document: Any) -> Callable[[], bytes]:
    return lambda: json.dumps(document).encode()


def _listed(template: bytes, item: bytes, count: int) -> Callable[[], bytes]:
    return lambda: template % ((item + b",") * (count - 1) + item)


def _data(datatype: str, item: bytes, count: int, first: bytes = b"") -> Callable[[], bytes]:
    tensor = b'{"name":"x","datatype":"%b","shape":[%d],"data":[%b%%b]}' % (datatype.encode(), count, first)
    return _listed(b'{"inputs":[%b]}' % tensor, item, count)


def _raw(model: str, datatype: str, shape: list[int], data: bytes = b"", name: str = "x") -> bytes:
    inputs = [{"name": name, "datatype": datatype, "shape": shape}]
    request = kserve.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[data])
    return request.SerializeToString()


def _typed(size: int) -> bytes:
    inputs = [{"name": "x", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [bytes(size)]}}]
    return kserve.ModelInferRequest(model_name="strings", inputs=inputs).SerializeToString()


def text_rows(longest: int, rows: int) -> bytes:
    """Every row is padded to the longest."""
    return _raw("text", "BYTES", [rows], pack_strings([b"a" * longest] + [b""] * (rows - 1)))


def _pictures(side: int, count: int) -> bytes:
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return _raw("pictures", "BYTES", [count], pack_strings([file.getvalue()] * count))


def _predict(dtype: int, size: int, **values: Any) -> bytes:
    tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": size}]}, **values}
    return tfserving.PredictRequest(model_spec={"name": "echo"}, inputs={"x": tensor}).SerializeToString()


def _examples(count: int) -> bytes:
    listed = b"\n\0" * count
    for number in (1, 2):  # Input.example_list, and then the request's input
        listed = field_header(number, len(listed)) + listed
    return tfserving.RegressionRequest(model_spec={"name": "strings"}).SerializeToString() + listed


_ROW = b"[%b0]" % (b"0.12345678901234566," * 200)
_FORM = {"content-type": "multipart/form-data; boundary=b"}
_FIELD = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n'
_SLOW = "is over the limit of 67108864"
_CHAT = {"model": "m", "messages": [{"role": "user", "content": "a"}]}

# fmt: off
REQUESTS = {
    "body": Oversized(REST_INFER, partial(bytes, MAX_REQUEST_BYTES + 1), 413, "the limit is 83886080"),
    "message": Oversized(INFER, partial(bytes, MAX_REQUEST_BYTES + 1), EXHAUSTED, "the limit is 83886080"),
    "decompressed body": Oversized(
        REST_INFER, lambda: gzip.compress(bytes(48 * MIB), 1) * 64, 413, "expands to more than", GZIP),
    "gzip members": Oversized(REST_INFER, lambda: gzip.compress(b" ") * 65, 400, "more than 64", GZIP),
    "health call": Oversized("/v2/health/live", partial(bytes, 2**16 + 1), 413, "is 65536", method="GET"),
    "repository call": Oversized("/v2/repository/index", partial(bytes, 2**18 + 1), 400, "is 262144"),
    "metadata call": Oversized(
        f"{PREDICTION}/GetModelMetadata", lambda: b"\x12\0" * MIB, EXHAUSTED, "this call is 262144"),
    "header": Oversized(REST_INFER, bytes, 431, "", {"padding": "a" * 2**15}),
    "header count": Oversized(REST_INFER, bytes, 431, "", {f"h{number}": "a" for number in range(101)}),
    "path": Oversized("/" + "a" * 2**14, bytes, 414, ""),

    "rank": Oversized(INFER, partial(_raw, "echo", "FP32", [1] * 33), INVALID, "the limit is 32"),
    "elements": Oversized(INFER, partial(_raw, "echo", "FP32", [2**31]), INVALID, "is 2147483647 elements"),
    "empty tensor": Oversized(INFER, partial(_raw, "echo", "FP32", [0, 2**23 + 1]), INVALID, "to 8388608"),
    "raw strings": Oversized(INFER, partial(_raw, "strings", "BYTES", [2**22 + 1]), EXHAUSTED, "is 4194304"),
    "typed contents": Oversized(INFER, partial(_typed, 64 * MIB), EXHAUSTED, "the limit is 67108864"),
    "fields": Oversized(INFER, lambda: b"\x2a\0" * 8 * MIB, INVALID, "more than 65536 fields"),
    "Predict inputs": Oversized(
        f"{PREDICTION}/Predict", lambda: b"\x12\0" * 8 * MIB, INVALID, "more than 65536 fields"),
    "padded numbers": Oversized(
        f"{PREDICTION}/Predict", partial(_predict, 1, 2**31 - 1, float_val=[1]), EXHAUSTED, "padded"),
    "padded strings": Oversized(
        f"{PREDICTION}/Predict", partial(_predict, 7, 4096, string_val=[bytes(MIB)]), EXHAUSTED, "padded"),
    "examples": Oversized(f"{PREDICTION}/Regress", partial(_examples, 2**22 + 1), EXHAUSTED, "is 4194304"),
    "repeated context": Oversized(
        "/v1/models/strings:regress", _json({"context": {"a": "a" * MIB}, "examples": [{}] * 4096}),
        413, "repeated for each example"),

    "JSON depth": Oversized(REST_INFER, lambda: b'{"a":' * 1000 + b"0" + b"}" * 1000, 400, "than 100 deep"),
    "data depth": Oversized(REST_INFER, _data("FP32", b"[" * 33 + b"0" + b"]" * 33, 1), 400, "than 32 deep"),
    "malformed JSON": Oversized(REST_INFER, lambda: b"x" * (64 * MIB + 1), 413, _SLOW),
    "JSON text": Oversized(REST_INFER, _data("BYTES", b'["%b"]' % (b"a" * MIB), 64), 413, _SLOW),
    "JSON after an object": Oversized(REST_INFER, _data("FP32", b"0      ", 9 * MIB, b"{},"), 413, _SLOW),
    "JSON rows, together": Oversized(
        "/v1/models/flags:predict", _listed(b'{"instances":[%b]}', b'{"x":%b}' % _ROW, 17_000), 413, _SLOW),
    # More than simdjson can count, which once corrupted the heap.
    "JSON strings": Oversized(REST_INFER, _data("BYTES", b'""', 2**24 + 2**18), 413, "the limit is 4194304"),
    "JSON list": Oversized(
        "/v1/models/echo:predict", _listed(b'{"inputs":[%b]}', b"0", 2**24), 413, "16777215 values or more"),
    "generate_stream rows": Oversized(
        "/v2/models/echo/generate_stream", _listed(b'{"x":[[%b]]}', b"[0]", 2**22 + 1), 413, "4194304 lists"),

    "pixels": Oversized(INFER, partial(_pictures, 8193, 1), EXHAUSTED, "the limit is 67108864"),
    "pictures": Oversized(INFER, partial(_pictures, 1, 4097), EXHAUSTED, "the limit is 4096"),
    "pixels, together": Oversized(INFER, partial(_pictures, 4096, 65), EXHAUSTED, "limit is 1073741824"),
    "resized pictures": Oversized(INFER, partial(_pictures, 1, 1024), EXHAUSTED, "is 1073741824 bytes"),
    "rows of text": Oversized(INFER, partial(text_rows, MIB, 4096), EXHAUSTED, "is 1073741824 bytes"),
    "shards": Oversized(
        INFER, partial(_raw, "split", "FP32", [10_001, 1, 2], bytes(80_008), "v"), INVALID, "limit is 10000"),

    "graph JSON": Oversized("/v3/graph", partial(bytes, 64 * MIB + 1), 413, "the limit is 67108864", JSON),
    "form fields": Oversized("/v3/graph", lambda: _FIELD * 1001 + b"--b--\r\n", 413, "1000 fields", _FORM),
    "OpenAI body": Oversized("/v1/completions", partial(bytes, 32 * MIB + 1), 413, "route is 33554432"),
    "messages": Oversized(
        "/v1/chat/completions", _json(_CHAT | {"messages": _CHAT["messages"] * 10_001}), 400, "<= 10000"),
    "tools": Oversized("/v1/chat/completions", _json(_CHAT | {"tools": [{}] * 513}), 400, "<= 512"),
    "stop strings": Oversized("/v1/chat/completions", _json(_CHAT | {"stop": ["a"] * 17}), 400, "<= 16"),
    "texts to embed": Oversized("/v1/embeddings", _json({"model": "m", "input": ["a"] * 2049}), 400, "2048"),
    "texts to tokenize": Oversized("/v1/tokenize", _json({"model": "m", "text": ["a"] * 2049}), 400, "2048"),
    "documents": Oversized(
        "/v1/rerank", _json({"model": "m", "query": "a", "documents": ["a"] * 100_001}), 400, "<= 100000"),
}
# fmt: on
