"""Reads a function's annotations as a model's interface."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from typing import Any, get_args, get_origin, get_type_hints

from tensorgate.backends.python.arguments import Arguments
from tensorgate.backends.python.hints import plain
from tensorgate.backends.python.ports import AnyArray
from tensorgate.backends.python.results import Results
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Signature
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.errors import ConfigError, InvalidArgument, brief

_STREAMS = (Iterator, Iterable, Generator, AsyncIterator, AsyncIterable, AsyncGenerator)


def is_async(function: Callable[..., Any]) -> bool:
    """A decorator's plain wrapper may hand on a coroutine, so what it wraps counts too."""
    both = (function, inspect.unwrap(function))
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in both)


class Interface:
    """Turns a request of either task into a function's arguments, and its result into the reply.

    A function whose annotations do not say what to expect is refused on construction.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.is_async = is_async(function)
        annotations = get_type_hints(function, include_extras=True)
        self._arguments = Arguments(inspect.signature(function), annotations)
        result = plain(annotations.get("return", Any))
        streams = get_origin(result) in _STREAMS and bool(get_args(result))
        if streams:
            result = plain(get_args(result)[0])
        elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            kind = "AsyncIterator" if self.is_async else "Iterator"
            raise ConfigError(f"it yields, so annotate its result as `{kind}[...]` of what it yields")
        self._results = Results(result, function)
        ports = (*self._arguments.ports.values(), *self._results.ports.values())
        has_columns = self._arguments.takes_columns or self._results.gives_columns
        self._typed = not (has_columns or any(isinstance(port, AnyArray) for port in ports))
        signature = Signature(
            {name: port.spec for name, port in self._arguments.ports.items()},
            {name: port.spec for name, port in self._results.ports.items()},
            typed=self._typed,
        )
        tensors_say_all = streams or (self._arguments.are_plain and self._results.are_plain)
        schemas = {"request": self._arguments.schema, "response": self._results.schema}
        self.description = Description(
            {DEFAULT_SIGNATURE: signature},
            "python",
            streams=streams,
            tasks=(TENSORS,) if streams else (TENSORS, PREDICT),
            schemas={} if tensors_say_all else {side: make() for side, make in schemas.items()},
        )

    def arguments(self, request: Any, call: Call) -> dict[str, Any]:
        if call.task is TENSORS:
            return self._arguments.from_tensors(request, checked=self._typed)
        return self._arguments.from_body(request)

    def reply(self, result: Any, call: Call) -> Any:
        if call.task is not TENSORS:
            return self._results.to_json(result)
        outputs = self._results.to_tensors(result)
        if self._typed or not call.outputs:
            return outputs
        if unknown := [name for name in call.outputs if name not in outputs]:
            raise InvalidArgument(f"there is no output {brief(unknown[0])}; expected one of {list(outputs)}")
        return {name: outputs[name] for name in call.outputs}
