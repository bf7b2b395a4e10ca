"""Triton's classification extension: the highest scores of an output, as text."""

import math

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Description
from tensorgate.core.tensors import Array, dtype_name, from_strings, is_float
from tensorgate.errors import InvalidArgument

_SHORT = 16
"""The length up to which C++'s `std::sort` keeps equal values in their order."""


def top_classes(name: str, scores: Array, count: int, description: Description) -> Array:
    """`score:index[:label]`, in shape `[rows, count]` for a batch and `[count]` for any other output."""
    if not (is_float(scores.dtype) or scores.dtype.kind in "iu"):
        raise InvalidArgument(f"output {name!r} is {dtype_name(scores.dtype)}; classification needs numbers")
    batch = scores.shape[:1] if _has_rows(name, scores.ndim, description) else ()
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    headroom.take(32 * rows.size + 256 * min(rows.size, len(rows) * count))
    if is_float(rows.dtype):
        rows = rows.astype(np.float64)
    keys, count = -rows if is_float(rows.dtype) else ~rows, min(count, rows.shape[1])
    best = np.argsort(keys, kind="stable")[:, : count + 1]
    if rows.shape[1] > _SHORT:
        ranked = np.take_along_axis(keys, best, 1)
        for row in np.flatnonzero((ranked[:, 1:] == ranked[:, :-1]).any(1) & ~np.isnan(keys).any(1)):
            best[row, :count] = _order_with_ties(keys[row], count)
    best = best[:, :count]
    labels, form = description.class_labels.get(name, ()), "%f:%d" if is_float(rows.dtype) else "%d:%d"
    strings = [
        ":".join((form % (score, index), *filter(None, labels[index : index + 1]))).encode()
        for score, index in zip(np.take_along_axis(rows, best, 1).ravel().tolist(), best.flat, strict=True)
    ]
    return from_strings(strings, (*batch, count))


def _has_rows(name: str, rank: int, description: Description) -> bool:
    """A config.pbtxt leaves the batch out of `dims`. Without one, a free first dimension is the batch."""
    if (configured := description.output_ranks.get(name)) is not None:
        return rank > configured
    specs = [each.outputs[name] for each in description.signatures.values() if name in each.outputs]
    is_fixed = any(spec.shape and isinstance(spec.shape[0], int) for spec in specs)
    return rank > 1 and (description.adapts_shape or not is_fixed)


def _order_with_ties(keys: Array, count: int) -> Array:
    """The first indices in ascending order of the keys, with equal keys where Triton's quicksort leaves them.

    Quantised scores tie often. This splits the ranges that reach into the first `count` as that sort does.
    """
    order = np.arange(len(keys))
    ranges = [(0, len(keys), 2 * (len(keys).bit_length() - 1))]
    while ranges:
        start, end, depth = ranges.pop()
        if end - start <= _SHORT or start >= count or not depth:
            continue
        places = [start + 1, (start + end) // 2, end - 1]
        a, b, c = keys[order[places]]
        median = places[(1 if b < c else 2 if a < c else 0) if a < b else (0 if a < c else 2 if b < c else 1)]
        order[[start, median]] = order[[median, start]]
        pivot, rest = keys[order[start]], keys[order[start + 1 : end]]
        left, right = (start + 1 + np.flatnonzero(stops) for stops in (rest >= pivot, rest <= pivot))
        right, pairs = right[::-1], min(len(left), len(right))
        swaps = np.count_nonzero(left[:pairs] < right[:pairs])
        order[left[:swaps]], order[right[:swaps]] = order[right[:swaps]], order[left[:swaps]]
        cut = int(min([*left[swaps : swaps + 1], *right[:swaps][-1:]]))
        ranges += [(start, cut, depth - 1), (cut, end, depth - 1)]
    return order[np.argsort(keys[order], kind="stable")[:count]]
