"""Tables as tensors: one matrix, or one vector for each column, with missing values."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tensorgate.core.tasks import Task
from tensorgate.core.tensors import (
    ANY,
    BYTES,
    DTYPES,
    Array,
    Tensors,
    TensorSpec,
    format_shape,
    from_strings,
    narrow,
)
from tensorgate.errors import InvalidArgument, brief

MISSING = b"\xff"
"""A missing value among strings, as NaN is among numbers. It is not UTF-8, so no text is mistaken for it."""
FP32, FP64 = DTYPES["FP32"], DTYPES["FP64"]

INVOKE = Task("invocations", bytes, bytes, route="/v2/models/{model}/invocations", size=len)
"""MLflow's JSON in and out, for a model that takes or gives what no tensor holds."""

MAX_CELLS = 2**23
"""In a table that is sent as records or as CSV, where each becomes a Python object."""
Columns = Mapping[str, Sequence[Any]]

_TRUTHS = {b"true": 1.0, b"false": 0.0}
_POSITION = re.compile(r"(?:f|x|Column_)?([0-9]{1,9})")
_MADE_UP_ROWS = 8


class Column(NamedTuple):
    name: str
    dtype: np.dtype[Any] | None = FP64
    """None if the model does not say, and then it gets whatever a caller sends."""
    required: bool = True
    known: tuple[Any, ...] = ()
    """Some or all of the categories or words that the model knows."""


class Prediction(NamedTuple):
    """How to answer a caller that asks for a model's predictions, and names no output."""

    output: str | None
    """None for all outputs, by name."""
    flat: bool = False
    """Whether its shape `[rows, 1]` stands for one plain value a row."""


