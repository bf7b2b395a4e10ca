"""Writes arrays as JSON, a piece at a time, so that a large one takes little more memory than its text."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Array, Buffer, is_float
from tensorgate.protocols.endpoints import gathered, json_reservation
from tensorgate.protocols.json_tensors import going_slow

_FEW_NUMBERS = 1024
_PIECE_NUMBERS = 2**18
_PIECE_OBJECTS, _PIECE_TEXT_BYTES = 4096, 2**20
_N, _E = b"ne"  # as integers, which are quicker to look for


def dump_numbers(array: Array, quote_non_finite: bool = True) -> bytes:
    """A numeric or boolean array of rank 1 or more, with the shortest floats that read back the same."""
    if 0 < array.size <= _FEW_NUMBERS:
        return _numbers(array, quote_non_finite)
    if not array.size:
        return dump_objects(array)

    def dump(piece: Array) -> bytes:
        headroom.take(32 * (count := weight(piece.shape)), 64 * count)
        return _numbers(piece, quote_non_finite)

    return _in_pieces(array, dump, _PIECE_NUMBERS)


def dump_objects(array: Array, convert: Callable[[Array], Any] = np.ndarray.tolist) -> bytes:
    """An array of strings, or an empty one. `convert` makes lists of a piece, with `str` for each string."""
    mean_size = sum(map(len, array.flat)) // (array.size or 1)
    most = min(_PIECE_OBJECTS, 1 + _PIECE_TEXT_BYTES // (mean_size or 1))
    return _in_pieces(array, partial(_objects, convert), most)


def weight(shape: Sequence[int]) -> int:
    """The values in an array, with each of its lists counted as a few."""
    count = 1
    for size in reversed(shape):
        count = 4 + size * count
    return count


def _in_pieces(array: Array, dump: Callable[[Array], bytes], most: int) -> bytes:
    return dump(array) if weight(array.shape) <= most else gathered(_pieces(array, dump, most))


def _pieces(array: Array, dump: Callable[[Array], bytes], most: int) -> Iterator[Buffer]:
    yield b"["
    row = weight(array.shape[1:])
    for start in range(0, len(array), step := max(1, most // row)):
        yield b"," if start else b""
        if row > most:
            yield from _pieces(array[start], dump, most)
        else:
            yield memoryview(dump(array[start : start + step]))[1:-1]
    yield b"]"


def _objects(convert: Callable[[Array], Any], piece: Array) -> bytes:
    count, text_size = weight(piece.shape), sum(map(len, piece.flat))
    headroom.take(160 * count + 6 * text_size, json_reservation(count, text_size))
    return orjson.dumps(convert(piece))


def _numbers(array: Array, quote_non_finite: bool) -> bytes:
    if array.itemsize == 2 and is_float(array.dtype):
        array = array.astype(np.float32)
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f":
        return text
    if _N in text:  # orjson writes null for whatever is not finite
        quote = b'"' if quote_non_finite else b""
        going_slow(len(text))
        special = array[~np.isfinite(array)]
        headroom.take(2 * len(text) + 320 * len(special))
        words = (quote + json.dumps(value).encode() + quote for value in special.tolist())
        text = b"".join(chain.from_iterable(zip(text.split(b"null"), chain(words, [b""]), strict=True)))
    if array.itemsize == 4 and _E in text:
        # The one float32 whose shortest form comes back as its neighbour when it is read as a double first.
        text = text.replace(b"7.038531e-26", b"7.0385307e-26")
    return text
