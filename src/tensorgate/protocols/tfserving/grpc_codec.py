"""PredictRequest in and PredictResponse out, with TensorProto in each of its encodings."""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.protos import schema, wire
from tensorgate.core.servable import NOTHING
from tensorgate.core.tensors import (
    BYTES,
    STRING_BYTES,
    Array,
    Buffer,
    Tensors,
    check_string_count,
    dtype_name,
    element_count,
    format_shape,
    from_buffer,
    from_strings,
    narrow,
    size_in_bytes,
    to_buffer,
)
from tensorgate.errors import Internal, InvalidArgument, TooLarge, brief
from tensorgate.protocols.endpoints import Parts, gathered, parse_message

pb = schema("tfserving")
TensorProto = pb.message("tensorflow.TensorProto")
_Entry = pb.message("tensorflow.serving.PredictRequest.InputsEntry")

_OUTPUTS_FIELD = _KEY_FIELD = 1
_INPUTS_FIELD = _VALUE_FIELD = 2
_CONTENT_FIELD = 4
_STRING_TENSOR = b"\x08\x07"
"""How a TensorProto of strings begins. It has a field for each, too many to step through in Python."""
_VIEW_BYTES = 32 * 1024
"""From this size, taking views of the tensors beats letting protobuf copy them."""
_MAX_VIEWED_INPUTS = 16
_LONG_LIST = 256
_PIECE_VALUES = 2**16

Contents = Mapping[str, Buffer]


class Type(NamedTuple):
    number: int
    """In TensorFlow's DataType."""
    dtype: np.dtype[Any]
    field: str
    wide: np.dtype[Any]
    """The type of that field's values."""
    stored: np.dtype[Any]
    """The type as which those values read the tensor's memory. It differs for bit patterns and pairs."""


def _type(number: int, dtype: Any, field: str, wide: Any = None, stored: Any = None) -> Type:
    return Type(number, np.dtype(dtype), field, np.dtype(wide or dtype), np.dtype(stored or dtype))


_ALL = (
    _type(1, "f4", "float_val"),
    _type(2, "f8", "double_val"),
    _type(3, "i4", "int_val"),
    _type(4, "u1", "int_val", "i4"),
    _type(5, "i2", "int_val", "i4"),
    _type(6, "i1", "int_val", "i4"),
    _type(7, BYTES, "string_val"),
    _type(8, "c8", "scomplex_val", "f4", "f4"),
    _type(9, "i8", "int64_val"),
    _type(10, "?", "bool_val"),
    _type(11, [("qint8", "i1")], "int_val", "i4", "i1"),
    _type(12, [("quint8", "u1")], "int_val", "i4", "u1"),
    _type(13, [("qint32", "i4")], "int_val", "i4", "i4"),
    _type(14, ml_dtypes.bfloat16, "half_val", "i4", "u2"),
    _type(15, [("qint16", "i2")], "int_val", "i4", "i2"),
    _type(16, [("quint16", "u2")], "int_val", "i4", "u2"),
    _type(17, "u2", "int_val", "i4"),
    _type(18, "c16", "dcomplex_val", "f8", "f8"),
    _type(19, "f2", "half_val", "i4", "u2"),
    _type(22, "u4", "uint32_val"),
    _type(23, "u8", "uint64_val"),
    _type(24, ml_dtypes.float8_e5m2, "float8_val", "u1", "u1"),
    _type(25, ml_dtypes.float8_e4m3fn, "float8_val", "u1", "u1"),
    _type(26, ml_dtypes.float8_e4m3fnuz, "float8_val", "u1", "u1"),
    _type(27, ml_dtypes.float8_e4m3b11fnuz, "float8_val", "u1", "u1"),
    _type(28, ml_dtypes.float8_e5m2fnuz, "float8_val", "u1", "u1"),
    _type(29, ml_dtypes.int4, "int_val", "i4"),
    _type(30, ml_dtypes.uint4, "int_val", "i4"),
    _type(31, ml_dtypes.int2, "int_val", "i4"),
    _type(32, ml_dtypes.uint2, "int_val", "i4"),
)
BY_NUMBER = {kind.number: kind for kind in _ALL}
BY_DTYPE = {kind.dtype: kind for kind in _ALL}

_FIELD_NUMBERS = {field.name: field.number for field in TensorProto.DESCRIPTOR.fields}
_PLAIN_FIELDS = {"float_val", "double_val", "scomplex_val", "dcomplex_val", "bool_val", "float8_val"}
"""Packed, these hold just what `tensor_content` would."""


