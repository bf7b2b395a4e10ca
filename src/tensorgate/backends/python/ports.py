"""How an argument or a result that is not simply a tensor travels as tensors.

A record has a tensor for each field, and a list of records or a data frame has one for each column. A
picture is its file, and anything else is JSON, both as BYTES.
"""

import datetime
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

import msgspec
import numpy as np

from tensorgate.backends.python import hints
from tensorgate.backends.python.json_types import as_png, encode, with_index
from tensorgate.backends.python.tensor_types import NotATensor, TensorType, decoded, tensor_type
from tensorgate.core import tensors
from tensorgate.core.tensors import ANY, BYTES, DTYPE_NAMES, Array, Tensors, TensorSpec
from tensorgate.errors import InvalidArgument, brief

_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, Decimal, UUID)


@dataclass(frozen=True, slots=True)
class EncodedType:
    """BYTES whose elements each hold one value. What it reads must still be checked, by a `JsonType`."""

    spec: TensorSpec
    form: Literal["list", "single"]
    content: Literal["picture", "text", "json"]

    def from_tensor(self, name: str, array: Array) -> Any:
        values = (decoded(name, array) if self.content == "text" else array).tolist()
        if self.content == "json":
            try:
                values = [msgspec.json.decode(value) for value in values]
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise InvalidArgument(f"input {name!r} is not valid JSON: {str(error)[:200]}") from None
        return values if self.form == "list" else values[0]

    def to_tensor(self, value: Any) -> Array:
        items = list(value) if self.form == "list" else [value]
        if self.content == "picture" and not all(hints.is_picture(type(item)) for item in items):
            raise ValueError(f"it holds {brief(value)}")
        write = {"picture": as_png, "text": _as_text, "json": encode}[self.content]
        return tensors.from_strings([write(item) for item in items], [len(items)])


@dataclass(frozen=True, slots=True)
class AnyArray:
    """A tensor of whatever type it comes in, which leaves the signature without types."""

    spec: TensorSpec = TensorSpec(np.dtype(np.void), None)

    def from_tensor(self, name: str, array: Array) -> Array:
        return decoded(name, array) if array.dtype == BYTES else array.copy()

    def to_tensor(self, value: Any) -> Array:
        array = np.array(value, order="C")
        if array.dtype in DTYPE_NAMES and array.dtype != BYTES:
            return array
        return tensors.from_strings([_as_text(item) for item in array.flat], array.shape)


Port = TensorType | EncodedType | AnyArray


def port_for(hint: Any, *, column: bool = False) -> Port:
    """For one value of this type, or for a `column` of them."""
    if hints.is_any_array(hint) and not column:
        return AnyArray()
    try:
        return tensor_type(list[hint] if column else hint)
    except NotATensor:
        if not column and (item := hints.item_of(hint)) is not None:
            hint, column = item, True
    kind = hints.bare(hint)
    is_text = inspect.isclass(kind) and issubclass(kind, _WRITTEN_AS_TEXT)
    is_text |= hints.extends(kind, "enum", "Enum") and all(isinstance(each.value, str) for each in kind)
    content: Any = "picture" if hints.is_picture(kind) else "text" if is_text else "json"
    return EncodedType(TensorSpec(BYTES, (ANY if column else 1,)), "list" if column else "single", content)


def rows_of(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    _check_lengths(columns)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def frame_from(columns: Tensors) -> Any:
    import pandas as pd

    series = {}
    for name, array in columns.items():
        if not array.ndim or array.shape[1:] not in ((), (1,)):
            raise InvalidArgument(
                f"input {brief(name)} has shape {list(array.shape)}; a column is [N] or [N, 1]"
            )
        series[name] = (decoded(name, array).astype(object) if array.dtype == BYTES else array).reshape(-1)
    _check_lengths(series)
    return pd.DataFrame(series, copy=True)


def columns_of(frame: Any) -> Tensors:
    """Text has no missing value, so that is sent empty. Numbers that may be missing become FP64."""
    outputs = {}
    for name, series in with_index(frame).items():
        if series.dtype.kind in "biuf":
            missing = series.hasnans and not isinstance(series.dtype, np.dtype)
            array = series.to_numpy(float, na_value=np.nan) if missing else np.array(series.to_numpy())
            if array.dtype in DTYPE_NAMES and array.dtype != BYTES:
                outputs[name] = array
                continue
        cells = [
            b"" if absent else _as_text(cell) for cell, absent in zip(series, series.isna(), strict=True)
        ]
        outputs[name] = tensors.from_strings(cells, [len(cells)])
    return outputs


def _as_text(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    written = encode(value)
    return msgspec.json.decode(written, type=str).encode() if written.startswith(b'"') else written


def _check_lengths(columns: Mapping[str, Any]) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise InvalidArgument(f"the columns must have one length, but have {brief(lengths, 300)}")
