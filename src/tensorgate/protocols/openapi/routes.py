"""The routes of every protocol but KServe's, and the operator's."""

from collections.abc import Iterator

from tensorgate.config.server import ServerSettings
from tensorgate.protocols import admin, tei
from tensorgate.protocols.openai import audio, chat, completions, encoding, images, responses, speech
from tensorgate.protocols.openapi.bodies import Bodies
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
    post,
    record,
    ref,
    run,
)

_OBJECT = {"type": "object"}
_VERSION = {"type": ["integer", "null"]}
_COMMANDS = {
    "promote": "Make a version that is on trial or held back the default",
    "rollback": "End a trial, or go back to an earlier version",
    "traffic": "Set the share of calls that the version on trial gets",
    "label": "Point a label at a serving version",
}


def openai_paths(bodies: Bodies) -> Iterator[Path]:
    for path, item in _openai_paths(bodies):
        for described in item.values():
            for status, reply in described["responses"].items():
                if status != "200":
                    reply["content"] = {"application/json": {"schema": ref("OpenAIError")}}
        yield path, item


def _openai_paths(bodies: Bodies) -> Iterator[Path]:
    def answer(*streamed: str) -> Json:
        reply = content("As in OpenAI's API.", _OBJECT)
        reply["content"] |= {media_type: {} for media_type in streamed}
        return reply

    events = "text/event-stream"
    yield get("/v1/models", "openaiModels", "List the models that this API can call", _OBJECT)
    yield get("/v3/models/{name}", "openaiModel", "Describe one of them", _OBJECT, 404, 503)
    for path, name, summary, kind, reply in (
        ("/v1/chat/completions", "Chat", "Continue a conversation", chat.ChatRequest, answer(events)),
        ("/v1/completions", "Completion", "Continue a text", completions.CompletionRequest, answer(events)),
        ("/v1/responses", "Response", "Make a response", responses.ResponseRequest, answer(events)),
        ("/v1/embeddings", "Embedding", "Turn texts into vectors", encoding.EmbeddingBody, answer()),
        ("/v1/rerank", "Rerank", "Score documents against a query", encoding.RerankBody, answer()),
        ("/v2/rerank", "CohereRerank", "The same, at Cohere's path", encoding.RerankBody, answer()),
        ("/v1/tokenize", "Tokenize", "Turn texts into token ids", encoding.TokenizeBody, answer()),
        ("/v1/audio/speech", "Speech", "Speak a text", speech.SpeechRequest, answer("audio/*", events)),
        ("/v1/images/generations", "Image", "Make pictures", images.ImagesRequest, answer(events)),
    ):
        yield run(path, f"create{name}", summary, bodies.json(kind, f"{name}Request"), reply)
    recording = bodies.form(audio.AudioRequest, "RecordingForm", "file")
    for path, summary in (("transcriptions", "Write down speech"), ("translations", "Write it in English")):
        yield run(f"/v1/audio/{path}", path, summary, recording, answer("text/plain", events))
    edit = bodies.form(images.ImagesRequest, "ImageEditForm", "image", "mask")
    edit["content"] |= bodies.json(images.JsonEdit, "ImageEditRequest")["content"]
    yield run("/v1/images/edits", "editImage", "Change a picture", edit, answer(events))

    stored, found = "/v1/responses/{id}", {"200": answer()}
    yield get(stored, "getResponse", "Fetch a stored response", _OBJECT, 400, 404)
    yield operation("delete", stored, "deleteResponse", "Forget it", found | failures(404))
    paging = {"order": {"enum": ["asc", "desc"]}, "limit": COUNT, "after": TEXT}
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in paging.items()]
    replies = found | failures(400, 404)
    yield operation("get", f"{stored}/input_items", "inputItems", "List its input", replies, parameters=query)


def tei_paths(bodies: Bodies) -> Iterator[Path]:
    vectors = content("A vector for each text.", array(array({"type": "number"})))
    ranks = content(
        "The best first.", array(record({"index": COUNT, "score": {"type": "number"}}, {"text": TEXT}))
    )
    for end, summary, kind, answer in (
        ("embed", "Turn texts into vectors", tei.EmbedBody, vectors),
        ("rerank", "Score texts against a query", tei.RerankBody, ranks),
    ):
        body = bodies.json(kind, f"Tei{end.title()}Request")
        yield run(f"/{end}", f"tei{end.title()}", f"{summary}, with the only such model", body, answer)
        yield run(f"/tei/{{name}}/{end}", f"teiModel{end.title()}", summary, body, answer)


