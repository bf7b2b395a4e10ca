"""OpenAI's API, under /v1 and under OVMS's /v3."""

from functools import partial
from importlib import import_module

from tensorgate.config.server import Media, ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols import graphs
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route, sized
from tensorgate.protocols.openai import models
from tensorgate.protocols.openai.calls import error_response

PREFIX = "/(?:v1|v3|v3/v1)"

HANDLERS = {
    "chat/completions": "chat.create",
    "completions": "completions.create",
    "responses": "responses.create",
    "tokenize": "encoding.tokenize",
    "embeddings": "encoding.embed",
    "rerank": "encoding.rerank",
    "audio/transcriptions": "audio.transcribe",
    "audio/translations": "audio.translate",
    "audio/speech": "speech.create",
    "images/generations": "images.generate",
    "images/edits": "images.edit",
}
"""By path, an `async def handler(engine, request) -> Response`. Its module is imported on first use."""
WITH_PICTURES = ("chat/completions", "responses", "images/edits")
"""Their handlers also take the server's `Media`."""
STORED = {
    ("GET", "responses/(?P<id>resp_[^/]+)"): "stored_responses.retrieve",
    ("DELETE", "responses/(?P<id>resp_[^/]+)"): "stored_responses.delete",
    ("GET", "responses/(?P<id>resp_[^/]+)/input_items"): "stored_responses.list_input",
}


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    route = partial(Route, on_error=error_response)
    handle = partial(_handle, engine, settings.media)
    return Endpoints(
        [
            route("GET", f"{PREFIX}/models/?", partial(models.list_all, engine)),
            # Under /v1 this path is TensorFlow Serving's, which passes generative models on.
            route("GET", "/v3(?:/v1)?/models/(?P<name>.+)", partial(models.retrieve, engine)),
            route("POST", "(?P<path>/v2/rerank)", partial(handle, "rerank"), Access.GENERATE),
            *(
                route(method, f"{PREFIX}/{path}", partial(_call, handler, engine), Access.GENERATE)
                for (method, path), handler in STORED.items()
            ),
            *(
                route("POST", f"(?P<path>{PREFIX}/{path})", partial(handle, path), Access.GENERATE)
                for path in HANDLERS
            ),
        ]
    )


async def _handle(engine: ServerCore, media: Media, path: str, request: Request) -> Response:
    if await _names_a_graph(engine, request):
        return await graphs.execute(engine, request, request.params["path"])
    return await _call(HANDLERS[path], engine, request, *((media,) if path in WITH_PICTURES else ()))


async def _call(handler: str, *arguments: object) -> Response:
    module, name = handler.split(".")
    response: Response = await getattr(import_module(f"{__name__}.{module}"), name)(*arguments)
    return response


async def _names_a_graph(engine: ServerCore, request: Request) -> bool:
    """A user's own graph may answer on these routes. A server that has none reads no body twice."""
    served = ((name, entry.latest) for name, entry in engine.catalog.entries.items())
    if not (names := [name for name, loaded in served if loaded and loaded.servable.description.sessions]):
        return False
    from tensorgate.protocols.graphs.executor import HttpRequest

    headers = {"content-type": request.content_type}
    return await sized(len(request.body), HttpRequest("", request.body, "", headers).field, "model") in names
