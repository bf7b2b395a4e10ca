"""Bodies of the type multipart/form-data."""

import io
import logging
from typing import Any

import python_multipart

from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, TooLarge

# It logs what it also raises, and the fault is the client's.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

MAX_FIELDS = 1000


def read_form(content_type: str, body: Buffer) -> list[tuple[str, bytes]] | None:
    """The fields and files, by name. None if the body is of another type."""
    if "multipart/form-data" not in content_type.lower():
        return None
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
