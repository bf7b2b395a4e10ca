"""A buffer is taken for packed strings only if packing them gives it back, and any strings can be packed."""

from tensorgate.core.packed_strings import pack, unpack

SEEDS = [b"\3" + pack([b"one", b"", b"\0\0\0\0"])]


def check(data: bytes) -> None:
    count, packed = int.from_bytes(data[:1]), data[1:]
    if (found := unpack(memoryview(packed), count)) is not None:
        assert (len(found), pack(found)) == (count, packed)
    strings = packed.split(data[:1] or b",")
    assert unpack(pack(strings), len(strings)) == strings
    assert unpack(pack(strings), len(strings) - 1) is None
    assert unpack(pack(strings)[:-1], len(strings)) is None
