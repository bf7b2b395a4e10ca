"""Inference through tritonclient and the kserve SDK, over every transport."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from tensorgate.core.tensors import DTYPES
from tests.support import models
from tests.support.server import infer, serve

X = np.array([[1, 2.5, -3]], np.float32)
TWO = models.onnx_model(
    [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Sub", ["a", "b"], ["difference"])],
    dict.fromkeys("ab", (models.FLOAT, ["n"])),
    dict.fromkeys(("sum", "difference"), (models.FLOAT, ["n"])),
    metadata={"task": "arithmetic"},
)
LIAR = models.onnx_model(
    [helper.make_node("Reshape", ["x", "shape"], ["y"])],
    {"x": (models.FLOAT, ["n"]), "shape": (TensorProto.INT64, [2])},
    {"y": (models.FLOAT, [1, 4])},
)


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([b"", b"plain", "naïve ✓".encode(), b"zero\0inside\0"], object)
    if datatype == "BOOL":
        return np.array([True, False, False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, 0, limits.max - 1, limits.max], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([limits.min, limits.smallest_subnormal, 0.1, limits.max], dtype)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for datatype, dtype in DTYPES.items():
        models.write(root / f"{datatype}.onnx", models.identity(helper.np_dtype_to_tensor_dtype(dtype)))
    models.write(root / "add/3/model.onnx", models.add())
    models.write(root / "two.onnx", TWO)
    models.write(root / "liar.onnx", LIAR)
    with serve(root, f"org/name={root / 'add'}") as running:
        yield running


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tolist() == expected.tolist()


def module_of(client):
    return tritonclient.http if "http" in type(client).__module__ else tritonclient.grpc


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_survives_raw(client, datatype):
    values = extremes(datatype).reshape(2, 2)
    tensor = module_of(client).InferInput("x", [2, 2], datatype).set_data_from_numpy(values)
    assert_same(client.infer(datatype, [tensor]).as_numpy("y").astype(values.dtype), values)


@pytest.mark.parametrize("datatype", DTYPES)
@pytest.mark.parametrize("repeats", [1, 1000])
def test_every_datatype_survives_json(server, datatype, repeats):
    values = np.tile(extremes(datatype), repeats)
    data = [value.decode() for value in values] if datatype == "BYTES" else values.tolist()
    body = {"inputs": [{"name": "x", "datatype": datatype, "shape": [len(data)], "data": data}]}
    [output] = server.http.post(f"/v2/models/{datatype}/infer", json=body).json()["outputs"]
    assert (output["datatype"], output["shape"]) == (datatype, [len(data)])
    found = output["data"] if datatype == "BYTES" else np.array(output["data"], values.dtype).tolist()
    assert found == data


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors_keep_their_shape(client, shape):
    values = np.full(shape, 7, np.int32)
    assert_same(infer(client, "INT32", {"x": values}).as_numpy("y"), values)


def test_large_tensors_of_odd_sizes_arrive_whole(client):
    a, b = np.random.default_rng(0).random((2, 1_500_001), np.float32)
    result = infer(client, "two", {"a": a, "b": b}, request_id="odd")
    assert np.array_equal(result.as_numpy("sum"), a + b)
    assert np.array_equal(result.as_numpy("difference"), a - b)


def test_only_the_wanted_outputs_come_back(client):
    wanted = [module_of(client).InferRequestedOutput("sum")]
    result = infer(client, "two", {"a": X[0], "b": X[0]}, outputs=wanted)
    assert result.as_numpy("difference") is None
    assert_same(result.as_numpy("sum"), 2 * X[0])


def test_json_and_binary_tensors_mix_in_one_request(server):
    http = tritonclient.http
    inputs = [
        http.InferInput("a", [3], "FP32").set_data_from_numpy(X[0], binary_data=False),
        http.InferInput("b", [3], "FP32").set_data_from_numpy(2 * X[0]),
    ]
    outputs = [http.InferRequestedOutput("sum"), http.InferRequestedOutput("difference", binary_data=False)]
    with server.client("http") as client:
        result = client.infer("two", inputs, outputs=outputs)
    assert_same(result.as_numpy("sum"), 3 * X[0])
    assert result.get_output("difference")["data"] == (-X[0]).tolist()


@pytest.mark.parametrize("version", ["", "0", "3"])
def test_the_reply_names_the_version_and_echoes_the_id(client, version):
    reply = infer(client, "add", {"x": X}, model_version=version, request_id="ticket").get_response()
    fields = reply if isinstance(reply, dict) else {key.name: value for key, value in reply.ListFields()}
    assert [fields[key] for key in ("model_name", "model_version", "id")] == ["add", "3", "ticket"]


def test_a_slash_in_a_name_works_escaped_or_not(server, client):
    assert_same(infer(client, "org/name", {"x": X}).as_numpy("y"), X + 1)
    for path in ("org/name", "org%2Fname", "org/name/versions/3", "org/name/"):
        assert server.http.get(f"/v2/models/{path}").json()["name"] == "org/name"


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests_and_replies(client, algorithm):
    values = np.zeros((1, 100_000), np.float32)
    options = {"compression_algorithm": algorithm}
    if module_of(client) is tritonclient.http:
        options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    assert np.array_equal(infer(client, "add", {"x": values}, **options).as_numpy("y"), values + 1)


def test_a_reply_is_compressed_only_if_the_client_takes_that(server):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 999], "data": [0] * 999}]}
    for accepted, expected in {"br, GZIP;q=0.5": "gzip", "gzip;q=0, deflate": "deflate", "br": None}.items():
        reply = server.http.post("/v2/models/add/infer", json=body, headers={"accept-encoding": accepted})
        assert reply.headers.get("content-encoding") == expected
        assert reply.json()["outputs"][0]["data"] == [1] * 999


def test_classification_gives_the_top_scores_of_each_row(client):
    wanted = [module_of(client).InferRequestedOutput("y", class_count=2)]
    result = infer(client, "add", {"x": np.array([[1, 2.5, -3], [0, 0, 9]], np.float32)}, outputs=wanted)
    assert result.as_numpy("y").tolist() == [[b"3.500000:1", b"2.000000:0"], [b"10.000000:2", b"1.000000:0"]]


@pytest.mark.parametrize("repeats", [1, 1000])
def test_non_finite_numbers_are_taken_in_any_spelling_and_sent_as_strings(server, repeats):
    data = ",".join(['NaN,null,"NaN",Infinity,"-Infinity",1'] * repeats)
    body = f'{{"inputs":[{{"name":"x","datatype":"FP32","shape":[{6 * repeats}],"data":[{data}]}}]}}'
    [output] = server.http.post("/v2/models/FP32/infer", content=body).json()["outputs"]
    assert output["data"] == ["NaN", "NaN", "NaN", "Infinity", "-Infinity", 1] * repeats


def test_an_output_is_sent_with_its_real_shape_whatever_the_model_declares(client):
    result = infer(client, "liar", {"x": np.zeros(4, np.float32), "shape": np.array([2, 2])})
    assert result.as_numpy("y").shape == (2, 2)


@pytest.mark.system
def test_the_kserve_sdk_works(server):
    script = Path(__file__).with_name("kserve_sdk_client.py")
    done = subprocess.run([sys.executable, script, server.address], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[True, True, True, [[2, 3.5, -2]]]] * 4


def test_metadata_shows_the_signature_and_the_models_own_information(server):
    assert server.http.get("/v2/models/two").json() == {
        "name": "two",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": name, "datatype": "FP32", "shape": [-1]} for name in "ab"],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1]} for name in ("difference", "sum")],
        "rt_info": {"model_info": {"task": "arithmetic"}},
    }


def test_health_metadata_config_and_index_answer_tritonclient(client):
    options = {} if module_of(client) is tritonclient.http else {"as_json": True}
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("add", "3")) == (
        True,
    ) * 3
    assert "binary_tensor_data" in client.get_server_metadata(**options)["extensions"]
    assert client.get_model_metadata("add", **options)["versions"] == ["3"]
    config = client.get_model_config("BYTES", **options)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_STRING"
    index = client.get_model_repository_index(**options)
    rows = index["models"] if options else index
    assert [(row["version"], row["state"]) for row in rows if row["name"] == "add"] == [("3", "READY")]


def test_statistics_and_metrics_count_successes_failures_and_rows(tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    name = 'quote"and\\slash'
    with serve(models.write(tmp_path / f"{name}.onnx", models.add())) as server, server.client() as client:
        for _ in range(3):
            infer(client, name, {"x": np.ones((2, 3), np.float32)})
        with pytest.raises(InferenceServerException):
            infer(client, name, {"x": X[0]})
        [stats] = client.get_inference_statistics(name).model_stats
        page = server.http.get("/metrics").text
    assert (stats.inference_stats.success.count, stats.inference_stats.fail.count) == (3, 1)
    assert (stats.inference_count, stats.execution_count) == (6, 3)
    samples = {
        (sample.name, sample.labels.get("code")): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.labels.get("model") == name
    }
    assert samples["tensorgate_requests_total", "OK"] == 3
    assert samples["tensorgate_requests_total", "INVALID_ARGUMENT"] == 1
    assert samples["tensorgate_batch_rows_sum", None] == 6
    for phase in ("request", "queue", "inference"):
        assert samples[f"tensorgate_{phase}_seconds_count", None] == 3