@dataclass(frozen=True)
class Table:
    """The columns that a model takes. `fitted` brings each form in which they may be sent to one of two.

    Those are a numeric matrix under the name `matrix`, and a vector under the name of each column that was
    sent. With no `columns`, nothing is known about the model, and it gets what was sent.
    """

    columns: tuple[Column, ...] = ()
    named: bool = False
    """False if the names are only positions."""
    declared: bool = False
    """Whether the types come from a signature. If not, FP32 stays FP32, as it would in the library."""
    takes_codes: bool = False
    """Whether a matrix of numbers holds each category's code."""
    matrix: str = "input"
    only_matrix: np.dtype[Any] | None = None
    """For a model that takes nothing but a matrix, its type."""

    @cached_property
    def is_plain(self) -> bool:
        """Whether all columns are floats of one type, so that a matrix loses nothing."""
        kinds = {(column.dtype, column.required, not column.known) for column in self.columns}
        return kinds in ({(FP64, True, True)}, {(FP32, True, True)})

    @cached_property
    def names(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def specs(self) -> dict[str, TensorSpec]:
        """The form that metadata shows."""
        types = [FP64 if column.dtype is None else column.dtype for column in self.columns]
        if self.named:
            return {name: TensorSpec(dtype, (ANY,)) for name, dtype in zip(self.names, types, strict=True)}
        dtype = BYTES if BYTES in types else types[0] if len(set(types)) == 1 else FP64
        return {self.matrix: TensorSpec(dtype, (ANY, len(types) or ANY))}

    def matrix_spec(self) -> TensorSpec:
        return replace(self, named=False).specs()[self.matrix]

    def renamed(self, names: Mapping[str, str]) -> Self:
        columns = tuple(each._replace(name=names.get(each.name, each.name)) for each in self.columns)
        return replace(self, columns=columns, matrix=names.get(self.matrix, self.matrix))

    def fitted(self, inputs: Tensors) -> Tensors:
        if not self.columns:
            return inputs
        if len(inputs) == 1:
            [(name, array)] = inputs.items()
            if array.ndim > 1 and array.shape[1:] != (1,):
                return self._from_matrix(name, array)
            if len(self.columns) == 1 and (array.ndim == 2 or name == self.matrix):
                return self._from_matrix(name, _vector(name, array)[:, None])
        found = self.match(inputs)
        return self._from_vectors([(column, _vector(name, inputs[name])) for column, name in found])

    def match(self, given: Collection[str]) -> list[tuple[Column, str]]:
        """Each of the model's columns, with the name under which it was sent. Others are left out."""
        if not self.named:
            if len(given) != len(self.columns):
                raise InvalidArgument(f"the request has {len(given)} columns; {self._expected()}")
            return list(zip(self.columns, _by_position(given), strict=True))
        names = {name: name for name in given}
        if not names.keys() >= self.names.keys():
            others = [name for name in given if name not in self.names]
            counts = Counter(map(loosely, others))
            alike = {loosely(name): name for name in others if counts[loosely(name)] == 1}
            for name in self.names:
                if name not in names and loosely(name) in alike:
                    names[name] = alike.pop(loosely(name))
        if missing := [each.name for each in self.columns if each.required and each.name not in names]:
            lacks = f"column {missing[0]!r} is" if len(missing) == 1 else f"columns {_some(missing)} are"
            raise InvalidArgument(f"{lacks} missing; the request has {_some(list(given)) or 'none'}")
        return [(column, names[column.name]) for column in self.columns if column.name in names]

    def made_up(self) -> Iterator[list[Tensors]]:
        """Sets of one-row requests. They span many magnitudes, so that a model's answers differ."""
        random = np.random.default_rng(0)
        scales = np.logspace(-1, 4, _MADE_UP_ROWS)
        for low in (0, -1) if self.columns else ():
            vectors = {}
            for name, dtype, _, known in self.columns:
                values: Array = random.uniform(low, 1, _MADE_UP_ROWS) * scales
                if known:
                    values = np.array([known[i] for i in random.integers(len(known), size=_MADE_UP_ROWS)])
                elif dtype is not None and dtype.kind != "f":
                    values = values.astype(np.int64) % (2 if dtype.kind == "b" else 100)
                if dtype == BYTES:
                    values = from_strings([str(value).encode() for value in values], values.shape)
                vectors[name] = values
            whole = self.fitted(vectors)
            yield [{name: array[[row]] for name, array in whole.items()} for row in range(_MADE_UP_ROWS)]

    def _from_matrix(self, name: str, array: Array) -> Tensors:
        if array.shape[1:] != (len(self.columns),):
            raise InvalidArgument(
                f"input {brief(name)} has shape {format_shape(array.shape)}; {self._expected()}"
            )
        if array.dtype != BYTES and (self.is_plain or self.takes_codes):
            column = Column(name, self.columns[0].dtype if self.is_plain else FP64)
            return self._as_matrix(self._typed(column, array))
        return self._from_vectors(list(zip(self.columns, array.T, strict=True)))

    def _from_vectors(self, given: Sequence[tuple[Column, Array]]) -> Tensors:
        for column, array in given:
            if len(array) != len(given[0][1]):
                raise InvalidArgument(
                    f"column {column.name!r} has {len(array)} rows, "
                    f"and column {given[0][0].name!r} has {len(given[0][1])}"
                )
        vectors = {column.name: self._typed(column, array) for column, array in given}
        if self.only_matrix is not None or (self.is_plain and len({a.dtype for a in vectors.values()}) == 1):
            return self._as_matrix(np.array(list(vectors.values())).T.copy())
        return vectors

    def _as_matrix(self, array: Array) -> Tensors:
        wanted = self.only_matrix
        return {self.matrix: array if wanted is None else narrow(self.matrix, array, wanted)}

    def _typed(self, column: Column, array: Array) -> Array:
        """Integers and booleans that have a missing value among them become floats, as in pandas."""
        name, dtype = column.name, column.dtype
        if dtype is None or array.dtype == dtype:
            return array
        if dtype == BYTES:
            if present := array[array == array][:1].tolist():
                raise InvalidArgument(f"column {name!r} holds {brief(present[0])}; expected a string")
            return np.full(array.shape, MISSING, BYTES)
        if array.dtype == BYTES:
            array = _parsed(name, array, dtype)
        if dtype.kind == "f":
            return array if array.dtype == FP32 and not self.declared else narrow(name, array, dtype)
        present = array == array
        exact = narrow(name, array[present], dtype)
        return exact if present.all() else array.astype(FP64)

    def _expected(self) -> str:
        names = f": {_some(list(self.names))}" if self.named else ""
        return f"the model takes rows of {len(self.columns)} columns{names}"


def transposed(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Columns:
    """Of rows that each have a value for every name."""
    if not rows:
        raise InvalidArgument("the request has no rows")
    if len(columns := dict(zip(names, zip(*rows, strict=True), strict=True))) < len(names):
        twice = next(name for name, first in zip(names, [*columns, None], strict=False) if name != first)
        raise InvalidArgument(f"column {brief(twice)} is given twice")
    return columns


def loosely(name: str) -> str:
    """What two spellings of a column's name share. LightGBM stores its spaces as underscores."""
    return name.replace(" ", "_").casefold()


def _vector(name: str, array: Array) -> Array:
    if array.shape[1:] not in ((), (1,)):
        raise InvalidArgument(
            f"column {brief(name)} has shape {format_shape(array.shape)}; expected [rows] or [rows, 1]"
        )
    return array.reshape(-1)


def _by_position(names: Collection[str]) -> list[str]:
    """As they were sent, unless they are the numbered names that the libraries make up."""
    places = {int(found[1]): name for name in names if (found := _POSITION.fullmatch(name))}
    if places.keys() != set(range(len(names))):
        return list(names)
    return [places[place] for place in range(len(names))]


def _parsed(name: str, strings: Array, dtype: np.dtype[Any]) -> Array:
    def number(text: bytes) -> float:
        if text == MISSING:
            return math.nan
        try:
            return int(text) if dtype.kind in "iu" and text.isdigit() and len(text) < 19 else float(text)
        except ValueError:
            if (truth := _TRUTHS.get(text.strip().lower())) is not None:
                return truth
            shown = brief(text.decode(errors="replace"))
            raise InvalidArgument(f"column {name!r} holds {shown}; expected a number") from None

    return np.array([number(text) for text in strings])


def _some(names: Sequence[str], limit: int = 30) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(brief, names[:limit])) + more
