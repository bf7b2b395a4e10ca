"""Tensors are NumPy arrays. This module names their types and describes the shapes a servable takes."""

import binascii
import io
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.errors import InvalidArgument, TooLarge, brief

Array = np.ndarray[Any, np.dtype[Any]]
Tensors = dict[str, Array]
Buffer = bytes | memoryview

BF16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
BYTES: np.dtype[Any] = np.dtype(object)
"""Strings of any kind travel as object arrays of `bytes`."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": BF16,
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": BYTES,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

MAX_RANK = 32
MAX_ELEMENTS = 2**31 - 1
MAX_EMPTY_ELEMENTS = 2**23
"""Room for an empty batch of large pictures. Such a request is tiny, so no size limit holds it back."""

_LENGTH = struct.Struct("<I")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def dtype_name(dtype: np.dtype[Any]) -> str:
    return DTYPE_NAMES.get(dtype) or dtype.name.upper()


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BF16


@dataclass(frozen=True, slots=True)
class Span:
    """A dimension that may vary, between inclusive bounds."""

    low: int = 0
    high: int | None = None

    def __contains__(self, size: int) -> bool:
        return size >= self.low and (self.high is None or size <= self.high)

    def __str__(self) -> str:
        return "-1" if self == ANY else f"{self.low}:{'' if self.high is None else self.high}"


ANY = Span()
Dim = int | Span


def nearest_size(dim: Dim, wanted: int) -> int:
    """Of the sizes that a dimension allows, the nearest to `wanted`."""
    return dim if isinstance(dim, int) else max(dim.low, min(wanted, dim.high or wanted))


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """What one input or output looks like."""

    dtype: np.dtype[Any]
    shape: tuple[Dim, ...] | None
    """None when even the rank is unknown."""
    layout: str | None = None
    """Letters that name the dimensions as clients see them, such as `NHWC`."""
    default: Array | None = field(default=None, compare=False)
    """The value of an input that a caller leaves out."""
    optional: bool = False
    """Whether it may be absent altogether, from a request or from an answer."""
    _bounds: tuple[tuple[int, int, float], ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        spans = (Span(dim, dim) if isinstance(dim, int) else dim for dim in self.shape or ())
        bounds = [
            (axis, span.low, math.inf if span.high is None else span.high)
            for axis, span in enumerate(spans)
            if span != ANY
        ]
        object.__setattr__(self, "_bounds", tuple(bounds))

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        for axis, low, high in self._bounds:  # noqa: SIM110 - a generator would double the time
            if not low <= shape[axis] <= high:
                return False
        return True

    @property
    def dims(self) -> list[int]:
        """The shape as metadata shows it: -1 for what may vary, and `[-1]` for an unknown rank."""
        if self.shape is None:
            return [-1]
        return [dim if isinstance(dim, int) else -1 for dim in self.shape]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {format_shape(self.shape)}"


def common_dim(first: Dim, second: Dim) -> Dim | None:
    """The sizes that both allow, or None if there is none."""
    spans = [Span(dim, dim) if isinstance(dim, int) else dim for dim in (first, second)]
    low = max(span.low for span in spans)
    high = min((span.high for span in spans if span.high is not None), default=None)
    if high is not None and high <= low:
        return low if high == low else None
    return first if first == Span(low, high) else Span(low, high)


def common_spec(first: TensorSpec, second: TensorSpec) -> TensorSpec | None:
    """The tensors that fit both, or None if there is none. Layouts only describe, and are not compared."""
    if first.dtype != second.dtype:
        return None
    layout = first.layout if names_every_axis(first.layout) else second.layout or first.layout
    if first.shape is None or second.shape is None:
        return TensorSpec(first.dtype, second.shape if first.shape is None else first.shape, layout)
    if len(first.shape) != len(second.shape):
        return None
    dims = tuple(dim for dim in map(common_dim, first.shape, second.shape) if dim is not None)
    return TensorSpec(first.dtype, dims, layout) if len(dims) == len(first.shape) else None


def names_every_axis(layout: str | None) -> bool:
    return layout is not None and layout.isalpha()


def format_shape(shape: Iterable[Dim] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def element_count(name: str, shape: Sequence[int]) -> int:
    """How many elements a shape sent by a client holds. Call this before allocating anything for it."""
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"input {brief(name)} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    count = 1
    for size in shape:
        if size < 0:
            raise InvalidArgument(
                f"input {brief(name)} has shape {format_shape(shape)}; dimensions must be 0 or more"
            )
        count *= size or 1  # an empty tensor's other dimensions still size a model's buffers
    if count > MAX_ELEMENTS:
        raise InvalidArgument(
            f"input {brief(name)} has shape {format_shape(shape)}; the limit is {MAX_ELEMENTS} elements"
        )
    if 0 not in shape:
        return count
    if count > MAX_EMPTY_ELEMENTS:
        raise InvalidArgument(
            f"input {brief(name)} has shape {format_shape(shape)}; "
            f"the other dimensions of an empty tensor may multiply to {MAX_EMPTY_ELEMENTS} at most"
        )
    return 0


def from_buffer(name: str, data: Buffer, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """View little-endian, row-major bytes as an array. Only misaligned data is copied."""
    expected = element_count(name, shape) * dtype.itemsize
    if len(data) != expected:
        raise InvalidArgument(
            f"input {brief(name)} has {len(data)} bytes; "
            f"expected {expected} for {dtype_name(dtype)} {format_shape(shape)}"
        )
    array: Array = np.ndarray(shape, dtype, data)
    if array.flags.aligned and dtype.kind != "b":
        return array
    if expected > 4096:
        headroom.take(expected)
    # Native code may misread a boolean that is neither 0 nor 1.
    return array.view(np.uint8).astype(dtype) if dtype.kind == "b" else array.copy()


def to_buffer(array: Array) -> Buffer:
    """The little-endian, row-major bytes of a numeric array. Large arrays are not copied."""
    if array.nbytes < 4096:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_strings(strings: Sequence[bytes], shape: Sequence[int]) -> Array:
    return np.fromiter(strings, BYTES, len(strings)).reshape(shape)


def pack_strings(strings: Iterable[bytes]) -> bytes:
    """The raw form of BYTES: each string after its length in 4 little-endian bytes."""
    packed = io.BytesIO()  # `join` would take 200 bytes for each string
    packed.writelines(part for string in strings for part in (_LENGTH.pack(len(string)), string))
    return packed.getvalue()


def unpack_strings(data: Buffer, count: int) -> list[bytes] | None:
    """None unless the buffer holds exactly that many."""
    headroom.take(STRING_BYTES * min(count, len(data) // _LENGTH.size) + len(data))
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    return strings if len(strings) == count and end == len(data) else None


def holds_text_rows(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """OVMS's convention for models that have no string type: text as rows of zero-padded bytes."""
    return name.endswith("_string") and dtype == np.uint8 and len(shape) == 2


