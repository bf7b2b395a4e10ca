"""The KServe routes, with `predict` and a backend's own tasks."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from google.protobuf import message_factory

from tensorgate.config.triton.model_config import ModelConfig, as_json
from tensorgate.core.tasks.prediction import MAX_PREDICT_BYTES
from tensorgate.core.tensors import DTYPES, MAX_RANK
from tensorgate.protocols.openapi.parts import (
    COUNT,
    FLAG,
    TEXT,
    Json,
    Path,
    array,
    content,
    failures,
    get,
    operation,
    parameters,
    post,
    record,
    ref,
    run,
)

_HEADER_LENGTH = "Inference-Header-Content-Length"


def paths() -> Iterator[Path]:
    return chain(
        _server_paths(), _model_paths(), _repository_paths(), _settings_paths(), _shared_memory_paths()
    )


def schemas() -> Json:
    return _inference_schemas() | _description_schemas()


def _server_paths() -> Iterator[Path]:
    yield get("/v2", "serverMetadata", "Describe the server", ref("ServerMetadata"))
    yield get("/v2/health/live", "serverLive", "Tell that the process answers", record({"live": FLAG}))
    summary = "Tell whether start-up is over and shutdown has not begun"
    yield operation("get", "/v2/health/ready", "serverReady", summary, _readiness())


def _model_paths() -> Iterator[Path]:
    listed: Json = {"name": TEXT, "versions": array(TEXT), "default_version": {"type": ["string", "null"]}}
    listed |= {"state": {"enum": ["READY", "LOADING", "UNAVAILABLE"]}, "reason": TEXT, "platform": TEXT}
    listed["routes"] = array(TEXT, description="Where to call it.")
    yield get("/v2/models", "listModels", "List what is served", record({"models": array(record(listed))}))
    yield get("/v2/models/stats", "allStatistics", "Count the work of every model", ref("Statistics"))
    for model, kind in (("/v2/models/{name}", "model"), ("/v2/models/{name}/versions/{version}", "version")):
        for end, name, summary, schema in (
            ("", "Metadata", "Describe inputs and outputs", "ModelMetadata"),
            ("/config", "Config", "Describe it as Triton does", "ModelConfig"),
            ("/stats", "Statistics", "Count its work", "Statistics"),
        ):
            yield get(model + end, kind + name, summary, ref(schema), 404, 503)
        ready = _readiness(name=TEXT) | failures(404)
        yield operation("get", f"{model}/ready", f"{kind}Ready", "Tell whether it can take requests", ready)
        yield _infer(f"{model}/infer", f"{kind}Infer")
        yield _events(f"{model}/infer_stream", f"{kind}InferStream", ref("InferRequest"), "an InferResponse")
        keyed = {"type": "object", "description": "A key for each input, and optionally `parameters`."}
        reply = "an object with `model_name`, `model_version` and a key for each output"
        both = content("The inputs.", keyed), content(f"It is {reply}.", {"type": "object"})
        yield run(f"{model}/generate", f"{kind}Generate", "Run the model on plain values", *both)
        yield _events(f"{model}/generate_stream", f"{kind}GenerateStream", keyed, reply)
        result = content("The result. A task that streams sends each of its results as an event.", {})
        result["content"]["text/event-stream"] = {}
        body = content("The task's request, whose fields its backend defines.", {})
        yield run(f"{model}/tasks/{{task}}", f"{kind}Task", "Run a task of its own", body, result)
        yield _predict(f"{model}/predict", f"{kind}Predict")


def _predict(path: str, identifier: str) -> Path:
    body = content(
        "For a Hugging Face task, `inputs` and optionally `parameters`, or a picture's file. For a Python "
        f"model, its arguments. The limit is {MAX_PREDICT_BYTES // 2**20} MiB.",
        {},
    )
    body["content"]["image/*"] = {}
    answer = content("What the model's own library returns.", {})
    return run(path, identifier, "Run the model on plain JSON or a picture", body, answer)


def _infer(path: str, identifier: str) -> Path:
    header = {"description": "How many bytes of the uncompressed body are JSON.", "schema": COUNT}
    body = content(
        f"With `{_HEADER_LENGTH}`, the body is JSON followed by the bytes of each input that has "
        "`binary_data_size`, in order. These are little-endian and row-major; each BYTES element is a "
        "32-bit length and then its bytes.",
        ref("InferRequest"),
    )
    answer = content("The outputs. Any binary ones follow the JSON, in order.", ref("InferResponse"))
    body["content"]["application/octet-stream"] = answer["content"]["application/octet-stream"] = {}
    answer["headers"] = {_HEADER_LENGTH: header}
    headers = [
        {"name": _HEADER_LENGTH, "in": "header", **header},
        {"name": "Content-Encoding", "in": "header", "schema": {"enum": ["gzip", "deflate", "identity"]}},
    ]
    return run(path, identifier, "Run the model", body, answer, parameters=headers)


def _events(path: str, identifier: str, body: Json, event: str) -> Path:
    summary = "Run the model, and send each of its answers as a server-sent event"
    meaning = f"The data of each event is {event}. After a failure, the last is an object with `error`."
    answer = {"description": meaning, "content": {"text/event-stream": {}}}
    return run(path, identifier, summary, content("The inputs.", body), answer)


def _repository_paths() -> Iterator[Path]:
    index = record({}, {"ready": {**FLAG, "description": "List only the versions that serve."}})
    yield post("/v2/repository/index", "index", "List every version", index, array(ref("IndexEntry")), 400)
    dependents = {**FLAG, "description": "Also unload the models that this one calls."}
    unload = record({}, {"parameters": parameters(unload_dependents=dependents)})
    config = {**TEXT, "description": "A ModelConfig in JSON, to stand in for the model's config.pbtxt."}
    load = record({}, {"parameters": record({}, {"config": config})})
    for verb, summary, body in (
        ("load", "Load a model from the server's sources; no files may be sent", load),
        ("unload", "Stop serving a model until it is loaded again", unload),
    ):
        reply = record({"name": TEXT, verb: FLAG})
        yield post(f"/v2/repository/models/{{name}}/{verb}", verb, summary, body, reply, 400, 404)


def _settings_paths() -> Iterator[Path]:
    logging: Json = dict.fromkeys(("log_info", "log_warning", "log_error"), FLAG)
    logging |= {"log_verbose_level": COUNT, "log_format": {"enum": ["default", "ISO8601"]}}
    tracing: Json = {
        key: {"type": ["string", "null"]} for key in ("trace_rate", "trace_count", "log_frequency")
    }
    tracing["trace_level"] = {"type": ["array", "null"], "items": {"enum": ["OFF", "TIMESTAMPS"]}}
    for path, name, changed, fixed in (
        ("/v2/logging", "LogSettings", logging, ("log_file",)),
        ("/v2/trace/setting", "TraceSettings", tracing, ("trace_file", "trace_mode")),
        ("/v2/models/{name}/trace/setting", "ModelTraceSettings", tracing, ("trace_file", "trace_mode")),
    ):
        reply = record(changed | dict.fromkeys(fixed, TEXT))
        yield get(path, f"get{name}", "Show the settings", reply)
        yield post(path, f"update{name}", "Change some settings", record({}, changed), reply, 400)


def _shared_memory_paths() -> Iterator[Path]:
    key = {**TEXT, "description": "The name of a POSIX shared memory object, such as `/data`."}
    place = record({"key": key, "byte_size": COUNT}, {"offset": COUNT})
    regions = array(record({"name": TEXT, **place["properties"]}))
    every, one, done = "/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{region}", record({})
    yield get(f"{every}/status", "allRegions", "List the regions of shared memory", regions)
    yield get(f"{one}/status", "region", "Describe a region", regions, 404)
    yield post(f"{one}/register", "register", "Register a region", place, done, 400, 409, 501)
    yield post(f"{one}/unregister", "unregister", "Forget a region", None, done)
    yield post(f"{every}/unregister", "unregisterAll", "Forget every region", None, done)
    every, one = every.replace("system", "cuda"), one.replace("system", "cuda")
    yield get(f"{every}/status", "allCudaRegions", "List none, as CUDA's regions are not supported", regions)
    yield get(f"{one}/status", "cudaRegion", "Find none", regions, 404)
    yield post(f"{one}/unregister", "unregisterCuda", "Do nothing", None, done)
    yield operation("post", f"{one}/register", "registerCuda", "Always refused", failures(501))
    yield post(f"{every}/unregister", "unregisterAllCuda", "Do nothing", None, done)


def _inference_schemas() -> Json:
    tensor = {"name": TEXT, "datatype": ref("Datatype"), "shape": array(COUNT, maxItems=MAX_RANK)}
    shared: Json = {
        "shared_memory_region": TEXT,
        "shared_memory_offset": COUNT,
        "shared_memory_byte_size": COUNT,
    }
    content_type = {**TEXT, "description": "`base64` for BYTES that travel in that encoding."}
    elsewhere = parameters(binary_data_size=COUNT, content_type=content_type, **shared) | {
        "description": "Where the values are, for a tensor without `data`."
    }
    sequence_id = {
        "type": ["integer", "string"],
        "description": "For a model that keeps state between calls.",
    }
    request_parameters = parameters(
        binary_data_output={**FLAG, "description": "The default for each output's `binary_data`."},
        priority={**COUNT, "description": "1 is served first, then 2, and so on. 0, for none, comes last."},
        timeout={**COUNT, "description": "In microseconds."},
        signature_name={**TEXT, "description": "For a model with several signatures."},
        sequence_id=sequence_id,
        sequence_start=FLAG,
        sequence_end=FLAG,
    )
    output_parameters = parameters(
        binary_data=FLAG,
        content_type=content_type,
        classification={**COUNT, "description": "Return this many best classes, as `score:index[:label]`."},
        **shared,
    )
    return {
        "Datatype": {"type": "string", "enum": list(DTYPES)},
        "InputData": array(
            {
                "anyOf": [
                    {"type": ["number", "boolean", "string", "null"]},
                    record({"b64": TEXT}),
                    ref("InputData"),
                ]
            },
            description='Row-major, flat or nested. A float may be "NaN", null (NaN) or "[-]Infinity".',
        ),
        "InferRequest": record(
            {"inputs": array(record(tensor, {"data": ref("InputData"), "parameters": elsewhere}))},
            {
                "id": {**TEXT, "description": "Repeated in the response."},
                "parameters": request_parameters,
                "outputs": array(
                    record({"name": TEXT}, {"parameters": output_parameters}),
                    description="The outputs wanted. The default is all of them.",
                ),
            },
        ),
        "OutputData": array(
            {"type": ["number", "boolean", "string"]},
            description='Row-major and flat. Floats include "NaN", "Infinity" and "-Infinity".',
        ),
        "InferResponse": record(
            {
                "model_name": TEXT,
                "model_version": TEXT,
                "outputs": array(record(tensor, {"data": ref("OutputData"), "parameters": elsewhere})),
            },
            {"id": TEXT, "parameters": parameters(sequence_id=sequence_id)},
        ),
        "Error": record({"error": TEXT}),
    }


def _description_schemas() -> Json:
    dims = array({"type": "integer", "minimum": -1}, description="-1 stands for a size that may vary.")
    datatype = {"type": "string", "enum": [*DTYPES, "INVALID"]}
    tensors = array(record({"name": TEXT, "datatype": datatype, "shape": dims}))
    stages = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output")
    statistics = {
        "name": TEXT,
        "version": TEXT,
        "last_inference": {**COUNT, "description": "In milliseconds since 1970."},
        "inference_count": COUNT,
        "execution_count": COUNT,
        "inference_stats": record(dict.fromkeys((*stages, "cache_hit", "cache_miss"), ref("Duration"))),
        "batch_stats": array({"type": "object"}),
    }
    return {
        "ServerMetadata": record({"name": TEXT, "version": TEXT, "extensions": array(TEXT)}),
        "ModelMetadata": record(
            {
                "name": TEXT,
                "versions": array(TEXT),
                "platform": TEXT,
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
        "Duration": record({"count": COUNT, "ns": COUNT}),
        "Statistics": record({"model_stats": array(record(statistics))}),
        "IndexEntry": record(
            {
                "name": TEXT,
                "version": TEXT,
                "state": {"type": "string", "enum": ["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]},
                "reason": {**TEXT, "description": "Why the version does not serve."},
            }
        ),
    }


def _message_schema(message: Any) -> Json:
    """Of a protobuf message, in the JSON that Triton makes of it."""

    def one(field: Any) -> Json:
        if field.message_type:
            return _message_schema(field.message_type)
        if field.enum_type:
            return {**TEXT, "enum": list(field.enum_type.values_by_name)}
        return (
            FLAG
            if field.type == field.TYPE_BOOL
            else TEXT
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
            always[field.name] = array(one(field)) if isinstance(empty[field.name], list) else one(field)
    return record(always, sometimes)


def _readiness(**more: Json) -> Json:
    return dict.fromkeys(("200", "503"), content("Whether it is ready.", record({**more, "ready": FLAG})))
