"""Full queues, deadlines, departed clients and shutdown, while a model is kept busy."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from tests.support import frames, models
from tests.support.handlers import handler
from tests.support.server import PATIENCE_S, eventually, serve

FOREVER = 10**9
GATED = """
def predict(x: Floats, steps: NDArray[np.int64]) -> Floats:
    while not Path("go").exists():
        time.sleep(0.01)
    time.sleep(steps / 1000)
    return x
"""


def grpc_request(model, steps=None, **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [5]}}]
    if steps is not None:
        inputs.append({"name": "steps", "datatype": "INT64", "contents": {"int64_contents": [steps]}})
    return pb.ModelInferRequest(model_name=model, inputs=inputs, **fields)


def rest_request(steps, values=1, **fields):
    x = {"name": "x", "datatype": "FP32", "shape": [values], "data": [5] * values}
    return {"inputs": [x, {"name": "steps", "datatype": "INT64", "shape": [], "data": [steps]}], **fields}


def post(server, body):
    return server.http.post("/v2/models/slow/infer", json=body)


def send_and_hold(server, body):
    """A request on a connection of its own, which stays open until the test closes it."""
    host, port = server.address.split(":")
    connection, text = socket.create_connection((host, int(port))), json.dumps(body)
    head = f"POST /v2/models/slow/infer HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(text)}\r\n\r\n"
    connection.sendall((head + text).encode())
    return connection


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name) and '"slow"' in line)


def wait_in_flight(server, count):
    eventually(lambda: metric(server, "tensorgate_requests_in_flight") == count)


def start(tmp_path, *flags):
    models.write(tmp_path / "slow.onnx", models.slow())
    models.write(tmp_path / "add.onnx", models.add(shape=["n"]))
    return serve(tmp_path, "--threads", 1, *flags)


def start_gated(tmp_path, *flags):
    """A server whose model `slow` ends no run until the file `go` is there."""
    return serve(handler(tmp_path / "slow.py", GATED), "--threads", 1, *flags, cwd=tmp_path)


@pytest.fixture(scope="module")
def stuck(tmp_path_factory):
    """A server whose model `slow` has its one slot taken for good."""
    limits = ("--max-queue", 1500, "--max-queue-bytes", 100_000, "--hang-seconds", 10**6)
    with start(tmp_path_factory.mktemp("models"), *limits) as server:
        with send_and_hold(server, rest_request(FOREVER)):
            wait_in_flight(server, 1)
            yield server
        assert "Traceback" not in server.output
        server.stop(signal.SIGKILL)


def test_health_and_other_models_answer_while_one_is_stuck(stuck):
    assert stuck.http.get("/v2/health/ready").json() == {"ready": True}
    body = {"inputs": rest_request(0)["inputs"][:1]}
    assert stuck.http.post("/v2/models/add/infer", json=body).json()["outputs"][0]["data"] == [6]


def test_the_timeout_parameter_fires_while_queued(stuck):
    for microseconds in (50_000, 5_000_000):  # a busy server may take the first just to reach the queue
        reply = post(stuck, rest_request(0, parameters={"timeout": microseconds}))
        assert reply.status_code == 504
        if "before the request could be queued" not in reply.text:
            break
    assert "deadline passed before model 'slow' answered" in reply.text


def test_a_call_that_its_client_ends_at_the_deadline_is_counted_as_late(stuck):
    def late():
        return sum(
            float(line.split()[-1])
            for line in stuck.http.get("/metrics").text.splitlines()
            if "gRPC" in line and "DEADLINE_EXCEEDED" in line
        )

    host, port = stuck.address.split(":")
    before, body = late(), frames.message(grpc_request("slow", 0).SerializeToString())
    with frames.Peer(socket.create_connection((host, int(port)))) as peer:
        peer.send(frames.call(1, "/inference.GRPCInferenceService/ModelInfer", body, ("grpc-timeout", "20m")))
        peer.sync()
        peer.send(frames.frame(frames.RST_STREAM, 0, 1, 8))
        eventually(lambda: late() == before + 1)


def test_a_queue_full_of_bytes_refuses_at_once_and_has_room_when_the_client_leaves(stuck):
    with send_and_hold(stuck, rest_request(0, 20_000)):
        wait_in_flight(stuck, 2)
        reply = post(stuck, rest_request(0, 20_000))
        assert (reply.status_code, "limit of 100000 bytes" in reply.text) == (429, True)
    wait_in_flight(stuck, 1)
    assert post(stuck, rest_request(0, 20_000, parameters={"timeout": 50_000})).status_code == 504


@pytest.mark.parametrize("port", ["address", "grpc_address"])
def test_a_queue_full_of_requests_refuses_the_rest(stuck, port):
    async def main():
        async with grpc.aio.insecure_channel(getattr(stuck, port)) as channel:
            call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
            waiting = [call(grpc_request("slow", 0)) for _ in range(1500)]
            await asyncio.to_thread(wait_in_flight, stuck, 1501)
            refused = call(grpc_request("slow", 0))
            assert not any(each.done() for each in waiting)
            return await refused.code(), await refused.details()

    code, details = asyncio.run(main())
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "limit of 1500 requests" in details
    wait_in_flight(stuck, 1)


@pytest.mark.parametrize(("port", "how"), [("grpc_address", "expire"), ("address", "cancel")])
def test_a_thousand_abandoned_calls_harm_no_other_on_their_channel(stuck, port, how):
    async def main():
        async with grpc.aio.insecure_channel(getattr(stuck, port)) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            bystander = stub.ModelStreamInfer()
            await bystander.write(grpc_request("add", id="before"))
            assert (await bystander.read()).infer_response.id == "before"
            calls = [
                stub.ModelInfer(grpc_request("slow", 0), timeout=6 if how == "expire" else None)
                for _ in range(1000)
            ]
            if how == "cancel":
                await asyncio.to_thread(wait_in_flight, stuck, 1001)
                for call in calls:
                    call.cancel()
            codes = {(await call.code()).name for call in calls}
            await bystander.write(grpc_request("add", id="after"))
            return codes, (await bystander.read()).infer_response.id

    assert asyncio.run(main()) == ({"DEADLINE_EXCEEDED" if how == "expire" else "CANCELLED"}, "after")
    wait_in_flight(stuck, 1)


@pytest.mark.parametrize("port", ["address", "grpc_address"])
def test_a_stream_that_is_cancelled_or_expires_withdraws_its_requests(stuck, port):
    def unfinished():
        """A stream that had been sent whole could end well, with an error for each request."""
        yield from [grpc_request("slow", 0)] * 200
        done.wait()

    with grpc.insecure_channel(getattr(stuck, port)) as channel, ExitStack() as at_end:
        at_end.callback((done := threading.Event()).set)
        stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        replies = stream(iter([grpc_request("slow", 0)] * 200))
        wait_in_flight(stuck, 1 + 64)
        replies.cancel()
        wait_in_flight(stuck, 1)
        with pytest.raises(grpc.RpcError) as raised:
            list(stream(unfinished(), timeout=0.3))
        assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_in_flight(stuck, 1)


def test_a_request_whose_client_has_left_is_not_run(tmp_path):
    with ThreadPoolExecutor() as pool, start_gated(tmp_path) as server:
        first = pool.submit(post, server, rest_request(0))
        wait_in_flight(server, 1)
        with send_and_hold(server, rest_request(FOREVER)):
            wait_in_flight(server, 2)
        wait_in_flight(server, 1)
        (tmp_path / "go").touch()
        assert first.result().status_code == post(server, rest_request(0)).status_code == 200
        assert metric(server, "tensorgate_batch_rows_count") == 2


def test_a_run_that_never_ends_holds_up_no_later_version(tmp_path):
    with start(tmp_path) as server:
        with send_and_hold(server, rest_request(FOREVER)):
            wait_in_flight(server, 1)
        wait_in_flight(server, 0)
        for _ in range(2):
            seen = len(server.lines)
            models.write(tmp_path / "slow.onnx", models.slow())
            server.wait_for("'slow' version 1 loaded", after=seen)
        assert post(server, rest_request(0)).status_code == 200
        server.stop(signal.SIGKILL)


def test_sigterm_turns_unready_while_calls_are_still_answered(tmp_path):
    with start(tmp_path, "--unready-seconds", 1000) as server:
        server.process.terminate()
        server.wait_for("stopping")
        assert server.http.get("/v2/health/ready").status_code == 503
        assert post(server, rest_request(0)).status_code == 200
        server.stop(signal.SIGKILL)


def test_sigterm_then_closes_the_ports_drains_and_exits_with_zero(tmp_path):
    def refuses():
        try:
            server.http.get("/v2/health/live")
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)

    with (
        start_gated(tmp_path, "--unready-seconds", 0.1) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        over_grpc = stub.ModelInfer.future(grpc_request("slow", 0))
        with send_and_hold(server, rest_request(0)) as over_rest:
            wait_in_flight(server, 2)
            server.process.terminate()
            eventually(refuses)
            (tmp_path / "go").touch()
            assert over_rest.recv(4096).startswith(b"HTTP/1.1 200")
        assert over_grpc.result().model_name == "slow"
        assert server.process.wait(PATIENCE_S) == 0


def test_a_run_that_never_ends_does_not_keep_the_server_from_exiting(tmp_path):
    with start(tmp_path, "--drain-seconds", 0.2) as server, send_and_hold(server, rest_request(FOREVER)):
        wait_in_flight(server, 1)
        assert server.stop() == 0
