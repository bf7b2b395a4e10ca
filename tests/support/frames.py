"""An HTTP/2 client that sends whatever it is told to. It shares no framing code with the server."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
TABLE_SIZE, ENABLE_PUSH, MAX_STREAMS, WINDOW_SIZE, FRAME_SIZE = range(1, 6)


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes
    fields: dict | None = None


def frame(kind, flags=0, stream=0, payload=b""):
    payload = payload.to_bytes(4) if isinstance(payload, int) else payload
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def settings(*pairs):
    return frame(SETTINGS, 0, 0, b"".join(struct.pack(">HI", *pair) for pair in pairs))


def block(fields):
    """It leaves the dynamic table alone."""
    return hpack.Encoder().encode([(name, value, True) for name, value in fields], huffman=False)


def request(method="GET", path="/", *more):
    return [(":method", method), (":scheme", "http"), (":path", path), (":authority", "test"), *more]


def headers(stream, fields, flags=END_STREAM):
    return frame(HEADERS, flags | END_HEADERS, stream, block(fields))


def call(stream, path, body=None, *more):
    """A gRPC call. With no `body`, its stream stays open."""
    head = headers(stream, request("POST", path, ("content-type", "application/grpc"), *more), 0)
    return head if body is None else head + frame(DATA, END_STREAM, stream, body)


def message(data):
    return len(data).to_bytes(5) + data


class Peer:
    def __init__(self, wire, *pairs, greeting=None):
        self.wire, self._file = wire, wire.makefile("rb")
        self.decoder = hpack.Decoder()
        self.send(PREFACE + settings(*pairs) if greeting is None else greeting)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.wire.close()

    def send(self, *frames):
        self.wire.sendall(b"".join(frames))

    def __iter__(self):
        """The frames that arrive, until the connection closes."""
        with suppress(ConnectionError):
            while head := self._file.read(9):
                payload = self._file.read(int.from_bytes(head[:3]))
                fields = dict(self.decoder.decode(payload)) if head[3] == HEADERS else None
                yield Frame(head[3], head[4], int.from_bytes(head[5:]), payload, fields)

    def until(self, is_last):
        frames = []
        for each in self:
            frames.append(each)
            if is_last(each):
                return frames
        raise AssertionError(f"the connection closed after {frames[-3:]}")

    def next(self, kind):
        return self.until(lambda each: each.kind == kind)[-1]

    def sync(self):
        """All that the server has to say about what was sent so far. The second PING waits out its calls."""
        frames = []
        for _ in range(2):
            self.send(frame(PING, 0, 0, b"in sync?"))
            frames += self.until(lambda each: each[:4] == (PING, ACK, 0, b"in sync?"))[:-1]
        return frames

    def response(self, stream):
        """The fields of its headers and trailers together, and its body."""
        frames = self.until(
            lambda each: each.stream == stream and each.kind <= HEADERS and each.flags & END_STREAM
        )
        ours = [each for each in frames if each.stream == stream]
        fields = {name: value for each in ours for name, value in (each.fields or {}).items()}
        return fields, b"".join(each.payload for each in ours if each.kind == DATA)


def grpc_status(address, path, body):
    host, port = address.rsplit(":", 1)
    with Peer(socket.create_connection((host, int(port)), timeout=60)) as peer:
        peer.send(call(1, path, body))
        return int(peer.response(1)[0]["grpc-status"])
