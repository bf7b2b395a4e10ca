"""What a suite declares: cases, who contends in them, and the ratios that they should reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

# One run's figures, by the heading of their column. A suite may add headings of its own.
Sample = dict[str, float | str]

RATE = "per second"
P50 = "p50 ms"
P99 = "p99 ms"
PSS = "PSS MB"
RSS = "RSS MB"
READY = "ready s"

SWEEP_SECONDS = 0.3
FINALISTS = 2


def timing(rate: float, latencies_s: Sequence[float]) -> Sample:
    p50, p99 = np.percentile(latencies_s, [50, 99]) * 1000
    return {RATE: rate, P50: float(p50), P99: float(p99)}


@dataclass(frozen=True)
class Contender:
    """`measure(seconds)` makes one run, and raises if an answer is wrong. `close` ends the suite."""

    name: str
    measure: Callable[[float], Sample]
    close: Callable[[], None] = lambda: None


def fastest(name: str, candidates: Sequence[Contender]) -> Contender:
    """The candidate with the highest rate, found by a sweep before the first run. Its name becomes a note."""

    @cache
    def winner() -> Contender:
        # Short runs are noisy, so the leaders run again for longer.
        ranked = sorted(candidates, key=lambda each: each.measure(SWEEP_SECONDS)[RATE])
        return max(ranked[-FINALISTS:], key=lambda each: each.measure(3 * SWEEP_SECONDS)[RATE])

    def close() -> None:
        for each in candidates:
            each.close()

    return Contender(name, lambda seconds: winner().measure(seconds) | {"note": winner().name}, close)


class Target:
    """The ratio of `subject` to the best of `rivals`. Without a bound it is shown but not judged."""

    def __init__(
        self,
        *rivals: str,
        at_least: float | None = None,
        at_most: float | None = None,
        metric: str = RATE,
        subject: str = "tensorgate",
    ) -> None:
        self.rivals = rivals
        self.at_least = at_least
        self.at_most = at_most
        self.metric = metric
        self.subject = subject


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
