"""Reads tensors from JSON, exactly and quickly. A large array of numbers never becomes a Python list."""

import asyncio
import json
import math
import struct
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np
import orjson
import simdjson

from tensorgate.core.tensors import (
    BYTES,
    DTYPES,
    MAX_RANK,
    MAX_STRINGS,
    STRING_BYTES,
    Array,
    Buffer,
    check_string_count,
    dtype_name,
    from_base64,
    is_float,
    narrow,
)
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols.bodies import admit_json, too_many_strings
from tensorgate.protocols.endpoints import LARGE_BYTES, claiming

T = TypeVar("T")

MAX_DEPTH = 100
MAX_SLOW_BYTES = 64 * 2**20
"""For JSON that must become Python objects, which take many times the memory of their text."""
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

MAX_ON_LOOP_BYTES = 4 * 2**20
SMALL_BYTES = 4096
_LONG_ARRAY = 128
_MANY_KEYS = 64
_OBJECT_BYTES = 8
"""About the least text that an object, or a key with its value, takes."""
_EXACT_FLOAT_LIMIT = 2**53
_STRUCT_CODES = {DTYPES["FP32"]: "f", DTYPES["FP64"]: "d", DTYPES["INT32"]: "i", DTYPES["INT64"]: "q"}
_WIDE: dict[str, tuple[Any, type]] = {"i": ("i", np.int64), "u": ("u", np.uint64), "f": ("d", np.float64)}

_on_loop = ContextVar("on_loop", default=False)


class _NeedsThread(Exception):
    pass


