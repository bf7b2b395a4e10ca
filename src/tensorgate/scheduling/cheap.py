"""Calls that are short enough to run on the event loop, where they save two thread hops."""

import types
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

from tensorgate.scheduling.queue import Job, Outcome

CHEAP_S = 200e-6
LOOP_SLICE_S = 0.001
"""How long one model may hold an event loop before the loop gets a turn."""
STRIKES = 3
"""Overruns in a row that send a shape back to the threads. One alone is usually the system's doing."""
MAX_SHAPES = 1024


@dataclass(slots=True)
class Cost:
    seconds: float
    overruns: int = 0


class CheapShapes(dict[Hashable, Cost]):
    """The input shapes whose calls were measured as cheap."""

    def observe(self, shapes: Hashable, seconds: float) -> None:
        cost = self.get(shapes)
        if cost is None:
            if seconds <= CHEAP_S:
                if len(self) >= MAX_SHAPES:
                    self.clear()
                self[shapes] = Cost(seconds)
        elif seconds <= CHEAP_S:
            cost.seconds, cost.overruns = seconds, 0
        else:
            cost.overruns += 1
            if cost.overruns >= STRIKES:
                self.pop(shapes, None)


@types.coroutine
def next_turn() -> Generator[None]:
    """`asyncio.sleep(0)`, at a third of the cost."""
    yield


@dataclass(slots=True)
class Turn:
    """Alike calls that reached a model in one turn of an event loop. The first to wake runs them all.

    Even where they cannot be merged, running them back to back keeps the runtime's code in the CPU's cache.
    """

    room: int
    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] | None = None
