"""Unary gRPC calls on HTTP/2 (RFC 9113). grpcio's client is slower than the servers it would load.

Neither side keeps a table of headers, so a block of them always means the same, and is coded only once.
"""

import struct
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote

import hpack

from tensorgate.cli.measuring.client.connection import (
    MAX_HEAD_BYTES,
    MAX_REPLY_BYTES,
    Connection,
    Pool,
    Reply,
    Request,
)
from tensorgate.cli.measuring.load import Done, Failure
from tensorgate.errors import Code

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")
"""Length and type in one number, flags, and stream."""
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _, _RESET, _SETTINGS, _, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = range(10)
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _MAX_STREAMS, _WINDOW_SIZE, _FRAME_SIZE = range(1, 6)
_FIRST_WINDOW, _LARGEST = 2**16 - 1, 2**31 - 1
_OUR_SETTINGS = {_TABLE_SIZE: 0, _ENABLE_PUSH: 0, _WINDOW_SIZE: _LARGEST, _FRAME_SIZE: 2**20}
_MESSAGE_PREFIX = 5
_CODE_NAMES = {str(code.value): code.name for code in Code}


def request(path: str, headers: Mapping[str, str], message: bytes, secure: bool) -> Request:
    others = dict(headers)
    fields = {
        ":method": "POST",
        ":scheme": "https" if secure else "http",
        ":path": path,
        ":authority": others.pop("host"),
        "content-type": "application/grpc",
        "te": "trailers",
    }
    never_indexed = [(name, value, True) for name, value in (fields | others).items()]
    head = hpack.Encoder().encode(never_indexed, huffman=False)
    return Request(head, len(message).to_bytes(_MESSAGE_PREFIX) + message)


@lru_cache(256)
def _decode(block: bytes) -> dict[str, str]:
    try:
        fields = hpack.Decoder(MAX_HEAD_BYTES).decode(block)
    except hpack.HPACKError as error:
        raise ValueError(f"its headers cannot be decoded: {error}") from None
    return {str(name): str(value) for name, value in fields}


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


@dataclass(slots=True, eq=False)
class _Stream:
    request: Request
    done: Done
    number: int = 0
    sent: int = 0
    credit: int = 0
    """What the server has added to the first window."""
    status: str = "200"
    parts: list[bytes] = field(default_factory=list)

    def outcome(self, trailers: Mapping[str, str]) -> Reply | Failure:
        code = trailers.get("grpc-status")
        if code is None:
            return Failure(f"HTTP {self.status}", "the reply has no gRPC status")
        if code != "0":
            return Failure(_CODE_NAMES.get(code, "UNKNOWN"), unquote(trailers.get("grpc-message", ""))[:300])
        data = b"".join(self.parts)
        if len(data) != _MESSAGE_PREFIX + int.from_bytes(data[:_MESSAGE_PREFIX]):
            return Failure("bad reply", "it is not one uncompressed message")
        return Reply(data[_MESSAGE_PREFIX:])


