"""HTTP/2 on a socket. Each stream is a gRPC call or a REST request."""

import asyncio
import random
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, cast

from tensorgate.errors import TooLarge
from tensorgate.http2 import connection as protocol
from tensorgate.http2.fields import ID_FIELD, MAX_FIELDS, Head, encode
from tensorgate.http2.frames import LARGEST, ErrorCode, ProtocolError
from tensorgate.protocols.endpoints import Parts
from tensorgate.server.connection import Connection, Exchange, Service, StallTimer
from tensorgate.server.grpc import is_grpc
from tensorgate.server.inbox import SMALL_BYTES, Inbox, Messages

_ORDINARY_HEAD_BYTES = 4096
_NO_HEAD = Head({})
_CONTENT_LENGTH = b"\x0f\x0d%c%b"
"""A literal for the name that is 28th in HPACK's static table."""


class Http2(Connection):
    """A connection that speaks HTTP/2. It feeds the framing module, and makes an exchange of each stream."""

    def __init__(self, service: Service) -> None:
        limits = service.limits
        super().__init__(service, limits.streams)
        settings = protocol.Settings(streams=limits.streams, head_bytes=limits.head_bytes)
        self.protocol = protocol.Connection(settings, partial(_Stream, self))
        self.output = self.protocol.output
        self._life_s = limits.age_s * random.uniform(0.9, 1.1)  # or clients would all return together
        self.retired_s: float | None = None
        self._silence = StallTimer()
        self._pinged = False

    def backlog_bytes(self) -> int:
        return self.protocol.backlog_bytes

    def receive(self, data: memoryview) -> None:
        try:
            self.protocol.receive(data)
        except ProtocolError:  # TLS cannot close one side, so lingering would hide the end for seconds
            self.close(linger=self.transport.can_write_eof())

    def settle(self) -> bool:
        if self.protocol.last_accepted < LARGEST and not (self.protocol.streams or self.closing):
            self.close(linger=True)
        return True

    def retire(self) -> None:
        if self.retired_s is None and not self.closing:
            self.retired_s = 0.0
            self.protocol.warn()
            self.wake()

    def abandon(self) -> None:
        super().abandon()
        self.protocol.close()

    def sweep(self, step: float) -> None:
        super().sweep(step)
        if self.closing:
            return
        limits = self.service.limits
        self.protocol.reset_flood_count()
        self._life_s -= step
        silent_s = self._silence.spent(step, self.writable.is_set(), self.received, 1)
        if (
            silent_s > limits.keepalive_s + step + limits.keepalive_timeout_s
            or self._life_s < -limits.age_grace_s - step
        ):
            self.abort()
            return
        if silent_s >= limits.keepalive_s and not self._pinged:
            self.protocol.ping()
        self._pinged = silent_s >= limits.keepalive_s
        if self.retired_s is not None:
            if self.retired_s:  # the client has had a whole step to answer the warning
                self.protocol.go_away()
            self.retired_s += step
        elif self._life_s <= 0:
            self.retire()
        for stream in list(self.protocol.streams.values()):
            cast(_Stream, stream).sweep(step)
        if self.output:
            self.wake()


class _Stream(Exchange, protocol.Stream):
    connection: Http2

    def __init__(self, connection: Http2) -> None:
        Exchange.__init__(self, connection)
        protocol.Stream.__init__(self)
        self._overdue = False
        self._stall: StallTimer | None = None
        self._drained: asyncio.Future[None] | None = None

    def on_head(self, head: Head) -> None:
        connection = self.connection
        self._head = head
        if head.method == "POST" and is_grpc(head.fields.get(b"content-type", b"")) and not head.too_large:
            self.inbox = Messages(connection.service.received, self._invite_data)
        else:
            self.inbox = Inbox(connection.service.received, self._invite_data, head.length)
        if head.size > _ORDINARY_HEAD_BYTES:
            self.inbox.admit(head.size)
        connection.waiting[self] = True

    def on_data(self, data: memoryview) -> bool:
        return self.inbox.feed(data)

    def on_end(self, trailers: Mapping[bytes, bytes]) -> None:
        self.inbox.end()

    def on_drained(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)

    def on_close(self, error: int | None) -> None:
        if error is not None:
            self.cancel()

    def answer(self) -> Coroutine[Any, Any, None]:
        if isinstance(self.inbox, Messages):
            return self.connection.service.grpc.answer(self._head.path, self._head.fields, self.inbox, self)
        return self._answer_rest()

    def send(self, head: bytes, parts: Parts, ending: bytes | None) -> None:
        connection = self.connection
        connection.protocol.send(self, head, parts, ending)
        if ending is not None:
            self._head = _NO_HEAD  # the reply may wait for long
        if ending is not None and len(connection.working) == 1 and connection.retired_s is None:
            connection.flush()  # no other reply is coming to share the write
            return
        if len(parts) > 1 or (parts and len(parts[0]) > SMALL_BYTES):
            connection.flush()  # which counts it against the limit on unread replies
        connection.wake()

    def send_piece(self, piece: bytes | None) -> None:
        self.send(b"", (piece or b"",), b"" if piece is None else None)

    async def drain(self, size: int) -> None:
        while self.backlog:
            self._drained = asyncio.get_running_loop().create_future()
            await self._drained
        await super().drain(size)

    def abort(self) -> None:
        if self.sending:
            code = ErrorCode.CANCEL if self.inbox.is_awaited else ErrorCode.INTERNAL_ERROR
            self.connection.protocol.reset(self.id, code)
            self.connection.wake()

    def sweep(self, step: float) -> None:
        connection = self.connection
        if self.backlog:
            self._stall = self._stall or StallTimer()
            if connection.service.must_drop(self._stall.spent(step, True, self.backlog_sent)):
                connection.protocol.reset(self.id, ErrorCode.ENHANCE_YOUR_CALM)
                connection.flush()
        elif self._overdue:  # it has had its whole answer for a step, and has not finished its request
            connection.protocol.reset(self.id, ErrorCode.NO_ERROR)
        else:
            self._stall, self._overdue = None, not self.sending

    async def _answer_rest(self) -> None:
        head, service = self._head, self.connection.service
        if head.too_large:
            error = TooLarge(
                f"the limits on headers are {service.limits.head_bytes} bytes and {MAX_FIELDS} fields"
            )
            if is_grpc(head.fields[b"content-type"]):
                self.send(service.grpc.refuse(error), (), b"")
                return
            response, request_id = service.rest.refuse(431, str(error))
        elif service.only_grpc:
            response, request_id = service.rest.refuse(415, "this port serves only gRPC")
        else:
            response, request_id = await service.rest.respond(head.method, head.path, head.fields, self.inbox)
        body, status, headers = response
        block = encode(((b":status", b"%d" % status), *headers, (b"date", service.date)))
        block += ID_FIELD % (len(request_id), request_id)
        has_body = head.method != "HEAD" and status not in (204, 304)
        if isinstance(body, bytes):
            if status not in (204, 304):
                block += _CONTENT_LENGTH % (len(digits := b"%d" % len(body)), digits)
            self.send(block, (body,) if has_body else (), b"")
        else:
            self.send(block, (), None if has_body else b"")
            await self.stream(response, has_body)

    def _invite_data(self) -> None:
        if not isinstance(self.inbox, Messages) and self.expects_continue(self._head.fields):
            self.send(encode(((b":status", b"100"),)), (), None)
        self.connection.protocol.renew(self)
        if self.connection.output:
            self.connection.wake()
