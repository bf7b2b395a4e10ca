"""A graph as the analysis sees it, and what it knows about each tensor."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgate.backends.analysis.sizes import LEAKED, Dim, Item, batched

# Tensors up to this size have their elements followed: enough for any shape, axes or padding.
MAX_ITEMS = 64
MAX_CONSTANT_BYTES = 2**16  # larger constants are weights, and only their shapes are read
Declared = Sequence[int | None]  # a shape, with None for a free dimension


class Refusal(Exception):
    """Rows may not stay apart. The message completes a sentence that starts with the node."""


@dataclass(frozen=True, slots=True)
class Index:
    """Integers `row * stride + offset`, where `0 <= offset < span` and only `row` changes in a batch.

    Exporters write `mask[arange(batch), ...]` with these. They are harmless if each row only looks itself up.
    """

    stride: Dim
    span: Dim
    first_column: bool = False  # only the first entry of the last axis has this form; the others never move


ROW = Index(stride=1, span=1)
ROW_FIRST = Index(stride=1, span=1, first_column=True)
# Computed from row numbers in another way, so only its shape is of use.
SCRAMBLED = Index(stride=LEAKED, span=LEAKED)


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor in a merged run, compared with the same tensor when each request runs alone.

    If a dimension holds the batch size, that axis reads as [outer, batch, inner], and each request's part of
    it equals the solo tensor. If none does, the tensor equals the solo one. `items` and `index` record the
    exceptions: elements that hold the batch size, and elements that hold the number of their row.
    """

    shape: tuple[Dim, ...]
    items: NDArray[Any] | None = None
    outer: Dim | None = None  # a rule leaves it None to say that the batch axis is as in its operands
    index: Index | None = None

    @property
    def batch_axis(self) -> int | None:
        return next((axis for axis, dim in enumerate(self.shape) if batched(dim)), None)

    @property
    def holds_batch_size(self) -> bool:
        return self.items is not None and any(map(batched, self.items.flat))

    @property
    def holds_row_numbers(self) -> bool:
        return self.index is not None and self.index.stride != 0

    @property
    def moved_index(self) -> Index | None:
        """What is still true after the elements change places."""
        return None if self.index == ROW_FIRST else self.index

    @property
    def elements(self) -> list[Item]:
        if self.items is not None:
            return list(self.items.flat)
        if not small(self.shape):
            raise Refusal("has a shape or axes operand of unknown length")
        return [None] * prod(dim for dim in self.shape if isinstance(dim, int))

    def axis(self, axis: int) -> int:
        return range(len(self.shape))[axis]

    def across(self, axes: Iterable[int]) -> list[int]:
        """Axes along which an operator combines or moves elements, counted from the front."""
        found = [self.axis(axis) for axis in axes]
        if self.batch_axis in found:
            raise Refusal("works along the batch axis")
        return found

    def resized(self, dims: Mapping[int, Dim]) -> "Value":
        return Value(tuple(dims.get(axis, dim) for axis, dim in enumerate(self.shape)))

    def refined(self, declared: Declared) -> "Value":
        """Adds the sizes that the runtime has inferred. Any disagreement with it voids the analysis."""
        pairs = list(zip(self.shape, declared, strict=True))
        if any(size not in (None, dim) and (isinstance(dim, int) or batched(dim)) for dim, size in pairs):
            raise Refusal("has a fixed size that the analysis does not expect")
        return replace(self, shape=tuple(dim if size is None else size for dim, size in pairs))


def small(shape: Sequence[Dim]) -> bool:
    fixed = [dim for dim in shape if isinstance(dim, int) and dim <= MAX_ITEMS]
    return len(fixed) == len(shape) and prod(fixed) <= MAX_ITEMS


def constant(array: NDArray[Any]) -> Value:
    value = known(array) if small(array.shape) else Value(array.shape)
    if array.dtype.kind == "i" and array.size and array.min() >= 0:
        return replace(value, index=Index(stride=0, span=int(array.max()) + 1))
    return value


def known(items: Any) -> Value:
    array = np.asarray(items, dtype=object)
    return Value(array.shape, array if array.size <= MAX_ITEMS else None)


@dataclass(frozen=True, slots=True)
class Node:
    op: str  # the row in the table of operators
    label: str  # for the log, in the model's own words
    inputs: Sequence[Hashable | None]
    outputs: Sequence[Hashable | None]
    attributes: Mapping[str, Any]
    declared: Declared | None = None  # the first output's shape, if the runtime has worked it out


@dataclass(slots=True)
class Graph:
    """A model of any format, as the analysis sees it. A key stands for one tensor."""

    inputs: dict[Hashable, tuple[str, Declared | None]] = field(default_factory=dict)
    constants: dict[Hashable, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # each after those it reads from
    outputs: list[tuple[str, Hashable]] = field(default_factory=list)
    has_strings: bool = False
    overridable: set[Hashable] = field(default_factory=set)
    """The constants that a request may replace. Such a request never shares a batch."""
    floats: set[Hashable] = field(default_factory=set)
    """The tensors that are known to hold floating-point numbers."""
    hazard: str | None = None
    """One that only the model's own format shows."""


@dataclass(frozen=True, slots=True)
class Step:
    """One node with its operands: all that a rule sees."""

    operands: Sequence[Value | None]
    attributes: Mapping[str, Any]
    outputs: int

    def __getitem__(self, position: int) -> Value:
        if (operand := self.optional(position)) is None:
            raise Refusal("lacks an operand")
        return operand

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def given(self, start: int = 0) -> list[Value]:
        return [operand for operand in self.operands[start:] if operand is not None]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def items(self, name: str, position: int) -> list[Item]:
        """A setting that is an attribute in some versions of an operator and an operand in others."""
        if name in self.attributes:
            return list(np.asarray(self.attributes[name], dtype=object).flat)
        operand = self.optional(position)
        return [] if operand is None else operand.elements

    def integers(self, name: str, position: int) -> list[int]:
        items = self.items(name, position)
        found = [item for item in items if isinstance(item, int)]
        if len(found) < len(items):
            raise Refusal(f"computes its {name} at run time")
        return found

    def weights(self, start: int) -> None:
        """The operands from `start` on must be the same for every row."""
        if any(operand.batch_axis is not None for operand in self.given(start)):
            raise Refusal("takes its parameters from the batch")