class Http2(Connection):
    seats = 16

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._settings: dict[int, int] = {}
        """The server's. Nothing is sent until they have come."""
        self._streams: dict[int, _Stream] = {}
        self._unsent: deque[_Stream] = deque()
        self._next_number = 1
        self._window = _FIRST_WINDOW
        self._received = 0
        self._block = b""
        self._block_ends_stream = False

    def send(self, request: Request, done: Done) -> None:
        self._unsent.append(_Stream(request, done))
        self._flush()

    def _opened(self) -> None:
        settings = b"".join(_SETTING.pack(*each) for each in _OUR_SETTINGS.items())
        widening = _frame(_WINDOW_UPDATE, 0, 0, (_LARGEST - _FIRST_WINDOW).to_bytes(4))
        self._write(_PREFACE + _frame(_SETTINGS, 0, 0, settings) + widening)

    def _take_calls(self) -> list[Done]:
        streams = {*self._streams.values(), *self._unsent}
        self._streams.clear()
        self._unsent.clear()
        return [stream.done for stream in streams]

    def _write(self, *parts: bytes | memoryview) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.writelines(parts)

    def _flush(self) -> None:
        """Send as much as the server's limits allow. A stream that must wait lets the next one pass."""
        if self._settings:
            for _ in range(len(self._unsent)):
                if not self._push(stream := self._unsent.popleft()):
                    self._unsent.append(stream)

    def _push(self, stream: _Stream) -> bool:
        settings, (head, body) = self._settings, stream.request
        parts: list[bytes | memoryview] = []
        if not stream.number:
            if len(self._streams) >= settings[_MAX_STREAMS]:
                return False
            stream.number = self._next_number
            self._next_number += 2
            self._streams[stream.number] = stream
            parts.append(_frame(_HEADERS, _END_HEADERS, stream.number, head))
        start = stream.sent
        stop = min(len(body), start + self._window, settings[_WINDOW_SIZE] + stream.credit)
        while start < stop:
            end = min(stop, start + settings[_FRAME_SIZE])
            prefix = _FRAME.pack((end - start) << 8 | _DATA, _END_STREAM * (end == len(body)), stream.number)
            parts += prefix, body if end - start == len(body) else memoryview(body)[start:end]
            self._window -= end - start
            stream.sent = start = end
        if parts:
            self._write(*parts)
        return start == len(body)

    def _read(self) -> None:
        buffer, start = self._buffer, 0
        while len(buffer) - start >= _FRAME.size:
            word, flags, number = _FRAME.unpack_from(buffer, start)
            kind, end = word & 0xFF, start + _FRAME.size + (word >> 8)
            if not self._settings and kind != _SETTINGS:
                raise ValueError("it is not HTTP/2; is this port for REST or TLS?")
            if end > len(buffer):
                break
            self._handle(kind, flags, number & _LARGEST, bytes(buffer[start + _FRAME.size : end]))
            start = end
        del buffer[:start]
        self._flush()

    def _handle(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == _DATA:
            self._acknowledge(len(payload))
            if stream := self._streams.get(number):
                stream.parts.append(_unpadded(flags, payload))
                if flags & _END_STREAM:
                    self._end(stream, stream.outcome({}))
        elif kind in (_HEADERS, _CONTINUATION):
            self._headers(kind, flags, number, payload)
        elif kind == _WINDOW_UPDATE:
            if not number:
                self._window += int.from_bytes(payload) & _LARGEST
            elif stream := self._streams.get(number):
                stream.credit += int.from_bytes(payload) & _LARGEST
        elif kind == _RESET and (stream := self._streams.get(number)):
            self._end(stream, Failure("stream reset", f"HTTP/2 error {int.from_bytes(payload)}"))
        elif kind == _SETTINGS and not flags & _ACK:
            usual = {_MAX_STREAMS: _LARGEST, _WINDOW_SIZE: _FIRST_WINDOW, _FRAME_SIZE: 2**14}
            if len(payload) % _SETTING.size:
                raise ValueError("its settings are cut short")
            self._settings = usual | self._settings | dict(_SETTING.iter_unpack(payload))
            if self._settings[_FRAME_SIZE] < usual[_FRAME_SIZE]:
                raise ValueError("its frames are smaller than HTTP/2 allows")
            self._write(_frame(_SETTINGS, _ACK, 0, b""))
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))
        elif kind == _GOAWAY:
            self._go_away(int.from_bytes(payload[:4]) & _LARGEST, int.from_bytes(payload[4:8]))

    def _acknowledge(self, size: int) -> None:
        """Only the connection's window is renewed. A stream's first one is the limit on a reply."""
        self._received += size
        if self._received >= MAX_REPLY_BYTES // 8:
            self._write(_frame(_WINDOW_UPDATE, 0, 0, self._received.to_bytes(4)))
            self._received = 0

    def _headers(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == _HEADERS:
            self._block = _unpadded(flags, payload)[5 if flags & _PRIORITY else 0 :]
            self._block_ends_stream = bool(flags & _END_STREAM)
        else:
            self._block += payload
        if len(self._block) > MAX_HEAD_BYTES:
            raise ValueError(f"its headers are longer than {MAX_HEAD_BYTES} bytes")
        if flags & _END_HEADERS and (stream := self._streams.get(number)):
            fields = _decode(self._block)
            stream.status = fields.get(":status", stream.status)
            if self._block_ends_stream:
                self._end(stream, stream.outcome(fields))

    def _end(self, stream: _Stream, outcome: Reply | Failure) -> None:
        del self._streams[stream.number]
        if stream.sent < len(stream.request.body):  # it was refused before all of it had gone
            self._unsent.remove(stream)
            if not (isinstance(outcome, Failure) and outcome.kind == "stream reset"):
                self._write(_frame(_RESET, 0, stream.number, bytes(4)))
        self._pool.free.append(self)
        stream.done(outcome)

    def _go_away(self, last: int, error: int) -> None:
        """Proxies retire a connection after so many calls. Those that it will not take move to another."""
        if error or not last:
            self.close(Failure("connection lost", f"the server ended it with HTTP/2 error {error}"))
            return
        self.usable = False
        moving = [self._streams.pop(number) for number in list(self._streams) if number > last]
        moving += [stream for stream in self._unsent if not stream.number]
        self._unsent = deque(stream for stream in self._unsent if stream not in moving)
        for stream in moving:
            self._pool.send(stream.request, stream.done)


def _unpadded(flags: int, payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]] if flags & _PADDED and payload else payload
