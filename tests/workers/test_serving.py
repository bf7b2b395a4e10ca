"""Two workers look like one server, also when one of them dies. These share a server."""

import json
import os
import signal
import socket
from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc

from tensorgate.core.protos import schema
from tests.support import ir_models
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, infer, run
from tests.support.workers import PATIENT, WHO, call, freeze, metric, replace, to_each, with_workers, workers

REQUESTS = "tensorgate_requests_total"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workers")
    write(root / "who/1/model.py", WHO)
    for name in ("counted", "spare", "fragile", "late"):
        write(root / name / "1/model.onnx", add())
    (root / "horner/1").mkdir(parents=True)
    ir_models.save(root / "horner/1", ir_models.horner())
    configure(root)
    return root


def configure(root, *more):
    entries = [{"name": name, "base_path": name} for name in ("who", "counted", "spare", "fragile", *more)]
    entries.append({"name": "horner", "base_path": "horner", "stateful": True})
    listed = [{"config": entry} for entry in entries]
    write(
        root / "config.json",
        json.dumps({"model_config_list": listed, "monitoring": {"metrics": {"enable": True}}}),
    )


@pytest.fixture(scope="module")
def server(root):
    """It never polls, so nothing but a call can make its workers agree."""
    with with_workers(root / "config.json", "--poll-seconds", 0, command=PATIENT) as running:
        yield running


def who(client):
    return int(infer(client, "who", {"x": np.int64([0])}).as_numpy("y")[0])


def step(client, value, **flags):
    return call(client, "horner", value, shape=[1], sequence_id=7, **flags)


def test_there_is_one_announcement_and_each_event_is_logged_once(server):
    for text in ("Ready on", "Try: ", "model 'counted' version 1 loaded", "model 'horner' version 1 loaded"):
        assert server.output.count(text) == 1, server.output


@pytest.mark.parametrize("transport", ["http", "grpc", "grpc-port"])
def test_connections_spread_over_the_workers(server, transport):
    def connect():
        if transport == "http":
            return server.client(transport)
        address = server.address if transport == "grpc" else server.grpc_address
        apart = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        return tritonclient.grpc.InferenceServerClient(address, channel_args=apart)

    answered = Counter()
    for _ in range(80):
        with connect() as client:
            answered[who(client)] += 1
    assert answered.keys() == set(workers(server))
    assert min(answered.values()) >= 16  # a fair deal falls short once in 70 million


def test_another_server_cannot_join_the_port(server, root):
    result = run("serve", root / "spare", "--workers", 2, "--port", server.address.rpartition(":")[2])
    assert (result.returncode, "Address already in use" in result.stderr) == (1, True)


def test_counts_add_up_and_a_sequence_goes_on_when_a_worker_is_killed(server):
    def counts(client):
        [stats] = client.get("/v2/models/counted/stats").json()["model_stats"]
        return {
            stats["inference_stats"]["success"]["count"],
            metric(client, REQUESTS, "counted", "ModelInfer"),
            metric(client, "tensorgate_request_seconds_count", "counted"),
            metric(client, "ovms_requests_success", "counted", "ModelInfer"),
        }

    with to_each(server) as (first, second):
        assert [call(client, "counted", 1) for client in (first, first, first, second, second)] == [2] * 5
        assert counts(first) == counts(second) == {5}
        assert [step(first, 1, sequence_start=True), step(second, 2), step(first, 3)] == [1, 4, 11]
        assert step(second, 1, sequence_start=True) == 409
        cpu_s, restarts = (
            metric(second, name) for name in ("process_cpu_seconds_total", "tensorgate_worker_restarts_total")
        )
        replace(server, workers(server)[0])
        assert metric(second, "process_cpu_seconds_total") > cpu_s
        assert metric(second, "tensorgate_worker_restarts_total") == restarts + 1
    with to_each(server) as (first, second):
        assert call(first, "counted", 1) == 2
        assert counts(first) == counts(second) == {6}
        assert [step(first, 4), step(second, 5, sequence_end=True), step(first, 6)] == [26, 57, 404]
        assert metric(first, "tensorgate_batch_rows_count", "horner") == 5
        assert metric(first, "tensorgate_model_available", "counted") == 1
        assert metric(first, "tensorgate_workers") == 2


def test_admin_calls_reach_every_worker_and_a_broken_config_spares_a_successor(server, root):
    with to_each(server) as clients:
        configure(root, "late")
        assert clients[0].post("/v1/config/reload").is_success
        assert [call(client, "late", 1) for client in clients] == [2, 2]
        assert clients[1].post("/v2/repository/models/spare/unload").is_success
        assert [call(client, "spare", 1) for client in clients] == [404, 404]
        assert clients[1].post("/v2/repository/models/nothing/load").status_code == 404
        write(root / "config.json", "{")
        assert "config.json" in clients[1].post("/v1/config/reload").json()["error"]
    replace(server, workers(server)[1])
    with to_each(server) as clients:
        assert [(call(client, "late", 1), call(client, "spare", 1)) for client in clients] == [(2, 404)] * 2
        configure(root)
        assert clients[1].post("/v2/repository/models/spare/load").is_success
        assert [call(client, "spare", 1) for client in clients] == [2, 2]


@pytest.mark.system
def test_a_dead_workers_queue_is_answered_and_its_successor_waits_until_it_can_load_all(server, root):
    victim, survivor = workers(server)
    seen = len(server.lines)
    write(root / "fragile/1/model.onnx", b"spoiled after it was loaded")
    freeze(victim)
    with ExitStack() as opened:

        def connect(address, greeting):
            host, _, port = address.rpartition(":")
            connection = opened.enter_context(socket.create_connection((host, int(port)), PATIENCE_S))
            connection.sendall(greeting)
            return connection

        rest = [connect(server.address, b"GET /v2 HTTP/1.1\r\nHost: x\r\n\r\n") for _ in range(24)]
        http2 = [connect(server.grpc_address, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") for _ in range(24)]
        os.kill(victim, signal.SIGKILL)
        assert {connection.recv(12) for connection in rest} == {b"HTTP/1.1 200"}
        assert {connection.recv(4)[3] for connection in http2} == {4}  # a SETTINGS frame

    server.wait_for(r"worker 1: not serving until it can load \['fragile'\]", seen)
    for _ in range(20):
        with server.client("http") as client:
            assert who(client) == survivor
    write(root / "fragile/1/model.onnx", add())
    server.wait_for("worker 1 is serving", seen)
    with to_each(server) as clients:
        assert [call(client, "fragile", 1) for client in clients] == [2, 2]


def test_tensorflow_servings_reload_reaches_every_worker_and_its_successor(server, root):
    """It replaces the sources for good, so it comes last."""
    listed = [{"name": "only", "base_path": str(root / "spare"), "model_platform": "tensorflow"}]
    request = schema("tfserving").ReloadConfigRequest(config={"model_config_list": {"config": listed}})
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/tensorflow.serving.ModelService/HandleReloadConfigRequest")(
            request.SerializeToString()
        )
    for replacing in (True, False):
        with to_each(server) as clients:
            assert [(call(client, "only", 1), call(client, "spare", 1)) for client in clients] == [
                (2, 404)
            ] * 2
        if replacing:
            replace(server, workers(server)[1])
