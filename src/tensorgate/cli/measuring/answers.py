"""How two sets of answers to the same requests differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorgate.core.tensors import Array, Tensors, TensorSpec, is_float


class Tolerance(NamedTuple):
    """A float agrees if it is within `absolute + relative * abs(reference)`. Other types must be equal."""

    relative: float
    absolute: float


@dataclass(slots=True)
class Difference:
    """Of one output, over all requests."""

    values: int = 0
    beyond: int = 0
    """Values that do not agree."""
    largest: float = 0.0
    """The largest absolute difference, for floats."""
    rows: int = 0
    same_top: int = 0
    """Rows along the last dimension whose greatest value is in the same place, as a class would be."""
    mismatch: str | None = None
    """Why values could not be compared at all."""
    first_request: int | None = None
    """The first that does not agree, counted from 1."""


@dataclass(slots=True)
class Comparison:
    """The differences between two servers' answers, added up request by request."""

    tolerance: Tolerance
    requests: int = 0
    outputs: dict[str, Difference] = field(default_factory=dict)

    @property
    def agrees(self) -> bool:
        return bool(self.outputs) and all(each.first_request is None for each in self.outputs.values())

    def add(self, reference: Tensors, other: Tensors) -> None:
        self.requests += 1
        for name, mismatch in _outputs(reference, other):
            difference = self.outputs.setdefault(name, Difference())
            if mismatch or not self._tally(difference, reference[name], other[name]):
                difference.mismatch = difference.mismatch or mismatch
                difference.first_request = difference.first_request or self.requests

    def _tally(self, difference: Difference, reference: Array, other: Array) -> bool:
        if is_float(reference.dtype):
            reference, other = reference.astype(float), other.astype(float)
            gaps = _gaps(reference, other)
            allowed = self.tolerance.absolute + self.tolerance.relative * _sizes(reference)
            beyond = int(np.count_nonzero(gaps > allowed))
            difference.largest = max(difference.largest, float(gaps.max(initial=0)))
            if reference.ndim > 1 and reference.shape[-1] > 1:
                same = reference.argmax(-1) == other.argmax(-1)
                difference.rows += same.size
                difference.same_top += int(same.sum())
        else:
            beyond = int(np.count_nonzero(reference != other))
        difference.values += reference.size
        difference.beyond += beyond
        return not beyond


def relative_error(reference: Tensors, other: Tensors) -> float:
    """The largest error of any value, as a share of its size. Infinite if anything but floats differs.

    Values near zero are held to their output's median size instead. The largest size would not do:
    beside boxes in pixels, any error in a score would pass.
    """
    worst = 0.0
    for name, mismatch in _outputs(reference, other):
        if mismatch or not (is_float(reference[name].dtype) or np.array_equal(reference[name], other[name])):
            return math.inf
        if is_float(reference[name].dtype):
            expected = reference[name].astype(float)
            sizes = _sizes(expected)
            usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
            errors = _gaps(expected, other[name].astype(float)) / np.maximum(sizes, usual)
            worst = max(worst, float(errors.max(initial=0)))
    return worst


def _outputs(reference: Tensors, other: Tensors) -> Iterator[tuple[str, str | None]]:
    """Each output of either answer, and what keeps its two forms from being compared."""
    for name in reference | other:
        first, second = (
            str(TensorSpec(answer[name].dtype, answer[name].shape)) if name in answer else "absent"
            for answer in (reference, other)
        )
        yield name, None if first == second else f"{first} against {second}"


def _sizes(values: Array) -> Array:
    return np.atleast_1d(np.where(np.isfinite(values), np.abs(values), 0.0))


def _gaps(reference: Array, other: Array) -> Array:
    """NaN is no distance from NaN, and infinitely far from a number."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.nan_to_num(np.abs(reference - other), nan=math.inf, posinf=math.inf)
    same = (reference == other) | (np.isnan(reference) & np.isnan(other))
    return np.atleast_1d(np.where(same, 0.0, gaps))
