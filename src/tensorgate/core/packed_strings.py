"""Strings in one buffer, each after its length in 4 little-endian bytes: the raw form of BYTES."""

import struct
from collections.abc import Iterable

from tensorgate.core.tensors import Buffer

_LENGTH = struct.Struct("<I")


def pack(strings: Iterable[bytes]) -> bytes:
    return b"".join(part for string in strings for part in (_LENGTH.pack(len(string)), string))


def unpack(data: Buffer, count: int) -> list[bytes] | None:
    """None unless the buffer holds exactly that many."""
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    return strings if len(strings) == count and end == len(data) else None
