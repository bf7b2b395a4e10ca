"""What a server of several workers is asked to be."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorgate.config.server import ServerSettings
from tensorgate.core.scheduling.threads import core_budget
from tensorgate.engine import ServerCore
from tensorgate.server.lifecycle import Bound


@dataclass(frozen=True, slots=True)
class Plan:
    """It crosses to each worker, so all of it must be picklable."""

    workers: int
    settings: ServerSettings
    on_ready: Callable[[ServerCore, Bound], None]
    """Runs once, in one worker, when all are ready. An error from it stops the start."""
    hang_s: float
    """A worker that has been ready is replaced when it is silent this long."""
    options: Mapping[str, Any]
    """The keywords of an `ServerCore` that would do all the work alone."""

    @property
    def threads(self) -> int | None:
        return self.options.get("threads")

    @property
    def poll_s(self) -> float:
        return float(self.options["poll_seconds"])

    def options_of(self, seat: int) -> dict[str, Any]:
        """The same keywords, with one worker's share of each budget. Seats are numbered from 1."""
        options = {
            **self.options,
            "threads": max(1, share(self.threads or core_budget(), self.workers, seat)),
        }
        if memory := options.get("memory_budget"):
            options["memory_budget"] = max(1, memory // self.workers)
        return options


def share(total: int, among: int, seat: int) -> int:
    """The first seats take the remainder."""
    return total // among + (seat <= total % among)
