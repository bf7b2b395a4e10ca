"""gzip and deflate, for HTTP bodies and gRPC messages alike."""

import zlib
from collections.abc import Iterator

from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.protocols.endpoints import gathered

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
MAX_MEMBERS = 64
"""A gzip body may be several, one after another."""
_PIECE_BYTES = 2**20


def decompress(data: Buffer, encoding: bytes, limit: int) -> bytes:
    """Stops as soon as the result would pass `limit` bytes."""
    return gathered(_inflated(memoryview(data), encoding, limit))


def compress(data: bytes, encoding: bytes) -> bytes:
    return gathered(_deflated(memoryview(data), encoding))


def _inflated(data: memoryview, encoding: bytes, limit: int) -> Iterator[bytes]:
    room = limit
    for _ in range(MAX_MEMBERS):
        inflater = zlib.decompressobj(WINDOW_BITS[encoding])
        while not inflater.eof:
            given = data[: _PIECE_BYTES // 4]  # zlib copies what it leaves of its input
            try:
                piece = inflater.decompress(given, min(room + 1, _PIECE_BYTES))
            except zlib.error as error:
                raise InvalidArgument(f"the request is not valid {encoding.decode()}: {error}") from None
            if (room := room - len(piece)) < 0:
                raise TooLarge(f"the request expands to more than the limit of {limit} bytes")
            if not (given or piece or inflater.eof):
                raise InvalidArgument(f"the request's {encoding.decode()} data is cut short")
            data = data[
                len(given) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail) :
            ]
            yield piece
        if not data:
            return
    raise InvalidArgument(f"the request has more than {MAX_MEMBERS} {encoding.decode()} members")


def _deflated(data: memoryview, encoding: bytes) -> Iterator[bytes]:
    deflater = zlib.compressobj(1, wbits=WINDOW_BITS[encoding])  # tensors gain little from the slower levels
    for start in range(0, len(data), _PIECE_BYTES):
        yield deflater.compress(data[start : start + _PIECE_BYTES])
    yield deflater.flush()
