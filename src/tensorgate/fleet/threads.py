"""Blocking work that another process waits for."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from tensorgate.server.lifecycle import in_background

T = TypeVar("T")


def on_own_thread(work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
    """Never a pool's: all of its threads may be waiting, by way of another process, for this very work."""
    return asyncio.wrap_future(in_background(partial(work, *arguments), "tensorgate-fleet"))
