"""REST over ASGI: reads a request whole, calls its route, and sends the answer."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import lru_cache

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, brief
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
from tensorgate.server.asgi import ClientLeft, Headers, Receive, Scope, Send, watching
from tensorgate.server.bodies import Bodies, too_large
from tensorgate.server.guard import Guard
from tensorgate.server.hang_ups import HangUps
from tensorgate.server.routing import Router, WrongMethod

MIN_COMPRESSED_BYTES = 1024
_QUICK_TO_COMPRESS_BYTES = 16 * 1024


class RestBinding:
    def __init__(
        self,
        routes: Sequence[Route],
        guard: Guard,
        bodies: Bodies,
        settings: ServerSettings,
        hang_ups: HangUps | None,
    ) -> None:
        self._hang_ups = hang_ups
        self._router = Router(routes)
        self._guard = guard
        self._limit = settings.max_request_bytes
        self._bodies = bodies
        self._cors = [(name.lower().encode(), value.encode()) for name, value in settings.cors_headers]

    async def __call__(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        body, status, reply_headers = await self._respond(scope, headers, receive)
        if isinstance(body, bytes) and len(body) >= MIN_COMPRESSED_BYTES:
            encoding = _accepted_encoding(headers.get(b"accept-encoding", b""))
            if encoding:
                quick = len(body) <= _QUICK_TO_COMPRESS_BYTES
                body = (
                    compress(body, encoding) if quick else await asyncio.to_thread(compress, body, encoding)
                )
                reply_headers = [
                    *reply_headers,
                    (b"content-encoding", encoding),
                    (b"vary", b"accept-encoding"),
                ]
        start = {"type": "http.response.start", "status": status, "headers": [*reply_headers, *self._cors]}
        if isinstance(body, bytes):
            await send(start)
            await send({"type": "http.response.body", "body": body})
        else:
            async with aclosing(body):
                await send(start)
                await watching(_send_pieces(body, send), receive, scope, self._hang_ups)

    async def _respond(self, scope: Scope, headers: Headers, receive: Receive) -> Response:
        method, render_error = scope["method"], error_response
        if method == "OPTIONS":
            return Response(headers=())
        try:
            route, params = self._router.find(method, _route_path(scope))
            render_error = route.on_error  # type: ignore[assignment]
            call = Call()
            if self._guard.needed:
                call.admin = self._guard.check(route.access, headers.get(b"authorization"))
            if trace := headers.get(b"traceparent"):
                call.trace = (trace.decode("latin-1"), headers.get(b"tracestate", b"").decode("latin-1"))
            limit = OPEN_BYTES if route.access is Access.OPEN else self._limit
            if (size := int(headers.get(b"content-length", 0))) > limit:  # the HTTP server checked its form
                raise too_large(size, limit)
            bodies = self._bodies
            body = await bodies.read(await receive(), receive, limit)
            try:
                if body and (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
                    body = bodies.exchange(body, await _decompressed(body, encoding.lower(), limit))
                work = route.handler(Request(params, headers, body, call))
                return await watching(work, receive, scope, self._hang_ups)
            finally:
                bodies.release(body)
        except ClientLeft:
            return Response(status=499)  # nobody reads it, but the HTTP server complains if there is none
        except WrongMethod as wrong:
            reply = json_response({"error": f"this path takes {wrong.allowed}, not {brief(method)}"}, 405)
            return reply._replace(headers=[*reply.headers, (b"allow", wrong.allowed.encode())])
        except Exception as error:
            reply = render_error(disclose(error))
            if reply.status == 401:
                return reply._replace(headers=[*reply.headers, (b"www-authenticate", b"Bearer")])
            return reply


async def _decompressed(body: Buffer, encoding: bytes, limit: int) -> Buffer:
    if encoding not in WINDOW_BITS:
        raise InvalidArgument(
            f"Content-Encoding is {brief(encoding.decode('latin-1'))}; expected gzip or deflate"
        )
    return await asyncio.to_thread(decompress, body, encoding, limit)


async def _send_pieces(pieces: AsyncGenerator[bytes], send: Send) -> None:
    async for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


def _route_path(scope: Scope) -> bytes:
    """The path as it was sent, less the prefix under which the app is mounted."""
    path: bytes = scope["raw_path"]
    root = scope.get("root_path")
    return path.removeprefix(root.encode()) if root else path


@lru_cache(256)
def _accepted_encoding(header: bytes) -> bytes | None:
    offers = (offer.partition(b";q=") for offer in header.lower().replace(b" ", b"").split(b","))
    accepted = {name for name, weighted, weight in offers if not weighted or weight.strip(b"0.")}
    return next((encoding for encoding in WINDOW_BITS if encoding in accepted), None)