async def mostly_native(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` here, but start again on a thread if it calls `going_slow`, or if `size` bytes is huge.

    simdjson and orjson hold the GIL throughout, so a thread would not free the event loop, and handing over
    costs a fifth of the rate. A thread is worth it only for the slower paths, whose loops are in Python.
    """
    if size <= LARGE_BYTES:
        return work(*arguments)
    if size <= MAX_ON_LOOP_BYTES:
        token = _on_loop.set(True)
        try:
            with suppress(_NeedsThread):
                return claiming(work, *arguments)
        finally:
            _on_loop.reset(token)
    return await asyncio.to_thread(claiming, work, *arguments)


def going_slow(size: int) -> None:
    """Call before making Python objects of `size` bytes."""
    if size > LARGE_BYTES and _on_loop.get():
        raise _NeedsThread


def parse(body: Buffer, keep_strings: bool = False) -> Any:
    """Python objects, except that a long array of numbers stays a `simdjson.Array`, for `flat_array`.

    With `keep_strings`, so does a long array of strings. This asks for the memory of the tensors too.
    """
    try:
        if len(body) <= SMALL_BYTES:
            return orjson.loads(body)
        admit_json(body, as_objects=False)
        return _Unwrapper(len(body), keep_strings).unwrap(simdjson.Parser().parse(body))
    except (ValueError, RuntimeError):
        pass  # both refuse bare NaN and Infinity, which Python's own clients write
    _check_slow_size(len(body))
    admit_json(body)
    try:
        return json.loads(bytes(body), parse_float=_finite_float)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None


def flat_array(name: str, data: Any, dtype: np.dtype[Any]) -> Array:
    """The values of a JSON array, however it is nested, in order. None is wrapped or truncated."""
    if (
        type(data) is list
        and len(data) < _LONG_ARRAY
        and (code := _STRUCT_CODES.get(dtype))
        and bool not in map(type, data)
    ):
        try:  # packing checks kind and range, and for a short, flat list is quicker than NumPy
            return np.frombuffer(struct.pack(f"<{len(data)}{code}", *data), dtype)
        except (OverflowError, struct.error):
            pass
    if isinstance(data, simdjson.Array):
        if dtype.kind not in "bO":
            code, wide = _WIDE["f" if is_float(dtype) else dtype.kind]
            try:
                return narrow(name, np.frombuffer(data.as_buffer(of_type=code), wide), dtype)
            except (TypeError, ValueError):
                pass  # something other than a plain number; the slower path deals with it or names it
        elif dtype == BYTES and len(data) <= MAX_STRINGS:
            going_slow(STRING_BYTES * len(data))
            with suppress(TypeError):  # likewise
                return np.fromiter(map(str.encode, cast(Any, data)), dtype, len(data))
        data = opened([data])
    elif not isinstance(data, list):
        raise InvalidArgument(f"the data of input {brief(name)} is {brief(data)}; expected an array")

    values, kinds = _leaves(name, data)
    if is_float(dtype):
        if not kinds <= {float, int}:
            values = [_as_float(name, value, dtype) for value in values]
        return _numbers(name, values, np.float64, dtype)
    if dtype.kind in "iu":
        if not kinds <= {int}:
            values = [_as_integer(name, value, dtype) for value in values]
        return _numbers(name, values, _WIDE[dtype.kind][1], dtype)
    if dtype == BYTES:
        check_string_count(name, len(values))
        return np.fromiter((as_bytes(name, value) for value in values), dtype, len(values))
    if not kinds <= {bool}:
        raise _wrong_value(name, next(value for value in values if type(value) is not bool), dtype)
    return np.fromiter(values, dtype, len(values))


def is_base64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def as_bytes(name: str, value: Any) -> bytes:
    """A string in UTF-8, or what a `{"b64": "..."}` stands for."""
    try:
        if type(value) is str:
            return value.encode()
        if is_base64(value):
            return from_base64(value["b64"].encode())
    except ValueError as error:
        raise InvalidArgument(
            f"input {brief(name)} holds {brief(value)}, which cannot be decoded: {error}"
        ) from None
    raise InvalidArgument(
        f'input {brief(name)} holds {brief(value)} for BYTES; expected a string or {{"b64": "..."}}'
    )


def opened(values: list[Any]) -> list[Any]:
    """The values, with each array replaced by its items.

    Never use simdjson's `as_list` or `as_dict`: from 2^24 items on, they write past the end of a list.
    """
    items, size = list[Any](), 0
    for value in values:
        if isinstance(value, simdjson.Array):
            _check_slow_size(size := size + len(text := value.mini))
            value = _loads(text)
        items += value if isinstance(value, list) else (value,)
    return items


def _loads(text: Any) -> Any:
    """`orjson.loads`, if there is the memory for it."""
    admit_json(text)
    return orjson.loads(text)


class _Unwrapper:
    """Turns a parsed document into Python objects, leaving long arrays of numbers as they are."""

    def __init__(self, body_size: int, keep_strings: bool) -> None:
        self._body_size = body_size
        self._keep_strings = keep_strings
        self._converted = 0

    def unwrap(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(value, simdjson.Object):
            keys = list(value) if len(value) <= _MANY_KEYS else None
            # A look-up scans the keys, stops at a zero byte, and finds the first of two, not the last.
            if keys is None or len(set(keys)) < len(keys) or any("\0" in key for key in keys):
                return self._whole(value)
            self._charge(_OBJECT_BYTES * len(keys))
            return {key: self.unwrap(value[key], depth + 1) for key in keys}
        if not isinstance(value, simdjson.Array):
            return value
        first: Any = value
        count = 1
        while isinstance(first, simdjson.Array) and len(first):
            count *= len(first)
            first = first[0]
        if count >= _LONG_ARRAY and type(first) in (int, float):
            return value
        if isinstance(first, str) and first not in NON_FINITE:
            if count > MAX_STRINGS:
                raise too_many_strings()
            if isinstance(value[0], str) and (strings := self._strings(value)) is not None:
                return strings
        if isinstance(first, simdjson.Object):
            self._charge(_OBJECT_BYTES * len(value))
            return [self.unwrap(item, depth + 1) for item in value]
        return self._whole(value)

    def _strings(self, array: Any) -> Any:
        """None unless the array is flat. Item by item, strings take half the memory that `_whole` needs."""
        if self._keep_strings and len(array) >= _LONG_ARRAY:
            return array
        self._charge(_OBJECT_BYTES * len(array))
        going_slow(STRING_BYTES * len(array))
        items = list(array)
        return items if set(map(type, items)) == {str} else None

    def _whole(self, value: Any) -> Any:
        self._charge(len(text := value.mini))
        return _loads(text)  # see `opened`

    def _charge(self, size: int) -> None:
        self._converted += size
        _check_slow_size(min(self._converted, self._body_size))


def _leaves(name: str, values: list[Any]) -> tuple[list[Any], set[type]]:
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, values))
        if list not in kinds and simdjson.Array not in kinds:
            return values, kinds
        values = opened(values)
    raise InvalidArgument(f"the data of input {brief(name)} is nested more than {MAX_RANK} deep")


def _numbers(name: str, values: list[Any], wide: type, dtype: np.dtype[Any]) -> Array:
    try:
        return narrow(name, np.array(values, wide), dtype)
    except OverflowError:
        culprit = min(values) if dtype.kind == "u" and min(values) < 0 else max(values, key=abs)
        raise InvalidArgument(
            f"input {brief(name)} holds {brief(culprit)}, which does not fit {dtype_name(dtype)}"
        ) from None


def _as_float(name: str, value: Any, dtype: np.dtype[Any]) -> float:
    if type(value) in (float, int):
        return value  # type: ignore[no-any-return]
    if value is None:
        return math.nan
    if type(value) is str and value in NON_FINITE:
        return NON_FINITE[value]
    raise _wrong_value(name, value, dtype)


def _as_integer(name: str, value: Any, dtype: np.dtype[Any]) -> int:
    # A larger float may already have been rounded from what the client wrote.
    if type(value) is int or (
        type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOAT_LIMIT
    ):
        return int(value)
    raise _wrong_value(name, value, dtype)


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{brief(text)} is too large for a 64-bit float")
    return value


def _wrong_value(name: str, value: Any, dtype: np.dtype[Any]) -> InvalidArgument:
    return InvalidArgument(
        f"input {brief(name)} holds {brief(value)}, which is not a valid {dtype_name(dtype)}"
    )


def _too_deep() -> InvalidArgument:
    return InvalidArgument(f"the JSON is nested more than {MAX_DEPTH} deep")


def _check_slow_size(size: int) -> None:
    going_slow(size)
    if size > MAX_SLOW_BYTES:
        raise TooLarge(
            f"{size} bytes of JSON that is malformed, or is not plain arrays of numbers or strings, "
            f"is over the limit of {MAX_SLOW_BYTES}; send the tensors in binary form"
        )
