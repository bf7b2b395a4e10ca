"""The console at /ui. Its files are open to all, and what they show comes from routes that need the key."""

import asyncio
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import NotFound, brief
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route, json_response

_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# Trusted Types with no policy make the browser itself refuse to turn a string into markup. A blob is a file
# that the user chose, or a model's answer.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    b"img-src 'self' blob:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
)
_NOT_STORED = (b"cache-control", b"no-store")
# A browser keeps a page that has this header, with all that was typed, for its Back button.
_REVALIDATED = (b"cache-control", b"no-cache")


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    if not settings.console:
        return Endpoints()

    async def data(request: Request) -> Response:
        # A server that nobody looks at never loads these.
        from tensorgate.protocols.console import descriptions, documents

        if (name := request.params.get("name")) is None:
            return await asyncio.to_thread(_encoded, documents.overview, engine)
        return await asyncio.to_thread(_encoded, descriptions.versions, engine, name)

    return Endpoints(
        [
            Route("GET", "/ui/api/servables(?:/(?P<name>.+))?", data),
            Route("GET", "/ui(?:/(?P<file>(?:forms/)?[^/]*))?", _file, Access.OPEN),
        ]
    )


def _encoded(document: Callable[..., Any], *arguments: Any) -> Response:
    reply = json_response(document(*arguments))
    return reply._replace(headers=(*reply.headers, *_HEADERS, _NOT_STORED))


async def _file(request: Request) -> Response:
    if (name := request.params.get("file")) is None:
        # Relative, like every address in the page, so that it works under a proxy's prefix.
        return Response(status=308, headers=((b"location", b"ui/"),))
    if reply := (await asyncio.to_thread(_files)).get(name or "index.html"):
        return reply
    raise NotFound(f"the console has no file {brief(name)}")


@cache
def _files() -> dict[str, Response]:
    folder = Path(__file__).with_name("static")
    return {
        file.relative_to(folder).as_posix(): Response(
            file.read_bytes(), 200, ((b"content-type", _TYPES[file.suffix]), *_HEADERS, _REVALIDATED)
        )
        for file in folder.rglob("*")
        if file.suffix in _TYPES
    }
