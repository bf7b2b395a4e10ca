"""Reads a function's annotations as a model's signature."""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from tensorgate.backends.python.values import TensorType, plain, tensor_type, without_none
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import BYTES, Array, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Internal, brief

SOLE_OUTPUT = "output"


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
        result = plain(hints["return"])
        self.streams = get_origin(result) in (Iterator, Iterable, Generator) and bool(get_args(result))
        if self.streams:
            result = plain(get_args(result)[0])
        elif inspect.isgeneratorfunction(function):
            raise ConfigError("it yields, so annotate its result as `Iterator[...]` of what it yields")
        fields = _fields(result, function)
        self._sole = fields is None
        self.outputs: dict[str, TensorType] = {}
        for name, hint in ({SOLE_OUTPUT: result} if fields is None else fields).items():
            with _about(f"output {name!r}"):
                self.outputs[name] = tensor_type(hint)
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

    def tensors(self, result: Any) -> Tensors:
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
        value = tensor_type(without_none(hint))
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
