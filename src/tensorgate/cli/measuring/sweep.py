"""Loads a server at one level after another, and says whether each result is the server's or the client's."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorgate.cli.measuring.load import UNANSWERED, UNSENT, LoadResult, Send, at_rate, with_callers

WARM_UP_SHARE = 0.15
BUSY_CLIENT = 0.85
LATE_SHARE = 0.25
"""Of the median latency. Lateness under a millisecond is never worth a warning."""
KEPT_UP = 0.9


class Level(NamedTuple):
    kind: Literal["concurrency", "rate", "share"]
    """A share is a rate, as a part of the highest that an earlier level reached."""
    value: float

    def __str__(self) -> str:
        if self.kind == "share":
            return f"{self.value:.0%} of the peak"
        return (
            f"{self.value:g} in flight" if self.kind == "concurrency" else f"{figure(self.value)}/s offered"
        )


@dataclass(frozen=True, slots=True)
class Point:
    level: Level
    run: LoadResult

    @property
    def client_bound(self) -> str | None:
        """Why the figures may show the client's limit and not the server's."""
        run = self.run
        if run.client_cpu >= BUSY_CLIENT:
            return f"it used {run.client_cpu:.0%} of its core"
        if run.late_ms > max(1.0, LATE_SHARE * run.latency_ms.get("p50", 0)):
            return f"it sent calls {figure(run.late_ms)} ms late on average"
        return None

    @property
    def fell_behind(self) -> bool:
        """Whether calls came faster than they were answered, so that waits grow with the run's length."""
        if self.level.kind != "rate":
            return False
        return UNSENT in self.run.failures or (
            not self.run.failures and self.run.rate < KEPT_UP * self.level.value
        )


async def sweep(
    send: Send, levels: Sequence[Level], seconds: float, patience_s: float
) -> AsyncIterator[Point]:
    """Stops early if the server has gone, or leaves calls unanswered, which would weigh on the next level."""
    peak = 0.0
    for level in levels:
        if level.kind == "share":
            level = Level("rate", level.value * peak)
        if level.kind == "rate":
            run = await at_rate(send, level.value, seconds, patience_s)
        else:  # the first run opens the connections, and lets the server meet the batch sizes
            run = await with_callers(send, int(level.value), WARM_UP_SHARE * seconds, patience_s)
            if UNANSWERED not in run.failures:
                run = await with_callers(send, int(level.value), seconds, patience_s)
        peak = max(peak, run.rate)
        yield Point(level, run)
        if UNANSWERED in run.failures or not run.answered:
            return


def figure(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
