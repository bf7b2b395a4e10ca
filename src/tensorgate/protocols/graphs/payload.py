"""An HTTP request as a graph's packet."""

import io
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson

from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.graphs.pyovms import Tensor
from tensorgate.tensors import Buffer

MAX_JSON_BYTES = 64 * 2**20
"""Parsed JSON takes many times the memory of its text."""
MAX_FORM_FIELDS = 1000


class HttpRequest(Tensor):
    """The body as UINT8, which is how a Python node gets it, with the rest of the request beside it."""

    path: str
    headers: Mapping[str, str]
    """Names are in lower case."""

    def __new__(cls, name: str, body: Buffer, path: str, headers: Mapping[str, str]) -> Self:
        self = super().__new__(cls, name, np.frombuffer(body, np.uint8))
        self.path, self.headers = path, headers
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return HttpRequest, (self.name, bytes(self), self.path, self.headers)

    def addressed_to(self, stream: str) -> Self:
        self._name = stream
        return self

    @cached_property
    def json(self) -> dict[str, Any] | None:
        """The parsed body, if it is sent as JSON."""
        if "application/json" not in self.headers.get("content-type", "").lower():
            return None
        if self.nbytes > MAX_JSON_BYTES:
            raise TooLarge(f"the JSON has {self.nbytes} bytes; the limit is {MAX_JSON_BYTES}, so send a form")
        try:
            document = orjson.loads(self.data)
        except ValueError as error:
            raise InvalidArgument(f"the body is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise InvalidArgument("the body must be a JSON object")
        return document

    @cached_property
    def form(self) -> dict[str, bytes] | None:
        """The fields and files of a multipart body. Of two with one name, the last counts."""
        content_type = self.headers.get("content-type", "")
        if "multipart/form-data" not in content_type.lower():
            return None
        import python_multipart

        parts: list[tuple[bytes, bytes]] = []

        def add(name: bytes | None, value: bytes | None) -> None:
            if len(parts) == MAX_FORM_FIELDS:
                raise TooLarge(f"the form has over {MAX_FORM_FIELDS} fields")
            parts.append((name or b"", value or b""))

        def add_file(file: Any) -> None:
            assert isinstance(file.file_object, io.BytesIO)
            add(file.field_name, file.file_object.getvalue())

        ended: list[bool] = []
        try:
            parser = python_multipart.create_form_parser(
                {"Content-Type": content_type.encode("latin-1")},
                lambda field: add(field.field_name, field.value),
                add_file,
                {"MAX_MEMORY_FILE_SIZE": self.nbytes},
            )
            parser.on_end = lambda: ended.append(True)
            parser.write(bytes(self))
        except ValueError as error:
            raise InvalidArgument(f"the body is not a valid multipart form: {error}") from None
        if not ended:
            raise InvalidArgument("the multipart form is cut short")
        return {name.decode(errors="replace"): value for name, value in parts}
