"""A backend's own tasks get what tensors get: streams, deadlines, statistics and other processes."""

import json
import os
import sys

import psutil
import pytest

from tests.support.handlers import declare_backend
from tests.support.models import write
from tests.support.server import eventually, serve

PACKAGE = """
import json
import os
from dataclasses import dataclass
import numpy as np
from msgspec import Struct
from tensorgate import backends
from tensorgate.errors import InvalidArgument

class Options(Struct):
    step: int = 1

@dataclass
class Limit:
    limit: int

COUNT = backends.Task("count", Limit, int, streams=True)
PID = backends.Task("pid", dict, int)

class Counter(backends.Runner):
    description = backends.Description.of_tasks("counter", COUNT, PID)

    def __init__(self, file, context):
        self.start, self.step = int(file.read_text()), context.options.step

    def run(self, request, call):
        return os.getpid() if call.task == PID else self.count(request.limit)

    def count(self, limit):
        if limit < 0:
            raise InvalidArgument("the limit is negative")
        try:
            yield from range(self.start, limit, self.step)
        finally:
            os.write(1, b"closed %d\\n" % limit)

class Repeater(backends.Runner):
    number = backends.TensorSpec(np.dtype("int64"), (1,))
    signatures = {backends.DEFAULT_SIGNATURE: backends.Signature({"x": number}, {"y": number})}
    description = backends.Description(signatures, "repeater", streams=True, tasks=(backends.TENSORS, PID))

    def run(self, request, call):
        return os.getpid() if call.task == PID else ({"y": request["x"] * n} for n in (1, 2))

class Echo(backends.Runner):
    description = backends.Description.of_tasks("echo", backends.PREDICT)

    def run(self, request, call):
        said = request.json(list[str]) if request.is_json else len(request.body)
        return json.dumps([request.media_type, said]).encode()

def missing(file, context):
    import no_such_library

COUNTER = backends.Backend("counter", backends.by_suffix(".count"), Counter, Options)
APART = backends.Backend("apart", backends.by_suffix(".apart"), Counter, Options, own_process=True)
REPEATER = backends.Backend("repeater", backends.by_suffix(".repeat"), lambda *_: Repeater())
ECHO = backends.Backend("echo", backends.by_suffix(".echo"), lambda *_: Echo())
MISSING = backends.Backend("missing", backends.by_suffix(".missing"), missing, extra="own[library]")
"""


@pytest.fixture(scope="module", params=["", "--isolation=process", "--workers=2"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    write(folder / "own.py", PACKAGE)
    declare_backend(
        folder,
        "own:COUNTER",
        "own:APART",
        "own:REPEATER",
        "own:ECHO",
        "own:MISSING",
        "no_such_package:BACKEND",
    )
    for file in ("m/1/start.COUNT", "apart/1/start.apart", "missing/1/start.missing", "renamed/1/a.repeat"):
        write(folder / file, "3")
    write(folder / "echo/1/a.echo", "")
    write(folder / "renamed/1/mapping_config.json", '{"inputs": {"x": "a"}, "outputs": {"y": "b"}}')
    entries = [{"name": name, "base_path": name} for name in ("m", "apart", "missing", "renamed", "echo")]
    entries[0]["options"] = {"step": 2}
    config = write(
        folder / "config.json", json.dumps({"model_config_list": [{"config": e} for e in entries]})
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    with serve(config, *request.param.split(), env=environment) as running:
        yield running


def test_a_stream_arrives_as_events_and_obeys_the_options(server):
    reply = server.http.post("/v2/models/m/versions/1/tasks/count", json={"limit": 8})
    assert reply.text == "data: 3\n\ndata: 5\n\ndata: 7\n\n"


def test_a_mapping_renames_streamed_tensors_and_leaves_other_tasks_alone(server):
    reply = server.http.post("/v2/models/renamed/generate_stream", json={"a": 4})
    assert [json.loads(event.removeprefix("data: "))["b"] for event in reply.text.strip().split("\n\n")] == [
        4,
        8,
    ]
    assert psutil.pid_exists(server.http.post("/v2/models/renamed/tasks/pid", json={"any": 1}).json())


def test_a_client_that_leaves_closes_the_generator(server):
    with server.http.stream("POST", "/v2/models/m/tasks/count", json={"limit": 10**12}) as events:
        assert next(events.iter_lines()) == "data: 3"
    assert server.wait_for(f"closed {10**12}")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("tasks/count", '{"limit": -1}', "the limit is negative"),
        ("tasks/count", '{"limit": "a"}', "$.limit"),
        ("tasks/pid", "{", "not a request for pid"),
        ("tasks/other", "{}", "/v2/models/m/tasks/count"),
        ("predict", "{}", "/v2/models/m/tasks/count or /v2/models/m/tasks/pid"),
        ("infer", '{"inputs": []}', "/v2/models/m/tasks/count"),
    ],
)
def test_a_mistake_gets_a_400_that_names_it(server, path, body, words):
    reply = server.http.post(f"/v2/models/m/{path}", content=body)
    assert (reply.status_code, words in reply.json()["error"]) == (400, True), reply.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(server, encoding):
    reply = server.http.post("/v2/models/m/tasks/count", content='{"limit": 4}'.encode(encoding))
    assert reply.text == "data: 3\n\n"


@pytest.mark.parametrize(
    ("media_type", "body", "answer"),
    [
        ("Application/JSON; charset=utf-16", '["é"]'.encode("utf-16"), ["application/json", ["é"]]),
        ("application/x-www-form-urlencoded", b' ["a"]', ["application/x-www-form-urlencoded", ["a"]]),
        ("text/plain", b"[sic]", ["text/plain", 5]),
        ("image/jpeg", b"\xff\xd8\xff", ["image/jpeg", 3]),
    ],
)
def test_predict_hands_the_body_to_the_backend(server, media_type, body, answer):
    headers = {"content-type": media_type}
    assert (
        server.http.post("/v2/models/echo/versions/1/predict", content=body, headers=headers).json() == answer
    )


@pytest.mark.parametrize(
    ("start", "size", "status", "words"),
    [(b"[1]", 3, 400, "$[0]"), (b"[", 1, 400, "not valid JSON"), (b"[]", 2**25 + 1, 413, "33554432")],
)
def test_predict_refuses_a_bad_body(server, start, size, status, words):
    reply = server.http.post("/v2/models/echo/predict", content=start.ljust(size))
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_it_is_no_openai_model_and_the_console_knows_its_route(server):
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["renamed"]
    assert server.http.get("/v3/models/m").status_code == 404
    assert "model_version_status" in server.http.get("/v1/models/m").json()
    tasks = server.http.get("/ui/api/servables/m").json()["versions"]["1"]["tasks"]
    assert tasks[0]["route"] == "/v2/models/m/tasks/count"


def test_a_backend_may_ask_for_one_process_of_its_own(server):
    closing = {"connection": "close"}
    pids = {
        server.http.post("/v2/models/apart/tasks/pid", json={}, headers=closing).json() for _ in range(12)
    }
    assert len(pids) == 1
    assert server.process.pid not in pids


def test_calls_are_counted_and_timed(server):
    server.http.post("/v2/models/m/tasks/pid", json={})

    def counted():
        [model] = server.http.get("/v2/models/m/stats").json()["model_stats"]
        return model["inference_stats"]["queue"]["count"] and model["inference_stats"]["success"]["count"]

    assert eventually(counted)


def test_what_cannot_be_imported_is_named(server):
    assert server.wait_for("no_such_package:BACKEND cannot be used")
    assert server.wait_for(r"pip install 'own\[library\]'")
