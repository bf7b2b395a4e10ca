"""What one type annotation means as a tensor, and the conversions between the two."""

from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from tensorgate.core.tensors import (
    ANY,
    BYTES,
    DTYPE_NAMES,
    Array,
    Dim,
    Span,
    TensorSpec,
    dtype_name,
    from_strings,
    is_float,
    narrow,
)
from tensorgate.errors import ConfigError, InvalidArgument, brief

_ELEMENTS = {bool: np.bool_, int: np.int64, float: np.float64} | dict.fromkeys(
    (str, np.str_, bytes, np.bytes_), np.object_
)


@dataclass(frozen=True, slots=True)
class TensorType:
    """The tensor that one annotation stands for, and the Python value that the function sees of it."""

    spec: TensorSpec
    form: Literal["array", "list", "single"]
    element: type
    choices: tuple[Any, ...] = ()

    def from_tensor(self, name: str, array: Array) -> Any:
        """The handler's argument."""
        if self.element in (str, np.str_):
            array = _decoded(name, array)
        if self.form == "list":
            return array.tolist()
        if self.form == "single":
            value = array[0] if issubclass(self.element, np.number) else array.item()
            if self.choices and value not in self.choices:
                raise InvalidArgument(
                    f"input {name!r} is {brief(value)}; expected one of {list(self.choices)}"
                )
            return value
        view = array.view()
        view.flags.writeable = False  # other nodes may be reading the same array
        return view

    def to_tensor(self, value: Any) -> Array:
        """Always a copy, since a handler may use its buffer again. Raises ValueError if it does not fit."""
        dtype = self.spec.dtype
        array = _encoded(value) if dtype == BYTES else _converted(np.asarray(value), dtype)
        if self.form == "single" and not array.ndim:
            array = array.reshape(1)
        if not self.spec.fits(array.shape):
            raise ValueError(f"it has shape {list(array.shape)}")
        return array


def tensor_type(hint: Any) -> TensorType:
    hint = plain(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = tensor_type(arguments[0])
        for shape in (note for note in arguments[1:] if isinstance(note, tuple | list)):
            if value.form == "single":
                raise ConfigError("a single value takes no shape; use an NDArray or a list")
            value = replace(value, spec=replace(value.spec, shape=tuple(map(_dim, shape))))
        return value
    if origin is np.ndarray and len(arguments) == 2 and get_args(arguments[1]):
        element = get_args(arguments[1])[0]
        return TensorType(TensorSpec(_dtype(element), _typed_shape(arguments[0])), "array", element)
    if origin is list and arguments and (inner := tensor_type(arguments[0])).form != "array":
        if inner.choices:
            raise ConfigError("a Literal must stand alone, not in a list")
        shape = (ANY, *(inner.spec.shape or ())) if inner.form == "list" else (ANY,)
        return TensorType(TensorSpec(inner.spec.dtype, shape), "list", inner.element)
    if origin is Literal and len({type(choice) for choice in arguments}) == 1:
        return replace(tensor_type(type(arguments[0])), choices=arguments)
    return TensorType(TensorSpec(_dtype(hint), (1,)), "single", hint)


def plain(hint: Any) -> Any:
    """The annotation that a `type` statement stands for."""
    while hasattr(alias := get_origin(hint) or hint, "__value__"):
        hint = alias.__value__ if alias is hint else alias.__value__[get_args(hint)]
    return hint


def without_none(hint: Any) -> Any:
    hint = plain(hint)
    others = [option for option in get_args(hint) if option is not NoneType]
    return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint


def _dtype(element: Any) -> np.dtype[Any]:
    kind = _ELEMENTS.get(element, element)
    for dtype in DTYPE_NAMES:
        if dtype.type is kind:
            return dtype
    raise ConfigError(
        f"{getattr(element, '__name__', element)} does not say what tensor to expect; "
        "use a type such as NDArray[np.float32], list[str], str, bytes, int, float or bool"
    )


def _dim(size: Any) -> Dim:
    if size is None or size == -1 or isinstance(size, str):
        return ANY
    if isinstance(size, range) and size and size.step == 1 and size.start >= 0:
        return Span(size.start, size[-1])
    if isinstance(size, int) and size >= 0:
        return size
    raise ConfigError(f"{size!r} is not a dimension; use a size, a range, or -1 for any size")


def _typed_shape(hint: Any) -> tuple[Dim, ...] | None:
    """NumPy's own way to write a shape: `tuple[int, Literal[3]]`."""
    sizes = get_args(plain(hint))
    if not sizes or ... in sizes:
        return None
    return tuple(_dim(get_args(size)[0]) if len(get_args(size)) == 1 else ANY for size in sizes)


def _decoded(name: str, array: Array) -> Array:
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"input {name!r} is not UTF-8 text: {error}") from None
    # A fixed-width array would drop trailing NULs, and make every string as large as the longest.
    return np.array(texts, np.dtypes.StringDType()).reshape(array.shape)


def _encoded(value: Any) -> Array:
    items = np.asarray(value, object)
    strings = []
    for item in items.flat:
        if not isinstance(item, str | bytes):
            raise ValueError(f"it holds {brief(item)}")
        strings.append(item.encode() if isinstance(item, str) else bytes(item))
    return from_strings(strings, items.shape)


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, order="C")
    if not (array.dtype.kind in "biu" or (is_float(array.dtype) and is_float(dtype))):
        found = brief(array.flat[0]) if array.dtype.kind in "OSUT" else dtype_name(array.dtype)
        raise ValueError(f"it holds {found}")
    try:
        return narrow("", array, dtype)
    except InvalidArgument:
        raise ValueError("it holds a number that is out of range") from None
