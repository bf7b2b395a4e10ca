"""The REST API, over plain HTTP."""

import gzip
import json
import math

import numpy as np
import pytest

from tests.support import models
from tests.support.tfserving import tfserving


def send(api, signature, text, model="echo"):
    return api.http.post(
        f"/v1/models/{model}:predict", content=f'{{"signature_name": "{signature}", {text}}}'
    )


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("plus", {"instances": [1, 2]}, {"predictions": [3, 4]}),
        ("plus/versions/0", {"instances": [{"x": 1}, {"x": 2}]}, {"predictions": [1, 2]}),
        ("plus/labels/old", {"inputs": [1, 2], "unknown": 1}, {"outputs": [2, 3]}),
        ("plus", {"inputs": {"x": 1, "extra": None}}, {"outputs": 3}),
        ("add", {"instances": [[1, 2], [3, 4]]}, {"predictions": [[2, 3], [4, 5]]}),
        ("module", {"inputs": {"x": [1], "offset": [2]}}, {"outputs": {"y": [5], "negated": [-1]}}),
        ("module", {"instances": [1]}, {"predictions": [{"y": 13, "negated": -1}]}),
    ],
)
def test_rows_and_columns_are_answered_in_kind(api, path, body, expected):
    assert api.post(f"{path}:predict", **body) == expected


def test_bytes_travel_as_base64(api):
    instances = [{"a": [1, 2], "b": {"b64": "/wA="}}, {"a": [3, 4], "b": "é"}]
    assert api.post("echo:predict", signature_name="pair", instances=instances)["predictions"] == [
        {"p": [1, 2], "q_bytes": {"b64": "/wA="}},
        {"p": [3, 4], "q_bytes": {"b64": "w6k="}},
    ]
    reply = api.post("echo:predict", signature_name="string", inputs=[{"b64": "w6k"}, {"b64": "_wA="}])
    assert reply == {"outputs": ["é", {"b64": "/wA="}]}


@pytest.mark.parametrize(
    ("signature", "text"),
    [
        ("float32", "[NaN,Infinity,-Infinity,0.1,3.0]"),
        ("int64", "[-9223372036854775808,9007199254740993]"),
        ("uint64", "[18446744073709551615]"),
        ("bool", "[[true],[false]]"),
        ("float16", "[0.5]"),
        ("float32", "[[],[]]"),
        ("string", '"one"'),
    ],
)
def test_values_come_back_exactly(api, signature, text):
    assert send(api, signature, f'"inputs": {text}').text == f'{{"outputs":{text}}}'


@pytest.mark.parametrize("form", ["inputs", "instances", "named rows"])
def test_large_tensors_of_any_floats_round_trip(api, form):
    x = np.random.default_rng(0).integers(0, 2**32, (2, 100, 100, 3), np.uint32).view(np.float32)
    x[~np.isfinite(x)] = 0
    body = {"instances": [{"x": row} for row in x.tolist()]} if form == "named rows" else {form: x.tolist()}
    [y] = api.post("echo:predict", signature_name="float32", **body).values()
    np.testing.assert_array_equal(np.array(y, np.float32), x, strict=True)


