"""What lives in a supervised child, and what it and its supervisor tell each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorgate.isolation.link import Link


class Resident:
    """Subclasses add coroutines and async generators, which the parent calls by name through a `Link`.

    Those run on the child's event loop, as do `busy_s` and `report`, so blocking work belongs on threads.
    """

    def busy_s(self) -> float:
        """How long the oldest piece of work on a thread has been running."""
        return 0.0

    def report(self) -> Any:
        """Goes to the parent once the resident is built, and then with every pulse."""

    def close(self) -> None:
        """Called off the event loop, before an orderly exit."""


class Order(NamedTuple):
    """The parent's first note. Its next, whatever it holds, means stop."""

    build: Callable[[Link], Resident]
    pulse_s: float
    log_levels: dict[str, int]


class Pulse(NamedTuple):
    busy_s: float
    report: Any


class Failed(NamedTuple):
    """The resident could not be built."""

    error: BaseException
