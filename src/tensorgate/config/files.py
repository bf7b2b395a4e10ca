"""Reads a user's small file, which by mistake may be a huge one."""

from pathlib import Path

from tensorgate.errors import ConfigError

MAX_PBTXT_BYTES = 4 * 2**20
MAX_JSON_BYTES = 64 * 2**20


def read_at_most(file: Path, limit: int) -> bytes:
    """An `OSError` passes through."""
    with file.open("rb") as opened:
        data = opened.read(limit + 1)
    if len(data) > limit:
        raise ConfigError(f"{str(file)!r} is too large; the limit is {limit} bytes")
    return data
