"""Pipelines as clients see them, under `serve` and under `ovms`."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.pipelines import (
    DIAMOND,
    DIAMOND_OUTPUTS,
    JOIN,
    MODELS,
    SPLIT,
    WORK,
    floats,
    node,
    pipeline,
    write_config,
)
from tests.support.ports import reserved_port
from tests.support.server import Server, infer, serve

PIPELINES = [
    pipeline("diamond", DIAMOND, DIAMOND_OUTPUTS, inputs=["v", "unused"]),
    pipeline("dynamic", DIAMOND, DIAMOND_OUTPUTS, split=-1),
    pipeline("zero_is_dynamic", DIAMOND, DIAMOND_OUTPUTS, split=0),
    pipeline("pairs", DIAMOND, DIAMOND_OUTPUTS, split=2),
    pipeline("fanin", [SPLIT, WORK, JOIN], {"r": "join.sum"}),
    pipeline("fanout", [SPLIT, WORK], {"r": "work.big"}),
    pipeline("nested", [SPLIT, WORK], {"r": "work.big"}, split=2),
    pipeline("nested_fanin", [SPLIT, WORK, JOIN], {"r": "join.sum"}, split=2),
    pipeline("straight", [SPLIT], {"r": "split.part"}),
    pipeline("broken", [node("n", "absent", {"x": "request.v"})], {"r": "n.y"}),
]
SIX = floats(range(1, 7), (3, 1, 2))
NESTED = floats([1, 2, 0, 0], (2, 1, 2))


@pytest.fixture(scope="module", params=["serve", "ovms"])
def command(request):
    return request.param


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    one_slot = {name: {"nireq": 1} for name in MODELS}
    config = write_config(tmp_path_factory.mktemp("pipelines"), PIPELINES, settings=one_slot)
    if command == "serve":
        started = serve(config)
    else:
        ports = ["--port", reserved_port(), "--rest_port", reserved_port()]
        local = ["--grpc_bind_address", "127.0.0.1", "--rest_bind_address", "127.0.0.1"]
        started = Server("ovms", "--config_path", config, *ports, *local)
    with started as running:
        yield running


def assert_answer(result, name, values, shape):
    np.testing.assert_array_equal(result.as_numpy(name), floats(values, shape), strict=True)


def status_of(client, name, v):
    with pytest.raises(InferenceServerException) as refusal:
        infer(client, name, {"v": v})
    return refusal.value.status().removeprefix("StatusCode.")


def test_a_chain_may_use_a_model_with_one_slot_twice(client):
    result = infer(client, "diamond", {"v": floats([[1.5, -2]])})
    assert_answer(result, "double", [3, -4], (1, 2))
    assert_answer(result, "triple", [4.5, -6], (1, 2))


@pytest.mark.parametrize("name", ["dynamic", "zero_is_dynamic"])
def test_a_request_is_split_by_its_first_dimension(client, name):
    result = infer(client, name, {"v": SIX})
    assert_answer(result, "double", [2, 4, 6, 8, 10, 12], (3, 1, 2))
    assert_answer(result, "triple", [3, 6, 9, 12, 15, 18], (3, 1, 2))


@pytest.mark.parametrize(
    ("name", "v", "values", "shape"),
    [
        ("fanin", floats([[1, 2]]), [66, 72], (1, 2)),
        ("fanout", floats([[1, 2]]), [2, 4, 22, 24, 42, 44], (3, 1, 2)),
        ("straight", floats([[1, 2]]), [1, 2, 11, 12, 21, 22], (3, 1, 2)),
        ("nested", NESTED, [2, 4, 22, 24, 42, 44, 0, 0, 20, 20, 40, 40], (2, 3, 1, 2)),
        ("nested_fanin", NESTED, [66, 72, 60, 60], (2, 1, 2)),
    ],
)
def test_shards_are_gathered_in_order(client, name, v, values, shape):
    assert_answer(infer(client, name, {"v": v}), "r", values, shape)


@pytest.mark.parametrize(("name", "v"), [("dynamic", SIX.reshape(3, 2)), ("pairs", SIX)])
def test_a_request_must_fit_the_metadata(client, name, v):
    assert status_of(client, name, v) in ("INVALID_ARGUMENT", "400")


def test_a_split_of_nothing_is_empty_except_as_ovms(server, command):
    nothing = SIX[:0]
    body = {"inputs": [{"name": "v", "datatype": "FP32", "shape": nothing.shape, "data": []}]}
    reply = server.http.post("/v2/models/dynamic/infer", json=body)
    with server.client("grpc-port") as client:
        if command == "ovms":
            assert status_of(client, "dynamic", nothing) == "ABORTED"
            assert (reply.status_code, reply.content) == (204, b"")
        else:
            assert_answer(infer(client, "dynamic", {"v": nothing}), "triple", [], (0, 1, 2))
            assert [output["shape"] for output in reply.json()["outputs"]] == [[0, 1, 2]] * 2


@pytest.mark.system
def test_the_limit_on_shards_is_ten_thousand(server, command):
    v = floats(range(20_002), (10_001, 1, 2))
    with server.client("grpc") as client:
        assert_answer(infer(client, "dynamic", {"v": v[1:]}), "triple", v[1:] * 3, (10_000, 1, 2))
        assert status_of(client, "dynamic", v) == {"ovms": "UNKNOWN", "serve": "INVALID_ARGUMENT"}[command]


@pytest.mark.parametrize(
    ("name", "taken", "given"),
    [
        ("diamond", [1, 2], [1, 2]),
        ("dynamic", [-1, 1, 2], [-1, 1, 2]),
        ("pairs", [2, 1, 2], [2, 1, 2]),
        ("straight", [1, 2], [3, 1, 2]),
        ("nested", [2, 1, 2], [2, 3, 1, 2]),
    ],
)
def test_metadata_is_derived_from_the_nodes(server, command, name, taken, given):
    metadata = server.http.get(f"/v2/models/{name}").json()
    assert metadata["versions"] == ["1"]
    assert metadata["platform"] == {"ovms": "OpenVINO", "serve": "pipeline"}[command]
    assert metadata["inputs"] == [{"name": "v", "datatype": "FP32", "shape": taken}]
    assert all(output["shape"] == given for output in metadata["outputs"])


def test_an_invalid_pipeline_is_unavailable(client):
    assert status_of(client, "broken", SIX) in ("UNAVAILABLE", "503")
    assert not client.is_model_ready("broken")
    assert client.is_model_ready("diamond")


def test_node_runs_count_on_their_models(server):
    def counts():
        stats = [server.http.get(f"/v2/models/{name}/stats").json() for name in ("twice", "minus", "dynamic")]
        return np.array([each["model_stats"][0]["inference_stats"]["success"]["count"] for each in stats])

    before = counts()
    with server.client() as client:
        infer(client, "dynamic", {"v": SIX})
    assert list(counts() - before) == [6, 3, 1]


def test_tensorflow_serving_clients_can_call_a_pipeline(server):
    reply = server.http.post("/v1/models/fanin:predict", json={"inputs": {"v": [[1, 2]]}})
    assert reply.json() == {"outputs": [[66, 72]]}
