"""Request bodies that hold no tensors: JSON of a known type, and multipart forms."""

import io
import json
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from tensorgate.core.tensors import Buffer
from tensorgate.errors import Error, InvalidArgument, TooLarge
from tensorgate.protocols.endpoints import sized

# It logs what it also raises, and the fault is the client's.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

T = TypeVar("T")

MAX_JSON_BYTES = 32 * 2**20
MAX_FIELDS = 1000


def check_size(body: Buffer, limit: int) -> None:
    if len(body) > limit:
        raise TooLarge(f"the body has {len(body)} bytes; the limit on this route is {limit}")


def as_utf8(text: Buffer) -> Buffer | str:
    """JSON in any of its encodings, with or without a byte order mark, in a form that every parser takes."""
    encoding = json.detect_encoding(bytes(text[:4]))
    return text if encoding == "utf-8" else str(text, encoding)


async def read_json(body: Buffer, kind: type[T], refusal: Callable[[Exception], Error]) -> T:
    """The body as `kind`. An empty one stands for `{}`, and `refusal` words the parser's complaint."""
    check_size(body, MAX_JSON_BYTES)
    try:
        return await sized(len(body), lambda: msgspec.json.decode(as_utf8(body) or b"{}", type=kind))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise refusal(error) from None


def read_form(content_type: str, body: Buffer) -> list[tuple[str, bytes]] | None:
    """The fields and files, by name. None if the body is of another type."""
    if "multipart/form-data" not in content_type.lower():
        return None
    import python_multipart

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
