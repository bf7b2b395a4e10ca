"""What the parent makes once, and keeps for as long as any worker holds it."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tensorgate.scaling.workers.threads import on_own_thread

log = logging.getLogger(__name__)

Make = Callable[[ExitStack], Any]
"""Blocks, and puts on the stack whatever undoes it."""


@dataclass(slots=True, eq=False)
class Holding:
    key: object
    made: asyncio.Future[tuple[Any, ExitStack]]
    holds: int = 0


@dataclass(slots=True)
class Holder:
    """The holds of one worker, by number."""

    everyones: list[Holding]
    """Shared by all holders. A list, since keys are compared and not hashed: specs hold dictionaries."""
    _held: dict[int, Holding] = field(default_factory=dict)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    async def hold(self, key: object, make: Make) -> int:
        holding = next((each for each in self.everyones if each.key == key and not _failed(each)), None)
        if holding is None:
            self.everyones.append(holding := Holding(key, asyncio.ensure_future(on_own_thread(_make, make))))
        holding.holds += 1
        self._held[number := next(self._numbers)] = holding
        try:
            # A worker that dies meanwhile keeps its hold, so that its successor finds the work done.
            await asyncio.shield(holding.made)
        except Exception:
            await self.release(number)
            raise
        return number

    def __getitem__(self, number: int) -> Any:
        return self._held[number].made.result()[0]

    async def release(self, number: int) -> None:
        holding = self._held.pop(number)
        holding.holds -= 1
        if not holding.holds:
            self.everyones.remove(holding)
            await asyncio.shield(_undo(holding))

    async def release_all(self) -> None:
        """The latest first, since a model may still read the download that it was loaded from."""
        while self._held:
            await self.release(next(reversed(self._held)))


def _make(make: Make) -> tuple[Any, ExitStack]:
    with ExitStack() as resources:
        return make(resources), resources.pop_all()


def _failed(holding: Holding) -> bool:
    return holding.made.done() and holding.made.exception() is not None


async def _undo(holding: Holding) -> None:
    await asyncio.wait([holding.made])
    try:
        if not _failed(holding):
            await on_own_thread(holding.made.result()[1].close)
    except Exception:
        log.exception("a model that the workers shared did not close cleanly")
