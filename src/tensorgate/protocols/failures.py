"""What a remote client is told when its call fails."""

import logging
from contextvars import ContextVar

from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.servable import Call
from tensorgate.errors import Code, Error, Internal, NoResults, OutOfMemory, Overloaded, TooLarge

log = logging.getLogger(__name__)

streaming: ContextVar[Call] = ContextVar("streaming")
"""The call whose reply this task is sending in pieces."""

_HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.ABORTED: 409,
    Code.FAILED_PRECONDITION: 412,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_OWN_STATUS: dict[type[Error], int] = {TooLarge: 413, OutOfMemory: 413, NoResults: 204}


def http_status(error: Error) -> int:
    return _OWN_STATUS.get(type(error)) or _HTTP_STATUS.get(error.code, 500)


def disclose(error: Exception, call: Call | None = None) -> Error:
    """The error as a client may see it. Our own faults go to the log, under the call's id."""
    shown = _shown(error, call or streaming.get(None) or Call())
    # A traceback's frames hold the request and often the error too, a cycle that waits for a collection.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return shown


def _shown(error: Exception, call: Call) -> Error:
    if isinstance(error, Error) and not isinstance(error, Internal):
        return error
    if isinstance(error, MemoryError):
        log.warning("a request was refused for lack of memory")
        return Overloaded("the server has too little free memory for this request; send less, or retry later")
    incident = request_id(call).decode()
    log.error("internal error %s", incident, exc_info=error)
    return Internal(f"internal error; the server's log has the details under the id {incident}")
