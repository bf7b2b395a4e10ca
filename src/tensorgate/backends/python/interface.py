"""Reads a function's annotations as a model's signature, and converts between its values and tensors."""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from tensorgate.core import tensors
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import ANY, BYTES, Array, Dim, Span, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Internal, InvalidArgument, brief

SOLE_OUTPUT = "output"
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
                expected = list(self.choices)
                raise InvalidArgument(f"input {name!r} is {brief(value)}; expected one of {expected}")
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


class Interface:
    """A function's signature as a model's. It turns tensors into arguments, and results into tensors.

    A function whose annotations do not say which tensors to expect is refused on construction.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError("it is `async`; models run on threads, so use a plain `def`")
        hints = get_type_hints(function, include_extras=True)
        self.inputs = {
            name: _input(parameter, hints.get(name))
            for name, parameter in inspect.signature(function).parameters.items()
        }
        if "return" not in hints:
            raise ConfigError("its result has no annotation; add one, such as `-> NDArray[np.float32]`")
        result = _plain(hints["return"])
        self.streams = get_origin(result) in (Iterator, Iterable, Generator) and bool(get_args(result))
        if self.streams:
            result = _plain(get_args(result)[0])
        elif inspect.isgeneratorfunction(function):
            raise ConfigError("it yields, so annotate its result as `Iterator[...]` of what it yields")
        fields = _fields(result, function)
        self._sole = fields is None
        self.outputs: dict[str, TensorType] = {}
        for name, hint in ({SOLE_OUTPUT: result} if fields is None else fields).items():
            with _about(f"output {name!r}"):
                self.outputs[name] = _tensor_type(hint)
        self.signature = Signature(
            {name: value.spec for name, value in self.inputs.items()},
            {name: value.spec for name, value in self.outputs.items()},
        )

    def arguments(self, inputs: Tensors) -> dict[str, Any]:
        """An input that was left out is left out here too, so the function gets its very own default."""
        return {
            name: value.from_tensor(name, array)
            for name, value in self.inputs.items()
            if (array := inputs[name]) is not value.spec.default
        }

    def outputs_of(self, result: Any) -> Tensors:
        parts = {SOLE_OUTPUT: result} if self._sole else self._parts(result)
        outputs = {}
        for name, value in self.outputs.items():
            try:
                outputs[name] = value.to_tensor(parts[name])
            except ValueError as error:
                raise Internal(f"output {name!r} is declared as {value.spec}, but {error}") from None
        return outputs

    def _parts(self, result: Any) -> Mapping[str, Any]:
        names = self.outputs.keys()
        if isinstance(result, Mapping):
            if result.keys() == names:
                return result
        elif all(hasattr(result, name) for name in names):
            return {name: getattr(result, name) for name in names}
        elif isinstance(result, tuple) and len(result) == len(names):
            return dict(zip(names, result, strict=True))
        found = f"the keys {brief(list(result))}" if isinstance(result, Mapping) else brief(result)
        raise Internal(f"the outputs are declared as {list(names)}, but the result has {found}")


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{subject}: {error}") from None


def _input(parameter: inspect.Parameter, hint: Any) -> TensorType:
    with _about(f"parameter {parameter.name!r}"):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError("inputs are passed by name, so `*args`, `**kwargs` and `/` cannot be used")
        if hint is None:
            raise ConfigError(f"it has no annotation; add one, as in `{parameter.name}: NDArray[np.float32]`")
        value = _tensor_type(_without_none(hint))
        if parameter.default is parameter.empty:
            return value
        try:
            default = _blank(value.spec) if parameter.default is None else value.to_tensor(parameter.default)
        except ValueError as error:
            raise ConfigError(f"its default is not {value.spec}: {error}") from None
        return replace(value, spec=replace(value.spec, default=default))


def _blank(spec: TensorSpec) -> Array:
    """Holds the place of None. Its values are never read."""
    shape = [0] if spec.shape is None else [dim if isinstance(dim, int) else dim.low for dim in spec.shape]
    return np.full(shape, b"" if spec.dtype == BYTES else 0, spec.dtype)


def _fields(hint: Any, function: Callable[..., Any]) -> dict[str, Any] | None:
    """The annotation of each output, or None if the result is itself the only one."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is tuple and arguments and ... not in arguments:
        return {f"{SOLE_OUTPUT}_{index}": part for index, part in enumerate(arguments)}
    if origin in (dict, Mapping) and len(arguments) == 2:
        keys = get_args(arguments[0]) if get_origin(arguments[0]) is Literal else _written_keys(function)
        return dict.fromkeys(keys, arguments[1])
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, tuple | dict)):
        hints = get_type_hints(hint, include_extras=True)
        if dataclasses.is_dataclass(hint):
            return {field.name: hints[field.name] for field in dataclasses.fields(hint)}
        return hints or None
    return None


def _written_keys(function: Callable[..., Any]) -> list[str]:
    """The keys of the dict displays that a function returns or yields. They must all agree."""
    with suppress(OSError, SyntaxError, TypeError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        found = [_keys(result) for result in _results(definition)]
        if found and found[0] and all(set(keys) == set(found[0]) for keys in found):
            return found[0]
    raise ConfigError(
        'the names of its outputs are not known; write each result out, as in `return {"sum": a + b}`, '
        "or annotate it as a TypedDict, a NamedTuple or a dataclass"
    )


def _results(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return | ast.Yield | ast.YieldFrom) and child.value:
            yield child.value
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _results(child)


def _keys(result: ast.expr) -> list[str]:
    written = result.keys if isinstance(result, ast.Dict) else []
    keys = [key.value for key in written if isinstance(key, ast.Constant) and isinstance(key.value, str)]
    return keys if len(keys) == len(written) else []


def _tensor_type(hint: Any) -> TensorType:
    hint = _plain(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _tensor_type(arguments[0])
        for shape in (note for note in arguments[1:] if isinstance(note, tuple | list)):
            if value.form == "single":
                raise ConfigError("a single value takes no shape; use an NDArray or a list")
            value = replace(value, spec=replace(value.spec, shape=tuple(map(_dim, shape))))
        return value
    if origin is np.ndarray and len(arguments) == 2 and get_args(arguments[1]):
        element = get_args(arguments[1])[0]
        return TensorType(TensorSpec(_dtype(element), _typed_shape(arguments[0])), "array", element)
    if origin is list and arguments and (inner := _tensor_type(arguments[0])).form != "array":
        if inner.choices:
            raise ConfigError("a Literal must stand alone, not in a list")
        shape = (ANY, *(inner.spec.shape or ())) if inner.form == "list" else (ANY,)
        return TensorType(TensorSpec(inner.spec.dtype, shape), "list", inner.element)
    if origin is Literal and len({type(choice) for choice in arguments}) == 1:
        return replace(_tensor_type(type(arguments[0])), choices=arguments)
    return TensorType(TensorSpec(_dtype(hint), (1,)), "single", hint)


def _plain(hint: Any) -> Any:
    """The annotation that a `type` statement stands for."""
    while hasattr(alias := get_origin(hint) or hint, "__value__"):
        hint = alias.__value__ if alias is hint else alias.__value__[get_args(hint)]
    return hint


def _without_none(hint: Any) -> Any:
    hint = _plain(hint)
    others = [option for option in get_args(hint) if option is not NoneType]
    return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint


def _dtype(element: Any) -> np.dtype[Any]:
    kind = _ELEMENTS.get(element, element)
    for dtype in tensors.DTYPE_NAMES:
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
    sizes = get_args(_plain(hint))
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
