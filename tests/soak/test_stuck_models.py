"""A model that is stuck inside the server until the test lets go, as every health route sees it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from soak.models import calling_graph, chain
from tensorgate.core.protos import schema
from tests.support import graphs
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, eventually, serve

HELD = """
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    if x.min() < 0:
        open({pipe!r}).read()
    return {{"y": x}}
"""


def ask(server, name, value=1):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [value]}
    return server.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]})


def opinions(server, name):
    """Whether each route says that the servable can answer."""
    http = server.http
    with server.client() as client:
        over_grpc = client.is_model_ready(name)
    return {
        over_grpc,
        http.get(f"/v2/models/{name}/ready").status_code == 200,
        name in [row["name"] for row in http.post("/v2/repository/index", json={"ready": True}).json()],
        http.get(f"/v1/models/{name}").json()["model_version_status"][0]["state"] == "AVAILABLE",
        http.get("/v1/config").json()[name]["model_version_status"][0]["state"] == "AVAILABLE",
    }


def server_opinions(server):
    with server.client() as client, grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=PATIENCE_S)
        health = schema("health").HealthCheckResponse.FromString(reply)
        rest = server.http.get("/v2/health/ready")
        return {client.is_server_ready(), rest.status_code == 200, health.status == health.SERVING}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stuck")
    os.mkfifo(pipe := str(folder / "pipe"))
    write(folder / "held/1/model.py", HELD.format(pipe=pipe))
    write(folder / "other/1/model.onnx", add())
    write(folder / "graph/graph.pbtxt", calling_graph("held"))
    graphs.python_graph(folder / "handler", f"open({pipe!r}).read()\nreturn [Tensor('y', inputs[0])]")
    node = chain("function", "held")
    node["nodes"][0] |= {"type": "python", "file": "held/1/model.py"}
    del node["nodes"][0]["model_name"]
    config = {
        "model_config_list": [
            {"config": {"name": name, "base_path": name}} for name in ("held", "other", "graph", "handler")
        ],
        "pipeline_config_list": [chain("pipeline", "held"), node | {"hang_seconds": 0.5}],
    }
    write(folder / "config.json", json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder / "config.json", "--hang-seconds", 0.5, "--isolation", "none") as running:
        yield running


@contextmanager
def stuck(server, folder, name):
    """Afterwards the held request is answered after all, and the servable is ready again."""
    with ThreadPoolExecutor(1) as pool:
        seen = len(server.lines)
        held = pool.submit(ask, server, name, -1)
        try:
            server.wait_for("has lasted over 0.5 s", seen)
            yield
        finally:
            (folder / "pipe").write_text("go")
        assert held.result().json()["outputs"][0]["data"] == [-1]
    server.wait_for("is stuck any more", seen)  # until then, the thread's next run would pass for this one
    eventually(lambda: opinions(server, name) == {True})


def test_a_stuck_model_takes_only_itself_and_its_users_out_of_service(server, folder):
    users = ("held", "pipeline", "graph")
    assert [opinions(server, name) for name in users] == [{True}] * 3
    with stuck(server, folder, "held"):
        assert [opinions(server, name) for name in users] == [{False}] * 3
        assert opinions(server, "other") == server_opinions(server) == {True}
        assert ask(server, "other").status_code == 200
        reasons = {row["name"]: row["reason"] for row in server.http.post("/v2/repository/index").json()}
        assert reasons["pipeline"] == "it needs 'held', and a run of model 'held' has lasted over 0.5 s"
        server.wait_for(r"model\.py\", line \d+, in predict")
    assert [ask(server, name).status_code for name in users] == [200] * 3


def test_requests_behind_a_stuck_run_are_told_to_go_elsewhere(server, folder):
    with stuck(server, folder, "held"):
        replies = [ask(server, name) for name in ("held", "pipeline", "graph")]
        assert [reply.status_code for reply in replies] == [503] * 3
        assert "holds up all others" in replies[0].text


@pytest.mark.parametrize("name", ["function", "handler"])
def test_a_pipeline_or_graph_that_is_stuck_in_its_own_code_is_not_ready(server, folder, name):
    with stuck(server, folder, name):
        assert opinions(server, name) == {False}


def test_the_users_of_an_unloaded_model_are_not_ready(server):
    server.http.post("/v2/repository/models/held/unload").raise_for_status()
    assert opinions(server, "graph") == opinions(server, "pipeline") == {False}
    server.http.post("/v2/repository/models/held/load").raise_for_status()
    assert opinions(server, "graph") == opinions(server, "pipeline") == {True}


def test_a_server_with_nothing_that_can_answer_is_alive_but_not_ready(folder):
    with serve(folder / "held", "--hang-seconds", 0.5, "--isolation", "none") as server:
        with stuck(server, folder, "held"):
            assert server_opinions(server) == {False}
            assert server.http.get("/v2/health/live").status_code == 200
        assert server_opinions(server) == {True}
