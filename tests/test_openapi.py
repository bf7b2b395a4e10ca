"""The document is checked against a real server, in both directions."""

import json
import re
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from markdown_it import MarkdownIt
from openapi_spec_validator import OpenAPIV31SpecValidator

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.core.tensors import TensorSpec
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Route
from tensorgate.protocols.openapi.document import document
from tensorgate.protocols.openapi.models import ModelPaths
from tensorgate.repository.catalog import Catalog
from tensorgate.server.app import App
from tests.support import models
from tests.support.handlers import handler
from tests.support.server import serve

EXAMPLES = Path(__file__).parents[1] / "examples"
SETTINGS = ServerSettings(None, console=True)
DOCUMENT = document(Catalog(), SETTINGS)
TYPED = """
@dataclasses.dataclass
class Line:
    text: str
    count: int
def predict(lines: list[Line]) -> list[str]:
    return [line.text * line.count for line in lines]
"""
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
    models.write(root / "pictures/1/model.onnx", models.add(shape=("n", 32, 32, 3)))
    models.write(root / "planes/1/model.onnx", models.add(shape=("n", 3, 32, 32)))
    handler(root / "typed/1/model.py", TYPED)
    models.write(root / "broken/1/model.onnx", "not a model")
    with serve(root, f"speak={EXAMPLES}/graph-events", "--shared-memory") as running:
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
    assert served["paths"].keys() > DOCUMENT["paths"].keys()


def undocumented(routes):
    """Each route that no operation reaches, or with an optional part, like a version, that none fills."""
    unreached = {route: {"", *re.compile(route.pattern).groupindex} for route in routes}
    for path, item in DOCUMENT["paths"].items():
        url = re.sub(r"{\w+}", "1", path.replace("{id}", "resp_1"))
        for method in map(str.upper, item):
            found = [each for each in routes if each.method == method and re.fullmatch(each.pattern, url)]
            assert found, f"{method} {path} is not a route"
            route = found[0]
            assert route.catch_all == (path == "/v3/{name}"), f"{path} is not a route"
            parts = re.fullmatch(route.pattern, url).groupdict()
            unreached[route] -= {"", *(name for name, text in parts.items() if text is not None)}
    return [(route.method, route.pattern, parts) for route, parts in unreached.items() if parts]


def test_documented_operations_and_routes_are_the_same():
    """A new route gets its description in protocols/openapi."""
    with ServerCore() as engine:
        routes = App(engine, SETTINGS).routes

    assert undocumented(routes) == []
    forgotten = Route("POST", "/v2/models/(?P<name>[^/]+)/explain", None)
    assert undocumented([forgotten, *routes]) == [("POST", forgotten.pattern, {"", "name"})]


def examples_in(served):
    for path, item in served["paths"].items():
        body = item.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json", {})
        if "example" in body and path.startswith("/v2"):
            yield path, body, item["post"]["responses"]["200"]["content"]["application/json"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", {"add/infer", "batched/infer", "pictures/infer", "spare/infer", "typed/infer", "typed/predict"}),
        ("?model=planes", {"planes/infer"}),
    ],
)
def test_each_models_example_fits_its_own_schema_and_is_answered(server, query, expected):
    served = server.http.get(f"/openapi.json{query}").json()

    def validator(described):
        return Draft202012Validator(described["schema"] | {"components": served["components"]})

    assert {path.removeprefix("/v2/models/") for path, *_ in examples_in(served)} == expected
    for path, body, answer in examples_in(served):
        validator(body).validate(body["example"])
        assert not validator(body).is_valid({"inputs": [X | {"name": "other", "data": [1, 2, 3]}]})
        reply = server.http.post(path, json=body["example"])
        assert reply.status_code == 200, reply.text
        validator(answer).validate(reply.json())


def test_a_graph_that_takes_http_is_shown_and_listed_at_its_own_route(server):
    [(path, item)] = server.http.get("/openapi.json?model=speak").json()["paths"].items()
    [listed] = [each for each in server.http.get("/v2/models").json()["models"] if each["name"] == "speak"]
    assert listed["routes"] == [path] == ["/v3/speak"]
    example = item["post"]["requestBody"]["content"]["application/json"]["example"]
    assert server.http.post(path, json=example | {"text": "one two"}).json() == {"word": "one"}


def test_an_inputs_name_cannot_become_markup():
    name = "a`` [link](x)\n\n# `b"
    description = Description(
        {DEFAULT_SIGNATURE: Signature({name: TensorSpec(np.dtype("f4"), (1,))}, {})}, ""
    )
    [(_, item)] = ModelPaths(DOCUMENT, "m", "m", description, 1)
    shown = MarkdownIt().render(item["post"]["requestBody"]["description"])
    assert shown == "<p>The inputs: <code>a`` [link](x)  # `b</code>.</p>\n"


def test_a_field_that_is_only_refused_is_not_offered():
    fields = DOCUMENT["components"]["schemas"]["ChatRequest"]["properties"]
    assert ("messages" in fields, "max_tokens" in fields, "web_search_options" in fields) == (
        True,
        True,
        False,
    )


def test_the_root_leads_to_the_console(server):
    assert server.http.get("/", follow_redirects=True).url.path == "/ui/"


@pytest.mark.parametrize("name", ["add", "batched"])
def test_every_description_matches_its_schema(server, name):
    for path, item in DOCUMENT["paths"].items():
        is_json = "application/json" in item.get("get", {}).get("responses", {}).get("200", {}).get(
            "content", {}
        )
        if is_json and not re.search("{(region|label|id)}|^/v3", path):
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
    assert len(call(server, "/v2/repository/index", {"ready": True})) == 7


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
