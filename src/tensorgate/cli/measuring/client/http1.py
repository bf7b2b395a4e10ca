"""HTTP/1.1 for one call at a time. General clients spend longer on a call than a fast server does."""

from collections.abc import Mapping
from contextlib import suppress

import httptools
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


def _complaint(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(orjson.loads(body)["error"])[:300]
    return body[:300].decode(errors="replace")


class Http1(Connection):
    seats = 1

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._parser = httptools.HttpResponseParser(self)
        self._call: tuple[Request, Done] | None = None
        self._fields: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._received = 0

    def send(self, request: Request, done: Done) -> None:
        self._call = request, done
        if self._transport:
            self._transport.writelines(request)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._finish(self._parser.should_keep_alive())

    def eof_received(self) -> None:
        if self._pieces and self._fields.keys().isdisjoint([b"content-length", b"transfer-encoding"]):
            self._finish(keep=False)

    def _opened(self) -> None:
        if self._call:
            self.send(*self._call)

    def _take_calls(self) -> list[Done]:
        call, self._call = self._call, None
        return [call[1]] if call else []

    def _read(self, data: bytes) -> None:
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ValueError(f"it is not HTTP/1.1 ({error}); is this port for gRPC or TLS?") from None
        if self._received > (limit := MAX_REPLY_BYTES if self._pieces else MAX_HEAD_BYTES):
            raise ValueError(f"its {'body' if self._pieces else 'head'} is longer than {limit} bytes")

    def _finish(self, keep: bool) -> None:
        status, body = self._parser.get_status_code(), b"".join(self._pieces)
        json_length = int(self._fields[HEADER_LENGTH]) if HEADER_LENGTH in self._fields else None
        self._fields, self._pieces, self._received = {}, [], 0
        calls = self._take_calls()
        if keep and calls:
            self._pool.free.append(self)
        else:
            self.close(Failure("connection lost", "the server closed it"))
        for done in calls:
            done(Reply(body, json_length) if status == 200 else Failure(f"HTTP {status}", _complaint(body)))
