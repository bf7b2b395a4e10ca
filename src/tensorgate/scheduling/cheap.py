"""Which calls are short enough to run on the event loop, where they save two thread hops."""

from collections.abc import Hashable

CHEAP_S = 200e-6
STRIKES = 3
"""Overruns in a row that send a shape back to the threads. One alone is usually the system's doing."""
MAX_SHAPES = 1024


class CheapShapes(dict[Hashable, int]):
    """The input shapes whose runs were measured as cheap, each with its count of overruns."""

    def observe(self, shapes: Hashable, seconds: float) -> None:
        if seconds <= CHEAP_S:
            if len(self) >= MAX_SHAPES and shapes not in self:
                self.clear()
            self[shapes] = 0
        elif (overruns := self.get(shapes)) is not None:
            if overruns + 1 < STRIKES:
                self[shapes] = overruns + 1
            else:
                self.pop(shapes, None)
