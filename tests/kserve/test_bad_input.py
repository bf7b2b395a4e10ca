"""A client's mistake gets its 4xx or gRPC code, with a message that names it, and harms nobody."""

import gzip
import json
import struct

import grpc
import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from tensorgate.core.tensors import DTYPES
from tests.support import models
from tests.support.frames import grpc_status
from tests.support.server import infer, serve

LIMIT = 1_000_000
INFER = "/inference.GRPCInferenceService/ModelInfer"
LOOK_UP = models.onnx_model(
    [helper.make_node("Gather", ["table", "x"], ["y"])],
    {"x": (TensorProto.INT64, ["n"])},
    {"y": (models.FLOAT, ["n"])},
    {"table": np.zeros(4, np.float32)},
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for datatype, dtype in DTYPES.items():
        models.write(root / f"{datatype}.onnx", models.identity(helper.np_dtype_to_tensor_dtype(dtype)))
    models.write(root / "add.onnx", models.add(shape=("rows", 2)))
    models.write(root / "look_up.onnx", LOOK_UP)
    with serve(root, "--max-request-bytes", LIMIT) as running:
        yield running
        with running.client() as client:
            assert infer(client, "add", {"x": np.ones((1, 2), "f4")}).as_numpy("y").tolist() == [[2, 2]]
        assert "Traceback" not in running.output


@pytest.fixture(params=["address", "grpc_address"])
def channel(request, server):
    with grpc.insecure_channel(getattr(server, request.param)) as opened:
        yield opened


def tensor(**changes):
    return {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]} | changes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": [tensor(name="z")]}, "no input 'z'; expected ['x']"),
        ({"inputs": []}, "input 'x' is missing"),
        ({"inputs": [tensor(), tensor()]}, "given twice"),
        ({"inputs": [tensor(datatype="FP64")]}, "has type FP64; expected FP32"),
        ({"inputs": [tensor(datatype="float")]}, "datatype 'float'; expected one of BOOL"),
        ({"inputs": [tensor(shape=[2, 1])]}, "has shape [2, 1]; expected [-1, 2]"),
        ({"inputs": [tensor(shape=[2])]}, "has shape [2]; expected [-1, 2]"),
        ({"inputs": [tensor(shape=[2, 2])]}, "has 2 values; expected 4"),
        ({"inputs": [tensor(shape=[-1, -2])]}, "dimensions must be 0 or more"),
        ({"inputs": [tensor(shape=[2**62, 4])]}, "the limit is 2147483647 elements"),
        ({"inputs": [tensor(shape=[0, 2**62], data=[])]}, "the limit is 2147483647 elements"),
        ({"inputs": [tensor(shape=[1] * 40)]}, "40 dimensions"),
        ({"inputs": [tensor(shape="1,2")]}, "$.inputs[0].shape"),
        ({"inputs": [tensor(data=["1", 2])]}, "holds '1', which is not a valid FP32"),
        ({"inputs": [tensor(data=[True, 2])]}, "holds True"),
        ({"inputs": [tensor(data=1)]}, "expected an array"),
        ({"inputs": [tensor(data=None)]}, "has no data"),
        ({"inputs": [tensor(parameters={"binary_data_size": 8})]}, "send one"),
        ({"inputs": [tensor()], "outputs": [{"name": "z"}]}, "no output 'z'; expected one of ['y']"),
        ({"inputs": [tensor()], "outputs": [{"name": "y"}] * 2}, "asked for twice"),
        ({"inputs": [tensor()], "id": 5}, "$.id"),
        ({"inputs": [tensor()], "id": "\ud800"}, "Unicode"),
        ({"inputs": [tensor()], "parameters": {"priority": -1}}, "'priority' is -1"),
        ({"inputs": [tensor()], "parameters": {"timeout": "soon"}}, "'timeout' is 'soon'"),
        ({"inputs": [tensor()], "parameters": {"sequence_id": 4}}, "not stateful"),
        ({"inputs": [tensor(shape=[50_000_000, 0], data=[])]}, "other dimensions of an empty tensor"),
        ({"inputs": [tensor(data={"a": json.loads("[" * 500 + "]" * 500)})]}, "expected an array"),
        pytest.param(b'{"a":' * 60 + b"0" + b',"a":0}' * 60 + b" " * 5000, "`inputs`", id="repeated keys"),
        pytest.param(b'{"a\\u0000b":1}' + b" " * 5000, "`inputs`", id="zero in a key"),
        ([1], "Expected `object`"),
        (b'{"inputs": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        pytest.param(b"[" * 200_000, "nested", id="deep"),
        pytest.param(b'{"a":' * 900 + b"1" + b"}" * 900, "nested", id="deep objects"),
    ],
)
def test_a_bad_json_request_is_a_400(server, body, message):
    reply = server.http.post(
        "/v2/models/add/infer", content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    assert message in reply.json()["error"]


@pytest.mark.parametrize("padding", [0, 3000])
@pytest.mark.parametrize(
    ("datatype", "text"),
    [
        ("INT8", "128"),
        ("UINT8", "-1"),
        ("UINT16", "65536"),
        ("INT32", "1.5"),
        ("INT32", "null"),
        ("INT64", "9223372036854775808"),
        ("INT64", "-9223372036854775809"),
        ("INT64", "9007199254740993.0"),
        ("UINT64", "18446744073709551616"),
        ("UINT64", "-1"),
        ("FP16", "70000"),
        ("BF16", "1e39"),
        ("FP32", "1e39"),
        ("FP64", "1e999"),
        ("BOOL", "1"),
        ("BYTES", "1"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(server, datatype, text, padding):
    data = f'"shape":[{padding + 1}],"data":[{"0," * padding}{text}]'
    body = f'{{"inputs":[{{"name":"x","datatype":"{datatype}",{data}}}]}}'
    reply = server.http.post(f"/v2/models/{datatype}/infer", content=body)
    assert reply.status_code == 400
    assert "holds" in reply.text or "too large" in reply.text


@pytest.mark.parametrize(
    ("size", "tail", "length", "message"),
    [
        (8, b"1234", None, "needs 8 bytes of binary data; 4 are left"),
        (4, b"1234", None, "has 4 bytes; expected 8"),
        (-8, b"12345678", None, "'binary_data_size' is -8"),
        (8, b"12345678", "9999", "expected a number up to"),
        (8, b"12345678", "-1", "expected a number up to"),
    ],
)
def test_a_broken_binary_extension_is_a_400(server, size, tail, length, message):
    head = json.dumps({"inputs": [tensor(data=None, parameters={"binary_data_size": size})]}).encode()
    headers = {"Inference-Header-Content-Length": length or str(len(head))}
    reply = server.http.post("/v2/models/add/infer", content=head + tail, headers=headers)
    assert reply.status_code == 400
    assert message in reply.text


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nowhere", 404),
        ("GET", "/v2/models/absent", 404),
        ("GET", "/v2/models/..%2Fadd", 404),
        ("GET", "/v2/models/%ff/ready", 404),
        ("GET", "/v2/models/add/versions/2", 404),
        ("GET", "/v2/models/add/versions/two", 400),
        ("GET", "/v2/models/add/infer", 405),
        ("DELETE", "/v2/models/add", 405),
        ("POST", "/v2/repository/models/absent/load", 404),
    ],
)
def test_a_wrong_path_or_method_has_its_status(server, method, path, status):
    reply = server.http.request(method, path)
    assert reply.status_code == status
    assert reply.json()["error"]


@pytest.mark.parametrize(
    ("content", "encoding", "status"),
    [
        (lambda: b" " * (LIMIT + 1), "identity", 413),
        (lambda: iter([b" " * LIMIT, b" "]), "identity", 413),
        (lambda: gzip.compress(b" " * 100 * LIMIT), "gzip", 413),
        (lambda: gzip.compress(b"{}")[:-5], "gzip", 400),
        (lambda: b"{}", "deflate", 400),
        (lambda: b"{}", "br", 400),
    ],
)
def test_an_oversized_or_badly_compressed_body_is_refused(server, content, encoding, status):
    reply = server.http.post(
        "/v2/models/add/infer", content=content(), headers={"content-encoding": encoding}
    )
    assert reply.status_code == status


@pytest.mark.parametrize("padding", [0, 5000])
def test_the_last_of_a_repeated_key_counts_whatever_the_size(server, padding):
    body = '{"inputs":[{"name":"x","datatype":"FP32","shape":[1],"data":[1],"data":[2]}]}' + " " * padding
    assert server.http.post("/v2/models/FP32/infer", content=body).json()["outputs"][0]["data"] == [2]


def test_a_call_that_needs_no_key_may_send_only_a_little(server):
    assert server.http.request("GET", "/v2/health/live", content=bytes(LIMIT // 2)).status_code == 413
    live = "/inference.GRPCInferenceService/ServerLive"
    assert grpc_status(server.address, live, struct.pack(">BI", 0, LIMIT // 2)) == 8


@pytest.mark.parametrize("kind", ["application/grpc", "application/grpc-web"])
def test_grpc_over_http_1_is_a_clients_mistake(server, kind):
    assert 400 <= server.http.post(INFER, content=bytes(5), headers={"content-type": kind}).status_code < 500


def test_values_that_the_model_cannot_take_are_the_clients_mistake(server):
    body = {"inputs": [tensor(datatype="INT64", shape=[1], data=[9])]}
    reply = server.http.post("/v2/models/look_up/infer", json=body)
    assert reply.status_code == 400
    assert "idx=9" in reply.text


def request(model="add", raw=(bytes(8),), version="", **changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [1, 2]} | changes
    return pb.ModelInferRequest(
        model_name=model, model_version=version, inputs=[fields], raw_input_contents=raw
    )


@pytest.mark.parametrize(
    ("bad", "code", "message"),
    [
        (request("absent"), "NOT_FOUND", "no model named 'absent'"),
        (request("é\n" * 50_000), "NOT_FOUND", "no model named 'é\\né"),
        (request(version="2"), "NOT_FOUND", "no version 2; it serves [1]"),
        (request(version="-1"), "NOT_FOUND", "no version -1"),
        (request(version="1.0"), "INVALID_ARGUMENT", "not a 64-bit integer"),
        (request(version="9" * 19), "INVALID_ARGUMENT", "not a 64-bit integer"),
        (request(raw=[bytes(7)]), "INVALID_ARGUMENT", "has 7 bytes; expected 8 for FP32 [1, 2]"),
        (request(raw=[bytes(8)] * 2), "INVALID_ARGUMENT", "2 raw_input_contents; expected 1"),
        (request(raw=[]), "INVALID_ARGUMENT", "has 0 values; expected 2"),
        (request(shape=[-1, -2]), "INVALID_ARGUMENT", "0 or more"),
        (request(shape=[2**32, 2**32], raw=[b""]), "INVALID_ARGUMENT", "elements"),
        (request(contents={"fp32_contents": [1, 2]}), "INVALID_ARGUMENT", "must not be specified"),
        (request(raw=[], contents={"int_contents": [1, 2]}), "INVALID_ARGUMENT", "expected fp32_contents"),
        (request("FP16", [], datatype="FP16"), "INVALID_ARGUMENT", "must be sent raw"),
        (
            request("INT8", [], datatype="INT8", contents={"int_contents": [1, 200]}),
            "INVALID_ARGUMENT",
            "200",
        ),
        (request("BYTES", [b"\0\0\0\0\xff\0\0\0a"], datatype="BYTES"), "INVALID_ARGUMENT", "2 strings"),
        (request("BYTES", [bytes(12)], datatype="BYTES"), "INVALID_ARGUMENT", "2 strings"),
        (request("BYTES", [b"\0\0\0\0\1\0\0\0\xff"], datatype="BYTES"), "INVALID_ARGUMENT", "UTF-8"),
        (request(raw=[bytes(LIMIT)]), "RESOURCE_EXHAUSTED", str(LIMIT)),
    ],
)
def test_a_bad_grpc_request_has_its_code(channel, bad, code, message):
    with pytest.raises(grpc.RpcError) as raised:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(bad)
    assert raised.value.code().name == code
    assert message in raised.value.details()


@pytest.mark.parametrize(
    ("path", "message", "compression", "code"),
    [
        (INFER, b"\xff\xff", None, "INVALID_ARGUMENT"),
        pytest.param(INFER, b"\x3a\xff\xff\x7f" + bytes(20_000), None, "INVALID_ARGUMENT", id="cut short"),
        pytest.param(INFER, bytes(20 * LIMIT), grpc.Compression.Gzip, "RESOURCE_EXHAUSTED", id="expands"),
        ("/inference.GRPCInferenceService/Absent", b"", None, "UNIMPLEMENTED"),
    ],
)
def test_a_message_that_is_no_request_has_its_code(channel, path, message, compression, code):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(path)(message, compression=compression)
    assert raised.value.code().name == code


@pytest.mark.parametrize(
    "body", [b"", b"\0\0", b"\0\0\0\0\x09abc", b"\7\0\0\0\0", bytes(10), struct.pack(">BI", 0, 2**32 - 1)]
)
def test_broken_grpc_framing_ends_only_that_call(server, body):
    assert grpc_status(server.address, INFER, body) == (8 if body.endswith(b"\xff") else 3)
