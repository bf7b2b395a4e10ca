"""Each field and parameter that KServe or Triton publishes is obeyed or refused."""

import base64
import json

import grpc
import numpy as np
import pytest
from onnx import TensorProto
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support import graphs, models
from tests.support.server import serve

X = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 3, 2]}
BEST = [{"name": "y", "parameters": {"classification": 1}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    models.write(folder / "add/1/model.onnx", models.add())
    models.write(folder / "fixed/1/model.onnx", models.identity(models.FLOAT, [1, 3, 1, 1]))
    models.write(folder / "cube/1/model.onnx", models.add(shape=["a", "b", "c"]))
    models.write(folder / "text/1/model.onnx", models.identity(TensorProto.STRING))
    graphs.python_graph(
        folder / "graph", 'return [Tensor(name, inputs[0]) for name in "yz"]', outputs=("y", "z")
    )
    with serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def post(server, model="add", route="infer", inputs=(X,), **fields):
    return server.http.post(f"/v2/models/{model}/{route}", json={"inputs": inputs, **fields})


def events(reply):
    return [json.loads(line.removeprefix("data:")) for line in reply.text.splitlines() if line]


def test_an_output_with_no_free_first_dimension_is_ranked_whole(server):
    [output] = post(server, "fixed", inputs=[{**X, "shape": [1, 3, 1, 1]}], outputs=BEST).json()["outputs"]
    assert (output["shape"], output["data"]) == ([1], ["3.000000:1"])


@pytest.mark.parametrize(("model", "best"), [("add", "4.000000:1"), ("graph", "3.000000:1")])
def test_events_hold_only_the_outputs_asked_for_and_can_be_classes(server, model, best):
    [event] = events(post(server, model, "infer_stream", outputs=BEST))
    assert [output["data"] for output in event["outputs"]] == [[best]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"parameters": {"classification": 1}}, "'classification' means nothing on the request"),
        ({"parameters": {"triton_new": 1}}, "'triton_new' means nothing"),
        ({"inputs": [{**X, "parameters": {"classification": 1}}]}, "means nothing on an input"),
        ({"inputs": [{**X, "parameters": {"shared_memory_offset": 4}}]}, "needs 'shared_memory_region'"),
        ({"inputs": [{**X, "parameters": {"content_type": "base64"}}]}, "base64 is for BYTES"),
        ({"outputs": [{"name": "y", "parameters": {"priority": 1}}]}, "means nothing on an output"),
        (
            {"outputs": [{"name": "y", "parameters": {"shared_memory_byte_size": 12}}]},
            "needs 'shared_memory_region'",
        ),
        ({"route": "infer_stream", "parameters": {"binary_data_output": True}}, "no binary data"),
        (
            {"route": "infer_stream", "outputs": [{"name": "y", "parameters": {"binary_data": True}}]},
            "no binary data",
        ),
        ({"model": "graph", "outputs": [{"name": "absent"}]}, "there is no output 'absent'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(server, fields, message):
    reply = post(server, **fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]


def test_a_clients_own_parameters_are_allowed(server):
    own = {"parameters": {"trace_id": "7", "content_type": "np"}}
    assert post(server, inputs=[X | own], outputs=[{"name": "y", **own}], **own).json()["outputs"][0][
        "data"
    ] == [2, 4, 3]


def test_binary_data_that_no_input_takes_is_refused(server):
    head = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2]}]}).encode()
    length = {"Inference-Header-Content-Length": str(len(head))}
    reply = server.http.post("/v2/models/add/infer", content=head + bytes(12), headers=length)
    assert (reply.status_code, reply.json()["error"][:7]) == (400, "4 bytes")


def post_bare(server, model, body):
    headers = {"Inference-Header-Content-Length": "0"}
    return server.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)


