"""Where to read or write a large JSON body.

simdjson and orjson hold the GIL throughout, so a thread would not free the event loop, and handing over costs
a fifth of the rate. A thread is worth it only for the slower paths, whose loops are in Python.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from tensorgate.protocols.endpoints import LARGE_BYTES

T = TypeVar("T")

MAX_ON_LOOP_BYTES = 4 * 2**20

_on_loop = ContextVar("on_loop", default=False)


class _NeedsThread(Exception):
    pass


async def mostly_native(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` here, but start again on a thread if it calls `going_slow`, or if `size` bytes is huge."""
    if size <= LARGE_BYTES:
        return work(*arguments)
    if size <= MAX_ON_LOOP_BYTES:
        token = _on_loop.set(True)
        try:
            with suppress(_NeedsThread):
                return work(*arguments)
        finally:
            _on_loop.reset(token)
    return await asyncio.to_thread(work, *arguments)


def going_slow(size: int) -> None:
    """Call before making Python objects of `size` bytes."""
    if size > LARGE_BYTES and _on_loop.get():
        raise _NeedsThread
