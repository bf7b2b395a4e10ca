"""Thread pools for hosted servables, which keep track of their runs so that a hang can be noticed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import ClassVar

from tensorgate.core.scheduling.threads import Abandonable, ThreadPool, Work


class WatchedPool(ThreadPool):
    """A pool whose host can tell that a piece of its work has hung."""

    running: ClassVar[dict[object, float]] = {}
    """When each piece of work in progress began, in any pool of this class. A graph makes one of its own."""

    def submit(self, work: Work) -> None:
        def watched() -> bool:
            self.running[run := object()] = monotonic()
            try:
                return work()
            finally:
                del self.running[run]

        super().submit(watched)


@dataclass(slots=True, eq=False)
class _HostedRun:
    calls: list[Abandonable]
    on_stuck: Callable[[int, str], None] | None
    abandoned_at: float | None = None


class HostedPool(WatchedPool):
    """Knows whom the runs of hosted servables are for, in any pool of this class."""

    runs: ClassVar[set[_HostedRun]] = set()
    longest_s = 0.0

    @contextmanager
    def working_for(
        self, calls: Iterable[Abandonable], on_stuck: Callable[[int, str], None] | None = None
    ) -> Iterator[None]:
        began = monotonic()
        self.runs.add(run := _HostedRun(list(calls), on_stuck))
        try:
            yield
        finally:
            self.runs.remove(run)
            HostedPool.longest_s = max(self.longest_s, monotonic() - began)

    def find_stuck(self, grace_s: float) -> bool:
        """Those that wait for the slots of such runs are failed, so that they can go to the next process."""
        now, stuck = monotonic(), Counter[Callable[[int, str], None] | None]()
        for run in self.runs.copy():
            if run.calls and all(call.abandoned for call in run.calls):
                run.abandoned_at = run.abandoned_at or now
                if now - run.abandoned_at > max(grace_s, 2 * self.longest_s):
                    stuck[run.on_stuck] += 1
        for on_stuck, count in stuck.items():
            if on_stuck:
                on_stuck(count, "a run that nobody waits for does not stop")
        return bool(stuck)
