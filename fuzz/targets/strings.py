"""A buffer is taken for packed strings only if packing them gives it back, and any strings can be packed."""

from tensorgate.core.tensors import pack_strings, unpack_strings

SEEDS = [b"\3" + pack_strings([b"one", b"", b"\0\0\0\0"])]


def check(data: bytes) -> None:
    count, packed = int.from_bytes(data[:1]), data[1:]
    if (found := unpack_strings(memoryview(packed), count)) is not None:
        assert (len(found), pack_strings(found)) == (count, packed)
    strings = packed.split(data[:1] or b",")
    assert unpack_strings(pack_strings(strings), len(strings)) == strings
    assert unpack_strings(pack_strings(strings), len(strings) - 1) is None
    assert unpack_strings(pack_strings(strings)[:-1], len(strings)) is None
