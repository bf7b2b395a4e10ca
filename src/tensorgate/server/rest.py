"""REST, whatever carries it: finds a request's route, checks its key, reads its body and calls the route."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import lru_cache, partial
from time import monotonic
from urllib.parse import unquote

from tensorgate.config.server import ServerSettings
from tensorgate.core.metrics.phases import TIMING_HEADER, server_timing
from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.metrics.request_log import RequestLog
from tensorgate.core.servable import NOTHING, Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Code, Error, InvalidArgument, NotFound, brief
from tensorgate.protocols.compression import WINDOW_BITS, compress, decompress
from tensorgate.protocols.endpoints import (
    OPEN_BYTES,
    Access,
    Request,
    Response,
    Route,
    error_response,
    json_response,
    no_route,
)
from tensorgate.protocols.failures import disclose, streaming
from tensorgate.server.guard import Guard, named_call
from tensorgate.server.inbox import SMALL_BYTES, Budget, Inbox
from tensorgate.server.origins import Fields

MIN_COMPRESSED_BYTES = 1024
_OPEN = Access.OPEN
_VERB = re.compile(r"[/:][^/:]*$")
_request = partial(tuple.__new__, Request)
"""A named tuple's own constructor is Python code."""


Answer = tuple[Response, bytes]
"""A response and its request's id. The id stands apart so that the other headers can be encoded once."""


class _WrongMethod(Exception):
    """The methods that the path takes, and the model's name in it."""


class RestBinding:
    """The REST routes of a server, for HTTP/1.1, HTTP/2 and ASGI alike."""

    def __init__(
        self,
        routes: Sequence[Route],
        guard: Guard,
        unread: Budget,
        settings: ServerSettings,
        requests: RequestLog,
        is_model: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._patterns: dict[re.Pattern[str], dict[str, Route]] = {}
        for route in routes:
            self._patterns.setdefault(re.compile(route.pattern), {})[route.method] = route
        self._find = lru_cache(4096)(self._search)
        self._guard = guard
        self._unread = unread
        self._limit = settings.max_request_bytes
        self._requests = requests
        self._is_model = is_model

    async def respond(self, method: str, path: bytes, headers: Mapping[bytes, bytes], inbox: Inbox) -> Answer:
        """Raises nothing but a cancellation. `path` is as it was sent, with any query."""
        route: Route | None = None
        params: Mapping[str, str] = NOTHING
        call: Call | None = None
        failure: Error | None = None
        added: Fields = ()
        try:
            added = self._guard.origins.admit(method, headers)
            if method == "OPTIONS":
                return Response(headers=added), request_id(named_call(headers))
            route, params, path = self._find(method, path)
            call = self._guard.admit(route.access, headers, route.api)
            limit = OPEN_BYTES if route.access is _OPEN else self._limit
            body = await inbox.read(limit)
            if body and method in ("GET", "HEAD"):  # it changes nothing, even with a POST's handler
                body = b""
            if body and (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
                body = await _decompressed(body, encoding.lower(), limit)
                inbox.hold(len(body))
            reply = await route.handler(_request((params, headers, body, call)))
            if isinstance(content := reply.body, bytes) and len(content) >= MIN_COMPRESSED_BYTES:
                # tritonclient.http.aio offers gzip on every call, and can undo it only for inference.
                offers = headers.get(b"accept-encoding", b"") if route.api in (None, "inference") else b""
                if accepted := _accepted_encoding(offers):
                    content = await _compressed(content, accepted)
                    coding = (b"content-encoding", accepted), (b"vary", b"accept-encoding")
                    reply = Response(content, reply.status, [*reply.headers, *coding])
                self._unread.check_reply(len(content))
        except asyncio.CancelledError:
            if call:
                call.code, call.received = call.code or Code.CANCELLED, inbox.waited_until
                self._requests.ended(call, method, path)
            raise
        except Exception as error:
            call, path = call or named_call(headers), path.partition(b"?")[0]
            failure, reply = self._refusal(error, call, route, params, method, path)
        call.received, timed = inbox.waited_until, TIMING_HEADER in headers
        if timed:
            added = (*added, (b"server-timing", server_timing(call, monotonic())))
        if added:
            reply = reply._replace(headers=[*reply.headers, *added])
        if isinstance(reply.body, bytes):
            self._requests.ended(call, method, path, reply.status, failure, timed)
        else:
            ended = partial(self._requests.ended, call, method, path, reply.status, None, timed, True)
            await anext(pieces := _followed(reply.body, call, ended))
            reply = reply._replace(body=pieces)
        return reply, request_id(call)

    def refuse(self, status: int, reason: str) -> Answer:
        """For a request that its transport cannot pass on."""
        self._requests.ended(call := Call(), "HTTP", b"-", status, InvalidArgument(reason))
        return json_response({"error": reason}, status), request_id(call)

    def _search(self, method: str, target: bytes) -> tuple[Route, Mapping[str, str], bytes]:
        """The route, its parameters, and the path as a log may show it."""
        raw_path, _, query = target.partition(b"?")
        path = raw_path.decode(errors="replace")
        for pattern, by_method in self._patterns.items():
            if match := _matched(pattern, path):
                found = {key: value for key, value in match.groupdict().items() if value is not None}
                if route := by_method.get("GET" if method == "HEAD" else method):
                    shown = path.replace(found["id"], "ID").encode() if "id" in found else raw_path
                    params = {key: unquote(value) for key, value in found.items()}
                    return route, params | ({"query": query.decode(errors="replace")} if query else {}), shown
                if not any(each.catch_all for each in by_method.values()):
                    raise _WrongMethod(", ".join(sorted(by_method)), unquote(found.get("name", "")))
        raise no_route(method, path)

    def _refusal(
        self,
        error: Exception,
        call: Call,
        route: Route | None,
        params: Mapping[str, str],
        method: str,
        path: bytes,
    ) -> tuple[Error, Response]:
        """A name may hold a slash, so the end of a mistyped route can pass for a part of one."""
        text = path.decode(errors="replace")
        name = error.args[1] if isinstance(error, _WrongMethod) else params.get("name", "")
        has_verb = _VERB.search(name) and text.rstrip("/").endswith(name) and not self._is_model(name)
        if isinstance(error, _WrongMethod) and not has_verb:
            allowed = error.args[0]
            error = InvalidArgument(f"this path takes {allowed}, not {brief(method)}")
            reply = json_response({"error": str(error)}, 405)
            return error, reply._replace(headers=[*reply.headers, (b"allow", allowed.encode())])
        if isinstance(error, _WrongMethod) or (
            isinstance(error, NotFound) and has_verb and self._is_model(_VERB.sub("", name))
        ):
            error = no_route(method, text)
        reply = (route.on_error if route else error_response)(shown := disclose(error, call))
        if reply.status == 401:
            reply = reply._replace(headers=[*reply.headers, (b"www-authenticate", b"Bearer")])
        return shown, reply


async def _followed(
    pieces: AsyncGenerator[bytes], call: Call, ended: Callable[[], None]
) -> AsyncGenerator[bytes]:
    """The same pieces after an empty one, from which on closing this closes the other and ends the call."""
    streaming.set(call)
    try:
        async with aclosing(pieces):
            yield b""
            async for piece in pieces:
                yield piece
    finally:
        ended()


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
