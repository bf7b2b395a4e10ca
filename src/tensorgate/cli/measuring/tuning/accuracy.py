"""How far a model's answers at lower precision are from those at full precision."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from tensorgate.cli.measuring.answers import relative_error
from tensorgate.core.tensors import Array, Tensors, is_float

Measure = Literal["relative", "cosine", "top-class"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
Measures = Mapping[str, Measure]
"""By output. An output that is left out is not judged."""


class Bound(NamedTuple):
    """What the user lets lower precision cost."""

    error: float
    measures: Mapping[str | None, Measure] = {}
    """By output. None stands for those that are not named."""


def errors(measures: Measures, expected: Sequence[Tensors], given: Sequence[Tensors]) -> dict[str, float]:
    """Each output's error over all requests, by its measure.

    A request whose labels have changed counts against those. Its other outputs describe other things, such
    as the boxes of other objects, and are not compared.
    """
    pairs = list(zip(expected, given, strict=True))
    labels = [
        name
        for name, each in measures.items()
        if each == "top-class" and not is_float(expected[0][name].dtype)
    ]
    alike = [(old, new) for old, new in pairs if all(np.array_equal(old[name], new[name]) for name in labels)]
    return {
        name: _error(measure, [(old[name], new[name]) for old, new in (pairs if name in labels else alike)])
        for name, measure in measures.items()
    }


def _error(measure: Measure, pairs: Sequence[tuple[Array, Array]]) -> float:
    if measure != "top-class":
        distance = _cosine_distance if measure == "cosine" else _relative_error
        return max((distance(*pair) for pair in pairs), default=0.0)
    classless = [pair for pair in pairs if _is_one_number(pair[0])]
    changes = [_changed_classes(*pair) for pair in pairs if not _is_one_number(pair[0])]
    share = sum(map(np.count_nonzero, changes)) / max(1, sum(each.size for each in changes))
    return max(float(share), _error("relative", classless))


def _is_one_number(values: Array) -> bool:
    """Whether a row has a lone score, which has neither a class nor a direction."""
    return is_float(values.dtype) and (values.ndim < 2 or values.shape[-1] < 2)


def _relative_error(old: Array, new: Array) -> float:
    return relative_error({"": old}, {"": new})


def _changed_classes(old: Array, new: Array) -> Array:
    """Integers and strings are classes themselves."""
    if old.shape != new.shape:
        return np.ones(max(1, math.prod(old.shape[: old.ndim - is_float(old.dtype)])), bool)
    if not is_float(old.dtype):
        return np.atleast_1d(old != new)
    return np.atleast_1d((old.argmax(-1) != new.argmax(-1)) | (np.isnan(new) & ~np.isnan(old)).any(-1))


def _cosine_distance(old: Array, new: Array) -> float:
    """Of the worst row along the first dimension, with all of a row's numbers as one vector."""
    if old.shape != new.shape or not old.size or not is_float(old.dtype) or _is_one_number(old):
        return _relative_error(old, new)
    old, new = (each.astype(float).reshape(len(each), -1) for each in (old, new))
    with np.errstate(all="ignore"):
        cosines = (old * new).sum(1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1)
    distances = np.where((old == new).all(1), 0.0, np.nan_to_num(1 - cosines, nan=math.inf))
    return float(distances.max(initial=0))
