"""The ovms_* metrics, read from the page as Prometheus would read them."""

import re

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tensorgate.config.ovms.entries import ALL_METRICS, DEFAULT_METRICS
from tensorgate.core.metrics.ovms import FAMILIES
from tests.support import models
from tests.support.ovms import ADD_TWICE, ovms, write_config
from tests.support.server import infer, serve

X = {"x": np.float32([[1]])}
PASS_THROUGH = """
    input_stream: "OVTENSOR:x" output_stream: "OVTENSOR:y"
    node { calculator: "PassThroughCalculator" input_stream: "x" output_stream: "y" }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    for version in (1, 2):
        models.write(folder / f"m/{version}/model.onnx", models.add())
    models.write(folder / "g/graph.pbtxt", PASS_THROUGH)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    entries = [{"name": name, "base_path": "m", "nireq": 3} for name in ("m", "idle", 'a"b\\c', "leaves")]
    entries[1]["model_version_policy"] = {"all": {}}
    file = write_config(folder / "config.json", *entries, {"name": "g"}, pipeline_config_list=[ADD_TWICE])
    with ovms("--config_path", file, "--metrics_enable", "--metrics_list", ",".join(ALL_METRICS)) as running:
        yield running


def scrape(server):
    """By series, spelled as on the page. prometheus_client's parser would rename the counters."""
    lines = [line.rpartition(" ") for line in server.http.get("/metrics").text.splitlines() if line[0] != "#"]
    page = {series: float(value) for series, _, value in lines}
    assert len(page) == len(lines), "a series appears twice"
    return page


def types(server):
    return dict(re.findall(r"^# TYPE (\S+) (\S+)$", server.http.get("/metrics").text, re.MULTILINE))


def changes(server, before):
    """What has gone up, apart from the times themselves."""
    grown = {series: value - before.get(series, 0) for series, value in scrape(server).items()}
    return {series: by for series, by in grown.items() if by and not re.search(r"_(bucket|sum)\{", series)}


def test_names_and_types_are_exact(server):
    counters = "requests_success requests_fail requests_accepted requests_rejected responses graph_error"
    gauges = "streams current_requests infer_req_queue_size infer_req_active current_graphs"
    histograms = "request_time_us inference_time_us wait_for_infer_req_time_us graph_processing_time_us"
    kinds = {"counter": counters, "gauge": gauges, "histogram": histograms}
    assert types(server) == {f"ovms_{name}": kind for kind in kinds for name in kinds[kind].split()}
    assert set(FAMILIES) == set(ALL_METRICS)


def test_series_exist_at_zero_before_any_call(server):
    page = scrape(server)
    success = [series for series in page if re.match(r'ovms_requests_success\{.*name="idle"', series)]
    assert len(success) == 2 * 8 + 4  # the calls that ask for readiness have no version
    assert not any(page[series] for series in success)
    assert page['ovms_infer_req_queue_size{name="idle",version="1"}'] == 3
    assert page['ovms_streams{name="a\\"b\\\\c",version="2"}'] >= 1
    bucket = r'ovms_inference_time_us_bucket\{le="(.*)",name="idle",version="2"\}'
    bounds = [found[1] for series in page if (found := re.fullmatch(bucket, series))]
    assert (bounds[:6], bounds[32:]) == (["10", "18", "32", "58", "104", "188"], ["1474755971", "+Inf"])


def test_calls_are_counted_by_interface_method_and_outcome(server, client):
    interface = "REST" if "http" in type(client).__module__ else "gRPC"
    before = scrape(server)
    infer(client, "m", X)
    client.is_model_ready("m")
    client.get_model_metadata("m")
    for name in ("m", "absent"):
        with pytest.raises(InferenceServerException):
            infer(client, name, {"wrong": X["x"]})
    call, model = f'api="KServe",interface="{interface}"', 'name="m",version="2"'
    assert changes(server, before) == {
        f'ovms_requests_success{{{call},method="ModelInfer",{model}}}': 1,
        f'ovms_requests_success{{{call},method="ModelMetadata",{model}}}': 1,
        f'ovms_requests_success{{{call},method="ModelReady",name="m"}}': 1,
        f'ovms_requests_fail{{{call},method="ModelInfer",{model}}}': 1,
        f'ovms_request_time_us_count{{interface="{interface}",{model}}}': 1,
        f"ovms_inference_time_us_count{{{model}}}": 1,
        f"ovms_wait_for_infer_req_time_us_count{{{model}}}": 1,
    }
    total = f"ovms_inference_time_us_sum{{{model}}}"
    assert scrape(server)[total] - before[total] > 1  # so it is not in seconds


def test_tensorflow_serving_calls_have_their_own_labels(server):
    before = scrape(server)
    server.http.post("/v1/models/m:predict", json={"instances": [[1.0]]})
    server.http.get("/v1/models/m")
    call = 'ovms_requests_success{api="TensorFlowServing",interface="REST"'
    assert [series for series in changes(server, before) if series.startswith(call)] == [
        f'{call},method="Predict",name="m",version="2"}}',
        f'{call},method="GetModelStatus",name="m"}}',
    ]


def test_a_pipelines_nodes_count_on_their_model_except_for_request_time(server):
    before = scrape(server)
    with server.client() as client:
        infer(client, "twice", X)
    call, model = 'api="KServe",interface="gRPC",method="ModelInfer"', 'name="m",version="2"'
    assert changes(server, before) == {
        f'ovms_requests_success{{{call},name="twice",version="1"}}': 1,
        'ovms_request_time_us_count{interface="gRPC",name="twice",version="1"}': 1,
        f"ovms_requests_success{{{call},{model}}}": 2,
        f"ovms_inference_time_us_count{{{model}}}": 2,
        f"ovms_wait_for_infer_req_time_us_count{{{model}}}": 2,
    }


def test_a_graph_has_its_own_series_with_no_version(server):
    before = scrape(server)
    with server.client() as client:
        infer(client, "g", X)
    call = 'api="KServe",interface="gRPC",method="ModelInfer",name="g"'
    assert changes(server, before) == {
        f"ovms_requests_accepted{{{call}}}": 1,
        f"ovms_responses{{{call}}}": 1,
        'ovms_graph_processing_time_us_count{method="ModelInfer",name="g"}': 1,
    }


def test_series_outlive_their_version(server):
    with server.client() as client:
        infer(client, "leaves", X)
        client.unload_model("leaves")
    page = scrape(server)
    assert page['ovms_inference_time_us_count{name="leaves",version="2"}'] == 1
    assert page['ovms_streams{name="leaves",version="2"}'] == 0


def test_serve_adds_the_default_set_when_the_file_asks(folder):
    monitoring = {"metrics": {"enable": True}}
    file = write_config(folder / "monitored.json", {"name": "m"}, {"name": "g"}, monitoring=monitoring)
    with serve(file) as server:
        names = types(server)
    assert {name for name in names if name.startswith("ovms_")} == set(DEFAULT_METRICS)
    assert "ovms_infer_req_active" not in names
    assert names["tensorgate_requests_total"] == "counter"
