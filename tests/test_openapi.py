"""The document is checked against a real server, in both directions."""

import json
import re
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from tensorgate.protocols import mlflow, tasks
from tensorgate.protocols.kserve import openapi
from tensorgate.protocols.kserve.rest import KServeRest
from tests.support import models
from tests.support.server import serve

DOCUMENT = openapi.document()
MODEL, VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
REGION = "/v2/systemsharedmemory/region/{region}"
X = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
INFER = {"inputs": [X | {"data": [[1, None, "Infinity"]]}], "id": "a", "parameters": {"priority": 1}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("add", "batched", "spare"):
        models.write(root / name / "1/model.onnx", models.add())
    models.write(
        root / "batched/config.pbtxt", "max_batch_size: 4 dynamic_batching {} version_policy { all {} }"
    )
    models.write(root / "broken/1/model.onnx", "not a model")
    with serve(root, "--shared-memory") as running:
        yield running


def closed(schema):
    """The schema with undocumented keys forbidden, so that a reply cannot outgrow the document."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


def check(value, described):
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator(closed(schema | {"components": DOCUMENT["components"]})).validate(value)


def call(server, path, body=None, status=200, **names):
    """Make a documented call, and check both bodies against the document."""
    method, operation = list(DOCUMENT["paths"][path].items())[0 if body is None else -1]
    if body is not None:
        check(body, operation["requestBody"])
    url = path.format(**{"name": "add", "version": 1, "region": "r"} | names)
    response = server.http.request(method, url, json=body)
    assert response.status_code == status, response.text
    length = int(response.headers.get("Inference-Header-Content-Length", len(response.content)))
    reply = json.loads(response.content[:length])
    described = operation["responses"][str(status)]
    assert response.headers["Content-Type"] in described["content"]
    check(reply, described)
    return reply


def test_the_server_gives_a_valid_document(server):
    served = server.http.get("/openapi.json").json()
    OpenAPIV31SpecValidator(served).validate()
    assert served == DOCUMENT


def test_documented_operations_and_routes_are_the_same():
    routes = [*tasks.endpoints(None, None).routes, *KServeRest(None, None, None, None).routes()]
    routes += mlflow.endpoints(None, None).routes[:1]  # the others are MLflow's own, outside /v2

    def route_of(method, path):
        url = re.sub(r"{\w+}", "1", path)
        return next(route for route in routes if route.method == method and re.fullmatch(route.pattern, url))

    reached = [route_of(method.upper(), path) for path, item in DOCUMENT["paths"].items() for method in item]
    assert [route for route in routes if route not in reached] == [route_of("GET", "/openapi.json")]


@pytest.mark.parametrize("name", ["add", "batched"])
def test_every_description_matches_its_schema(server, name):
    for path, item in DOCUMENT["paths"].items():
        if "get" in item and "{region}" not in path:
            call(server, path, name=name)


@pytest.mark.parametrize("model", [MODEL, VERSION])
def test_inference_matches_its_schema(server, model):
    assert call(server, f"{model}/infer", INFER)["outputs"][0]["data"] == [2, "NaN", "Infinity"]
    for parameters in ({"binary_data": True}, {"classification": 2}):
        call(server, f"{model}/infer", INFER | {"outputs": [{"name": "y", "parameters": parameters}]})


@pytest.mark.parametrize("call_name", ["", "/ready", "/config", "/stats", "/infer", "/infer_stream"])
@pytest.mark.parametrize(("name", "status"), [("absent", 404), ("broken", 503)])
def test_failures_are_documented(server, call_name, name, status):
    call(server, VERSION + call_name, INFER if "infer" in call_name else None, status, name=name)


def test_a_request_that_does_not_fit_is_documented(server):
    call(server, f"{MODEL}/infer", {"inputs": [X | {"data": [1]}]}, 400)


def test_the_repository_calls_match_their_schemas(server):
    call(
        server,
        "/v2/repository/models/{name}/unload",
        {"parameters": {"unload_dependents": False}},
        name="spare",
    )
    assert {entry["state"] for entry in call(server, "/v2/repository/index")} >= {"READY", "UNAVAILABLE"}
    call(server, "/v2/repository/models/{name}/load", name="spare")
    call(server, "/v2/repository/models/{name}/load", status=404, name="absent")
    assert len(call(server, "/v2/repository/index", {"ready": True})) == 3


def test_the_shared_memory_calls_match_their_schemas(server):
    memory = SharedMemory(create=True, size=24)
    try:
        place = {"key": f"/{memory.name}", "byte_size": 24}
        call(server, f"{REGION}/register", place)
        call(server, f"{REGION}/register", place, 409)
        assert call(server, f"{REGION}/status") == call(server, "/v2/systemsharedmemory/status") != []
        half = {"shared_memory_region": "r", "shared_memory_byte_size": 12}
        output = {"name": "y", "parameters": half | {"shared_memory_offset": 12}}
        call(server, f"{MODEL}/infer", {"inputs": [X | {"parameters": half}], "outputs": [output]})
        assert np.frombuffer(bytes(memory.buf), np.float32).tolist() == [0, 0, 0, 1, 1, 1]
        call(server, f"{REGION}/unregister")
        call(server, f"{REGION}/status", status=404)
        call(server, "/v2/systemsharedmemory/unregister")
    finally:
        memory.close()
        memory.unlink()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(server, encoding):
    listed = server.http.post("/v2/repository/index", content='{"ready": true}'.encode(encoding)).json()
    assert {entry["state"] for entry in listed} == {"READY"}


def test_a_task_that_the_model_lacks_is_documented(server):
    call(server, f"{MODEL}/tasks/{{task}}", {}, 400, task="solve")
    assert "/v2/models/add/infer" in call(server, f"{MODEL}/predict", {}, 400)["error"]
