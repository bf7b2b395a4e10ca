"""Reads a CSV as pandas or a spreadsheet saves it, into the columns that it would have in JSON."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tensorgate.config.files import OR_WINDOWS_1252, decode
from tensorgate.core.headroom import headroom
from tensorgate.core.tables import MAX_CELLS, Column, Columns, Table, loosely, transposed
from tensorgate.core.tensors import BYTES
from tensorgate.errors import ConfigError, InvalidArgument, TooLarge, brief

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20
"""Rows. A spreadsheet may have a title above its table."""

_EMPTY = frozenset(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"))
_TRUTHS = {"true": True, "false": False}
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d++[.,]?\d*+|[.,]\d++)(?:e[-+]?\d++)?|inf(?:inity)?)", re.IGNORECASE | re.ASCII
)
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\r?\n')

Row = tuple[int, list[str]]
"""With the number of its line."""


def read(body: bytes, table: Table) -> Columns:
    marks, lines = sum(map(body.count, SEPARATORS.encode())), max(map(body.count, b"\r\n"))
    headroom.take(8 * len(body) + 160 * marks + 480 * lines)  # each becomes several Python objects
    try:
        text = decode(body, "the CSV", OR_WINDOWS_1252, newline="")
    except ConfigError as error:
        raise InvalidArgument(str(error)) from None
    if "\0" in text[:4096]:
        raise InvalidArgument("the body is neither JSON nor text; save a workbook or a Parquet file as CSV")
    if stated := _SEPARATOR_LINE.match(text):
        separator, text = stated[1], "\n" + text[stated.end() :]
    else:
        separator = max(SEPARATORS, key=lambda each: _fit(text, each, table))
    if (count := text.count(separator) + max(text.count("\n"), text.count("\r"))) > MAX_CELLS:
        raise TooLarge(f"the CSV has about {count} cells; the limit is {MAX_CELLS}")
    names, rows = _header(list(_rows(text, separator)), table)
    for line, cells in rows:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise InvalidArgument(f"line {line} of the CSV has {len(cells)} values; expected {len(names)}")
    kept = [place for place, name in enumerate(names) if name]  # pandas writes its index with no name
    texts = transposed([names[i] for i in kept], [[cells[i] for i in kept] for _, cells in rows])
    wanted = table.match(texts) if table.columns else [(Column(name, None), name) for name in texts]
    numeric = [name for column, name in wanted if column.dtype != BYTES]
    _check_decimal_marks({name: texts[name] for name in numeric}, separator)
    return {name: _values(column, texts[name]) for column, name in wanted}


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Without the empty ones. In a table of one column, `""` is a row with a missing value."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or lines[reader.line_num - 1].strip() == '""':
                yield reader.line_num, cells
    except csv.Error as error:
        raise InvalidArgument(f"line {reader.line_num} of the CSV cannot be read: {error}") from None


def _fit(text: str, separator: str, table: Table) -> tuple[int, int]:
    """How well the first rows read with this separator."""
    rows = [cells for _, cells in islice(_rows(text[:100_000], separator), HEADER_WITHIN)]
    if table.named and (known := max((_known(cells, table) for cells in rows), default=0)):
        return known, 0
    width = len(rows[0]) if rows else 0
    if len(table.columns) == 1:
        return 0, width == 1
    # Where both split the rows evenly, the commas are decimal ones.
    return 0, (width > 1) + (width > 1 and all(len(cells) == width for cells in rows[:-1])) * (
        1 + (separator != ",")
    )


def _known(cells: Sequence[str], table: Table) -> int:
    return len({loosely(name.strip()) for name in table.names} & {loosely(cell.strip()) for cell in cells})


def _header(rows: list[Row], table: Table) -> tuple[list[str], list[Row]]:
    """The names, and the rows below them. A table that begins with numbers has its columns in order."""
    if not rows:
        raise InvalidArgument("the CSV has no rows")
    known = [_known(cells, table) if table.named else 0 for _, cells in rows[:HEADER_WITHIN]]
    start = known.index(max(known))
    names = [cell if cell in table.names else cell.strip() for cell in rows[start][1]]
    width = max(place for _, cells in rows for place, cell in enumerate(cells) if not place or cell.strip())
    del names[width + 1 :]  # a spreadsheet saves the columns that once held something
    positions = [str(place) for place in range(len(names))]
    is_data = any(names) and all(name in _EMPTY or _NUMBER.fullmatch(name) for name in names)
    if any(known) or not is_data or positions in (names, [*names[1:], positions[-1]]):
        return names, rows[start + 1 :]
    return (list(table.names) if len(table.columns) == len(names) else positions), rows


def _check_decimal_marks(columns: Columns, separator: str) -> None:
    """`1,234` and `1.234` may each be a thousand or one. The rest of the file must settle it."""
    marked: dict[str, list[tuple[str, str]]] = {",": [], ".": []}
    for name, cells in columns.items():
        for mark, found in marked.items():
            found += [(name, cell) for cell in cells if mark in cell and _NUMBER.fullmatch(cell.strip())]
    commas, dots = marked.values()
    doubtful = [each for each in (*commas, *dots) if _GROUPED.fullmatch(each[1].strip())]
    if commas and doubtful and (dots or (separator != ";" and len(doubtful) == len(commas))):
        name, cell = doubtful[0]
        raise InvalidArgument(
            f"column {brief(name)} holds {brief(cell)}, whose mark may separate thousands or decimals; "
            "save the numbers without thousands separators"
        )


def _values(column: Column, cells: Sequence[str]) -> list[Any]:
    """A category that the model knows is never taken for a missing value, as Namibia's NA would be."""
    known = frozenset(column.known)
    texts = [cell if cell in known else None if cell.strip() in _EMPTY else cell for cell in cells]
    if column.dtype == BYTES:
        return [_category(cell, known) if cell and cell not in known else cell for cell in texts]
    values = [cell and _value(cell.strip()) for cell in texts]
    return texts if column.dtype is None and str in map(type, values) else values


def _category(cell: str, known: frozenset[Any]) -> str:
    """A known one may come with spaces around it, or with its accents apart, as macOS writes them."""
    usual = unicodedata.normalize("NFC", cell.strip())
    return usual if usual in known else cell


def _value(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else _TRUTHS.get(text.lower(), text)
