"""REST, whatever carries it: finds a request's route, checks its key, reads its body and calls the route."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from urllib.parse import unquote

from tensorgate.config.server import ServerSettings
from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, NotFound, brief
from tensorgate.protocols.compression import WINDOW_BITS, compress, decompress
from tensorgate.protocols.endpoints import (
    OPEN_BYTES,
    Access,
    Request,
    Response,
    Route,
    error_response,
    json_response,
)
from tensorgate.protocols.failures import disclose
from tensorgate.server.guard import Guard
from tensorgate.server.inbox import SMALL_BYTES, Budget, Inbox
from tensorgate.server.origins import Fields

MIN_COMPRESSED_BYTES = 1024
_OPEN = Access.OPEN


class _WrongMethod(Exception):
    """Its text lists the right ones."""


class RestBinding:
    """The REST routes of a server, for HTTP/1.1, HTTP/2 and ASGI alike."""

    def __init__(
        self, routes: Sequence[Route], guard: Guard, unread: Budget, settings: ServerSettings
    ) -> None:
        self._patterns: dict[re.Pattern[str], dict[str, Route]] = {}
        for route in routes:
            self._patterns.setdefault(re.compile(route.pattern), {})[route.method] = route
        self._find = lru_cache(4096)(self._search)
        self._guard = guard
        self._unread = unread
        self._limit = settings.max_request_bytes

    async def respond(
        self, method: str, path: bytes, headers: Mapping[bytes, bytes], inbox: Inbox
    ) -> Response:
        """Raises nothing but a cancellation. `path` is as it was sent, without the query."""
        render_error = error_response
        cors: Fields = ()
        try:
            cors = self._guard.origins.admit(method, headers)
            if method == "OPTIONS":
                return Response(headers=cors)
            route, params = self._find(method, path)
            render_error = route.on_error  # type: ignore[assignment]
            call = self._guard.admit(route.access, headers, route.api)
            limit = OPEN_BYTES if route.access is _OPEN else self._limit
            body = await inbox.read(limit)
            if body and method in ("GET", "HEAD"):  # it changes nothing, even with a POST's handler
                body = b""
            if body and (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
                body = await _decompressed(body, encoding.lower(), limit)
                inbox.hold(len(body))
            reply = await route.handler(Request(params, headers, body, call))
            if isinstance(content := reply.body, bytes) and len(content) >= MIN_COMPRESSED_BYTES:
                # tritonclient.http.aio offers gzip on every call, and can undo it only for inference.
                offers = headers.get(b"accept-encoding", b"") if route.api in (None, "inference") else b""
                if accepted := _accepted_encoding(offers):
                    content = await _compressed(content, accepted)
                    added = (b"content-encoding", accepted), (b"vary", b"accept-encoding")
                    reply = Response(content, reply.status, [*reply.headers, *added])
                self._unread.check_reply(len(content))
        except _WrongMethod as allowed:
            reply = json_response({"error": f"this path takes {allowed}, not {brief(method)}"}, 405)
            reply = reply._replace(headers=[*reply.headers, (b"allow", str(allowed).encode())])
        except Exception as error:
            reply = render_error(disclose(error))
            if reply.status == 401:
                reply = reply._replace(headers=[*reply.headers, (b"www-authenticate", b"Bearer")])
        return reply._replace(headers=[*reply.headers, *cors]) if cors else reply

    def _search(self, method: str, raw_path: bytes) -> tuple[Route, Mapping[str, str]]:
        path = raw_path.decode(errors="replace")
        for pattern, by_method in self._patterns.items():
            if match := _matched(pattern, path):
                if (route := by_method.get("GET" if method == "HEAD" else method)) is None:
                    raise _WrongMethod(", ".join(sorted(by_method)))
                found = match.groupdict().items()
                return route, {key: unquote(value) for key, value in found if value is not None}
        raise NotFound(f"there is nothing at {brief(path)}")


def _matched(pattern: re.Pattern[str], path: str) -> re.Match[str] | None:
    """A slash at the end is left out, unless the pattern itself spells it, as a folder of pages does."""
    match = pattern.fullmatch(path)
    if path.endswith("/") and (not match or any(name.endswith("/") for name in match.groups(""))):
        return pattern.fullmatch(path[:-1]) or match
    return match


async def _decompressed(body: Buffer, encoding: bytes, limit: int) -> Buffer:
    if encoding not in WINDOW_BITS:
        raise InvalidArgument(
            f"Content-Encoding is {brief(encoding.decode('latin-1'))}; expected gzip or deflate"
        )
    return await asyncio.to_thread(decompress, body, encoding, limit)


async def _compressed(body: bytes, encoding: bytes) -> bytes:
    if len(body) <= SMALL_BYTES:
        return compress(body, encoding)
    return await asyncio.to_thread(compress, body, encoding)


@lru_cache(256)
def _accepted_encoding(header: bytes) -> bytes | None:
    offers = (offer.partition(b";q=") for offer in header.lower().replace(b" ", b"").split(b","))
    accepted = {name for name, weighted, weight in offers if not weighted or weight.strip(b"0.")}
    return next((encoding for encoding in WINDOW_BITS if encoding in accepted), None)