def parse_request(message: Buffer) -> tuple[Any, Contents]:
    """The request, and views of the `tensor_content` that was taken out of its inputs."""
    if len(message) >= _VIEW_BYTES:
        rest, entries = wire.split_field(message, _INPUTS_FIELD)  # which also bounds the number of inputs
        with suppress(InvalidArgument):  # on a tensor, protobuf's own parser has the last word
            if viewed := _with_views(rest, entries):
                return viewed
    return parse_message(pb.PredictRequest, message), NOTHING


def decode_inputs(request: Any, contents: Contents, room: int, pad: bool = True) -> Tensors:
    """Padding stops with `TooLarge` before the tensors together pass `room` bytes."""
    inputs: Tensors = {}
    tensors = request.inputs
    for name in tensors:
        tensor = tensors[name]
        content = contents.get(name) or tensor.tensor_content
        inputs[name] = array = _decode_tensor(name, tensor, content, room, pad)
        room -= len(content) or size_in_bytes({name: array})
    return inputs


def encode_outputs(outputs: Tensors, numbers_as_content: bool, strings_as_content: bool) -> list[Buffer]:
    parts: list[Buffer] = []
    for name, array in outputs.items():
        as_content = strings_as_content if array.dtype.hasobject else numbers_as_content
        parts += _encode_output(name, array, as_content)
    return parts


@lru_cache(1024)
def response_end(name: str, version: int, signature: str) -> Parts:
    spec = {"name": name, "version": {"value": version}, "signature_name": signature}
    return (pb.PredictResponse(model_spec=spec).SerializeToString(),)


def _with_views(rest: bytes, entries: list[memoryview]) -> tuple[Any, Contents] | None:
    """None unless nearly all of the message is numbers in `tensor_content`."""
    if len(entries) > _MAX_VIEWED_INPUTS:
        return None
    pieces, contents = [rest], dict[str, Buffer]()
    for entry in entries:
        key, values = wire.split_field(entry, _VALUE_FIELD)
        if len(values) != 1 or (values[0][:2] == _STRING_TENSOR and len(entry) >= _VIEW_BYTES):
            return None
        if wire.split_field(key, _KEY_FIELD)[0]:  # protobuf drops an entry that has any other field
            return None
        tensor, content = wire.split_field(values[0], _CONTENT_FIELD)
        if len(tensor) >= _VIEW_BYTES:
            return None
        contents[parse_message(_Entry, key).key] = content[-1] if content else b""
        emptied = key + wire.field_header(_VALUE_FIELD, len(tensor)) + tensor
        pieces += (wire.field_header(_INPUTS_FIELD, len(emptied)), emptied)
    return parse_message(pb.PredictRequest, b"".join(pieces)), contents


def _decode_tensor(name: str, tensor: Any, content: Buffer, room: int, pad: bool = True) -> Array:
    """`content` is the tensor's `tensor_content`. A short typed list is padded to at most `room` bytes."""
    kind = BY_NUMBER.get(tensor.dtype)
    if kind is None:
        raise InvalidArgument(
            f"input {brief(name)} has dtype {tensor.dtype}, which is not a type of plain data"
        )
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if content and kind.dtype is not BYTES and 0 not in shape:
        return from_buffer(name, content, kind.dtype, shape)
    count = element_count(name, shape)
    if not count:
        return np.empty(shape, kind.dtype)
    if kind.dtype is BYTES:
        check_string_count(name, count)
        if content:
            return from_strings(_split_strings(name, content, count), shape)
    given = len(getattr(tensor, kind.field)) * kind.stored.itemsize // kind.dtype.itemsize
    if given != count and not pad:
        raise InvalidArgument(
            f"input {brief(name)} has {given} values in {kind.field}; "
            f"expected {count} for shape {format_shape(shape)}"
        )
    values = _typed_values(name, tensor, kind, min(given, count))
    return (values if given >= count else _padded(name, values, count, room)).reshape(shape)


def _encode_output(name: str, array: Array, as_content: bool) -> tuple[Buffer, Buffer]:
    """One entry of a PredictResponse's `outputs`. The second piece is the array's memory where it can be."""
    kind = BY_DTYPE.get(array.dtype)
    if kind is None:
        raise Internal(f"output {name!r} has type {array.dtype}, which a TensorProto cannot carry")
    if as_content or kind.field in _PLAIN_FIELDS:
        field = _CONTENT_FIELD if as_content else _FIELD_NUMBERS[kind.field]
        data = _join_strings(array) if kind.dtype is BYTES else to_buffer(array)
    else:
        field, values = 0, array.reshape(-1)
        data = gathered(_typed_pieces(kind, values))
    return _output_start(name, kind.number, array.shape, field, len(data)), data


