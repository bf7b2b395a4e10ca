"""Just enough of protobuf's wire format to pass over large `bytes` fields without copying them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
MAX_FIELDS = 65_536
"""In one message that is taken apart here, a field at a time."""
MAX_GROWTH = 128
"""Parsed, the two bytes of an empty message can take this many times as much."""
_SHORT_BYTES = 256


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def field_header(number: int, size: int) -> bytes:
    """What goes before `size` bytes to make them a field. Serialised fields may simply be concatenated."""
    return varint(number << 3 | LENGTH_DELIMITED) + varint(size)


def split_field(message: Buffer, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without its length-delimited field `number`, and views of that field's values."""
    view = memoryview(message)
    rest, values = [], []
    for tag, start, value_start, end in _fields(view):
        if tag == number << 3 | LENGTH_DELIMITED:
            values.append(view[value_start:end])
        else:
            rest.append(view[start:end])
    if (size := sum(map(len, rest))) > _SHORT_BYTES:
        headroom.take(size)
    return b"".join(rest), values


def parsed_size(descriptor: Any, message: Buffer) -> int:
    """The most memory that protobuf takes to parse a message. What is not looked into counts as the worst."""
    pending, steps = [(descriptor, memoryview(message))], MAX_FIELDS
    size = MAX_GROWTH * len(message)
    while pending and steps > 0:
        descriptor, view = pending.pop()
        with suppress(InvalidArgument):
            for tag, _, start, end in _fields(view):
                steps -= 1
                if tag & 7 != LENGTH_DELIMITED:
                    continue
                field = descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    if end - start > _SHORT_BYTES:
                        pending.append((field.message_type, view[start:end]))
                else:
                    size -= (MAX_GROWTH - _growth(field)) * (end - start)
    return size


def _growth(field: Any) -> int:
    """A list of varints doubles as it grows, and its old copies are not freed. Each byte may be 8."""
    is_copied = not field or field.type in (field.TYPE_STRING, field.TYPE_BYTES)
    return 2 if is_copied else 4 if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else 32


def field_spans(message: Buffer, number: int) -> list[tuple[int, int]]:
    """Where each value of the length-delimited field `number` begins and ends."""
    wanted = number << 3 | LENGTH_DELIMITED
    return [(start, end) for tag, _, start, end in _fields(memoryview(message)) if tag == wanted]


def field_at(data: Buffer, start: int) -> tuple[int, int, int]:
    """The tag of the field at `start`, and where its value begins and ends, which may be beyond `data`."""
    tag, value_start = read_varint(data, start)
    kind = tag & 7
    if kind == LENGTH_DELIMITED:
        size, value_start = read_varint(data, value_start)
        return tag, value_start, value_start + size
    if kind == VARINT:
        return tag, value_start, read_varint(data, value_start)[1]
    if kind in _FIXED_SIZES:
        return tag, value_start, value_start + _FIXED_SIZES[kind]
    raise InvalidArgument(f"the message is not valid protobuf: wire type {kind} at byte {start}")


def read_varint(data: Buffer, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    if start < len(data) and (value := data[start]) < 0x80:  # as nearly all tags and lengths are
        return value, start + 1
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidArgument(f"the message is not valid protobuf: the number at byte {start} does not end")


def _fields(view: memoryview) -> Iterator[tuple[int, int, int, int]]:
    end = 0
    for _ in range(MAX_FIELDS):
        if (start := end) == len(view):
            return
        tag, value_start, end = field_at(view, start)
        if end > len(view):
            raise InvalidArgument(
                f"the message is not valid protobuf: the field at byte {start} is cut short"
            )
        yield tag, start, value_start, end
    raise InvalidArgument(f"the message has more than {MAX_FIELDS} fields")
