"""Each served model's own operations, with its schema and an example."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tensorgate.core.servable import Description
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.core.tensors import DTYPE_NAMES, TensorSpec
from tensorgate.protocols.openapi.examples import task_body, tensor_body
from tensorgate.protocols.openapi.parts import FLAG, Json, Path, array, content, record, ref, relocated, run

_EVENTS = {"description": "Each answer is a server-sent event.", "content": {"text/event-stream": {}}}


class ModelPaths:
    """Describes one model in a document. `key` is a name for it that may stand in a component's."""

    def __init__(
        self, document: Json, name: str, key: str, description: Description, most_values: int
    ) -> None:
        self._document = document
        self._name = name
        self._key = key
        self._description = description
        self._most_values = most_values

    def __iter__(self) -> Iterator[Path]:
        """A route that models share is not repeated, and gets this one's example."""
        description = self._description
        for task, path in zip(description.tasks, description.url_paths(self._name), strict=True):
            if description.takes_http:
                yield self._http(path)
            elif task is TENSORS:
                yield self._tensors(path)
            elif task.route is None or task == PREDICT:
                yield self._plain(path, task)
            elif shared := self._document["paths"].get(path, {}).get("post"):
                self._add_example(shared["requestBody"]["content"], task)

    def _add_example(self, bodies: Json, task: Task[Any, Any]) -> None:
        if form := bodies.get("multipart/form-data"):  # whose file is the reader's to choose
            fields = self._document["components"]["schemas"][form["schema"]["$ref"].rpartition("/")[2]]
            fields["properties"]["model"].setdefault("examples", []).append(self._name)
        elif example := task_body(self._name, self._description, task):
            bodies["application/json"].setdefault("examples", {})[self._name] = {"value": example}

    def _http(self, path: str) -> Path:
        body = content("Add the fields that the graph's nodes read.", record({}, {"stream": FLAG}))
        answer = {"description": "What the graph emits.", "content": {"*/*": {}}}
        return run(
            path, f"{self._key}Post", "Send it a request", _with_example(body, {"stream": False}), answer
        )

    def _tensors(self, path: str) -> Path:
        description, signature = self._description, self._description.main_signature
        request, response = ref("InferRequest"), ref("InferResponse")
        if signature.typed:
            request = {"allOf": [request, record({"inputs": _tensor_list(signature.inputs, decodes=True)})]}
            response = {"allOf": [response, record({"outputs": _tensor_list(signature.outputs)})]}
        about = f"The inputs: {', '.join(map(_as_text, signature.inputs)) or 'any'}."
        if not signature.typed:
            about += " The model states no types or shapes, so fit the example's to it."
            one = {"shape": [1], "datatype": "FP32", "data": [1]}
            example: Json | None = {"inputs": [{"name": name, **one} for name in signature.inputs or ["x"]]}
        elif (example := tensor_body(description, self._most_values)) is None:
            about += " They are too large for an example here; the model's own page may have one."
        body = _with_example(content(about, request), example)
        if description.streams:
            return run(f"{path}_stream", f"{self._key}InferStream", "Run it on tensors", body, _EVENTS)
        return run(path, f"{self._key}Infer", "Run it on tensors", body, content("The outputs.", response))

    def _plain(self, path: str, task: Task[Any, Any]) -> Path:
        identifier = f"{self._key}Task{self._description.tasks.index(task)}"
        schemas = self._description.schemas if task == PREDICT else _own_schemas(task)
        request, response = (
            self._component(f"{identifier}{side.title()}", schemas.get(side))
            for side in ("request", "response")
        )
        if (example := task_body(self._name, self._description, task)) is None:
            picture = {"schema": {"type": "string", "format": "binary"}}
            body: Json = {
                "description": "A picture's file.",
                "content": {"application/octet-stream": picture},
            }
        else:
            body = _with_example(content("The request.", request or _schema_of(example)), example)
        answer = _EVENTS if task.streams else content("The result.", response)
        return run(
            path, identifier, "Run it on plain JSON" if example is not None else "Run it", body, answer
        )

    def _component(self, name: str, schema: Json | None) -> Json:
        if not schema:
            return {}
        self._document["components"]["schemas"][name] = relocated(schema, name)
        return ref(name)


def _as_text(name: str) -> str:
    """As a code span of Markdown, which no shorter run of backticks can end."""
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {' '.join(name.splitlines())} {fence}"


def _own_schemas(task: Task[Any, Any]) -> Json:
    try:
        return {"request": msgspec.json.schema(task.request), "response": msgspec.json.schema(task.result)}
    except TypeError:  # a type that JSON Schema cannot describe
        return {}


def _schema_of(example: Any) -> Json:
    """For a model that gives no schema, the keys of its example."""
    keys = example if isinstance(example, dict) else {}
    return record({key: {} for key in keys if key != "parameters"}) if keys else {}


def _with_example(body: Json, example: Any) -> Json:
    if example is not None:
        body["content"]["application/json"]["example"] = example
    return body


def _tensor_list(specs: Mapping[str, TensorSpec], decodes: bool = False) -> Json:
    """With `decodes`, a tensor that could be pictures may also come as BYTES."""
    choices = []
    for name, spec in specs.items():
        own: Json = {"name": {"const": name}, "datatype": {"const": DTYPE_NAMES.get(spec.dtype, "INVALID")}}
        if spec.shape is not None:
            sizes = [
                {"const": size} if size >= 0 else {"type": "integer", "minimum": 0} for size in spec.dims
            ]
            own["shape"] = {"type": "array", "minItems": len(sizes), "maxItems": len(sizes)}
            own["shape"] |= {"prefixItems": sizes} if sizes else {}
        choices.append(record(own) | {"title": f"{name}: {spec}"})
        if decodes and len(spec.shape or ()) in (4, 5) and not spec.dtype.hasobject:
            files = record({"name": {"const": name}, "datatype": {"const": "BYTES"}})
            choices.append(files | {"title": f"{name}: picture files, if its channels come last"})
    return array({"anyOf": choices} if choices else {})
