"""Unary gRPC calls on HTTP/2. grpcio's client is slower than the servers it would load."""

from collections import deque
from collections.abc import Mapping
from typing import cast
from urllib.parse import unquote

from tensorgate.cli.measuring.client.connection import MAX_HEAD_BYTES, Connection, Pool, Reply, Request
from tensorgate.cli.measuring.load import Done, Failure
from tensorgate.errors import Code
from tensorgate.http2 import connection as protocol
from tensorgate.http2.fields import ID_FIELD, Decoder, Head, encode
from tensorgate.http2.frames import LARGEST, ErrorCode

_SETTINGS = protocol.Settings(streams=0, window=LARGEST, frame_bytes=2**20, head_bytes=MAX_HEAD_BYTES)
_MESSAGE_PREFIX = 5
_ID_BYTES = 16
_ID_START = ID_FIELD % (_ID_BYTES, b"")
_CODE_NAMES = {b"%d" % code: code.name for code in Code}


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
    head = encode(tuple((name.encode(), value.encode()) for name, value in (fields | others).items()))
    return Request(head, len(message).to_bytes(_MESSAGE_PREFIX) + message)


class _SkipsIds(Decoder):
    """Our server ends each head with a new id. Without it heads repeat, and need not be decoded again."""

    def decode(self, block: bytes) -> Head:
        cut = len(block) - len(_ID_START) - _ID_BYTES
        return super().decode(block[:cut] if cut > 0 and block.startswith(_ID_START, cut) else block)


class _Call(protocol.Stream):
    def __init__(self, request: Request, done: Done, ended: list["_Call"]) -> None:
        super().__init__()
        self.request, self.done = request, done
        self.outcome: Reply | Failure | None = None
        self._ended = ended
        self._parts: list[bytes] = []

    def on_head(self, head: Head) -> None:
        self._head = head

    def on_data(self, data: memoryview) -> bool:
        self._parts.append(bytes(data))
        return False  # the first window is the limit on a reply

    def on_end(self, trailers: Mapping[bytes, bytes]) -> None:
        fields, data = trailers or self._head.fields, b"".join(self._parts)
        if (code := fields.get(b"grpc-status")) is None:
            self._end(Failure(f"HTTP {self._head.status}", "the reply has no gRPC status"))
        elif code != b"0":
            self._end(
                Failure(_CODE_NAMES.get(code, "UNKNOWN"), unquote(fields.get(b"grpc-message", b""))[:300])
            )
        elif len(data) != _MESSAGE_PREFIX + int.from_bytes(data[:_MESSAGE_PREFIX]):
            self._end(Failure("bad reply", "it is not one uncompressed message"))
        else:
            self._end(Reply(data[_MESSAGE_PREFIX:]))

    def on_close(self, error: int | None) -> None:
        if self.outcome is None:
            self._end(Failure("stream reset", f"HTTP/2 error {error}"))

    def _end(self, outcome: Reply | Failure) -> None:
        self.outcome = outcome
        self._ended.append(self)


class Http2(Connection):
    seats = 16

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._protocol = protocol.Connection(_SETTINGS)
        self._protocol.decoder = _SkipsIds(MAX_HEAD_BYTES)
        self._calls: set[_Call] = set()
        self._unopened: deque[_Call] = deque()
        self._ended: list[_Call] = []
        self._reading = False

    def send(self, request: Request, done: Done) -> None:
        self._calls.add(call := _Call(request, done, self._ended))
        self._unopened.append(call)
        if not self._reading:
            self._flush()

    def _opened(self) -> None:
        self._flush()

    def _take_calls(self) -> list[Done]:
        calls, self._calls = self._calls, set()
        self._unopened.clear()
        self._ended.clear()
        return [call.done for call in calls]

    def _flush(self) -> None:
        connection = self._protocol
        while self._unopened and len(connection.streams) < connection.peer_streams:
            connection.open(call := self._unopened.popleft())
            connection.send(call, call.request.head, (call.request.body,), b"")
        if connection.output and self._transport and not self._transport.is_closing():
            self._transport.writelines(connection.output)
            connection.output.clear()

    def _read(self, data: bytes) -> None:
        connection = self._protocol
        try:
            connection.receive(memoryview(data))
        except ValueError as error:
            raise ValueError(f"{error}; is this port for REST or TLS?") from None
        connection.reset_flood_count()
        self._reading = True  # so that the calls which follow these replies leave in one write
        if connection.peer_goaway:
            self._move_on(*connection.peer_goaway)
        while self._ended:
            if (call := self._ended.pop(0)) in self._calls:
                self._calls.remove(call)
                if call.sending:  # it was refused before all of it had gone
                    connection.reset(call.id, ErrorCode.NO_ERROR)
                self._pool.free.append(self)
                call.done(cast(Reply | Failure, call.outcome))
        self._reading = False
        self._flush()

    def _move_on(self, last: int, error: int) -> None:
        """Proxies retire a connection after so many calls. Those that it will not take move to another."""
        if error or not last:
            self.close(Failure("connection lost", f"the server ended it with HTTP/2 error {error}"))
            return
        self.usable = False
        self._unopened.clear()
        for call in [call for call in self._calls if not 0 < call.id <= last]:
            self._calls.remove(call)
            self._pool.send(call.request, call.done)
