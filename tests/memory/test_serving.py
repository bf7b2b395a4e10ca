"""One server with a budget, through every protocol."""

import os
import re

import grpc
import numpy as np
import pytest

from tensorgate.core.protos import schema
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, linked, pulled
from tests.support.memory import MIB, heavy_onnx
from tests.support.models import add, write
from tests.support.ovms import write_config
from tests.support.server import infer, serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

X = np.zeros((1, 2), np.float32)
BUDGET = 500 * MIB
UNUSED = ["http", "grpc", "grpc-port", "tfs-rest", "tfs-grpc", "probed", "metadata", "config", "in-graph"]
GRAPH = """
input_stream: "OVTENSOR:x"
output_stream: "OVTENSOR:y"
node {
  calculator: "OpenVINOModelServerSessionCalculator" output_side_packet: "SESSION:session"
  node_options { [type.googleapis.com/mediapipe.OpenVINOModelServerSessionCalculatorOptions] {
    servable_name: "%s"
  } }
}
node {
  calculator: "OpenVINOInferenceCalculator" input_side_packet: "SESSION:session"
  input_stream: "OVTENSOR:x" output_stream: "OVTENSOR:y"
  node_options { [type.googleapis.com/mediapipe.OpenVINOInferenceCalculatorOptions] {
    tag_to_input_tensor_names { key: "OVTENSOR" value: "x" }
    tag_to_output_tensor_names { key: "OVTENSOR" value: "y" }
  } }
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each model of UNUSED is for one test, which so makes its first use."""
    folder = tmp_path_factory.mktemp("models")
    for name in (*UNUSED, "in-child", "kept"):
        write(folder / name / "1/model.onnx", add(1))
    for number in range(8):
        write(folder / f"heavy-{number}/1/model.onnx", heavy_onnx(number, 32 * MIB))
    linked(pulled(MINILM_ONNX), folder / "embedder")
    write(folder / "graph/graph.pbtxt", GRAPH % "in-graph")
    write(folder / "isolated/graph.pbtxt", GRAPH % "in-child")
    with write(folder / "huge/1/model.onnx", "").open("wb") as sparse:
        sparse.truncate(2 * BUDGET)
    os.utime(folder / "huge/1/model.onnx", (1, 1))  # as a finished copy would be
    entries = [
        {
            "name": path.name,
            "base_path": path.name,
            "isolation": "process" if path.name == "isolated" else "none",
        }
        for path in sorted(folder.iterdir())
    ]
    config = write_config(folder / "config.json", *entries)
    with serve(
        config, "--memory-budget", "500MiB", "--pin", "kept", "--pin", "typo", "--threads", 2
    ) as running:
        yield running


def index(server):
    rows = server.http.post("/v2/repository/index").json()
    return {row["name"]: (row["state"], row["reason"]) for row in rows}


def metric(server, name, model=""):
    found = re.findall(
        rf'^tensorgate_memory_{name}(?:{{model="{model}.*)? (\S+)$', server.http.get("/metrics").text, re.M
    )
    return sum(map(float, found))


def test_probes_find_a_dormant_model_ready_and_do_not_load_it(server):
    with server.client() as client:
        assert client.is_server_ready()
        assert client.is_model_ready("probed")
    assert server.http.get("/v1/models/probed").json()["model_version_status"][0]["state"] == "AVAILABLE"
    assert server.http.get("/v2/models/probed/stats").status_code == 200
    assert index(server)["probed"] == ("READY", "dormant")
    assert index(server)["kept"] == ("READY", "")
    assert server.wait_for("'typo' is pinned")


@pytest.mark.parametrize("transport", ["http", "grpc", "grpc-port"])
def test_a_kserve_call_loads_its_model(server, transport):
    with server.client(transport) as client:
        assert infer(client, transport, {"x": X}).as_numpy("y").tolist() == [[1, 1]]
    assert index(server)[transport] == ("READY", "")


def test_a_tensorflow_serving_call_loads_its_model(server):
    reply = server.http.post("/v1/models/tfs-rest:predict", json={"instances": [[1, 2]]})
    assert reply.json() == {"predictions": [[2, 3]]}
    pb = schema("tfserving")
    tensor = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}] * 2}, "float_val": [4]}
    request = pb.PredictRequest(model_spec={"name": "tfs-grpc"}, inputs={"x": tensor})
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(
            request.SerializeToString()
        )
    assert pb.PredictResponse.FromString(reply).outputs["y"].float_val == [5]


def test_an_openai_call_loads_its_model(server):
    assert server.http.get("/v1/models/embedder").json()["object"] == "model"
    assert index(server)["embedder"] == ("READY", "dormant")
    reply = server.http.post("/v1/embeddings", json={"model": "embedder", "input": "a cat"})
    assert len(reply.json()["data"][0]["embedding"]) == 384


def test_metadata_and_config_describe_a_model_that_was_never_used(server):
    assert server.http.get("/v2/models/metadata").json()["inputs"][0]["name"] == "x"
    assert server.http.get("/v2/models/config/config").json()["output"][0]["name"] == "y"


@pytest.mark.parametrize("graph", ["graph", "isolated"])
def test_a_graph_loads_the_model_that_it_calls(server, graph):
    with server.client() as client:
        assert infer(client, graph, {"x": X}).as_numpy("y").tolist() == [[1, 1]]


def test_a_model_that_cannot_fit_is_refused_and_turns_unready(server):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}]}
    for reply in (
        server.http.post("/v2/models/huge/infer", json=body),
        server.http.post("/v1/models/huge:predict", json={"instances": [[0]]}),
    ):
        assert reply.status_code == 503
        assert "budget of 500.0 MiB: it needs at least 1,000.0 MiB" in reply.json()["error"]
    assert server.http.get("/v2/models/huge/ready").status_code != 200
    assert "does not fit" in index(server)["huge"][1]
    assert metric(server, "refusals_total", "huge") == 2


def test_metrics_show_the_loads_and_evictions_that_keep_to_the_budget(server):
    with server.client() as client:
        for number in (*range(8), 0):
            assert infer(client, f"heavy-{number}", {"x": X}).as_numpy("y").tolist() == [[number] * 2]
    assert metric(server, "loads_total", "heavy-0") == 2
    assert metric(server, "evictions_total", "heavy-0") == 1
    assert metric(server, "evictions_total", "kept") == 0
    assert 48 * MIB < metric(server, "used_bytes") <= metric(server, "budget_bytes") == BUDGET