def with_text_rows(outputs: Tensors) -> Tensors:
    """Replace each UINT8 matrix whose name ends in `_string` by its rows, cut at their first zero."""
    for name, array in outputs.items():
        if holds_text_rows(name, array.dtype, array.shape):
            outputs[name] = from_strings([row.tobytes().partition(b"\0")[0] for row in array], [len(array)])
    return outputs


def from_base64(text: bytes) -> bytes:
    """Takes either alphabet, with or without padding and line breaks. Raises ValueError for anything else."""
    text = text.translate(_URL_SAFE, b"\r\n").rstrip(b"=")
    return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)


def opaque(data: Buffer, datatype: str, shape: Sequence[int]) -> Array:
    """Bytes that only a client and a graph's handler understand: flat UINT8, with a label on the dtype."""
    return np.frombuffer(data, np.dtype(np.uint8, metadata={"label": (datatype, tuple(shape))}))


def label_of(array: Array) -> tuple[str, tuple[int, ...]] | None:
    """The datatype and shape that an opaque array claims."""
    metadata = array.dtype.metadata
    return metadata.get("label") if metadata else None


MAX_STRINGS = 2**22
"""Each string is a Python object, which costs far more memory than its bytes on the wire."""
STRING_BYTES = 72
"""About that cost, with its places in a list and in an array."""


def check_string_count(name: str, count: int) -> None:
    if count > MAX_STRINGS:
        raise TooLarge(f"input {brief(name)} has {count} strings; the limit is {MAX_STRINGS}")


def narrow(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert integers or floats to a smaller type of the same kind, refusing any that do not fit."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if is_float(dtype):
            lost = np.isinf(result)
            if not np.count_nonzero(lost):
                return result
            lost &= np.isfinite(values)
        else:
            lost = result != values
    if lost.any():
        raise InvalidArgument(
            f"input {brief(name)} holds {values[lost][0]}, which does not fit {dtype_name(dtype)}"
        )
    return result


def size_in_bytes(tensors: Tensors) -> int:
    total = 0
    for array in tensors.values():
        total += array.nbytes
        if array.dtype == BYTES:
            total += sum(map(len, array.flat))
    return total


def buffer_misfit(name: str, buffer: Array, expected: TensorSpec) -> InvalidArgument:
    found = TensorSpec(buffer.dtype, buffer.shape)
    return InvalidArgument(f"the buffer for output {name!r} is {found}; expected {expected}")