def tfserving_paths() -> Iterator[Path]:
    signature = {"signature_name": TEXT}
    tensors = {"instances": array({}, description="One entry for each row."), "inputs": {}}
    tensors_in = content("Either `instances` or `inputs`.", record({}, tensors | signature))
    tensors_out = content("In the form of the request.", record({}, {"predictions": {}, "outputs": {}}))
    examples = content("Examples.", record({"examples": array(_OBJECT)}, {"context": _OBJECT} | signature))
    results = content("One result for each example.", record({"results": array({})}))
    for choice, kind in (("", "Model"), ("/versions/{version}", "Version"), ("/labels/{label}", "Label")):
        model = f"/v1/models/{{name}}{choice}"
        yield get(model, f"tfs{kind}Status", "Give the state of its versions", _OBJECT, 400, 404)
        yield get(f"{model}/metadata", f"tfs{kind}Metadata", "Describe its signatures", _OBJECT, 400, 404)
        yield run(f"{model}:predict", f"tfs{kind}Predict", "Run the model", tensors_in, tensors_out)
        for verb in ("classify", "regress"):
            summary = f"Run its {verb} signature on examples"
            yield run(f"{model}:{verb}", f"tfs{kind}{verb.title()}", summary, examples, results)


def mlflow_paths() -> Iterator[Path]:
    table = content("One of `dataframe_records`, `dataframe_split`, `instances` and `inputs`.", {})
    table["content"]["text/csv"] = {}
    answer = content("The predictions.", record({"predictions": {}}))
    yield run("/invocations", "invocations", "Run the only model on a table", table, answer)
    for model, kind in (("/v2/models/{name}", "model"), ("/v2/models/{name}/versions/{version}", "version")):
        yield run(f"{model}/invocations", f"{kind}Invocations", "Run the model on a table", table, answer)
    replies = {"200": {"description": "It is."}, "503": {"description": "It is not."}}
    yield operation("get", "/ping", "ping", "Tell whether the server is ready", replies)


def graph_paths() -> Iterator[Path]:
    body = content("Whatever the graph takes. With `stream: true`, it answers in events.", _OBJECT)
    body["content"]["multipart/form-data"] = {}
    answer = {"description": "What the graph emits.", "content": {"*/*": {}}}
    summary = "Send a request to the graph that its `model` names, or else the path"
    yield run("/v3/{name}", "graph", summary, body, answer)


def operator_paths(bodies: Bodies, settings: ServerSettings) -> Iterator[Path]:
    state = ref("Rollout")
    yield get("/v2/rollouts", "rollouts", "Show every rollout", record({"rollouts": array(state)}))
    yield get("/v2/rollouts/{name}", "rollout", "Show what serves, is on trial or is held back", state, 404)
    for end, kind in admin.COMMANDS.items():
        replies = {"200": content("The new state.", state), **failures(400, 404, 412)}
        body = bodies.json(kind, f"{kind.__name__}Command")
        yield operation(
            "post", f"/v2/rollouts/{{name}}/{end}", end, _COMMANDS[end], replies, requestBody=body
        )
    yield get("/v1/config", "config", "Give the state of every version, as OVMS does", _OBJECT)
    yield post("/v1/config/reload", "reload", "Apply every change now", None, _OBJECT, 412)
    if settings.metrics.path and not settings.metrics.listener:
        yield _file(settings.metrics.path, "metrics", "Give the metrics to Prometheus", "text/plain")
    one = [{"name": "model", "in": "query", "description": "Describe only this model.", "schema": TEXT}]
    replies = {"200": content("Success.", _OBJECT), **failures(404)}
    yield operation("get", "/openapi.json", "openapi", "Give this document", replies, parameters=one)


def page_paths() -> Iterator[Path]:
    yield operation("get", "/", "home", "Lead to the console", {"302": {"description": "It is at `ui/`."}})
    yield _file("/ui/", "console", "The console", "text/html")
    yield _file("/docs/", "docs", "This page", "text/html")
    listed = record({"slow_s": {"type": ["number", "null"]}, "requests": array(_OBJECT)})
    yield get("/ui/api/requests", "recentRequests", "List the latest slow and failed calls", listed)
    yield get("/ui/api/requests/{name}", "recentModelRequests", "The same, for one model", listed)
    yield get("/ui/api/servables", "overview", "What the console shows; its form may change", _OBJECT)
    yield get("/ui/api/servables/{name}", "details", "The same, for one model", _OBJECT, 404)


def schemas() -> Json:
    optional = {"type": ["string", "null"]}
    versions, maybe = array(COUNT), {"type": ["object", "null"]}
    rollout = {
        "name": TEXT,
        "default": _VERSION,
        "rollback_to": _VERSION | {"description": "Where a rollback would lead."},
        **dict.fromkeys(("serving", "settling", "draining"), versions),
        "labels": {"type": "object", "additionalProperties": COUNT},
        "samples": COUNT,
        "trial": maybe,
        "watch": maybe,
        "held": array(record({"version": COUNT, "cause": TEXT, "reason": TEXT})),
        "durable": FLAG,
        "storage_error": optional,
    }
    error = record({"message": TEXT, "type": TEXT, "param": optional, "code": optional})
    return {"Rollout": record(rollout), "OpenAIError": record({"error": error})}


def _file(path: str, identifier: str, summary: str, media_type: str) -> Path:
    reply = {"description": "Success.", "content": {media_type: {}}}
    return operation("get", path, identifier, summary, {"200": reply})
