"""The OpenAPI document of the KServe REST routes, of `predict`, and of a backend's own tasks."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from google.protobuf import message_factory

from tensorgate import __version__
from tensorgate.config.triton.model_config import ModelConfig, as_json
from tensorgate.core.tasks.prediction import MAX_PREDICT_BYTES
from tensorgate.core.tensors import DTYPES, MAX_RANK

Json = dict[str, Any]
Path = tuple[str, Json]
"""One entry of `paths`."""

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_COUNT = {"type": "integer", "minimum": 0}
_HEADER_LENGTH = "Inference-Header-Content-Length"

_PATH_PARAMETERS = {
    "name": {"description": "The model's name. A slash in it may be escaped or not.", "schema": _TEXT},
    "version": {"description": "A version number.", "schema": {"type": "string", "pattern": "^[0-9]+$"}},
    "task": {"description": "The name of a task that the model's backend defines.", "schema": _TEXT},
    "region": {"description": "The name under which a region is registered.", "schema": _TEXT},
}
_FAILURES = {
    400: "The request is malformed, or does not fit the model.",
    404: "There is no such model, version or region.",
    409: "A region of that name is already registered.",
    413: "The body is over the size limit, before or after decompression.",
    429: "The model's queue is full.",
    501: "Shared memory is off, or is CUDA's.",
    503: "The model is not ready.",
    504: "The request's timeout passed.",
}


def document() -> Json:
    paths: Json = {}
    for path, item in chain(
        _server_paths(), _model_paths(), _repository_paths(), _settings_paths(), _shared_memory_paths()
    ):
        paths.setdefault(path, {}).update(item)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Tensorgate",
            "version": __version__,
            "description": "The KServe v2 inference protocol, with the extensions that Triton's clients use.",
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "paths": paths,
        "components": {"schemas": _inference_schemas() | _description_schemas()},
    }


def _server_paths() -> Iterator[Path]:
    yield _get("/v2", "serverMetadata", "Describe the server", _ref("ServerMetadata"))
    yield _get("/v2/health/live", "serverLive", "Tell that the process answers", _object({"live": _FLAG}))
    summary = "Tell whether start-up is over and shutdown has not begun"
    yield _operation("get", "/v2/health/ready", "serverReady", summary, _readiness())


def _model_paths() -> Iterator[Path]:
    yield _get("/v2/models/stats", "allStatistics", "Count the work of every model", _ref("Statistics"))
    for model, kind in (("/v2/models/{name}", "model"), ("/v2/models/{name}/versions/{version}", "version")):
        for end, name, summary, schema in (
            ("", "Metadata", "Describe inputs and outputs", "ModelMetadata"),
            ("/config", "Config", "Describe it as Triton does", "ModelConfig"),
            ("/stats", "Statistics", "Count its work", "Statistics"),
        ):
            yield _get(model + end, kind + name, summary, _ref(schema), 404, 503)
        ready = _readiness(name=_TEXT) | _failures(404)
        yield _operation("get", f"{model}/ready", f"{kind}Ready", "Tell whether it can take requests", ready)
        yield _infer(f"{model}/infer", f"{kind}Infer")
        yield _events(f"{model}/infer_stream", f"{kind}InferStream", _ref("InferRequest"), "an InferResponse")
        keyed = {"type": "object", "description": "A key for each input, and optionally `parameters`."}
        reply = "an object with `model_name`, `model_version` and a key for each output"
        both = _json("The inputs.", keyed), _json(f"It is {reply}.", {"type": "object"})
        yield _run(f"{model}/generate", f"{kind}Generate", "Run the model on plain values", *both)
        yield _events(f"{model}/generate_stream", f"{kind}GenerateStream", keyed, reply)
        result = _json("The result. A task that streams sends each of its results as an event.", {})
        result["content"]["text/event-stream"] = {}
        body = _json("The task's request, whose fields its backend defines.", {})
        yield _run(f"{model}/tasks/{{task}}", f"{kind}Task", "Run a task of its own", body, result)
        yield _predict(f"{model}/predict", f"{kind}Predict")
        table = _json("One of MLflow's `dataframe_records`, `dataframe_split`, `instances` and `inputs`.", {})
        table["content"]["text/csv"] = {}
        answer = _json("The predictions.", _object({"predictions": {}}))
        yield _run(f"{model}/invocations", f"{kind}Invocations", "Run the model on a table", table, answer)


def _predict(path: str, identifier: str) -> Path:
    body = _json(
        "For a Hugging Face task, `inputs` and optionally `parameters`, or a picture's file. For a Python "
        f"model, its arguments. The limit is {MAX_PREDICT_BYTES // 2**20} MiB.",
        {},
    )
    body["content"]["image/*"] = {}
    answer = _json("What the model's own library returns.", {})
    return _run(path, identifier, "Run the model on plain JSON or a picture", body, answer)


def _infer(path: str, identifier: str) -> Path:
    header = {"description": "How many bytes of the uncompressed body are JSON.", "schema": _COUNT}
    body = _json(
        f"With `{_HEADER_LENGTH}`, the body is JSON followed by the bytes of each input that has "
        "`binary_data_size`, in order. These are little-endian and row-major; each BYTES element is a "
        "32-bit length and then its bytes.",
        _ref("InferRequest"),
    )
    answer = _json("The outputs. Any binary ones follow the JSON, in order.", _ref("InferResponse"))
    body["content"]["application/octet-stream"] = answer["content"]["application/octet-stream"] = {}
    answer["headers"] = {_HEADER_LENGTH: header}
    parameters = [
        {"name": _HEADER_LENGTH, "in": "header", **header},
        {"name": "Content-Encoding", "in": "header", "schema": {"enum": ["gzip", "deflate", "identity"]}},
    ]
    return _run(path, identifier, "Run the model", body, answer, parameters=parameters)


def _events(path: str, identifier: str, body: Json, event: str) -> Path:
    summary = "Run the model, and send each of its answers as a server-sent event"
    meaning = f"The data of each event is {event}. After a failure, the last is an object with `error`."
    answer = {"description": meaning, "content": {"text/event-stream": {}}}
    return _run(path, identifier, summary, _json("The inputs.", body), answer)


def _repository_paths() -> Iterator[Path]:
    index = _object({}, {"ready": {**_FLAG, "description": "List only the versions that serve."}})
    yield _post("/v2/repository/index", "index", "List every version", index, _array(_ref("IndexEntry")), 400)
    dependents = {**_FLAG, "description": "Also unload the models that this one calls."}
    unload = _object({}, {"parameters": _parameters(unload_dependents=dependents)})
    config = {**_TEXT, "description": "A ModelConfig in JSON, to stand in for the model's config.pbtxt."}
    load = _object({}, {"parameters": _object({}, {"config": config})})
    for verb, summary, body in (
        ("load", "Load a model from the server's sources; no files may be sent", load),
        ("unload", "Stop serving a model until it is loaded again", unload),
    ):
        reply = _object({"name": _TEXT, verb: _FLAG})
        yield _post(f"/v2/repository/models/{{name}}/{verb}", verb, summary, body, reply, 400, 404)


def _settings_paths() -> Iterator[Path]:
    logging: Json = dict.fromkeys(("log_info", "log_warning", "log_error"), _FLAG)
    logging |= {"log_verbose_level": _COUNT, "log_format": {"enum": ["default", "ISO8601"]}}
    tracing: Json = {
        key: {"type": ["string", "null"]} for key in ("trace_rate", "trace_count", "log_frequency")
    }
    tracing["trace_level"] = {"type": ["array", "null"], "items": {"enum": ["OFF", "TIMESTAMPS"]}}
    for path, name, changed, fixed in (
        ("/v2/logging", "LogSettings", logging, ("log_file",)),
        ("/v2/trace/setting", "TraceSettings", tracing, ("trace_file", "trace_mode")),
        ("/v2/models/{name}/trace/setting", "ModelTraceSettings", tracing, ("trace_file", "trace_mode")),
    ):
        reply = _object(changed | dict.fromkeys(fixed, _TEXT))
        yield _get(path, f"get{name}", "Show the settings", reply)
        yield _post(path, f"update{name}", "Change some settings", _object({}, changed), reply, 400)


def _shared_memory_paths() -> Iterator[Path]:
    key = {**_TEXT, "description": "The name of a POSIX shared memory object, such as `/data`."}
    place = _object({"key": key, "byte_size": _COUNT}, {"offset": _COUNT})
    regions = _array(_object({"name": _TEXT, **place["properties"]}))
    every, one, done = "/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{region}", _object({})
    yield _get(f"{every}/status", "allRegions", "List the regions of shared memory", regions)
    yield _get(f"{one}/status", "region", "Describe a region", regions, 404)
    yield _post(f"{one}/register", "register", "Register a region", place, done, 400, 409, 501)
    yield _post(f"{one}/unregister", "unregister", "Forget a region", None, done)
    yield _post(f"{every}/unregister", "unregisterAll", "Forget every region", None, done)
    every, one = every.replace("system", "cuda"), one.replace("system", "cuda")
    yield _get(f"{every}/status", "allCudaRegions", "List none, as CUDA's regions are not supported", regions)
    yield _operation("post", f"{one}/register", "registerCuda", "Always refused", _failures(501))
    yield _post(f"{every}/unregister", "unregisterAllCuda", "Do nothing", None, done)


def _inference_schemas() -> Json:
    tensor = {"name": _TEXT, "datatype": _ref("Datatype"), "shape": _array(_COUNT, maxItems=MAX_RANK)}
    shared: Json = {
        "shared_memory_region": _TEXT,
        "shared_memory_offset": _COUNT,
        "shared_memory_byte_size": _COUNT,
    }
    content_type = {**_TEXT, "description": "`base64` for BYTES that travel in that encoding."}
    elsewhere = _parameters(binary_data_size=_COUNT, content_type=content_type, **shared) | {
        "description": "Where the values are, for a tensor without `data`."
    }
    sequence_id = {
        "type": ["integer", "string"],
        "description": "For a model that keeps state between calls.",
    }
    request_parameters = _parameters(
        binary_data_output={**_FLAG, "description": "The default for each output's `binary_data`."},
        priority={**_COUNT, "description": "1 is served first, then 2, and so on. 0, for none, comes last."},
        timeout={**_COUNT, "description": "In microseconds."},
        signature_name={**_TEXT, "description": "For a model with several signatures."},
        sequence_id=sequence_id,
        sequence_start=_FLAG,
        sequence_end=_FLAG,
    )
    output_parameters = _parameters(
        binary_data=_FLAG,
        content_type=content_type,
        classification={**_COUNT, "description": "Return this many best classes, as `score:index[:label]`."},
        **shared,
    )
    return {
        "Datatype": {"type": "string", "enum": list(DTYPES)},
        "InputData": _array(
            {
                "anyOf": [
                    {"type": ["number", "boolean", "string", "null"]},
                    _object({"b64": _TEXT}),
                    _ref("InputData"),
                ]
            },
            description='Row-major, flat or nested. A float may be "NaN", null (NaN) or "[-]Infinity".',
        ),
        "InferRequest": _object(
            {"inputs": _array(_object(tensor, {"data": _ref("InputData"), "parameters": elsewhere}))},
            {
                "id": {**_TEXT, "description": "Repeated in the response."},
                "parameters": request_parameters,
                "outputs": _array(
                    _object({"name": _TEXT}, {"parameters": output_parameters}),
                    description="The outputs wanted. The default is all of them.",
                ),
            },
        ),
        "OutputData": _array(
            {"type": ["number", "boolean", "string"]},
            description='Row-major and flat. Floats include "NaN", "Infinity" and "-Infinity".',
        ),
        "InferResponse": _object(
            {
                "model_name": _TEXT,
                "model_version": _TEXT,
                "outputs": _array(_object(tensor, {"data": _ref("OutputData"), "parameters": elsewhere})),
            },
            {"id": _TEXT, "parameters": _parameters(sequence_id=sequence_id)},
        ),
        "Error": _object({"error": _TEXT}),
    }


def _description_schemas() -> Json:
    dims = _array({"type": "integer", "minimum": -1}, description="-1 stands for a size that may vary.")
    datatype = {"type": "string", "enum": [*DTYPES, "INVALID"]}
    tensors = _array(_object({"name": _TEXT, "datatype": datatype, "shape": dims}))
    stages = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output")
    statistics = {
        "name": _TEXT,
        "version": _TEXT,
        "last_inference": {**_COUNT, "description": "In milliseconds since 1970."},
        "inference_count": _COUNT,
        "execution_count": _COUNT,
        "inference_stats": _object(dict.fromkeys((*stages, "cache_hit", "cache_miss"), _ref("Duration"))),
        "batch_stats": _array({"type": "object"}),
    }
    return {
        "ServerMetadata": _object({"name": _TEXT, "version": _TEXT, "extensions": _array(_TEXT)}),
        "ModelMetadata": _object(
            {
                "name": _TEXT,
                "versions": _array(_TEXT),
                "platform": _TEXT,
                "inputs": tensors,
                "outputs": tensors,
            },
            {
                "rt_info": {
                    "type": "object",
                    "description": "The model's own metadata, with text for values.",
                },
                "properties": {
                    "type": "object",
                    "description": "`OUTPUT.classes` and `optional_inputs`, as JSON text.",
                },
            },
        ),
        "ModelConfig": _message_schema(ModelConfig.DESCRIPTOR),
        "Duration": _object({"count": _COUNT, "ns": _COUNT}),
        "Statistics": _object({"model_stats": _array(_object(statistics))}),
        "IndexEntry": _object(
            {
                "name": _TEXT,
                "version": _TEXT,
                "state": {"type": "string", "enum": ["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]},
                "reason": {**_TEXT, "description": "Why the version does not serve."},
            }
        ),
    }


def _message_schema(message: Any) -> Json:
    """Of a protobuf message, in the JSON that Triton makes of it."""

    def one(field: Any) -> Json:
        if field.message_type:
            return _message_schema(field.message_type)
        if field.enum_type:
            return {**_TEXT, "enum": list(field.enum_type.values_by_name)}
        return (
            _FLAG
            if field.type == field.TYPE_BOOL
            else _TEXT
            if field.type == field.TYPE_STRING
            else {"type": "number"}
        )

    empty = as_json(message_factory.GetMessageClass(message)())
    always, sometimes = {}, {}
    for field in message.fields:
        if field.name not in empty:
            sometimes[field.name] = one(field)
        elif isinstance(empty[field.name], dict):
            always[field.name] = {
                "type": "object",
                "additionalProperties": one(field.message_type.fields_by_name["value"]),
            }
        else:
            always[field.name] = _array(one(field)) if isinstance(empty[field.name], list) else one(field)
    return _object(always, sometimes)


def _operation(method: str, path: str, identifier: str, summary: str, responses: Json, **more: Any) -> Path:
    in_path = [
        {"name": name, "in": "path", "required": True, **_PATH_PARAMETERS[name]}
        for name in re.findall(r"{(\w+)}", path)
    ]
    operation = {
        "operationId": identifier,
        "summary": summary,
        **more,
        "parameters": in_path + more.get("parameters", []),
        "responses": {**responses, "default": _json("Any other failure.", _ref("Error"))},
    }
    return path, {method: operation}


def _get(path: str, identifier: str, summary: str, schema: Json, *failures: int) -> Path:
    responses = {"200": _json("Success.", schema), **_failures(*failures)}
    return _operation("get", path, identifier, summary, responses)


def _post(path: str, identifier: str, summary: str, body: Json | None, reply: Json, *failures: int) -> Path:
    responses = {"200": _json("Success.", reply), **_failures(*failures)}
    if body is None:
        return _operation("post", path, identifier, summary, responses)
    request = {"required": bool(body["required"]), "content": {"application/json": {"schema": body}}}
    return _operation("post", path, identifier, summary, responses, requestBody=request)


def _run(path: str, identifier: str, summary: str, body: Json, answer: Json, **more: Any) -> Path:
    responses = {"200": answer, **_failures(400, 404, 413, 429, 503, 504)}
    return _operation(
        "post", path, identifier, summary, responses, requestBody=body | {"required": True}, **more
    )


def _readiness(**more: Json) -> Json:
    return dict.fromkeys(("200", "503"), _json("Whether it is ready.", _object({**more, "ready": _FLAG})))


def _failures(*statuses: int) -> Json:
    return {str(status): _json(_FAILURES[status], _ref("Error")) for status in statuses}


def _json(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _parameters(**known: Json) -> Json:
    return _object({}, known) | {"additionalProperties": {"type": ["string", "number", "boolean"]}}


def _array(items: Json, **more: Any) -> Json:
    return {"type": "array", "items": items, **more}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}
