"""Running nodes and shards side by side, without flooding a model's queue."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensorgate.errors import Overloaded

ROOM = 2048
"""The shards that all requests to a pipeline may have waiting at once: half of a model's default queue."""
SHARE = 8
"""A wave takes at most one part in so many of the free room, so that requests even out."""


async def together(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure cancels the rest, and is raised as it is once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


class Waves:
    """Sends shards out in waves. A wave is queued in one turn of the loop, and so shares batches."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # requests may come from several event loops
        self._free = ROOM

    async def run(
        self, count: int, run_shard: Callable[[int], Awaitable[None]], cheap: Callable[[], bool]
    ) -> None:
        """While `cheap` says that a shard finishes without waiting, they run in turn and cost no task."""
        pending = deque(range(count))
        width = count
        refused: list[int] = []

        async def attempt(index: int) -> None:
            try:
                await run_shard(index)
            except Overloaded:
                refused.append(index)

        while pending:
            with self._reserved(1 if cheap() else min(width, len(pending))) as size:
                if size == 1:
                    await run_shard(pending.popleft())  # if even one is refused, so is the request
                    width = min(2 * width, count)
                    continue
                await together(attempt(pending.popleft()) for _ in range(size))
            # The queue may be shorter than the default, or busy with other callers.
            width = max(1, size - len(refused)) if refused else width + 1
            pending.extendleft(refused)
            refused.clear()

    @contextmanager
    def _reserved(self, wanted: int) -> Iterator[int]:
        with self._lock:
            size = max(1, min(wanted, self._free // SHARE))
            self._free -= size
        try:
            yield size
        finally:
            with self._lock:
                self._free += size
