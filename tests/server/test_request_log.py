"""A call's id, its phases, and the log and the list of those that were slow or failed."""

import json
import logging
import queue
import re
import socket
import subprocess
import threading
import time

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tensorgate.core.metrics import request_log
from tensorgate.core.metrics.phases import phases
from tensorgate.core.metrics.request_log import RequestLog, RequestLogSettings
from tensorgate.core.servable import NOT_YET_RUN, Call
from tensorgate.errors import InvalidArgument, Overloaded
from tests.support import graphs, models
from tests.support.handlers import handler
from tests.support.pipelines import node
from tests.support.server import PATIENCE_S, eventually, serve, triton_inputs

KEY = {"authorization": "Bearer key-secret"}
OURS = "[0-9a-f]{16}"
NAP = """
def predict(x: Floats) -> Floats:
    if x.max() == -1:
        raise RuntimeError("a fault")
    if x.max() < 0:
        raise InvalidArgument(f"cannot take {x.max():.0f}")
    time.sleep(float(x.max()))
    return x
"""
DRIP = """
def predict(x: Floats) -> Iterator[Floats]:
    yield x
    if x.max() < 0:
        raise RuntimeError("a fault")
    while x.max() and not Path("go").exists():
        time.sleep(0.01)
    yield x
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("requests")
    models.write(root / "add.onnx", models.add(0))
    handler(root / "nap.py", NAP)
    handler(root / "drip.py", DRIP)
    nodes = [
        node("first", "add", {"x": "request.x"}),
        node("second", "nap.py:predict", {"x": "first.y"}, "output"),
    ]
    both = {"name": "both", "inputs": ["x"], "nodes": nodes}
    both["outputs"] = [{"y": {"node_name": "second", "data_item": "output"}}]
    config = {"model_config_list": [{"config": {"name": "add", "base_path": "add.onnx"}}]}
    models.write(root / "config.json", json.dumps(config | {"pipeline_config_list": [both]}))
    graphs.python_graph(root / "faulty", 'raise RuntimeError("a fault")')
    models.write(root / "key", "key-secret")
    return root


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--api-key-file", "key", "--slow-seconds", 0.2, "--log-format", "json")
    with serve("config.json", "nap.py", "drip.py", "faulty", *flags, cwd=folder) as running:
        running.http.headers.update(KEY)
        yield running
    assert not re.search("key-secret|-31337", running.output)  # the digits alone may occur in a time


def body(value, **more):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [value]}], **more}


def post(server, model, value, name=None, route="infer", timed=False, **more):
    headers = ({"x-request-id": name} if name else {}) | ({"x-server-timing": "1"} if timed else {})
    return server.http.post(f"/v2/models/{model}/{route}", json=body(value, **more), headers=headers)


def listed(server, name, model=""):
    def found():
        records = server.http.get(f"/ui/api/requests/{model}").json()["requests"]
        return [record for record in records if record["id"] == name]

    [record] = eventually(found)
    assert sum(record["phases"].values()) == pytest.approx(record["total_s"])
    return record


def over_grpc(server, model, metadata=(), **fields):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[bytes(4)], **fields)
    request.inputs.add(name="x", datatype="FP32", shape=[1, 1])
    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            call = stub.ModelInfer.with_call(request, metadata=[*KEY.items(), *metadata])[1]
        except grpc.RpcError as error:
            call = error
        return dict([*call.initial_metadata(), *call.trailing_metadata()])


def test_every_rest_reply_has_an_id_of_its_own(server):
    replies = [
        post(server, "add", 1),
        post(server, "add", 1),
        post(server, "absent", 1),
        post(server, "drip", 0, route="infer_stream"),
        server.http.post("/v1/models/add:predict", json={"instances": [[1]]}),
        server.http.post("/v1/chat/completions", json={}),
        server.http.get("/v2", headers={"authorization": "none"}),
        server.http.get("/nowhere"),
        server.http.get("/v2", headers={"large": "a" * 40_000}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 404, 200, 200, 400, 401, 404, 431]
    ids = {reply.headers["x-request-id"] for reply in replies}
    assert len(ids) == len(replies)
    assert all(re.fullmatch(OURS, each) for each in ids)
    assert list(replies[0].json()) == ["model_name", "model_version", "outputs"]
    assert list(replies[2].json()) == ["error"]


def test_the_callers_id_is_kept_as_one_bounded_word(server):
    assert post(server, "add", 1, "from-header").headers["x-request-id"] == "from-header"
    reply = post(server, "add", 1, id='é a\r\nb: "c"')
    assert (reply.headers["x-request-id"], reply.json()["id"]) == (
        "%C3%A9%20a%0D%0Ab:%20%22c%22",
        'é a\r\nb: "c"',
    )
    assert post(server, "add", 1, "x" * 9000).headers["x-request-id"] == "x" * 120
    reply = post(server, "add", 1, "outer", timed=True, id="inner")
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("outer", "inner")
    assert listed(server, "outer")["kserve_id"] == "inner"


def test_grpc_has_the_id_and_the_timing_in_its_metadata(server):
    assert re.fullmatch(OURS, over_grpc(server, "add")["x-request-id"])
    assert over_grpc(server, "add", id="é" * 500)["x-request-id"] == "%C3%A9" * 20
    assert over_grpc(server, "absent", [("x-request-id", "lost")])["x-request-id"] == "lost"
    assert listed(server, "lost")["error"] == "there is no model named 'absent'"
    assert "run;dur=" in over_grpc(server, "add", [("x-server-timing", "1")])["server-timing"]


@pytest.mark.system
def test_rest_over_http2_has_the_id(server):
    command = ["curl", "-si", "--noproxy", "*", "--http2-prior-knowledge", "-H", "x-request-id: two"]
    reply = subprocess.check_output([*command, f"http://{server.address}/v2/health/live"], text=True)
    assert "x-request-id: two\n" in reply


def test_server_timing_comes_only_on_request(server):
    assert "server-timing" not in post(server, "nap", 0).headers
    spent = dict(
        re.findall(r"(\w+);dur=([\d.]+)", post(server, "nap", 0.03, timed=True).headers["server-timing"])
    )
    assert list(spent)[-5:] == ["decode", "queue", "run", "encode", "total"]
    assert 30 <= float(spent["run"]) <= float(spent["total"])


def test_a_slow_call_is_listed_and_logged(server):
    post(server, "nap", 0.25, "sleepy")
    record = listed(server, "sleepy", "nap")
    assert record["phases"]["run"] >= 0.25
    expected = {"kind": "slow", "model": "nap", "version": "1", "code": "OK", "status": 200}
    expected |= {"route": "POST /v2/models/nap/infer", "batch": {"requests": 1, "rows": 1}}
    assert {key: record[key] for key in expected} == expected
    assert json.loads(server.wait_for("slow request sleepy: "))["request"] == record
    assert all(each["model"] == "add" for each in server.http.get("/ui/api/requests/add").json()["requests"])
    assert server.http.get("/ui/api/requests", headers={"authorization": "none"}).status_code == 401


def test_a_slow_upload_is_not_blamed_on_decoding(server):
    content = json.dumps(body(1)).encode()
    head = (
        "POST /v2/models/add/infer HTTP/1.1\r\nhost: a\r\nx-request-id: upload\r\nexpect: 100-continue\r\n"
        f"authorization: {KEY['authorization']}\r\ncontent-length: {len(content)}\r\n\r\n"
    )
    with socket.create_connection(server.address.split(":"), PATIENCE_S) as wire:
        wire.sendall(head.encode())
        assert b" 100 " in wire.recv(4096)
        time.sleep(0.25)
        wire.sendall(content)
        assert listed(server, "upload")["phases"]["receive"] >= 0.25


def test_each_node_of_a_pipeline_in_a_runner_is_timed_even_if_it_fails(server):
    post(server, "both", 0.25, "piped")
    first, second = listed(server, "piped")["nodes"]
    assert (first["name"], second["name"], second["runs"]) == ("first", "second", 1)
    assert first["start_s"] + first["total_s"] <= second["start_s"]
    assert 0.25 <= second["run_s"] <= second["total_s"]
    post(server, "both", -31337, "burst")
    assert [node["failed"] for node in listed(server, "burst")["nodes"]] == [False, True]


def test_a_failure_is_recorded_without_the_values_that_it_quotes(server):
    assert "31337" in post(server, "nap", -31337, "by-model").text
    assert "31337" in post(server, "add", "a-31337", "by-decoder").text
    for name, phase in (("by-model", "run"), ("by-decoder", "decode")):
        record = listed(server, name)
        assert (record["kind"], record["code"], record["error"]) == ("rejected", "INVALID_ARGUMENT", None)
        assert list(record["phases"])[-1] == phase
        server.wait_for(f"rejected request {name}: ")


@pytest.mark.parametrize(("model", "route"), [("nap", "infer"), ("drip", "infer_stream")])
def test_an_internal_error_is_logged_under_the_calls_id(server, model, route):
    assert f"under the id fault-{model}" in post(server, model, -1, f"fault-{model}", route).text
    assert "RuntimeError" in server.wait_for(f"internal error fault-{model}")
    record = listed(server, f"fault-{model}")
    assert (record["kind"], record["code"]) == ("failed", "INTERNAL")


def test_a_stream_is_judged_by_its_first_answer(server, folder):
    headers = {"x-request-id": "dripping", "x-server-timing": "1"}
    with server.http.stream("POST", "/v2/models/drip/infer_stream", json=body(1), headers=headers) as reply:
        events = filter(None, reply.iter_lines())
        next(events)
        time.sleep(0.3)
        (folder / "go").touch()
        assert len(list(events)) == 1
    record = listed(server, "dripping")
    assert record["first_s"] + 0.3 <= record["total_s"]
    assert record["kind"] == ("slow" if record["first_s"] > 0.2 else "timed")


def test_each_request_of_a_grpc_stream_is_a_call(server):
    answers = queue.SimpleQueue()
    with server.client() as client:
        client.start_stream(lambda result, error: answers.put(error), headers=KEY | {"x-request-id": "many"})
        for value, name in ((0, ""), (0.25, ""), (-5, "third")):
            client.async_stream_infer(
                "nap", triton_inputs(client, {"x": np.float32([[value]])}), request_id=name
            )
            answers.get(timeout=PATIENCE_S)
    assert (listed(server, "many-2")["kind"], listed(server, "third")["kind"]) == ("slow", "rejected")


def test_a_nodes_traceback_has_the_id_that_the_server_made_for_the_call(server):
    reply = post(server, "faulty", 1)
    assert f"under the id {reply.headers['x-request-id']}" in reply.text
    assert "RuntimeError" in server.wait_for(rf"failed \({reply.headers['x-request-id']}\)")


def test_a_stream_that_a_graph_ends_is_logged_under_the_graph(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError):
        list(
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
                iter([graphs.request("faulty", x=np.float32([1]))]),
                metadata=[*KEY.items(), ("x-request-id", "session")],
            )
        )
    assert "RuntimeError" in server.wait_for(r"failed \(session\)")
    record = listed(server, "session", "faulty")
    assert (record["error"], list(record["phases"])[-1]) == (None, "run")


@pytest.mark.system
def test_workers_share_one_access_log_and_one_list(folder):
    with serve("add.onnx", "--workers", 2, "--access-log", cwd=folder) as server:
        server.http.headers["connection"] = "close"  # so that the calls reach both
        for number in range(12):
            post(server, "add", 1, f"fine-{number}")
            post(server, "absent", 1, f"lost-{number}")
        for number in range(12):
            assert listed(server, f"lost-{number}")["status"] == 404
        post(server, "add", 1, "last")
    for name in ("last", *(f"fine-{number}" for number in range(12))):
        assert (
            server.output.count(f"request {name}: POST /v2/models/add/infer 200 OK model='add' version=1 ")
            == 1
        )


def ended_after(log, seconds, queued=0.0, error=None):
    call = Call(began=time.monotonic() - seconds)
    call.model, call.entered = "m", call.began
    call.ran = call.began, call.began + queued, call.began + seconds
    log.ended(call, "POST", b"/", 200, error)


@pytest.fixture
def log(monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(request_log, "monotonic", lambda: now)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    yield (made := RequestLog())
    monkeypatch.undo()
    made.close()


@pytest.mark.parametrize(
    ("usual", "seconds", "queued", "is_slow"),
    [
        (1e-4, 0.01, 0, False),
        (1e-4, 0.03, 0, True),
        (8, 20, 0, False),
        (8, 41, 0, True),
        (8, 8, 1.5, True),
        (None, 0.9, 0, False),
        (None, 1.1, 0, True),
    ],
)
def test_slow_goes_by_what_is_usual_for_the_model(log, usual, seconds, queued, is_slow):
    for _ in range(10 if usual else 0):
        ended_after(log, usual)
    before = len(log.recent())
    ended_after(log, seconds, queued)
    assert len(log.recent()) - before == is_slow


def test_a_flood_is_counted_and_hides_no_other_kind(log, monkeypatch):
    for _ in range(1000):
        ended_after(log, 0, error=InvalidArgument())
    ended_after(log, 0, error=Overloaded())
    kinds = [record["kind"] for record in log.recent()]
    assert (kinds.count("rejected"), kinds.count("failed")) == (request_log.BURST, 1)
    later = time.monotonic() + 1
    monkeypatch.setattr(request_log, "monotonic", lambda: later)
    ended_after(log, 0, error=InvalidArgument())
    assert max(record["skipped"] for record in log.recent()) == 1000 - request_log.BURST


def test_a_log_that_blocks_loses_lines_and_holds_up_no_call(monkeypatch, caplog):
    monkeypatch.setattr(request_log, "MAX_UNWRITTEN", 10)
    blocked, free = threading.Event(), threading.Event()
    monkeypatch.setattr(request_log.log, "filters", [lambda record: blocked.set() or free.wait(PATIENCE_S)])
    caplog.set_level(logging.INFO, request_log.log.name)
    (log := RequestLog()).configure(RequestLogSettings(everything=True))
    ended_after(log, 0)
    assert blocked.wait(PATIENCE_S)
    for _ in range(100):
        ended_after(log, 0)
    free.set()
    log.close(PATIENCE_S)
    assert len(caplog.messages) == 12
    assert caplog.messages[-1].startswith("90 requests are not in the log")


def test_tokenizing_before_a_cheap_run_is_not_a_wait_in_the_queue():
    call = Call(began=1.0, ran=(5.0, 5.0, 6.0), cheap=True)
    call.entered, call.left = 2.0, 7.0
    assert phases(call, 8.0) == {"decode": 4, "queue": 0, "run": 1, "encode": 2}


@pytest.mark.parametrize(
    ("batch", "expected"),
    [(NOT_YET_RUN, {"decode": 1, "queue": 8}), ((2, 2, 4.0), {"decode": 1, "queue": 2, "run": 6})],
)
def test_a_call_that_timed_out_shows_where_it_was(batch, expected):
    call = Call(began=1.0)
    call.entered, call.batch = 2.0, batch
    assert phases(call, 10.0) == expected
