"""KServe's datatypes, and their raw form, which gRPC and the binary extension share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import (
    BYTES,
    DTYPE_NAMES,
    DTYPES,
    Array,
    Buffer,
    check_string_count,
    element_count,
    format_shape,
    from_buffer,
    from_strings,
    label_of,
    opaque,
    pack_strings,
    to_buffer,
    unpack_strings,
)
from tensorgate.errors import Internal, InvalidArgument, brief


def input_dtype(name: str, datatype: str) -> np.dtype[Any]:
    try:
        return DTYPES[datatype]
    except KeyError:
        raise InvalidArgument(
            f"input {brief(name)} has datatype {brief(datatype)}; expected one of {', '.join(DTYPES)}"
        ) from None


def output_label(name: str, array: Array) -> tuple[str, tuple[int, ...]]:
    """The datatype and the shape to send with an array."""
    try:
        return label_of(array) or (DTYPE_NAMES[array.dtype], array.shape)
    except KeyError:
        raise Internal(f"output {name!r} has type {array.dtype}, which KServe cannot carry") from None


def shaped(name: str, values: Array, shape: Sequence[int]) -> Array:
    """Give a flat list of values the shape that came with it."""
    count = element_count(name, shape)
    if values.size != count:
        raise InvalidArgument(
            f"input {brief(name)} has {values.size} values; expected {count} for shape {format_shape(shape)}"
        )
    return values.reshape(shape)


def decode_raw(name: str, data: Buffer, datatype: str, shape: Sequence[int], typed: bool = True) -> Array:
    """With `typed` false, BYTES and datatypes that we do not know stay as they came."""
    dtype = input_dtype(name, datatype) if typed else DTYPES.get(datatype, BYTES)
    if dtype is not BYTES:
        return from_buffer(name, data, dtype, shape)
    count = element_count(name, shape)
    if not typed:
        return opaque(data, datatype, shape)
    check_string_count(name, count)
    if (strings := unpack_strings(data, count)) is None:
        raise InvalidArgument(
            f"the {len(data)} bytes of input {brief(name)} are not the {count} strings of shape "
            f"{format_shape(shape)}, each after a 4-byte little-endian length"
        )
    return from_strings(strings, shape)


def encode_raw(array: Array) -> Buffer:
    if array.dtype.kind != "O":
        return to_buffer(array)
    headroom.take(sum(map(len, array.flat)) + 4 * array.size)
    return pack_strings(array.flat)
