"""gzip and deflate, for HTTP bodies and gRPC messages alike."""

import zlib

from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, TooLarge

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
MAX_MEMBERS = 64
"""A gzip body may be several, one after another."""


def decompress(data: Buffer, encoding: bytes, limit: int) -> bytes:
    """Stops as soon as the result would pass `limit` bytes."""
    members: list[bytes] = []
    room = limit
    while len(members) < MAX_MEMBERS:
        inflater = zlib.decompressobj(WINDOW_BITS[encoding])
        try:
            members.append(inflater.decompress(data, room + 1))
        except zlib.error as error:
            raise InvalidArgument(f"the request is not valid {encoding.decode()}: {error}") from None
        room -= len(members[-1])
        if room < 0:
            raise TooLarge(f"the request expands to more than the limit of {limit} bytes")
        if not inflater.eof:
            raise InvalidArgument(f"the request's {encoding.decode()} data is cut short")
        if not (data := inflater.unused_data):
            return b"".join(members)
    raise InvalidArgument(f"the request has more than {MAX_MEMBERS} {encoding.decode()} members")


def compress(data: bytes, encoding: bytes) -> bytes:
    return zlib.compress(data, 1, WINDOW_BITS[encoding])  # tensors gain little from the slower levels
