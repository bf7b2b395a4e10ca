"""Whose fault a runtime's exception is."""

import re

from tensorgate.core.servable import Call
from tensorgate.errors import Aborted, Error, Internal, InvalidArgument, OutOfMemory

_ABOUT_THE_INPUTS = re.compile(
    r"broadcast|shape|dimension|\bdims?\b|\brank\b|\baxis\b|out of (?:data )?(?:bounds|range)|mismatch"
    r"|by zero|size is zero|\bsto[dfilu]+\b",
    re.IGNORECASE,
)
_ABOUT_MEMORY = re.compile(
    r"bad.alloc|failed to allocate|out of memory|\bOOM\b|can not clone \w+MemoryDesc", re.IGNORECASE
)
_SOURCE_LOCATION = re.compile(r"(?:Exception from |Check '.*?' failed at )?\S+\.(?:cc|cpp|h|hpp):\d+:?")


def one_line(error: BaseException) -> str:
    """A native library's message, without its source locations."""
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split())[:1000]


def raise_if_abandoned(call: Call) -> None:
    """A run that was asked to stop has failed through no fault of the model's."""
    if call.abandoned:
        raise Aborted("nobody waits for this call any more") from None


def out_of_memory(detail: str = "send smaller ones") -> Error:
    return OutOfMemory(f"the model needs more memory for these inputs than there is: {detail}")


def run_failure(error: Exception) -> Error:
    """Inputs can fit a signature and still not fit each other, or a table inside the model.

    The libraries have no error type for that, so their words are all there is to go by.
    """
    message = one_line(error)
    if isinstance(error, MemoryError) or _ABOUT_MEMORY.search(message):
        return out_of_memory(message)
    if _ABOUT_THE_INPUTS.search(message):
        return InvalidArgument(f"the model cannot run on these inputs: {message}")
    return Internal(f"the model failed: {message}")
