"""HTTP/1.1 (RFC 9112), parsed by httptools. A connection answers its requests one at a time, in order."""

from collections.abc import Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import cast

import httptools

from tensorgate.http2.fields import MAX_FIELDS, Field
from tensorgate.protocols.endpoints import Response, json_response
from tensorgate.server.connection import Connection, Exchange, Service
from tensorgate.server.inbox import Inbox
from tensorgate.server.rest import RestBinding

MAX_TARGET_BYTES = 2**14
MAX_SKIPPED_BYTES = 2**20
"""If a request is answered before its body is here, a longer body costs the client its connection."""


class _Refusal(Exception):
    """A status and a reason, for a request after which nothing more can be parsed."""


class Http1(Connection):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._arriving: _Exchange | None = None
        """The request whose body is being read."""
        self._target = b""
        self._fields: list[Field] = []
        self._unparsed = 0
        """The bytes since the last head, piece of a body or end, which the parser may be holding."""
        self._upgrading = self._is_http = False

    def receive(self, data: memoryview) -> None:
        self._unparsed += len(data)
        try:
            while self._parser:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = data[upgrade.args[0] :]
                    self._decline_upgrade()
            if self._unparsed > 2 * self.service.limits.head_bytes and self._parser:
                raise _too_large(self.service.limits.head_bytes)
        except _Refusal as refusal:
            self._refuse(*refusal.args)
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, _Refusal):
                raise
            self._refuse(*error.__context__.args)
        except httptools.HttpParserError as error:
            if self._is_http or b" HTTP/1" in bytes(data):
                self._refuse(400, f"the request is not valid HTTP/1.1: {error}")
            else:  # it could not read our answer either
                self.close(linger=True)

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        if len(self._target) > MAX_TARGET_BYTES:
            raise _Refusal(414, f"the request's target is longer than {MAX_TARGET_BYTES} bytes")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser = cast(httptools.HttpRequestParser, self._parser)
        target, fields = self._target, tuple(self._fields)
        self._target, self._fields, self._unparsed, self._is_http = b"", [], 0, True
        if self._arriving:  # see `_decline_upgrade`
            return
        version = parser.get_http_version()
        headers, length = _interpret(version, fields, self.service.limits.head_bytes)
        self._arriving = exchange = _Exchange(self, length)
        exchange.method, exchange.path, exchange.headers = (
            parser.get_method().decode(),
            _path(target),
            headers,
        )
        exchange.is_old = version == "1.0"
        exchange.is_last = not parser.should_keep_alive()
        self._upgrading = parser.should_upgrade()
        self.waiting[exchange] = True

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        if self._arriving:
            self._arriving.inbox.feed(piece)

    def on_message_complete(self) -> None:
        if self._arriving and not self._upgrading:
            self._arriving.inbox.end()
            self._arriving, self._unparsed = None, 0
            self._fields.clear()  # of trailers

    def settle(self) -> bool:
        return not self.waiting

    def is_awaiting(self) -> bool:
        return bool(self._parser and (self._unparsed or self._target or self._arriving))

    def time_out(self) -> None:
        self._refuse(408, "the request arrived too slowly")
        self.wake()

    def retire(self) -> None:
        accepted = cast(list[_Exchange], [*self.working, *self.waiting])
        if accepted and not accepted[-1].is_answered:
            accepted[-1].is_last = True
        elif not (self._target or self.closing):
            self.close(linger=self._arriving is not None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._parser = self._arriving = None  # each refers back to us

    def _decline_upgrade(self) -> None:
        """The parser takes what follows such a head for another protocol. Have a new one read the body."""
        exchange = cast(_Exchange, self._arriving)
        framing = (
            b"transfer-encoding: chunked"
            if exchange.length is None
            else b"content-length: %d" % exchange.length
        )
        self._parser, self._upgrading = httptools.HttpRequestParser(self), False
        self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n\r\n" % framing)

    def _refuse(self, status: int, reason: str) -> None:
        broken, self._parser, self._arriving = self._arriving, None, None
        if broken and broken.is_answered:
            self.close(linger=True)
            return
        if broken:
            broken.is_answered = True
            broken.cancel()
        refusal = _Exchange(self, None)
        refusal.refusal = json_response({"error": reason}, status)
        self.waiting[refusal] = True


class _Exchange(Exchange):
    method, path = "", b""
    headers: dict[bytes, bytes] = {}
    refusal: Response | None = None
    is_old = is_last = is_answered = _continued = False

    def __init__(self, connection: Http1, length: int | None) -> None:
        self.connection = connection
        self.length = length
        self.inbox = Inbox(connection.service.received, self._invite_body, length)

    async def answer(self) -> None:
        connection, rest = self.connection, cast(RestBinding, self.connection.service.rest)
        response = self.refusal or await rest.respond(self.method, self.path, self.headers, self.inbox)
        body, status, headers = response
        is_whole, has_body = isinstance(body, bytes), self.method != "HEAD" and status not in (204, 304)
        if not self.inbox.ended and (
            self.length is None or self.length > MAX_SKIPPED_BYTES or b"expect" in self.headers
        ):
            self.is_last = True
        if (self.is_old and not is_whole) or (connection.service.draining and not connection.waiting):
            self.is_last = True
        head = _head(status, tuple(headers), connection.service.date, self.is_last, self.is_old)
        if isinstance(body, bytes):
            self.is_answered = True
            head += b"\r\n" if status in (204, 304) else b"content-length: %d\r\n\r\n" % len(body)
            connection.output += (head, body) if has_body else (head,)
            connection.flush()
        else:
            self._write(head, b"\r\n" if self.is_old else b"transfer-encoding: chunked\r\n\r\n")
            await self.stream(response, has_body)
            self.is_answered = True
        if self.is_last:
            connection.close(linger=not self.inbox.ended or bool(connection.waiting))

    def send_piece(self, piece: bytes | None) -> None:
        if self.is_old:
            self._write(piece or b"")
        elif piece != b"":
            self._write(b"%x\r\n" % len(piece or b""), piece or b"", b"\r\n")

    def abort(self) -> None:
        if not self.is_answered:
            self.connection.close(linger=False)

    def _write(self, *parts: bytes) -> None:
        self.connection.output += parts
        self.connection.wake()

    def _invite_body(self) -> None:
        if (
            not (self._continued or self.is_old)
            and self.headers.get(b"expect", b"").lower() == b"100-continue"
        ):
            self._continued = True
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")


@lru_cache(256)
def _interpret(version: str, fields: Sequence[Field], limit: int) -> tuple[dict[bytes, bytes], int | None]:
    """The headers, which requests share, and the length of the body unless it is chunked."""
    if len(fields) > MAX_FIELDS or sum(len(name) + len(value) for name, value in fields) > limit:
        raise _too_large(limit)
    headers: dict[bytes, bytes] = {}
    for name, value in fields:
        name, value = name.lower(), value.strip(b" \t")
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value
    if version not in ("1.0", "1.1"):
        raise _Refusal(505, f"HTTP/{version} is not served in this form")
    if b"," in headers.get(b"host", b"" if version == "1.0" else b","):
        raise _Refusal(400, "a request needs exactly one Host header")
    coding = headers.get(b"transfer-encoding")
    if coding is not None and (coding.lower() != b"chunked" or version == "1.0"):
        raise _Refusal(400, "the only Transfer-Encoding is chunked, over HTTP/1.1")
    length = None if coding else int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    return headers, length


def _too_large(limit: int) -> _Refusal:
    return _Refusal(431, f"the limits on headers are {limit} bytes and {MAX_FIELDS} fields")


def _path(target: bytes) -> bytes:
    if not target.startswith(b"/") and b"://" in target:  # the absolute form
        target = b"/" + target.partition(b"://")[2].partition(b"/")[2]
    return target.partition(b"?")[0]


@lru_cache(256)
def _head(status: int, headers: Sequence[Field], date: bytes, is_last: bool, is_old: bool) -> bytes:
    lines = [b"HTTP/1.1 %d %b" % (status, HTTPStatus(status).phrase.encode()), b"date: " + date]
    lines += [b"%b: %b" % field for field in headers]
    if is_last or is_old:
        lines.append(b"connection: close" if is_last else b"connection: keep-alive")
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a response's header holds a line break")
    return b"\r\n".join([*lines, b""])
