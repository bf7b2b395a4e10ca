"""The annotations that stand for one tensor, and the conversion between that tensor and Python's values."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from tensorgate.backends.python.hints import plain
from tensorgate.core import tensors
from tensorgate.core.tensors import ANY, BYTES, Array, Dim, Span, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument, brief

_ELEMENTS = {bool: np.bool_, int: np.int64, float: np.float64} | dict.fromkeys(
    (str, np.str_, bytes, np.bytes_), np.object_
)
_TEXT: Any = np.dtypes.StringDType() if int(np.__version__.partition(".")[0]) > 1 else object
"""A model's own environment may have NumPy 1."""


class NotATensor(ConfigError):
    def __init__(self, hint: Any) -> None:
        super().__init__(
            f"{getattr(hint, '__name__', hint)} does not say what to expect; use a type such as "
            "NDArray[np.float32], list[str], int, a dataclass, a pydantic model, a DataFrame or an Image"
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
            array = decoded(name, array)
        for value in array.ravel().tolist() if self.choices else ():
            if value not in self.choices:
                expected = list(self.choices)
                raise InvalidArgument(f"input {name!r} is {brief(value)}; expected one of {expected}")
        if self.form == "list":
            return array.tolist()
        if self.form == "single":
            return array[0] if issubclass(self.element, np.number) else array.item()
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
        shape = (ANY, *(inner.spec.shape or ())) if inner.form == "list" else (ANY,)
        return TensorType(TensorSpec(inner.spec.dtype, shape), "list", inner.element, inner.choices)
    if origin is Literal and len({type(choice) for choice in arguments}) == 1:
        return replace(tensor_type(type(arguments[0])), choices=arguments)
    return TensorType(TensorSpec(_dtype(hint), (1,)), "single", hint)


def _dtype(element: Any) -> np.dtype[Any]:
    kind = _ELEMENTS.get(element, element)
    for dtype in tensors.DTYPE_NAMES:
        if dtype.type is kind:
            return dtype
    raise NotATensor(element)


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


def decoded(name: str, array: Array) -> Array:
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"input {name!r} is not UTF-8 text: {error}") from None
    # A fixed-width array would drop trailing NULs, and make every string as large as the longest.
    return np.array(texts, _TEXT).reshape(array.shape)


def _encoded(value: Any) -> Array:
    items = np.asarray(value, object)
    strings = []
    for item in items.flat:
        if not isinstance(item, str | bytes):
            raise ValueError(f"it holds {brief(item)}")
        strings.append(item.encode() if isinstance(item, str) else bytes(item))
    return tensors.from_strings(strings, items.shape)


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, order="C")
    if not (array.dtype.kind in "biu" or (tensors.is_float(array.dtype) and tensors.is_float(dtype))):
        found = brief(array.flat[0]) if array.dtype.kind in "OSUT" else tensors.dtype_name(array.dtype)
        raise ValueError(f"it holds {found}")
    try:
        return tensors.narrow("", array, dtype)
    except InvalidArgument:
        raise ValueError("it holds a number that is out of range") from None
