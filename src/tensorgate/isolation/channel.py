"""The typed way to call an object in another process, and how values are encoded on the way."""

import asyncio
import io
import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from time import monotonic
from types import MappingProxyType
from typing import Any, TypeVar, TypeVarTuple, cast, overload

import numpy as np

from tensorgate.errors import Code, DeadlineExceeded, Error, Internal

A = TypeVarTuple("A")
R = TypeVar("R")

LARGE_BYTES = 32 * 1024
"""A buffer of this size stays outside the pickle, so that it is not copied into it and out again."""


class Channel(ABC):
    """A connection to the objects that another process serves.

    A caller passes the unbound method, as in `await channel.call(Counter.add, 2)`, so a type checker sees
    both ends. The other end runs it on the object that it serves of that class, or of a subclass.

    Any thread and any event loop may use a channel. Arguments and results are pickled, and errors keep their
    class and code. Cancelling a call, or closing a stream, cancels it at the other end too. A large array is
    read some time after it is passed, so do not change it afterwards.
    """

    broken: str | None = None
    """Why the other end cannot answer, for as long as it cannot."""

    @overload
    def call(self, method: Callable[[Any, *A], Awaitable[R]], *arguments: *A) -> Coroutine[Any, Any, R]: ...
    @overload
    def call(self, method: str, *arguments: Any) -> Coroutine[Any, Any, Any]: ...
    def call(self, method: Any, *arguments: Any) -> Any:  # type: ignore[misc]
        """The result of a coroutine method. A string names a method of the object that was served last."""
        return self._call(name_of(method), arguments)

    @overload
    def stream(self, method: Callable[[Any, *A], AsyncIterator[R]], *arguments: *A) -> AsyncGenerator[R]: ...
    @overload
    def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any]: ...
    def stream(self, method: Any, *arguments: Any) -> Any:  # type: ignore[misc]
        """The items of an async generator method, which runs only a few items ahead of its reader.

        The last argument may be an async iterator, whose items follow as the other end takes them.
        """
        if arguments and isinstance(arguments[-1], AsyncIterator):
            return self._stream(name_of(method), arguments[:-1], arguments[-1])
        return self._stream(name_of(method), arguments, None)

    def call_blocking(
        self, method: Callable[[Any, *A], Awaitable[R]], *arguments: *A, deadline: float | None = None
    ) -> R:
        """Like `call`, for a thread that runs no event loop."""
        wait_s = None if deadline is None else max(0, deadline - monotonic())
        try:
            return cast(R, self._call_blocking(name_of(method), arguments, wait_s))
        except TimeoutError:
            raise DeadlineExceeded("the deadline passed before the model answered") from None

    @abstractmethod
    async def _call(self, method: str, arguments: tuple[Any, ...]) -> Any: ...

    @abstractmethod
    def _stream(
        self, method: str, arguments: tuple[Any, ...], feed: AsyncIterator[Any] | None
    ) -> AsyncGenerator[Any]: ...

    def _call_blocking(self, method: str, arguments: tuple[Any, ...], wait_s: float | None) -> Any:
        return asyncio.run(asyncio.wait_for(self._call(method, arguments), wait_s))


class Dispatcher:
    """The serving end of a channel. It finds the method that a call names, on the objects that it serves."""

    def __init__(self) -> None:
        self._targets: dict[str, object] = {}

    def serve(self, *targets: object) -> None:
        for target in targets:
            self._targets |= {"": target} | {kind.__qualname__: target for kind in type(target).__mro__}

    def dispatch(self, method: str, arguments: tuple[Any, ...]) -> Any:
        owner, _, name = method.rpartition(".")
        return getattr(self._targets[owner], name)(*arguments)


def name_of(method: Callable[..., object] | str) -> str:
    return method if isinstance(method, str) else method.__qualname__


def dump(value: Any) -> list[memoryview]:
    """The pickle, and then the large buffers that it refers to."""
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < LARGE_BYTES:
            return True
        large.append(raw)
        return False

    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=stays_inside).dump(value)
    # `getvalue` copies nothing. Python 3.13 prints an error if a view from `getbuffer` lasts until the exit.
    return [memoryview(stream.getvalue()), *large]


def load(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class RemoteTraceback(Exception):
    """The cause of an error from another process: the text of its traceback there."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An exception crosses as the nearest of our own classes, since the other side may lack any other."""
        plain = type(value) is np.ndarray and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"
        if plain and value.flags.c_contiguous:  # in half the time of NumPy's own way
            return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(value))
        if type(value) is MappingProxyType:
            return dict, (dict(value),)
        if not isinstance(value, BaseException):
            return NotImplemented
        error = value if isinstance(value, Error) else Internal(f"{type(value).__name__}: {value}")
        kind = next(base for base in type(error).__mro__ if base.__module__.startswith("tensorgate."))
        traced = isinstance(error, Internal) or value.__cause__ is not None
        trace = traceback.format_exception(value) if traced else []
        return _error, (kind, error.code, str(error), trace), error.nodes and {"nodes": error.nodes}


def _error(kind: type[Error], code: Code, message: str, trace: list[str]) -> Error:
    error = kind.__new__(kind, message)
    error.code = code  # TensorFlow's failures, for one, have codes that no class stands for
    if trace:
        error.__cause__ = RemoteTraceback("".join(["\n", *trace]).rstrip())
    return error
