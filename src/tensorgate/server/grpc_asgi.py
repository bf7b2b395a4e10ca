"""gRPC over ASGI, on the port that REST uses."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing
from time import monotonic

from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import DeadlineExceeded, Unimplemented, brief
from tensorgate.protocols.compression import WINDOW_BITS, decompress
from tensorgate.protocols.endpoints import OPEN_BYTES, Access, Method, StreamMethod, UnaryMethod
from tensorgate.protocols.failures import disclose
from tensorgate.server.asgi import ClientLeft, Headers, Receive, Scope, Send, watching
from tensorgate.server.bodies import Bodies
from tensorgate.server.framing import (
    PREFIX,
    Deframer,
    frame,
    only_message,
    parse_timeout,
    read_prefix,
    status_header,
)
from tensorgate.server.guard import Guard

_HEADERS = [(b"content-type", b"application/grpc")]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_OK = {"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]}
_ENCODINGS = (b"grpc-accept-encoding", b"identity,gzip,deflate")


class GrpcBinding:
    def __init__(self, methods: Mapping[str, Method], guard: Guard, bodies: Bodies, limit: int) -> None:
        self._methods = methods
        self._guard = guard
        self._bodies = bodies
        self._limit = limit
        self._open_calls = 0

    async def __call__(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        self._open_calls += 1
        body: Buffer = b""
        try:
            method, call = self._admit(scope["path"], headers)
            if isinstance(method, UnaryMethod):
                event, limit = await receive(), self._limit_for(method)
                if len(first := event.get("body", b"")) >= PREFIX.size:
                    read_prefix(first, limit)  # refuses what is too large before the rest of it comes
                body = await self._bodies.read(event, receive, PREFIX.size + limit)
                compressed, message = only_message(body, limit)
                if compressed:
                    body = message = self._bodies.exchange(body, await _decompress(message, headers, limit))
                reply = frame(await watching(method.handler(message, call), receive))
        except ClientLeft:
            raise
        except Exception as error:
            await send(_START)
            await _fail(send, error)
            return
        finally:
            self._open_calls -= 1
            self._bodies.release(body)
        await send(_START)
        if isinstance(method, UnaryMethod):
            await send({"type": "http.response.body", "body": reply})
            await send(_OK)
        else:
            await self._stream(method, call, headers, receive, send)

    def _admit(self, path: str, headers: Headers) -> tuple[Method, Call]:
        if (method := self._methods.get(path)) is None:
            raise Unimplemented(f"there is no method {brief(path)}")
        call = Call()
        if self._guard.needed:
            call.admin = self._guard.check(method.access, headers.get(b"authorization"))
        if timeout := headers.get(b"grpc-timeout"):
            seconds = parse_timeout(timeout)
            call.deadline = monotonic() + seconds - _head_start(seconds, self._open_calls)
        if trace := headers.get(b"traceparent"):
            call.trace = (trace.decode("latin-1"), headers.get(b"tracestate", b"").decode("latin-1"))
        return method, call

    def _limit_for(self, method: Method) -> int:
        return OPEN_BYTES if method.access is Access.OPEN else self._limit

    async def _stream(
        self, method: StreamMethod, call: Call, headers: Headers, receive: Receive, send: Send
    ) -> None:
        # One task reads the socket for the whole call, so a disconnect is seen while the handler is busy.
        # It stays one event ahead and no more, which passes back-pressure on to the client.
        events: asyncio.Queue[Scope] = asyncio.Queue(1)

        async def until_disconnect() -> Scope:
            while (event := await receive())["type"] != "http.disconnect":
                await events.put(event)
            return event

        async def answer() -> None:
            async with (
                asyncio.timeout(call.deadline and call.deadline - monotonic()),
                aclosing(
                    method.handler(_messages(headers, events.get, self._limit_for(method)), call)
                ) as replies,
            ):
                async for reply in replies:
                    await send({"type": "http.response.body", "body": frame(reply), "more_body": True})

        reader = asyncio.create_task(until_disconnect())
        try:
            await watching(answer(), lambda: reader)
        except ClientLeft:
            raise
        except TimeoutError:
            await _fail(send, DeadlineExceeded("the stream's deadline passed"))
        except Exception as error:
            await _fail(send, error)
        else:
            await send({"type": "http.response.body", "body": b""})
            await send(_OK)
        finally:
            reader.cancel()


async def _messages(headers: Headers, receive: Receive, limit: int) -> AsyncGenerator[Buffer]:
    deframer = Deframer(limit)
    while (event := await receive())["type"] != "http.disconnect":
        deframer.feed(event.get("body", b""))
        while found := deframer.next():
            compressed, message = found
            yield await _decompress(message, headers, limit) if compressed else message
        if not event.get("more_body"):
            deframer.finish()
            return
    raise ClientLeft


def _decompress(message: Buffer, headers: Headers, limit: int) -> Awaitable[bytes]:
    encoding = headers.get(b"grpc-encoding", b"identity")
    if encoding not in WINDOW_BITS:
        raise Unimplemented(f"grpc-encoding is {brief(encoding.decode('latin-1'))}; expected gzip or deflate")
    return asyncio.to_thread(decompress, message, encoding, limit)


def _head_start(timeout_s: float, open_calls: int) -> float:
    """How far ahead of a deadline we give up.

    A client that gives up first resets its stream, and h2corn closes a connection, healthy calls and all,
    that has about 200 resets in 10 seconds. Calls that expire together are answered in turn, so each open
    call adds to the time needed, and more so once there are enough of them to reach that limit.
    """
    return min(timeout_s / 3, 0.02 + 0.001 * open_calls + 0.003 * max(0, open_calls - 100))


async def _fail(send: Send, raised: Exception) -> None:
    await send({"type": "http.response.body", "body": b""})
    error = disclose(raised)
    status = [(b"grpc-status", b"%d" % error.code), (b"grpc-message", status_header(str(error))), _ENCODINGS]
    await send({"type": "http.response.trailers", "headers": status})
