"""What the targets share: comparing outcomes, and a slow, plain reading of JSON tensors."""

import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from tensorgate.core.tensors import BYTES, Array, Tensors, is_float
from tensorgate.errors import Error, Internal

T = TypeVar("T")
Text = TypeVar("Text", str, bytes)

JSON_WORDS = [
    *b'NaN Infinity -Infinity "NaN" null true -0 -0.0 1.0 1e39 1e999 65520 \\u0000 \\ud800 [] {}'.split(),
    *b"9007199254740993 9223372036854775808 18446744073709551616 <130:0,> <999:[> <999:]>".split(),
]
PADDING = b" " * 5000
"""Makes any JSON large enough for the parser that large bodies get."""

_REPEAT = re.compile(rb"<([0-9]{1,3}):([^<>]*)>")


def unless_refused(parse: Callable[..., T], *arguments: Any) -> T | None:
    """None for a refusal. Any other exception would have been a 500, and escapes."""
    try:
        return parse(*arguments)
    except Internal:
        raise
    except Error:
        return None


def repeated(data: bytes) -> bytes:
    """`<3:ab>` becomes `ababab`. Long and deep inputs then take few bytes, which the fuzzer can mutate."""
    return _REPEAT.sub(lambda found: found[2] * int(found[1]), data)


def chunks(whole: Text, sizes: bytes) -> Iterator[Text]:
    start, steps = 0, cycle(sizes or b"\0")
    while start < len(whole):
        yield whole[start : (start := start + next(steps) % 16 + 1)]


def assert_same(got: Tensors | None, expected: Tensors | None) -> None:
    """To the bit, except that all NaNs are alike."""
    assert _contents(got) == _contents(expected), f"got {got!r:.500}; expected {expected!r:.500}"


def _contents(tensors: Tensors | None) -> Any:
    def bits(array: Array) -> Any:
        if array.dtype.kind in "fc" or is_float(array.dtype):
            with np.errstate(invalid="ignore"):
                array = np.where(array != array, np.array(np.nan, array.dtype), array)
        return (
            array.reshape(-1).tolist()
            if array.dtype == BYTES or "int" in array.dtype.name
            else array.tobytes()
        )

    return tensors and {name: (array.dtype, array.shape, bits(array)) for name, array in tensors.items()}


def standard_json(text: bytes) -> Any:
    """None if the standard library cannot read it, or reads a number as an infinity."""

    def finite(number: str) -> float:
        if math.isinf(value := float(number)):
            raise ValueError(number)
        return value

    try:
        return json.loads(text, parse_float=finite)
    except (ValueError, RecursionError):
        return None


def depth(document: Any) -> int:
    level, found = [document], 0
    while level := [each for each in level if isinstance(each, list | dict)]:
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        found += 1
    return found


def plain_array(data: list[Any], dtype: np.dtype[Any]) -> Array | None:
    """The leaves of nested lists, a value at a time. None if one has the wrong kind or does not fit."""
    while any(type(item) is list for item in data):
        data = [leaf for item in data for leaf in (item if type(item) is list else [item])]
    try:
        with np.errstate(over="ignore"):
            return np.array([_plain_value(value, dtype) for value in data], dtype)
    except (ValueError, OverflowError):
        return None


def _plain_value(value: Any, dtype: np.dtype[Any]) -> Any:
    kind = type(value)
    if dtype == BYTES and kind is str:
        return value.encode()
    if dtype.kind == "b" and kind is bool:
        return value
    if dtype.kind in "iu" and (kind is int or (kind is float and value.is_integer() and abs(value) < 2**53)):
        return int(value)
    if is_float(dtype) and (kind in (int, float) or value in (None, "NaN", "Infinity", "-Infinity")):
        number = math.nan if value is None else float(value)
        if math.isinf(dtype.type(number)) == math.isinf(number):
            return number
    raise ValueError(value)
