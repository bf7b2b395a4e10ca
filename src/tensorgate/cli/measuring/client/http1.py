"""HTTP/1.1 for one call at a time. General clients spend longer on a call than a fast server does."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import orjson

from tensorgate.cli.measuring.client.connection import (
    MAX_HEAD_BYTES,
    MAX_REPLY_BYTES,
    Connection,
    Pool,
    Reply,
    Request,
)
from tensorgate.cli.measuring.load import Done, Failure
from tensorgate.protocols.kserve.json_codec import HEADER_LENGTH


def request(path: str, headers: Mapping[str, str], body: bytes = b"") -> Request:
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", *map(": ".join, headers.items())]
    if body:
        lines.append(f"content-length: {len(body)}")
    return Request("\r\n".join([*lines, "", ""]).encode(), body)


class _Head(NamedTuple):
    status: int
    length: int | None
    """None if the body is chunked, or ends with the connection."""
    chunked: bool
    closes: bool
    json_length: int | None


@lru_cache(64)
def _parse_head(text: bytes) -> _Head:
    first, *lines = text.lower().split(b"\r\n")
    fields = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    status, chunked = int(first[9:12]), b"chunked" in fields.get(b"transfer-encoding", b"")
    length = None if chunked else fields.get(b"content-length", b"0" if status in (204, 304) else None)
    json_length = fields.get(HEADER_LENGTH)
    return _Head(
        status,
        None if length is None else _size(length, 10),
        chunked,
        first.startswith(b"http/1.0") or b"close" in fields.get(b"connection", b""),
        None if json_length is None else _size(json_length, 10),
    )


def _size(digits: bytes | bytearray, base: int) -> int:
    if not 0 <= (size := int(digits, base)) <= MAX_REPLY_BYTES:
        raise ValueError(f"it gives a length of {size}; the limit is {MAX_REPLY_BYTES}")
    return size


def _complaint(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(orjson.loads(body)["error"])[:300]
    return body[:300].decode(errors="replace")


class Http1(Connection):
    seats = 1

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._call: tuple[Request, Done] | None = None
        self._head: _Head | None = None
        self._chunks = bytearray()

    def send(self, request: Request, done: Done) -> None:
        self._call = request, done
        if self._transport:
            self._transport.writelines(request)

    def eof_received(self) -> None:
        if self._head and self._head.length is None and not self._head.chunked:
            self._finish(self._head._replace(closes=True), bytes(self._buffer))

    def _opened(self) -> None:
        if self._call:
            self.send(*self._call)

    def _take_calls(self) -> list[Done]:
        call, self._call = self._call, None
        return [call[1]] if call else []

    def _read(self) -> None:
        buffer = self._buffer
        while self._head is None:
            if not b"HTTP/".startswith(buffer[:5]):
                raise ValueError("it is not HTTP/1.1; is this port for gRPC or TLS?")
            if (end := buffer.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES)) < 0:
                if len(buffer) > MAX_HEAD_BYTES:
                    raise ValueError(f"its headers are longer than {MAX_HEAD_BYTES} bytes")
                return
            if (head := _parse_head(bytes(buffer[:end]))).status >= 200:
                self._head = head
            del buffer[: end + 4]
        if len(buffer) + len(self._chunks) > MAX_REPLY_BYTES:
            raise ValueError(f"it is longer than {MAX_REPLY_BYTES} bytes")
        if self._head.chunked:
            self._read_chunks(self._head)
        elif self._head.length is not None and len(buffer) >= self._head.length:
            self._finish(self._head, bytes(buffer))

    def _read_chunks(self, head: _Head) -> None:
        buffer = self._buffer
        while (end := buffer.find(b"\r\n")) >= 0:
            size = _size(buffer[:end].partition(b";")[0], 16)
            if not size:
                if buffer.endswith(b"\r\n\r\n"):  # after any trailers
                    body, self._chunks = bytes(self._chunks), bytearray()
                    self._finish(head, body)
                return
            if len(buffer) < end + size + 4:
                return
            self._chunks += buffer[end + 2 : end + 2 + size]
            del buffer[: end + size + 4]

    def _finish(self, head: _Head, body: bytes) -> None:
        calls = self._take_calls()
        self._head = None
        self._buffer.clear()
        if head.closes or not calls:
            self.close(Failure("connection lost", "the server closed it"))
        else:
            self._pool.free.append(self)
        for done in calls:
            if head.status == 200:
                done(Reply(body, head.json_length))
            else:
                done(Failure(f"HTTP {head.status}", _complaint(body)))
