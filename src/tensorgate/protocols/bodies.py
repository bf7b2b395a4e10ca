"""Request bodies: the memory that JSON takes to read, JSON of a known type, and multipart forms."""

import io
import json
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import MAX_STRINGS, Array, Buffer
from tensorgate.errors import Error, InvalidArgument, TooLarge
from tensorgate.protocols.endpoints import sized

# It logs what it also raises, and the fault is the client's.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

T = TypeVar("T")

MAX_JSON_BYTES = 32 * 2**20
MAX_FIELDS = 1000

_SMALL_BYTES = 4096
_MAX_GROWTH = 100
"""Of JSON that is nothing but brackets."""
_PIECE_BYTES = 128 * 1024
_QUOTED_NUMBER = re.compile(rb'NaN"|Infinity"')


def check_size(body: Buffer, limit: int) -> None:
    if len(body) > limit:
        raise TooLarge(f"the body has {len(body)} bytes; the limit on this route is {limit}")


def admit_json(text: Buffer, as_objects: bool = True) -> None:
    """Raise unless there is the memory to parse it, and to make tensors of it.

    Without `as_objects`, its numbers go from simdjson straight to NumPy. The parsers reserve for the worst
    text of this size, but write only as much as this one needs, so that is estimated from its punctuation.
    """
    if (size := len(text)) <= _SMALL_BYTES:
        return
    need = _MAX_GROWTH * size
    if not headroom.is_ample(need):
        values, strings, containers = _count_tokens(text)
        copies = 5 if 4 * strings > values else 3
        need = copies * size + (96 if as_objects else 48) * values + 112 * strings + 160 * containers
    headroom.take(need, 16 * size)


def too_many_strings() -> TooLarge:
    return TooLarge(f"a list in the JSON has too many strings; the limit is {MAX_STRINGS}")


def _count_tokens(text: Buffer) -> tuple[int, int, int]:
    """At most so many values, strings and containers. It stops at a list of plainly too many strings."""
    commas = quotes = brackets = in_one_list = 0
    whole = np.frombuffer(text, np.uint8)
    for start in range(0, len(whole), _PIECE_BYTES):
        piece = whole[start : start + _PIECE_BYTES]
        commas += _count(piece, ",")
        quotes += (marks := _count(piece, '"'))
        brackets += (opened := _count(piece | 0x20, "{"))  # or "["
        is_plain = marks and not opened and not _QUOTED_NUMBER.search(piece[:256].data)
        in_one_list = in_one_list + marks if is_plain and not _count(piece, "\\") else 0
        if in_one_list > 2 * MAX_STRINGS + 2:
            raise too_many_strings()
    return commas + 1, quotes // 2, brackets


def _count(piece: Array, character: str) -> int:
    return int(np.count_nonzero(piece == ord(character)))


def as_utf8(text: Buffer) -> Buffer | str:
    """JSON in any of its encodings, with or without a byte order mark, in a form that every parser takes."""
    encoding = json.detect_encoding(bytes(text[:4]))
    return text if encoding == "utf-8" else str(text, encoding)


async def read_json(body: Buffer, kind: type[T], refusal: Callable[[Exception], Error]) -> T:
    """The body as `kind`. An empty one stands for `{}`, and `refusal` words the parser's complaint."""
    check_size(body, MAX_JSON_BYTES)

    def decode() -> T:
        admit_json(body)
        return msgspec.json.decode(as_utf8(body) or b"{}", type=kind)

    try:
        return await sized(len(body), decode)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise refusal(error) from None


def read_form(content_type: str, body: Buffer) -> list[tuple[str, bytes]] | None:
    """The fields and files, by name. None if the body is of another type."""
    if "multipart/form-data" not in content_type.lower():
        return None
    import python_multipart

    headroom.take(3 * len(body))
    parts: list[tuple[str, bytes]] = []

    def add(name: bytes | None, value: bytes | None) -> None:
        if len(parts) == MAX_FIELDS:
            raise TooLarge(f"the form has over {MAX_FIELDS} fields")
        parts.append(((name or b"").decode(errors="replace"), value or b""))

    def add_file(file: Any) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        add(file.field_name, file.file_object.getvalue())

    ended: list[bool] = []
    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value),
            add_file,
            {"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.on_end = lambda: ended.append(True)
        parser.write(bytes(body))
    except ValueError as error:
        raise InvalidArgument(f"the body is not a valid multipart form: {error}") from None
    if not ended:
        raise InvalidArgument("the multipart form is cut short")
    return parts
