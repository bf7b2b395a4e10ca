"""The task of models that take plain JSON or a picture, and answer with plain JSON."""

import json
from typing import Any, NamedTuple, TypeVar

import msgspec

from tensorgate.core.tasks import Task
from tensorgate.errors import InvalidArgument

T = TypeVar("T")

MAX_PREDICT_BYTES = 32 * 2**20
_JSON_STARTS = (b"{", b"[", b'"')


class PredictRequest(NamedTuple):
    """A body as the client sent it. Only the model knows what it should hold, so its backend reads it."""

    body: bytes
    media_type: str = "application/json"
    """In lower case and without parameters. Empty if the client named none."""

    @property
    def is_json(self) -> bool:
        """`curl -d` calls every body a form, and `fetch` calls it text, so the content counts too."""
        if self.media_type.endswith(("/json", "+json")):
            return True
        start = self.body[:1024].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")
        return start.startswith(b"{" if self.media_type == "text/plain" else _JSON_STARTS)

    def json(self, kind: type[T] | Any = Any) -> T:
        """The body as `kind`, which msgspec must know. It may be in any of JSON's encodings."""
        try:
            encoding = json.detect_encoding(self.body[:4])
            text = self.body if encoding == "utf-8" else self.body.decode(encoding)
            return msgspec.json.decode(text, type=kind)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"the body does not fit this model: {str(error)[:200]}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidArgument(f"the body is not valid JSON: {str(error)[:200]}") from None


def _body_size(request: PredictRequest) -> int:
    return len(request.body)


PREDICT = Task("predict", PredictRequest, bytes, route="/v2/models/{model}/predict", size=_body_size)
"""Its result is the reply's JSON, already encoded, so the server needs none of the model's types."""