@pytest.mark.parametrize(
    ("signature", "text", "status", "cause"),
    [
        ("float32", '"inputs": [1], "instances": [1]', 400, "exactly one"),
        ("float32", '"other": 1', 400, "exactly one"),
        ("float32", '"instances": []', 400, "not empty"),
        ("float32", '"instances": [[1], [1, 2]]', 400, "ragged"),
        ("float32", '"instances": [1, [2]]', 400, "ragged"),
        ("float32", '"instances": [1, null]', 400, "null"),
        ("float32", '"instances": [{"x": 1}, {"z": 1}]', 400, "instance 1"),
        ("float32", '"instances": [{"x": 1, "z": 1}]', 400, "no input 'z'"),
        ("float32", '"inputs": {"z": 1}', 400, "'x' is missing"),
        ("float32", '"inputs": [1', 400, "not valid JSON"),
        ("int32", '"inputs": ["1"]', 400, "not a valid INT32"),
        ("int32", '"inputs": [1.5]', 400, "1.5"),
        ("int8", '"inputs": [300]', 400, "does not fit"),
        ("bool", '"inputs": [1]', 400, "BOOL"),
        ("string", '"inputs": [1]', 400, "expected a string"),
        ("string", '"inputs": [{"b64": "*"}]', 400, "cannot be decoded"),
        ("complex64", '"inputs": [1]', 501, "only over gRPC"),
        ("pair", '"inputs": [1]', 400, "must be named"),
        ("nope", '"inputs": [1]', 400, 'Serving signature name: "nope" not found in signature def'),
    ],
)
def test_a_bad_body_is_told_its_fault(api, signature, text, status, cause):
    response = send(api, signature, text)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_rows_need_outputs_with_rows(api):
    assert "first dimension" in send(api, "total", '"instances": [1, 2]', "plus").json()["error"]
    assert send(api, "total", '"inputs": [1, 2]', "plus").json() == {"outputs": 3}


def test_a_body_may_be_compressed_and_have_bytes_after_it(api):
    body = gzip.compress('{"note": "é", "inputs": [1]}\0 and more'.encode())
    response = api.http.post("/v1/models/plus:predict", content=body, headers={"Content-Encoding": "gzip"})
    assert response.json() == {"outputs": [3]}


def test_the_spelling_of_a_feature_chooses_its_kind(api):
    examples = [{"x": 1.0, "s": {"b64": "Y2F0"}}, {"x": [math.inf], "s": "dog", "n": True}]
    body = json.dumps({"signature_name": "classify", "examples": examples})
    assert api.http.post("/v1/models/estimator:classify", content=body).json() == {
        "results": [[["cat", 3], ["other", -3]], [["dog", math.inf], ["other", -math.inf]]]
    }
    body = {"signature_name": "regress", "context": {"n": 10}, "examples": [{"x": 1.0}, {"x": 2.0}]}
    assert api.post("estimator:regress", **body) == {"results": [13, 15]}


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ([{"x": 1}], "Key: x"),
        ([{"x": [1, 2.5]}], "one kind"),
        ([], "no examples"),
        ([1], "object"),
        (1, "list"),
    ],
)
def test_bad_examples_are_told_their_fault(api, examples, cause):
    body = {"signature_name": "regress", "examples": examples}
    response = api.http.post("/v1/models/estimator:regress", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_status_and_metadata_keep_their_spelling(api):
    status = {"version": "7", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert api.http.get("/v1/models/estimator").json() == {"model_version_status": [status]}
    shape = {"dim": [{"size": "-1", "name": ""}] * 2, "unknown_rank": False}
    signature = {
        "inputs": {"x": {"name": "x", "dtype": "DT_FLOAT", "tensor_shape": shape}},
        "outputs": {"y": {"name": "y", "dtype": "DT_FLOAT", "tensor_shape": shape}},
        "method_name": "tensorflow/serving/predict",
        "defaults": {},
    }
    assert api.http.get("/v1/models/add/versions/1/metadata").json() == {
        "model_spec": {"name": "add", "signature_name": "", "version": "1"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "nope", 404),
        ("GET", "plus/versions/9/metadata", 404),
        ("GET", "plus/versions/old", 400),
        ("GET", "plus/labels/new/metadata", 400),
        ("GET", "plus:predict", 405),
        ("POST", "nope:predict", 404),
    ],
)
def test_a_wrong_path_gets_a_json_error(api, method, path, status):
    response = api.http.request(method, f"/v1/models/{path}")
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_the_rest_timeout_ends_a_long_run(tmp_path):
    models.write(tmp_path / "1/model.onnx", models.slow())
    with tfserving(f"--model_base_path={tmp_path}", "--rest_api_timeout_in_ms=100") as server:
        body = {"inputs": {"x": [1], "steps": 2**60}}
        # The client gives up before the default of 30 s would end it.
        assert server.http.post("/v1/models/default:predict", json=body, timeout=25).status_code == 504
