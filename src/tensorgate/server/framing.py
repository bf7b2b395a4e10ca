"""gRPC's message framing and header spellings. No I/O."""

import re
import struct
from collections import deque
from urllib.parse import quote

from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols.endpoints import Parts
from tensorgate.server.asgi import join_chunks

PREFIX = struct.Struct(">BI")
MAX_STATUS_BYTES = 2000
"""Clients drop a reply whose headers are large, and percent-encoding may triple this."""

_TIMEOUT = re.compile(rb"([0-9]{1,18})([HMSmun])")
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Deframer:
    """Cuts a stream of chunks into messages, copying each byte at most once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._chunks: deque[Buffer] = deque()
        self._buffered = 0
        self._prefix: tuple[int, int] | None = None

    def feed(self, chunk: Buffer) -> None:
        if chunk:
            self._chunks.append(chunk)
            self._buffered += len(chunk)

    def next(self) -> tuple[bool, Buffer] | None:
        """The next whole message, and whether it is compressed."""
        if self._prefix is None:
            if self._buffered < PREFIX.size:
                return None
            self._prefix = read_prefix(self._take(PREFIX.size), self._limit)
        flag, size = self._prefix
        if self._buffered < size:
            return None
        self._prefix = None
        return flag == 1, self._take(size)

    def finish(self) -> None:
        if self._prefix or self._buffered:
            expected = self._prefix[1] if self._prefix else PREFIX.size
            raise InvalidArgument(
                f"the request ends inside a gRPC frame, after {self._buffered} of {expected} bytes"
            )

    def _take(self, size: int) -> Buffer:
        self._buffered -= size
        taken: list[Buffer] = []
        missing = size
        while missing:
            chunk = self._chunks.popleft()
            if len(chunk) > missing:
                view = memoryview(chunk)
                self._chunks.appendleft(view[missing:])
                chunk = view[:missing]
            taken.append(chunk)
            missing -= len(chunk)
        return join_chunks(taken, size)


def read_prefix(data: Buffer, limit: int) -> tuple[int, int]:
    """The flag and the size that begin a frame."""
    flag, size = PREFIX.unpack_from(data)
    if flag > 1:
        raise InvalidArgument(f"a gRPC frame begins with the flag {flag}; expected 0 or 1")
    if size > limit:
        raise TooLarge(f"the message has {size} bytes; the limit is {limit}")
    return flag, size


def only_message(body: Buffer, limit: int) -> tuple[bool, Buffer]:
    """The message in the whole body of a unary call, and whether it is compressed."""
    size = len(body) - PREFIX.size
    if 0 <= size <= limit and PREFIX.unpack_from(body) == (0, size):
        return False, memoryview(body)[PREFIX.size :]
    deframer = Deframer(limit)
    deframer.feed(body)
    found = deframer.next()
    if deframer.next():
        raise InvalidArgument("a unary call takes one message, and more came")
    deframer.finish()
    if found is None:
        raise InvalidArgument("a unary call takes one message, and none came")
    return found


def frame(parts: Parts) -> bytes:
    return b"".join([PREFIX.pack(0, sum(map(len, parts))), *parts])


def parse_timeout(header: bytes) -> float:
    if not (match := _TIMEOUT.fullmatch(header)):
        raise InvalidArgument(
            f"grpc-timeout is {brief(header.decode('latin-1'))}; expected digits and a unit"
        )
    return int(match[1]) * _SECONDS[match[2]]


def status_text(message: str) -> str:
    """A message that is safe to send as a status: valid Unicode, and not too long."""
    return message.encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")


def status_header(message: str) -> bytes:
    return quote(status_text(message).strip(), _PRINTABLE).encode()
