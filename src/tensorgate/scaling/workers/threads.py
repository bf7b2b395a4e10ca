"""Blocking work that another process waits for."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from tensorgate.server.lifecycle import in_background

T = TypeVar("T")
_NAME = "tensorgate-fleet"


def on_own_thread(work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
    """Never a pool's: all of its threads may be waiting, by way of another process, for this very work."""
    return asyncio.wrap_future(in_background(partial(work, *arguments), _NAME))


def all_have_ended(wait_s: float) -> bool:
    give_up = monotonic() + wait_s
    threads = [thread for thread in threading.enumerate() if thread.name == _NAME]
    for thread in threads:
        thread.join(max(0, give_up - monotonic()))
    return not any(thread.is_alive() for thread in threads)
