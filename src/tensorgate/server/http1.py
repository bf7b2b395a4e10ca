"""HTTP/1.1 (RFC 9112), parsed by httptools. A connection answers its requests one at a time, in order."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from types import SimpleNamespace
from typing import cast

import httptools

from tensorgate.http2.fields import MAX_FIELDS, Field
from tensorgate.server.connection import Connection, Exchange, Service
from tensorgate.server.inbox import SMALL_BYTES, Inbox
from tensorgate.server.rest import Answer

MAX_TARGET_BYTES = 2**14
MAX_SKIPPED_BYTES = 2**20
"""If a request is answered before its body is here, a longer body costs the client its connection."""

_HOST = re.compile(rb"[^\s/?#@]*")
"""Two of them are joined with a space."""


class _Refusal(Exception):
    """A status and a reason, for a request after which nothing more can be parsed."""


@dataclass(frozen=True, slots=True)
class _Head:
    """Requests that sent the same bytes share one."""

    method: str
    path: bytes
    headers: Mapping[bytes, bytes]
    length: int | None
    """None if the body is chunked."""
    is_old: bool
    """HTTP/1.0."""


class Http1(Connection):
    """A connection that speaks HTTP/1.1. The `on_` methods are the parser's callbacks."""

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
        self._is_between = False
        """Whether the parser has just ended a request, so that a whole one may go past it."""

    def receive(self, data: memoryview) -> None:
        if self._is_between and len(data) <= SMALL_BYTES:
            start, end, body = bytes(data).partition(b"\r\n\r\n")
            head = _plain_head(start + end, self.service.limits.head_bytes)
            if head and head.length == len(body):
                self.waiting[exchange := _Exchange(self, head, False)] = True
                exchange.inbox.feed(body)
                exchange.inbox.end()
                return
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

    def on_message_begin(self) -> None:
        self._is_between = False

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        if len(self._target) > MAX_TARGET_BYTES:
            raise _Refusal(414, f"the request's target is longer than {MAX_TARGET_BYTES} bytes")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, tuple(self._fields)
        self._target, self._fields, self._unparsed, self._is_http = b"", [], 0, True
        if parser and not self._arriving:  # see `_decline_upgrade`
            limit = self.service.limits.head_bytes
            head = _interpret(parser.get_method(), target, parser.get_http_version(), fields, limit)
            self._arriving = exchange = _Exchange(self, head, not parser.should_keep_alive())
            self._upgrading = parser.should_upgrade()
            self.waiting[exchange] = True

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        if self._arriving:
            self._arriving.inbox.feed(piece)

    def on_message_complete(self) -> None:
        if self._arriving and not self._upgrading:
            self._arriving.inbox.end()
            self._is_between = not self._arriving.is_last
            self._arriving, self._unparsed = None, 0
            self._fields.clear()  # of trailers

    def settle(self) -> bool:
        return not self.waiting

    def is_awaiting(self) -> bool:
        return bool(self._parser and (self._target or self._arriving))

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
        length = cast(_Exchange, self._arriving).head.length
        framing = b"transfer-encoding: chunked" if length is None else b"content-length: %d" % length
        self._parser, self._upgrading = httptools.HttpRequestParser(self), False
        self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n\r\n" % framing)

    def _refuse(self, status: int, reason: str) -> None:
        broken, self._parser, self._arriving, self._is_between = self._arriving, None, None, False
        if broken and broken.is_answered:
            self.close(linger=True)
            return
        if broken:
            broken.is_answered = True
            broken.cancel()
        refusal = self.service.rest.refuse(status, reason)
        self.waiting[_Exchange(self, _Head("", b"", {}, None, False), True, refusal)] = True


