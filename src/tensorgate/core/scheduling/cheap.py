"""Which calls are short enough to run on the event loop, where they save two thread hops."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic

from tensorgate.core.tensors import Tensors

CHEAP_S = 200e-6
STRIKES = 3
"""Overruns in a row that send a shape back to the threads. One alone is usually the system's doing."""
REST_S = 1.0
"""Then it is tried on the loop again: a worker under load waits for the GIL, and never proves it cheap."""
MAX_SHAPES = 1024

_SHAPE = attrgetter("shape")


@dataclass(slots=True)
class Cost:
    seconds: float
    overruns: int = 0


class CheapShapes(dict[Hashable, Cost]):
    """The input shapes whose calls were measured as cheap."""

    def __init__(self) -> None:
        self.resting: dict[Hashable, float] = {}
        """Those that overran, and when."""

    def recall(self, now: float) -> None:
        for shapes, since in list(self.resting.items()):
            if now - since >= REST_S and self.resting.pop(shapes, 0.0):
                self.setdefault(shapes, Cost(CHEAP_S, STRIKES - 1))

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
                if seconds <= 10 * CHEAP_S and len(self.resting) < MAX_SHAPES:  # else a try costs too much
                    self.resting[shapes] = monotonic()


def shapes_of(inputs: Tensors) -> Hashable:
    return (*inputs, *map(_SHAPE, inputs.values()))
