"""OpenAI's API, under /v1 and under OVMS's /v3."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module

from tensorgate.config.server import ServerSettings
from tensorgate.engine import Engine
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route
from tensorgate.protocols.openai import models
from tensorgate.protocols.openai.errors import error_response

PREFIX = "/(?:v1|v3|v3/v1)"

HANDLERS = {
    "chat/completions": "chat.create",
    "completions": "completions.create",
    "responses": "responses.create",
    "tokenize": "tokens.tokenize",
    "embeddings": "embeddings.create",
    "rerank": "rerank.create",
    "audio/transcriptions": "audio.transcribe",
    "audio/translations": "audio.translate",
}
"""By path, an `async def handler(engine, request) -> Response`. Its module is imported on first use."""


def endpoints(engine: Engine, settings: ServerSettings) -> Endpoints:
    route = partial(Route, on_error=error_response)
    return Endpoints(
        [
            route("GET", f"{PREFIX}/models/?", partial(models.list_all, engine)),
            # Under /v1 this path is TensorFlow Serving's, which passes generative models on.
            route("GET", "/v3(?:/v1)?/models/(?P<name>.+)", partial(models.retrieve, engine)),
            *(
                route("POST", f"{PREFIX}/{path}", _on_demand(engine, handler), Access.GENERATE)
                for path, handler in HANDLERS.items()
            ),
        ]
    )


def _on_demand(engine: Engine, handler: str) -> Callable[[Request], Awaitable[Response]]:
    module, name = handler.split(".")

    async def handle(request: Request) -> Response:
        response: Response = await getattr(import_module(f"{__name__}.{module}"), name)(engine, request)
        return response

    return handle
