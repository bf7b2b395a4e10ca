"""Reads the small files that users write, as their editors save them.

Text may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any kind of line end. Each
function raises a `ConfigError` that names the file.
"""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TypeVar

import msgspec

from tensorgate.errors import ConfigError

T = TypeVar("T")

MAX_PBTXT_BYTES = 4 * 2**20
MAX_JSON_BYTES = 64 * 2**20
_PIECE_BYTES = 2**16

OR_WINDOWS_1252 = "tensorgate.windows-1252"
"""As `errors`, it reads the bytes that are not UTF-8 as a Windows editor meant them."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(OR_WINDOWS_1252, _as_windows_1252)


class BadValue(ConfigError):
    """The value of one key of an entry is wrong. Whoever read the entry can say where that key stands."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def prefixed(start: str, kind: type[Exception] = ConfigError) -> Iterator[None]:
    """Turns an error of `kind` into a `ConfigError` whose message begins with `start`."""
    try:
        yield
    except kind as error:
        raise ConfigError(f"{start}: {getattr(error, 'strerror', None) or error}") from None


def read_at_most(file: Path, limit: int) -> bytes:
    """Like `read_bytes`, but an `OSError` passes through, for callers to whom a missing file is no error."""
    size, pieces = file.stat().st_size, list[bytes]()
    with file.open("rb") as opened:  # in pieces, since one read would allocate the whole limit
        while size <= limit and (piece := opened.read(_PIECE_BYTES)):
            pieces.append(piece)
            size = max(size, sum(map(len, pieces)))  # a pipe has no size
    if size > limit:
        raise ConfigError(f"{str(file)!r} is too large; the limit is {limit} bytes")
    return b"".join(pieces)


def read_bytes(file: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    with prefixed(f"cannot read {str(file)!r}", OSError):
        return read_at_most(file, limit)


def read_head(file: str, size: int | None = None) -> bytes:
    """The first `size` bytes of a file, or all of a small one."""
    if size is None:
        return read_bytes(Path(file))
    with prefixed(f"cannot read {file!r}", OSError), Path(file).open("rb") as opened:
        return opened.read(size)


def read_text(file: Path, errors: str = "strict", newline: str | None = None) -> str:
    return decode(read_bytes(file), str(file), errors, newline)


def read_json(file: Path, kind: type[T]) -> T:
    return parse_json(read_bytes(file), kind, str(file))


@contextmanager
def plain_copy(file: Path) -> Iterator[str]:
    """The path of a private copy, for a library that reads neither UTF-16 nor a byte order mark."""
    with NamedTemporaryFile("w", errors="replace") as copy:
        copy.write(read_text(file, errors="replace"))
        copy.flush()
        yield copy.name


def decode(data: bytes, name: str, errors: str = "strict", newline: str | None = None) -> str:
    """The text of the file `name`. `errors` and `newline` mean what they do for `open`."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors, newline).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name!r}, line {line}: this is not UTF-8; save the file as UTF-8") from None


def parse_labels(data: bytes, name: str) -> tuple[str, ...]:
    """A label's line is its class, so blank lines count, and only a line end ends one."""
    text = decode(data, name, OR_WINDOWS_1252).rstrip()
    return tuple(line.strip() for line in text.split("\n")) if text else ()


def parse_json(data: bytes, kind: type[T], name: str) -> T:
    """The JSON in the file `name`, as `kind`. It may hold NaN and Infinity, since Python writes those."""
    try:
        return msgspec.convert(json.loads(data), kind, str_keys=True)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name!r} cannot be read: {error}") from None
