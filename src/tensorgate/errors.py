"""The errors that callers can tell apart. Any other exception is a fault of ours."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Any


class Code(IntEnum):
    """gRPC's status codes, which every protocol and metric here uses to name an outcome."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """A failure whose message is written for the caller."""

    code = Code.UNKNOWN
    nodes: dict[str, Any] | None = None
    """From a pipeline, its `Call.nodes`, which would otherwise stay in the process where it failed."""


class InvalidArgument(Error):
    code = Code.INVALID_ARGUMENT


class NotFound(Error):
    code = Code.NOT_FOUND


class AlreadyExists(Error):
    code = Code.ALREADY_EXISTS


class FailedPrecondition(Error):
    code = Code.FAILED_PRECONDITION


class Aborted(Error):
    code = Code.ABORTED


class NoResults(Aborted):
    """A pipeline split into nothing, which OVMS reports as a failure with no content."""


class Unimplemented(Error):
    code = Code.UNIMPLEMENTED


class Unavailable(Error):
    """The same call may succeed later."""

    code = Code.UNAVAILABLE


class ProcessLost(Unavailable):
    """The process that was running the call has ended, and the call may or may not be the cause."""


class Overloaded(Error):
    """A queue is full."""

    code = Code.RESOURCE_EXHAUSTED


class TooLarge(Error):
    code = Code.RESOURCE_EXHAUSTED


class OutOfMemory(TooLarge):
    """A runtime could not allocate what a run needed."""


class DeadlineExceeded(Error):
    code = Code.DEADLINE_EXCEEDED


class Unauthenticated(Error):
    code = Code.UNAUTHENTICATED


class PermissionDenied(Error):
    code = Code.PERMISSION_DENIED


class Internal(Error):
    """The server or a model is at fault. Remote clients get an id; the message goes to the log."""

    code = Code.INTERNAL


class ConfigError(Error):
    """A flag, a configuration file or a model's files cannot be used as they are."""

    code = Code.FAILED_PRECONDITION


def code_of(error: BaseException | None) -> Code:
    if error is None:
        return Code.OK
    if isinstance(error, Error):
        return error.code
    return Code.INTERNAL if isinstance(error, Exception) else Code.CANCELLED


def brief(value: object, limit: int = 80) -> str:
    """A caller's value, quoted and cut to a length that suits a message."""
    text = repr(value[: limit + 1]) if isinstance(value, str | bytes) else reprlib.repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def encodable(value: object) -> str:
    """As text that UTF-8 can hold. A file's name may not be Unicode, and so neither a message about it."""
    return str(value).encode(errors="replace").decode()


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not known."""
    by_lower = {each.lower(): each for each in known}
    close = get_close_matches(word[:100].strip().lower(), by_lower, n=1)
    return f"; did you mean {by_lower[close[0]]!r}?" if close else ""
