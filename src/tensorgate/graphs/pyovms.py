"""The `pyovms` module that handlers import, and conversions between its tensors and arrays."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tensorgate.core.tensors import (
    BF16,
    BYTES,
    DTYPE_NAMES,
    DTYPES,
    MAX_RANK,
    MAX_STRINGS,
    Array,
    format_shape,
    from_buffer,
    from_strings,
    label_of,
    opaque,
    pack_strings,
    unpack_strings,
)
from tensorgate.errors import InvalidArgument, brief

__all__ = ["Tensor", "as_array", "as_tensor", "for_client"]

_PLAIN = frozenset(DTYPE_NAMES) - {BYTES, BF16}


class Tensor(np.ndarray[Any, np.dtype[Any]]):
    """A named, read-only buffer. `shape` and `datatype` only relabel it; `size` counts bytes.

    It is an array only because Python 3.11 has no other way for a class to be a buffer of any format.
    NumPy's functions see the plain array under it.
    """

    _name = ""
    _shape: tuple[int, ...] | None = None
    _datatype: str | None = None
    _borrowed = False
    """Whether its maker can still write to its memory."""

    def __new__(
        cls, name: str, buffer: Any, shape: Iterable[int] | None = None, datatype: str | None = None
    ) -> Self:
        if not isinstance(name, str) or not isinstance(datatype, str | None):
            raise TypeError("a Tensor's name and datatype are strings: Tensor(name, buffer, shape, datatype)")
        array = np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer), order="C")
        label = None
        if array.dtype not in _PLAIN:
            label, array = _exportable(array)
        self = array.view(cls)
        self._name = name
        self._borrowed = array.flags.writeable or (isinstance(buffer, Tensor) and buffer._borrowed)
        self.setflags(write=False)
        if label:
            self._datatype, self._shape = label
        if datatype is not None:
            self._datatype = datatype
        if shape is not None:
            self._shape = tuple(map(operator.index, shape))
        return self

    @property
    def name(self) -> str:
        return self._name

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        return super().shape if self._shape is None else self._shape

    @property
    def datatype(self) -> str:
        return self._datatype or DTYPE_NAMES.get(self.dtype) or self.data.format

    @property
    def size(self) -> int:
        return self.nbytes

    def detached(self) -> "Tensor":
        """The same values, in memory that a handler cannot reuse while they wait to be sent."""
        if not self._borrowed:
            return self
        copy = np.array(self).view(Tensor)
        copy.setflags(write=False)
        copy._name, copy._shape, copy._datatype = self._name, self._shape, self._datatype
        return copy

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self.datatype} {format_shape(self.shape)}, {self.nbytes} bytes)"

    __str__ = __repr__
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor, (self._name, np.asarray(self), self._shape, self._datatype)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return function(*_plain(arguments), **{key: _plain(value) for key, value in options.items()})

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), arguments, options)


def as_tensor(name: str, value: Any) -> Tensor:
    """A packet as a handler sees it. `name` is for a packet that has none."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if label := label_of(array):
        tensor = Tensor(name, np.frombuffer(array, np.uint8), label[1], label[0])
    else:
        tensor = Tensor(name, array)
    tensor._borrowed = False  # nothing writes to a packet
    return tensor


def as_array(value: Any) -> Array:
    """A packet as numbers or strings."""
    array = for_client(value)
    if label := label_of(array):
        raise InvalidArgument(
            f"a tensor of {array.nbytes} bytes is labelled {brief(label[0])} {format_shape(label[1])}; "
            "expected a standard datatype, and bytes that fit the shape"
        )
    return array


def for_client(value: Any) -> Array:
    """A packet as an array, which is opaque if its bytes are not what its label says."""
    if isinstance(value, str | bytes):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    array = np.asarray(value)
    if isinstance(value, Tensor) and value._shape is None and not value._datatype and array.dtype in _PLAIN:
        return array
    label = (value.datatype, value.shape) if isinstance(value, Tensor) else label_of(array)
    if label is None or (label == (DTYPE_NAMES.get(array.dtype), array.shape) and not label_of(array)):
        return array
    datatype, shape = label
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if (dtype := DTYPES.get(datatype)) is not None and len(shape) <= MAX_RANK and min(shape, default=0) >= 0:
        count = math.prod(shape)
        if dtype is not BYTES and len(data) == count * dtype.itemsize:
            return from_buffer("", data, dtype, shape)
        if dtype is BYTES and count <= MAX_STRINGS and (strings := unpack_strings(data, count)) is not None:
            return from_strings(strings, shape)
    return opaque(data, datatype, shape)


def _exportable(array: Array) -> tuple[tuple[str, tuple[int, ...]] | None, Array]:
    """An array that has a native buffer format, and the label that it needs to mean the same."""
    if array.dtype == BYTES:
        return ("BYTES", array.shape), _packed(array)
    if array.dtype == BF16:
        return ("BF16", array.shape), array.reshape(-1).view(np.uint8)
    return None, array.astype(array.dtype.newbyteorder("="), copy=False)


def _packed(strings: Array) -> Array:
    encoded = (each.encode() if isinstance(each, str) else each for each in strings.flat)
    return np.frombuffer(pack_strings(encoded), np.uint8)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return np.asarray(value)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value
