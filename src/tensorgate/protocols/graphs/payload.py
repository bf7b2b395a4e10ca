"""An HTTP request as a graph's packet."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson

from tensorgate.core.tensors import Buffer
from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.graphs.pyovms import Tensor

MAX_JSON_BYTES = 64 * 2**20
"""Parsed JSON takes many times the memory of its text."""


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
            document = orjson.loads(str(self.data, json.detect_encoding(bytes(self.data[:4]))))
        except ValueError as error:
            raise InvalidArgument(f"the body is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise InvalidArgument("the body must be a JSON object")
        return document

    @cached_property
    def form(self) -> dict[str, bytes] | None:
        """The fields and files of a multipart body. Of two with one name, the last counts."""
        from tensorgate.protocols.forms import read_form

        parts = read_form(self.headers.get("content-type", ""), self.data)
        return None if parts is None else dict(parts)