@pytest.mark.parametrize(
    ("model", "body", "shape", "answer"),
    [
        ("add", np.float32([1, 2]).tobytes(), [1, 2], np.float32([2, 3]).tobytes()),
        ("fixed", bytes(12), [1, 3, 1, 1], bytes(12)),
        ("text", b"words", [1], b"\5\0\0\0words"),
    ],
)
def test_a_body_with_no_json_is_the_one_input(server, model, body, shape, answer):
    reply = post_bare(server, model, body)
    end = int(reply.headers["Inference-Header-Content-Length"])
    assert (json.loads(reply.content[:end])["outputs"][0]["shape"], reply.content[end:]) == (shape, answer)


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [
        ("fixed", 8, "2 values, which do not fill [1, 3, 1, 1]"),
        ("add", 7, "has 7 bytes"),
        ("cube", 8, "is not known"),
        ("graph", 8, "exactly 1 input"),
    ],
)
def test_such_a_body_must_settle_its_shape(server, model, size, message):
    reply = post_bare(server, model, bytes(size))
    assert (reply.status_code, message in reply.json()["error"]) == (400, True), reply.text


def test_generate_echoes_an_id_and_keeps_the_rows_of_a_model_with_no_triton_config(server):
    reply = server.http.post("/v2/models/add/generate", json={"id": "7", "x": [[1, 2], [3, 4]]})
    assert reply.json() == {"model_name": "add", "model_version": "1", "id": "7", "y": [[2, 3], [4, 5]]}


def test_bytes_travel_in_base64_when_asked(server, stub):
    text, encoding = base64.b64encode("é?>".encode()), {"parameters": {"content_type": "base64"}}
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1]}
    for sent in ({"data": [text.decode()], **encoding}, {"data": [{"b64": text.decode()}]}):
        assert post(server, "text", inputs=[tensor | sent]).json()["outputs"][0]["data"] == ["é?>"]
    reply = post(server, "text", inputs=[tensor | {"data": ["é?>"]}], outputs=[{"name": "y", **encoding}])
    assert reply.json()["outputs"][0]["data"] == [text.decode()]
    for model in ("text", "graph"):
        message = graphs.request(model, x=("BYTES", [1], len(text).to_bytes(4, "little") + text))
        message.inputs[0].parameters["content_type"].string_param = "base64"
        assert stub.ModelInfer(message).raw_output_contents[0][4:].decode() == "é?>"


def test_a_graph_gives_only_the_outputs_asked_for(stub):
    message = graphs.request("graph", x=np.float32([1]))
    message.outputs.add(name="z")
    replies = [stub.ModelInfer(message) for _ in range(2)]
    replies += [each.infer_response for each in stub.ModelStreamInfer(iter([message, message]))]
    assert [[output.name for output in reply.outputs] for reply in replies] == [["z"]] * 4


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"model_version": "2"}, "model_version"),
        ({"outputs": [{"name": "y"}]}, "outputs"),
        ({"parameters": {"scale": {"int64_param": 2}}}, "scale"),
    ],
)
def test_a_later_message_cannot_change_what_the_first_of_a_graphs_stream_chose(stub, change, field):
    first, changed = (graphs.request("graph", x=np.float32([1])) for _ in range(2))
    first.parameters["scale"].int64_param = 1
    changed.MergeFrom(service_pb2.ModelInferRequest(**change))
    errors = [reply.error_message for reply in stub.ModelStreamInfer(iter([first, changed, first]))]
    assert sorted(errors) == [""] * 4 + [
        f"the first message of a stream fixes {field!r}; open another to change it"
    ]


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("RepositoryIndex", {"repository_name": "other"}),
        ("RepositoryModelLoad", {"repository_name": "other", "model_name": "add"}),
        ("RepositoryModelUnload", {"repository_name": "other", "model_name": "add"}),
        ("RepositoryModelUnload", {"model_name": "add", "parameters": {"other": {"bool_param": True}}}),
    ],
)
def test_repository_calls_refuse_what_they_cannot_obey(stub, method, fields):
    with pytest.raises(grpc.RpcError, match="'other'") as refusal:
        getattr(stub, method)(getattr(service_pb2, f"{method}Request")(**fields))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