def _typed_pieces(kind: Type, values: Array) -> Iterator[bytes]:
    """A repeated field may come in several runs, which a parser joins."""
    for start in range(0, len(values), _PIECE_VALUES):
        piece = values[start : start + _PIECE_VALUES]
        if kind.dtype is BYTES:
            text_size = sum(map(len, piece))
        else:
            text_size, piece = 0, piece.view(kind.stored).astype(kind.wide, copy=False)
        headroom.take(96 * len(piece) + 3 * text_size, 4 * text_size)
        yield TensorProto(**{kind.field: piece.tolist()}).SerializeToString()


def is_view(array: Array, as_content: bool) -> bool:
    """Whether `encode_outputs` takes the same short time whatever the size."""
    kind = BY_DTYPE.get(array.dtype)
    return kind is not None and kind.dtype is not BYTES and (as_content or kind.field in _PLAIN_FIELDS)


@lru_cache(4096)
def _output_start(name: str, dtype: int, shape: tuple[int, ...], field: int, size: int) -> bytes:
    """All that goes before the data. With `field` 0 the data brings its own field headers."""
    tensor = TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": dim} for dim in shape]})
    value: bytes = tensor.SerializeToString() + (wire.field_header(field, size) if field and size else b"")
    key = name.encode()
    entry = wire.field_header(_KEY_FIELD, len(key)) + key
    entry += wire.field_header(_VALUE_FIELD, len(value) + size) + value
    return wire.field_header(_OUTPUTS_FIELD, len(entry) + size) + entry


def _typed_values(name: str, tensor: Any, kind: Type, count: int) -> Array:
    """The first `count` elements in the tensor's typed field."""
    field = getattr(tensor, kind.field)
    if kind.dtype is BYTES:
        headroom.take(STRING_BYTES * count + sum(map(len, field)))
        return np.fromiter(field, BYTES, count)
    length = count * kind.dtype.itemsize // kind.stored.itemsize
    if length > _LONG_LIST and kind.field in _PLAIN_FIELDS:
        # However the client wrote them, protobuf packs the values, and far faster than Python reads them.
        tensor.DiscardUnknownFields()
        for other, _ in tensor.ListFields():  # which would be written too, whatever their size
            if other.name not in (kind.field, "dtype", "tensor_shape"):
                tensor.ClearField(other.name)
        headroom.take(3 * (size := len(field) * kind.wide.itemsize), 3 * size)
        packed = wire.split_field(tensor.SerializeToString(), _FIELD_NUMBERS[kind.field])[1][0]
        return from_buffer(name, packed[: count * kind.dtype.itemsize], kind.dtype, [count])
    if length > _LONG_LIST:
        headroom.take(16 * length)
    return narrow(name, np.fromiter(field, kind.wide, length), kind.stored).view(kind.dtype)


def _padded(name: str, values: Array, count: int, room: int) -> Array:
    """The last value repeats. With none, the tensor is zeros or empty strings."""
    strings = values.dtype == BYTES
    last = values[-1:] if len(values) else from_strings([b""], [1]) if strings else np.zeros(1, values.dtype)
    size = count * values.itemsize + (len(last[0]) * (count - len(values)) if strings else 0)
    if size > room:
        raise TooLarge(
            f"input {brief(name)} has {len(values)} of its {count} {dtype_name(values.dtype)} values; "
            f"padded, it would take {size} bytes, and the request has {room} left of its limit"
        )
    headroom.take(count * values.itemsize)
    whole = np.empty(count, values.dtype)
    whole[: len(values)] = values
    whole[len(values) :] = last
    return whole


def _split_strings(name: str, content: Buffer, count: int) -> list[bytes]:
    """All the lengths come first, as varints, and then all the bytes."""
    headroom.take((STRING_BYTES + 16) * min(count, len(content)) + len(content))
    lengths: list[int] = []
    start = 0
    with suppress(InvalidArgument):
        while len(lengths) < count:
            length, start = wire.read_varint(content, start)
            lengths.append(length)
    if len(lengths) != count or start + sum(lengths) != len(content):
        raise InvalidArgument(
            f"the tensor_content of input {brief(name)} is not {count} varint lengths and then their bytes"
        )
    return [bytes(content[low:high]) for low, high in pairwise(accumulate(lengths, initial=start))]


def _join_strings(array: Array) -> bytes:
    headroom.take(sum(map(len, array.flat)) + 4 * array.size)
    content = io.BytesIO()
    content.writelines(chain(map(wire.varint, map(len, array.flat)), array.flat))
    return content.getvalue()
