"""The pieces that an OpenAPI document is made of."""

import re
from typing import Any

Json = dict[str, Any]
Path = tuple[str, Json]
"""One entry of `paths`."""

TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 0}
_PATH_PARAMETERS = {
    "name": {"description": "The model's name. A slash in it may be escaped or not.", "schema": TEXT},
    "version": {"description": "A version number.", "schema": {"type": "string", "pattern": "^[0-9]+$"}},
    "task": {"description": "The name of a task that the model's backend defines.", "schema": TEXT},
    "label": {"description": "A version's label.", "schema": TEXT},
    "id": {"description": "A stored response's id.", "schema": {"type": "string", "pattern": "^resp_"}},
    "file": {"description": "The name of one of the page's files.", "schema": TEXT},
    "region": {"description": "The name under which a region is registered.", "schema": TEXT},
}
_FAILURES = {
    400: "The request is malformed, or does not fit the model.",
    404: "There is no such model, version or region.",
    409: "A region of that name is already registered.",
    412: "The change cannot be made now, or what it needs did not load.",
    413: "The body is over the size limit, before or after decompression.",
    429: "The model's queue is full.",
    501: "Shared memory is off, or is CUDA's.",
    503: "The model is not ready.",
    504: "The request's timeout passed.",
}


def operation(method: str, path: str, identifier: str, summary: str, responses: Json, **more: Any) -> Path:
    in_path = [
        {"name": name, "in": "path", "required": True, **_PATH_PARAMETERS[name]}
        for name in re.findall(r"{(\w+)}", path)
    ]
    described = {
        "operationId": identifier,
        "summary": summary,
        **more,
        "parameters": in_path + more.get("parameters", []),
        "responses": {**responses, "default": content("Any other failure.", ref("Error"))},
    }
    return path, {method: described}


def get(path: str, identifier: str, summary: str, schema: Json, *statuses: int) -> Path:
    responses = {"200": content("Success.", schema), **failures(*statuses)}
    return operation("get", path, identifier, summary, responses)


def post(path: str, identifier: str, summary: str, body: Json | None, reply: Json, *statuses: int) -> Path:
    responses = {"200": content("Success.", reply), **failures(*statuses)}
    if body is None:
        return operation("post", path, identifier, summary, responses)
    request = {"required": bool(body["required"]), "content": {"application/json": {"schema": body}}}
    return operation("post", path, identifier, summary, responses, requestBody=request)


def run(path: str, identifier: str, summary: str, body: Json, answer: Json, **more: Any) -> Path:
    responses = {"200": answer, **failures(400, 404, 413, 429, 503, 504)}
    return operation(
        "post", path, identifier, summary, responses, requestBody=body | {"required": True}, **more
    )


def failures(*statuses: int) -> Json:
    return {str(status): content(_FAILURES[status], ref("Error")) for status in statuses}


def content(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def record(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def parameters(**known: Json) -> Json:
    return record({}, known) | {"additionalProperties": {"type": ["string", "number", "boolean"]}}


def array(items: Json, **more: Any) -> Json:
    return {"type": "array", "items": items, **more}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def relocated(schema: Any, name: str) -> Any:
    """A JSON Schema whose own references still hold once it is the component `name`."""
    if isinstance(schema, list):
        return [relocated(each, name) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: relocated(value, name) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = ref(name)["$ref"] + target[1:]
    return moved
