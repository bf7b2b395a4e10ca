"""The routes of Hugging Face's Text Embeddings Inference (TEI): `/embed` and `/rerank`."""

from functools import partial
from typing import Annotated, Any

import msgspec
import orjson
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.config.server import ServerSettings
from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Via
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.encoding import EMBED, RERANK, EmbedRequest, RerankRequest, TextSettings
from tensorgate.core.tensors import Array
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import Lease
from tensorgate.errors import Error, InvalidArgument, NotFound, brief, encodable
from tensorgate.protocols.endpoints import (
    MODEL_NAME,
    Access,
    Endpoints,
    Request,
    Response,
    Route,
    json_response,
    sized,
)
from tensorgate.protocols.failures import http_status
from tensorgate.protocols.openai.calls import read, unsupported
from tensorgate.protocols.openai.encoding import MAX_DOCUMENTS, EncoderBody, Inputs, inputs_of

_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}


class _Body(EncoderBody, frozen=True, kw_only=True):
    model: str = ""
    """TEI has one model, and so no such field."""

    def text_settings(self) -> TextSettings:
        settings = super().text_settings()
        return settings._replace(truncation_side=settings.truncation_side or "right")


class EmbedBody(_Body, frozen=True, kw_only=True):
    inputs: Inputs
    normalize: bool | None = None
    dimensions: Count | None = None
    encoding_format: Any = unsupported("for base64, use /v1/embeddings", ("float",))
    parameters: Any = unsupported("put its fields beside `inputs`")


class RerankBody(_Body, frozen=True, kw_only=True):
    query: str
    texts: Annotated[list[str], Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    raw_scores: bool | None = None
    return_text: bool | None = None
    top_n: Any = unsupported("use /v1/rerank")


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    """Under /v2/models, these would hide the metadata of a model that is named `org/embed`."""
    model = f"(?:/tei/{MODEL_NAME})?"
    return Endpoints(
        [
            Route("POST", f"{model}/{path}", partial(handler, engine), Access.GENERATE, _refusal)
            for path, handler in (("embed", _embed), ("rerank", _rerank))
        ]
    )


async def _embed(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbedBody)
    inputs = await sized(len(request.body), inputs_of, body.inputs, "inputs")
    asked = EmbedRequest(inputs, body.dimensions, body.normalize is not False, text=body.text_settings())
    with await _lease(engine, request, body, EMBED, "Embed") as model:
        vectors, _ = await model.run(EMBED, asked)
        return Response(await sized(vectors.nbytes, _encoded, vectors))


def _encoded(vectors: Array) -> bytes:
    headroom.take(16 * vectors.size, 64 * vectors.size)
    return orjson.dumps(list(vectors), option=orjson.OPT_SERIALIZE_NUMPY)


async def _rerank(engine: ServerCore, request: Request) -> Response:
    body = await read(request, RerankBody)
    asked = RerankRequest(body.query, body.texts, raw_scores=bool(body.raw_scores), text=body.text_settings())
    with await _lease(engine, request, body, RERANK, "Rerank") as model:
        scores, _ = await model.run(RERANK, asked)
        headroom.take(8 * len(request.body) * bool(body.return_text) + 128 * len(scores))
        ranks = [
            {"index": index, "score": scores[index]}
            | ({"text": body.texts[index]} if body.return_text else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])
        ]
        return Response(msgspec.json.encode(ranks))


async def _lease(
    engine: ServerCore, request: Request, body: _Body, task: Task[Any, Any], method: str
) -> Lease:
    name = request.params.get("name") or body.model or _only_model(engine, task, method.lower())
    if body.model not in ("", name):
        raise InvalidArgument(f"the path names the model {brief(name)}, and the body {brief(body.model)}")
    request.call.via = Via("TEI", "REST", method)
    return await engine.lease_when_loaded(name, None, body.prioritized(request.call))


def _only_model(engine: ServerCore, task: Task[Any, Any], path: str) -> str:
    """A model that is not loaded may have the task too, and its requests must never go to another."""
    names = [
        name
        for name, entry in engine.catalog.entries.items()
        if not entry.latest or task in entry.latest.servable.description.tasks
    ]
    if len(names) > 1:
        raise InvalidArgument(f"this could mean any of {brief(sorted(names))}; post to /tei/NAME/{path}")
    if not names:
        raise NotFound(f"no model here has the task {task.name}")
    return names[0]


def _refusal(error: Error) -> Response:
    status, message = http_status(error), encodable(error)
    return json_response({"error": message, "error_type": _ERROR_TYPES.get(status, "Validation")}, status)
