"""The OpenAPI document, the page at /docs that shows it, and the way from / to the console."""

import asyncio
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl, quote

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import NotFound, brief
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route, json_response

_TYPES = {".html": b"text/html", ".css": b"text/css", ".js": b"text/javascript"}
_VIEWER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_HEADERS = (
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
        b"img-src 'self' data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; "
        b"frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
)


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    def described(model: str | None) -> Response:
        from tensorgate.protocols.openapi.document import document  # which imports every protocol's types

        return json_response(document(engine.catalog, settings, model))

    async def describe(request: Request) -> Response:
        model = dict(parse_qsl(request.params.get("query", ""))).get("model")
        return await asyncio.to_thread(described, model)

    routes = [Route("GET", r"/openapi\.json", describe, api="metadata")]
    if settings.console:
        routes += [
            Route("GET", "/", _home, Access.OPEN),
            Route("GET", "/docs(?:/(?P<file>[^/]*))?", _file, Access.OPEN),
        ]
    return Endpoints(routes)


async def _home(request: Request) -> Response:
    """Addresses are relative, so that they hold under a proxy's prefix."""
    return Response(status=302, headers=((b"location", b"ui/"),))


async def _file(request: Request) -> Response:
    if (name := request.params.get("file")) is None:
        query = quote(request.params.get("query", ""), "%=&+")
        return Response(status=308, headers=((b"location", f"docs/?{query}".removesuffix("?").encode()),))
    if reply := (await asyncio.to_thread(_files)).get(name or "index.html"):
        return reply
    raise NotFound(f"the page has no file {brief(name)}")


@cache
def _files() -> dict[str, Response]:
    """The viewer's package is found and not imported, which would import Flask."""
    viewer = find_spec("flask_swagger_ui")
    assert viewer
    assert viewer.origin
    files = [*Path(__file__).with_name("static").iterdir()]
    files += [Path(viewer.origin).with_name("dist") / name for name in _VIEWER_FILES]
    return {
        file.name: Response(
            file.read_bytes(), 200, ((b"content-type", _TYPES[file.suffix] + b"; charset=utf-8"), *_HEADERS)
        )
        for file in files
        if file.suffix in _TYPES
    }
