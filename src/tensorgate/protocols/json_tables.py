"""Tables in JSON, as records, as columns or as rows. `null` is a missing value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import simdjson

from tensorgate.core.headroom import headroom
from tensorgate.core.tables import FP64, MAX_CELLS, MISSING, Columns, Table, transposed
from tensorgate.core.tensors import BYTES, Array, Tensors, check_string_count
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols.json_tensors import as_bytes, flat_array, opened

_NUMBERS = {int, float, type(None)}


def with_missing(name: str, data: Any, dtype: np.dtype[Any]) -> Array:
    """`flat_array`, where integers and booleans with a `null` among them become floats, as in pandas."""
    if dtype.kind == "f" or not _is_list(data):
        return flat_array(name, data, dtype)
    values = opened(opened([data]))
    if dtype == BYTES:  # a matrix of mixed columns has numbers among its strings
        return _strings(name, values)
    present = np.array([value is not None for value in values], bool)
    if present.all():
        return flat_array(name, values, dtype)
    numbers = np.full(len(values), np.nan)
    numbers[present] = flat_array(name, [value for value in values if value is not None], dtype)
    return numbers


def decode(given: Any, table: Table) -> Tensors:
    """The value of `instances` or `inputs`: records, rows, a mapping of columns, or one plain column."""
    if isinstance(given, dict):
        if given.keys() == {table.matrix} and not (table.named and table.matrix in table.names):
            return decode(given[table.matrix], table)
        return from_columns({key: opened([value]) for key, value in given.items()}, table)
    rows = opened([given])
    if rows and isinstance(rows[0], dict):
        return from_columns(columns_of_records(rows), table)
    if not rows or _is_list(rows[0]):
        return from_rows(rows, table)
    if len(table.columns) > 1:
        raise InvalidArgument(
            f"expected a list of rows of {len(table.columns)} values each, as in [[...], [...]]"
        )
    return {table.matrix: vector(table.matrix, rows)}


def from_columns(columns: Columns, table: Table) -> Tensors:
    """Only those that the model takes are read, so the others may hold anything."""
    if not table.columns:
        return {name: vector(name, values) for name, values in columns.items()}
    found = table.match(columns)
    if table.is_plain and (matrix := _numeric([columns[name] for _, name in found])) is not None:
        return dict(zip(table.names, matrix, strict=True))  # by name, since another version may answer
    return {column.name: vector(name, columns[name]) for column, name in found}


def from_rows(rows: Sequence[Any], table: Table) -> Tensors:
    """Rows whose values are in the model's own order."""
    if (matrix := _numeric(rows)) is not None:
        return {table.matrix: matrix}
    names = list(table.names) or [str(place) for place in range(len(rows[0]) if _is_list(rows[0]) else 0)]
    return from_columns(columns_of_rows(names, rows), table)


def columns_of_records(records: Any) -> Columns:
    """As in pandas, a key that only some records have is missing in the others."""
    if not isinstance(records, list) or not all(type(record) is dict for record in records):
        raise InvalidArgument(
            f'expected a list of records, as in [{{"COLUMN": VALUE}}]; got {brief(records)}'
        )
    _check_has_rows(records)
    names = dict.fromkeys(key for record in records for key in record)
    if len(names) * len(records) > MAX_CELLS:
        raise TooLarge(
            f"the table has {len(records)} rows of {len(names)} columns; the limit is {MAX_CELLS} cells"
        )
    headroom.take(32 * len(names) * len(records))  # few keys in each record may still make many cells
    return {name: [record.get(name) for record in records] for name in names}


def columns_of_rows(names: Sequence[str], rows: Sequence[Any]) -> Columns:
    for number, row in enumerate(rows, 1):
        if not _is_list(row) or len(row) != len(names):
            raise InvalidArgument(f"row {number} is {brief(row)}; expected a list of {len(names)} values")
    return transposed(names, rows)


def vector(name: str, values: Sequence[Any]) -> Array:
    """A column in the type that its values have. The table converts that to the model's."""
    kinds = set(map(type, values))
    if kinds == {list} and all(len(value) == 1 for value in values):
        kinds = set(map(type, values := [value[0] for value in values]))
    if not kinds <= {*_NUMBERS, bool, str}:
        odd = next(value for value in values if type(value) not in (*_NUMBERS, bool, str))
        raise InvalidArgument(f"column {brief(name)} holds {brief(odd)}; expected a number, a string or null")
    if str in kinds:
        return _strings(name, values)
    if kinds == {bool}:
        return np.array(values, bool)
    if kinds == {int} and max(map(abs, values)) < 2**63:
        return np.array(values, np.int64)
    return flat_array(name, [float(value) if type(value) is bool else value for value in values], FP64)


def _numeric(rows: Sequence[Any]) -> Array | None:
    _check_has_rows(rows)
    if not all(type(row) in (list, tuple) and _NUMBERS.issuperset(map(type, row)) for row in rows):
        return None
    try:
        return np.array(rows, FP64)
    except (ValueError, OverflowError):  # the slower way names the row or the value
        return None


def _strings(name: str, values: Sequence[Any]) -> Array:
    check_string_count(name, len(values))
    strings = (
        MISSING
        if value is None or value != value
        else as_bytes(name, str(value) if type(value) in (int, float, bool) else value)
        for value in values
    )
    return np.fromiter(strings, BYTES, len(values))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | simdjson.Array)


def _check_has_rows(rows: Sequence[Any]) -> None:
    if not rows:
        raise InvalidArgument("the request has no rows")