class _Exchange(Exchange):
    def __init__(self, connection: Http1, head: _Head, is_last: bool, refusal: Answer | None = None) -> None:
        Exchange.__init__(self, connection)
        self.head = head
        self.inbox = Inbox(connection.service.received, self._invite_body, head.length)
        self.is_last = is_last
        self.is_answered = False
        self._refusal = refusal

    async def answer(self) -> None:
        connection, head, inbox = self.connection, self.head, self.inbox
        service = connection.service
        response, request_id = self._refusal or await service.rest.respond(
            head.method, head.path, head.headers, inbox
        )
        body, status, headers = response
        if (
            (
                not inbox.ended
                and (head.length is None or head.length > MAX_SKIPPED_BYTES or b"expect" in head.headers)
            )
            or (head.is_old and not isinstance(body, bytes))
            or (service.draining and not connection.waiting)
        ):
            self.is_last = True
        start = _start(status, tuple(headers), service.date, self.is_last, head.is_old)
        has_content = status not in (204, 304)
        has_body = has_content and head.method != "HEAD"
        if isinstance(body, bytes):
            self.is_answered = True
            if has_content:
                start = b"%b%b\r\ncontent-length: %d\r\n\r\n" % (start, request_id, len(body))
            else:
                start += request_id + b"\r\n\r\n"
            connection.output += (start, body) if has_body else (start,)
            connection.flush_reply(len(body))
        else:
            framing = b"" if head.is_old else b"\r\ntransfer-encoding: chunked"
            self._write(start, request_id, framing, b"\r\n\r\n")
            await self.stream(response, has_body)
            self.is_answered = True
        if self.is_last:
            connection.close(linger=not inbox.ended or bool(connection.waiting))

    def send_piece(self, piece: bytes | None) -> None:
        if self.head.is_old:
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
        if self.expects_continue(self.head.headers) and not self.head.is_old:
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")


@lru_cache(256)
def _plain_head(text: bytes, limit: int) -> _Head | None:
    """A whole, valid head that keeps its connection, or None. Clients repeat theirs, so it is remembered."""
    target: list[bytes] = []
    fields: list[Field] = []
    parser: httptools.HttpRequestParser = httptools.HttpRequestParser(
        SimpleNamespace(
            on_url=target.append,
            on_header=lambda *field: fields.append(field),
            on_headers_complete=lambda: target.append(b"" if parser.should_keep_alive() else b"close"),
        )
    )
    with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade, _Refusal):
        parser.feed_data(text)
        if target[1:] == [b""]:
            return _interpret(parser.get_method(), target[0], parser.get_http_version(), tuple(fields), limit)
    return None


@lru_cache(256)
def _interpret(method: bytes, target: bytes, version: str, fields: Sequence[Field], limit: int) -> _Head:
    if len(fields) > MAX_FIELDS or sum(len(name) + len(value) for name, value in fields) > limit:
        raise _too_large(limit)
    headers: dict[bytes, bytes] = {}
    for name, value in fields:
        name, value = name.lower(), value.strip(b" \t")
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value
    if version not in ("1.0", "1.1"):
        raise _Refusal(505, f"HTTP/{version} is not served in this form")
    if not _HOST.fullmatch(headers.get(b"host", b"" if version == "1.0" else b" ")):
        raise _Refusal(400, "a request needs one valid Host header")
    coding = headers.get(b"transfer-encoding")
    if coding is not None and (coding.lower() != b"chunked" or version == "1.0"):
        raise _Refusal(400, "the only Transfer-Encoding is chunked, over HTTP/1.1")
    length = None if coding else int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    path, mark, query = target.partition(b"?")
    if not path.startswith(b"/") and b"://" in path:  # the absolute form
        path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
    return _Head(method.decode(), path + mark + query, headers, length, version == "1.0")


def _too_large(limit: int) -> _Refusal:
    return _Refusal(431, f"the limits on headers are {limit} bytes and {MAX_FIELDS} fields")


@lru_cache(256)
def _start(status: int, headers: Sequence[Field], date: bytes, is_last: bool, is_old: bool) -> bytes:
    """A response's head, up to the value of its id."""
    lines = [b"HTTP/1.1 %d %b" % (status, HTTPStatus(status).phrase.encode()), b"date: " + date]
    lines += [b"%b: %b" % field for field in headers]
    if is_last or is_old:
        lines.append(b"connection: close" if is_last else b"connection: keep-alive")
    if any(b"\r" in line or b"\n" in line for line in lines):
        raise ValueError("a response's header holds a line break")
    return b"\r\n".join([*lines, b"x-request-id: "])
