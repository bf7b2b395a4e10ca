"""Turns what passes between a server and its child into bytes, and back."""

import io
import pickle
import traceback
from types import MappingProxyType
from typing import Any

from tensorgate.errors import Code, Error, Internal

APART_BYTES = 32 * 1024
"""A buffer of this size stays outside the pickle, so that it is not copied into it and out again."""


class RemoteTraceback(Exception):
    """The cause of an error from another process: the text of its traceback there."""


def dump(value: Any) -> list[memoryview]:
    """The pickle, and then the large buffers that it refers to."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < APART_BYTES:
            return True
        apart.append(raw)
        return False

    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=stays_inside).dump(value)
    return [stream.getbuffer(), *apart]


def load(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is MappingProxyType:
            return dict, (dict(value),)
        if isinstance(value, BaseException):
            return _error, _essentials(value)
        return NotImplemented


def _essentials(error: BaseException) -> tuple[type[Error], Code, str, str | None]:
    """An exception crosses as the nearest of our own classes, since the other side may lack any other."""
    kind: type[Error] = Internal
    code, message = kind.code, f"{type(error).__name__}: {error}"
    if isinstance(error, Error):
        ours = (base for base in type(error).__mro__ if base.__module__.startswith("tensorgate."))
        kind, code, message = next(ours), error.code, str(error)
    worth_tracing = issubclass(kind, Internal) or error.__cause__ is not None
    return kind, code, message, "".join(traceback.format_exception(error)) if worth_tracing else None


def _error(kind: type[Error], code: Code, message: str, trace: str | None) -> Error:
    error = kind.__new__(kind, message)
    error.code = code  # TensorFlow's failures, for one, have codes that no class stands for
    if trace:
        error.__cause__ = RemoteTraceback(f"\n{trace.rstrip()}")
    return error
