"""Reads the files that users write in protobuf's text format."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from google.protobuf import text_format

from tensorgate.config import files
from tensorgate.config.files import MAX_PBTXT_BYTES
from tensorgate.core.servable import NOTHING
from tensorgate.errors import ConfigError, brief

_MAX_DETAIL = 200

# The parser starts a message with the position, and often with the whole line as well.
_POSITION = re.compile(r"^\d+:\d+ : ")
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "([^"]*)"')


def decode(data: bytes, file_name: str) -> str:
    """The text of the file. A byte that is not UTF-8 becomes protobuf's escape for that byte."""
    return files.decode(data, file_name, errors="backslashreplace")


def parse(kind: Any, data: bytes, file_name: str, unsupported: Mapping[str, str] = NOTHING) -> Any:
    """A message of type `kind`. `unsupported` holds advice for fields that the schema omits on purpose."""
    if len(data) > MAX_PBTXT_BYTES:
        raise ConfigError(f"{file_name!r} has {len(data)} bytes; the limit is {MAX_PBTXT_BYTES}")
    text = decode(data, file_name)
    pool = kind.DESCRIPTOR.file.pool
    try:
        return text_format.Parse(text, kind(), descriptor_pool=pool)
    except RecursionError:
        raise ConfigError(f"{file_name!r} is nested too deeply; check its braces") from None
    except text_format.ParseError as error:
        where, detail = "", _POSITION.sub("", str(error))
        if line := error.GetLine():
            where = f", line {line}, column {error.GetColumn()}"
            source = text.split("\n")[line - 1]
            detail = detail.removeprefix(f"'{source}': ")
        raise ConfigError(f"{file_name!r}{where}: {_explain(detail, pool, unsupported)}") from None


def _explain(detail: str, pool: Any, unsupported: Mapping[str, str]) -> str:
    if "'utf-8' codec" in detail:
        return "this string is not UTF-8; save the file as UTF-8"
    unknown = _UNKNOWN_FIELD.match(detail)
    if unknown is None:
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in detail[:_MAX_DETAIL])
    owner, field = unknown.groups()
    if field in unsupported:
        return f"{field} is not supported; {unsupported[field]}"
    fields = list(pool.FindMessageTypeByName(owner).fields_by_name)
    if close := get_close_matches(field[:_MAX_DETAIL].lower(), fields, n=1):
        return f"unknown field {brief(field)}; did you mean {close[0]!r}?"
    return f"unknown field {brief(field)}; expected {', '.join(fields) or 'no fields here'}"
