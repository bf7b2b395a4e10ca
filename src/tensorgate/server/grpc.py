"""gRPC on a stream of HTTP/2: finds a call's method, checks its key, and frames its replies and status."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import lru_cache
from time import monotonic
from typing import Protocol
from urllib.parse import quote

from tensorgate.config.server import ConnectionLimits
from tensorgate.core.metrics.phases import TIMING_HEADER, server_timing
from tensorgate.core.metrics.request_ids import NEW_ID_BYTES, new_id, request_id
from tensorgate.core.metrics.request_log import RequestLog
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Code, DeadlineExceeded, Error, InvalidArgument, TooLarge, Unimplemented, brief
from tensorgate.http2.fields import ID_FIELD, encode
from tensorgate.protocols.compression import WINDOW_BITS, decompress
from tensorgate.protocols.endpoints import OPEN_BYTES, Access, Method, Parts, UnaryMethod
from tensorgate.protocols.failures import disclose
from tensorgate.server.guard import Guard, named_call
from tensorgate.server.inbox import PREFIX, SMALL_BYTES, Budget, Messages

MAX_STATUS_BYTES = 2000
"""Clients drop a reply whose headers are large, and percent-encoding may triple this."""

_OPEN = Access.OPEN
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_HEAD = encode(((b":status", b"200"), (b"content-type", b"application/grpc")))
_HEAD_BEFORE_NEW_ID = _HEAD + ID_FIELD % (NEW_ID_BYTES, b"")
_OK = encode(((b"grpc-status", b"0"),))


class Wire(Protocol):
    """The stream of one call."""

    def cancel_at(self, deadline: float) -> None: ...

    def send(self, head: bytes, parts: Parts, ending: bytes | None) -> None: ...

    async def drain(self, size: int) -> None: ...


class GrpcBinding:
    """The gRPC methods of a server. `answer` serves one call, on its stream of HTTP/2."""

    def __init__(
        self,
        methods: Mapping[str, Method],
        guard: Guard,
        unread: Budget,
        limit: int,
        limits: ConnectionLimits,
        requests: RequestLog,
    ) -> None:
        self._requests = requests
        self._methods = {path.encode(): method for path, method in methods.items()}
        self._guard = guard
        self._unread = unread
        self._limit = limit if limits.receive_bytes is None else limits.receive_bytes
        self._send_limit = min(limits.send_bytes, 2**32 - 1)

    async def answer(self, path: bytes, headers: Mapping[bytes, bytes], inbox: Messages, wire: Wire) -> None:
        """Raises nothing but a cancellation."""
        head = _HEAD  # it waits for the first message: a client retries only a call that failed without one
        deadline, timed = math.inf, TIMING_HEADER in headers
        call: Call | None = None
        failure: Error | None = None
        parts: Parts = ()
        try:
            self._guard.origins.admit("POST", headers)
            if (method := self._methods.get(path)) is None:
                raise Unimplemented(f"there is no method {brief(path.decode(errors='replace'))}")
            call = self._guard.admit(method.access, headers, method.api)
            if b"grpc-timeout" in headers and (timeout := headers[b"grpc-timeout"]):
                call.deadline = deadline = call.began + parse_timeout(timeout)
                wire.cancel_at(deadline)
            limit = min(OPEN_BYTES, self._limit) if method.access is _OPEN else self._limit
            if isinstance(method, UnaryMethod):
                compressed, message = await inbox.only(limit)
                call.received = inbox.waited_until
                if compressed:
                    message = await _decompressed(message, headers, limit)
                    inbox.hold(len(message))
                parts = self._framed(await method.handler(message, call))
            else:
                handler = method.handler_for(headers)
                async with aclosing(handler(_messages(inbox, headers, limit), call)) as replies:
                    async for reply in replies:
                        wire.send(head and head + _id_field(call), framed := self._framed(reply), None)
                        head, size = b"", sum(map(len, framed))
                        del reply, framed  # a stream may be silent for days
                        await wire.drain(size)
        except asyncio.CancelledError:
            call = call or named_call(headers)
            if deadline > monotonic():
                call.code = call.code or Code.CANCELLED
                self._requests.ended(call, "gRPC", path)
                raise
            failure = DeadlineExceeded("the call's deadline passed")
        except Exception as error:
            failure = disclose(error, call := call or named_call(headers))
        ending = _status(failure) if failure else _OK
        if timed:
            ending += encode(((b"server-timing", server_timing(call, monotonic())),))
        if parts and not (call.request_id or call.id):  # the usual call, for which `_id_field` costs 1%
            call.request_id = new_id()
            wire.send(_HEAD_BEFORE_NEW_ID + call.request_id, parts, ending)
        elif parts:
            wire.send(head + _id_field(call), parts, ending)
        else:
            ending += _id_field(call)
            wire.send(head and head + ending, (), b"" if head else ending)
        self._requests.ended(call, "gRPC", path, None, failure, timed)

    def refuse(self, error: Error) -> bytes:
        """The whole reply to a call that its transport cannot pass on."""
        self._requests.ended(call := Call(), "gRPC", b"-", error=error)
        return _HEAD + _status(error) + _id_field(call)

    def _framed(self, parts: Parts) -> Parts:
        if (size := sum(map(len, parts))) > self._send_limit:
            raise TooLarge(f"the reply has {size} bytes; the limit is {self._send_limit}")
        if size < SMALL_BYTES:
            return (b"".join([PREFIX.pack(0, size), *parts]),)
        self._unread.check_reply(size)
        return PREFIX.pack(0, size), *parts


@lru_cache(64)
def is_grpc(content_type: bytes) -> bool:
    return content_type.partition(b"+")[0].partition(b";")[0] == b"application/grpc"


def parse_timeout(header: bytes) -> float:
    digits, unit = header[:-1], _SECONDS.get(header[-1:])
    if not (unit and digits.isdigit() and len(digits) <= 18):
        raise InvalidArgument(
            f"grpc-timeout is {brief(header.decode('latin-1'))}; expected digits and a unit"
        )
    return int(digits) * unit


def status_header(message: str) -> bytes:
    """Valid Unicode, not too long, and percent-encoded."""
    text = message.encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
    return quote(text.strip(), _PRINTABLE).encode()


def _id_field(call: Call) -> bytes:
    return ID_FIELD % (len(own_id := request_id(call)), own_id)


def _status(error: Error) -> bytes:
    return encode(
        (
            (b"grpc-status", b"%d" % error.code),
            (b"grpc-message", status_header(str(error))),
            (b"grpc-accept-encoding", b"identity,gzip,deflate"),
        )
    )


async def _messages(inbox: Messages, headers: Mapping[bytes, bytes], limit: int) -> AsyncGenerator[Buffer]:
    while found := await inbox.next(limit):
        yield await _decompressed(found[1], headers, limit) if found[0] else found[1]
        del found


async def _decompressed(message: Buffer, headers: Mapping[bytes, bytes], limit: int) -> bytes:
    encoding = headers.get(b"grpc-encoding", b"identity")
    if encoding not in WINDOW_BITS:
        raise Unimplemented(f"grpc-encoding is {brief(encoding.decode('latin-1'))}; expected gzip or deflate")
    return await asyncio.to_thread(decompress, message, encoding, limit)
