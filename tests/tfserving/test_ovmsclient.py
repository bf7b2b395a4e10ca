"""`tensorgate ovms`, through ovmsclient."""

import io

import numpy as np
import openvino as ov
import ovmsclient
import pytest
from ovmsclient.tfs_compat.base.errors import InvalidInputError, ModelNotFoundError
from PIL import Image
from tensorflow.core.framework.tensor_pb2 import TensorProto

from tests.support import ir_models as ir
from tests.support.ovms import ovms, write_config
from tests.support.tfserving import connected, fails, predict_request

START, END = np.uint32([1]), np.uint32([2])


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ovms")
    served = {
        "add": (ir.add((-1, 2)), {"model_version_policy": {"all": {}}}),
        "two": (ir.two_ways(), {}),
        "half": (ir.identity(ov.Type.f16, [2]), {}),
        "picture": (ir.identity(ov.Type.u8, (-1, 2, 2, 3)), {"layout": "NHWC"}),
        "strings": (ir.identity(ov.Type.string, [-1]), {}),
        "horner": (ir.horner(), {"stateful": True}),
    }
    for name, (graph, _) in served.items():
        ir.save(folder / name / "1", graph)
    ir.save(folder / "add/2", ir.add((-1, 2), 2))
    entries = [{"name": name, "base_path": name, **settings} for name, (_, settings) in served.items()]
    entries.append({**entries[0], "name": "labelled", "version_labels": {"stable": 1}})
    with connected(ovms("--config_path", write_config(folder / "config.json", *entries))) as connection:
        yield connection


@pytest.fixture(params=["grpc", "http"])
def client(request, api):
    if request.param == "grpc":
        return ovmsclient.make_grpc_client(api.server.grpc_address)
    return ovmsclient.make_http_client(api.server.address)


def test_predict_takes_version_zero_for_the_latest(client):
    x = np.float32([[1, 2]])
    assert client.predict({"x": x}, "add").tolist() == [[3, 4]]
    assert client.predict({"x": x}, "add", 1).tolist() == [[2, 3]]
    outputs = client.predict({"a": x, "b": np.float32([[1, 2, 3]])}, "two")
    assert {key: y.tolist() for key, y in outputs.items()} == {"twice": [[2, 4]], "negated": [[-1, -2, -3]]}
    assert client.predict({"x": np.float16([1.5, 2])}, "half").tolist() == [1.5, 2]


def test_metadata_and_status(client):
    tensor = {"dtype": "DT_FLOAT", "shape": [-1, 2]}
    assert client.get_model_metadata("add") == {
        "model_version": 2,
        "inputs": {"x": tensor},
        "outputs": {"y": tensor},
    }
    healthy = {"state": "AVAILABLE", "error_code": 0, "error_message": "OK"}
    assert list(client.get_model_status("add").items()) == [(1, healthy), (2, healthy)]
    assert client.get_model_status("add", 2) == {2: healthy}


def test_errors_become_the_clients_exceptions(client):
    x = {"x": np.float32([[1, 2]])}
    with pytest.raises(ModelNotFoundError, match="Model with requested name is not found"):
        client.predict(x, "nope")
    with pytest.raises(ModelNotFoundError, match="Model with requested version is not found"):
        client.get_model_status("add", 3)
    with pytest.raises(InvalidInputError, match="shape"):
        client.predict({"x": np.float32([1])}, "add")
    with pytest.raises(InvalidInputError, match="'z'"):
        client.predict(x | {"z": x["x"]}, "add")


def test_image_files_and_text_travel_as_strings(client):
    file = io.BytesIO()
    Image.new("RGB", (2, 2), (10, 20, 30)).save(file, "PNG")
    assert client.predict({"x": [file.getvalue()] * 2}, "picture").tolist() == [[[[30, 20, 10]] * 2] * 2] * 2
    assert client.predict({"x": ["a", "bc"]}, "strings").astype(str).tolist() == ["a", "bc"]


def test_sequences_keep_their_own_state(client):
    def step(x, **more):
        outputs = client.predict({"x": np.float32([x]), **more}, "horner")
        return outputs["y"].item(), outputs["sequence_id"].astype(np.uint64)

    _, first = step(1, sequence_control_input=START)
    _, second = step(5, sequence_id=np.uint64([2**64 - 1]), sequence_control_input=START)
    assert (first.item() > 0, second.item()) == (True, 2**64 - 1)
    assert step(1, sequence_id=first) == (3, first)
    assert step(1, sequence_id=second, sequence_control_input=END) == (11, second)
    with pytest.raises(ModelNotFoundError):
        step(1, sequence_id=second)
    for wrong in ({}, {"sequence_id": first, "sequence_control_input": np.uint32([3])}):
        with pytest.raises(InvalidInputError, match="sequence_control_input"):
            step(1, **wrong)


def test_a_sequence_may_be_sent_in_rows(api):
    instance = {"x": 4, "sequence_id": [77], "sequence_control_input": [1]}
    assert api.post("horner:predict", instances=[instance]) == {"predictions": [{"y": 4, "sequence_id": 77}]}
    with fails("ALREADY_EXISTS"):
        api.predict("horner", {"x": [1.0], "sequence_id": np.uint64([77]), "sequence_control_input": START})
    with fails("INVALID_ARGUMENT", "expected UINT64 [1]"):
        api.predict("horner", {"x": [1.0], "sequence_id": np.int64([77])})


def test_a_model_that_has_labels_obeys_them(api):
    def post(label):
        return api.server.http.post(f"/v1/models/labelled/labels/{label}:predict", json={"inputs": [[1, 2]]})

    assert post("stable").json() == {"outputs": [[2, 3]]}
    assert post("absent").status_code == 400


def test_replies_and_leniency_follow_ovms(api):
    request = predict_request("add", {"x": [[1.0, 2.0]]}, "any", "label", output_filter=["nope"])
    reply = api.prediction.Predict(request)
    assert reply.outputs["y"].tensor_content == np.float32([3, 4]).tobytes()
    assert not reply.HasField("model_spec")
    short = TensorProto(dtype="DT_FLOAT", tensor_shape={"dim": [{"size": 1}, {"size": 2}]}, float_val=[1])
    with fails("INVALID_ARGUMENT", "has 1 values"):
        api.predict("add", {"x": short})
    api.reload("model_config_list {}")
    assert api.states("add") == {1: "AVAILABLE", 2: "AVAILABLE"}
