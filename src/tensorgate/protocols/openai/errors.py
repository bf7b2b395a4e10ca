"""OpenAI's error object."""

from typing import Any

from tensorgate.errors import Error, InvalidArgument, NotFound
from tensorgate.protocols.endpoints import Response, json_response
from tensorgate.protocols.failures import http_status

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class BadField(InvalidArgument):
    """A refusal that can point at one field of the request."""

    def __init__(self, message: str, param: str | None = None, label: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.label = label
        """OpenAI's `code`, where it has one that clients act on."""


def error_object(error: Error) -> dict[str, Any]:
    status = http_status(error)
    param, label = (error.param, error.label) if isinstance(error, BadField) else (None, None)
    return {
        "message": str(error).encode(errors="replace").decode(),
        "type": _TYPE_BY_STATUS.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "param": param,
        "code": "model_not_found" if isinstance(error, NotFound) else label,
    }


def error_response(error: Error) -> Response:
    return json_response({"error": error_object(error)}, http_status(error))
