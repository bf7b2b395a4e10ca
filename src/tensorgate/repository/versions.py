"""The record of each servable's versions: which are serving, and what became of the others."""

import math
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.errors import Error, NotFound, Unavailable, brief
from tensorgate.repository.gate import Gate, HeldBack

if TYPE_CHECKING:
    from tensorgate.repository.rollouts.rollout import Rollout

REMEMBERED_VERSIONS = 100
"""For each name, how many versions that no longer serve keep their status and their metrics."""


class State(IntEnum):
    """Numbered as TensorFlow Serving and OVMS number them."""

    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


class Status(NamedTuple):
    version: int
    state: State
    error: Error | None = None
    """Why the latest attempt to load it failed. It stays LOADING, or AVAILABLE if an earlier copy serves."""


class Recipe(NamedTuple):
    """All that a loaded version was made from. When any of it changes, the version is loaded anew."""

    spec: Spec
    location: str | None
    files: Hashable
    uses: Hashable


@dataclass(slots=True, eq=False)
class Loaded:
    servable: Servable
    stats: Stats
    recipe: Recipe
    serial: int
    resources: ExitStack
    """Closes the servable and releases its files."""
    leases: int = 0
    """Guarded by the lock of `stats`, like `retired`."""
    retired: bool = False
    rollout: "Rollout | None" = None
    """Set on the default version, if its calls are sampled or shared with a trial."""
    attend_at: float = math.inf
    """Calls that begin after this time go by way of `rollout`. The others pay only for that test."""


@dataclass(frozen=True, slots=True)
class Failure:
    recipe: Recipe
    error: Error
    attempts: int
    retry_at: float


class StillLoading(Unavailable):
    def __init__(self, message: str, progress: Future[None]) -> None:
        super().__init__(message)
        self.progress = progress
        """Completes when asking again is worthwhile."""


@dataclass(slots=True)
class Entry:
    """One name. One thread at a time writes here, replacing each collection whole."""

    spec: Spec
    serving: dict[int, Loaded] = field(default_factory=dict)
    latest: Loaded | None = None
    """The default version: the highest, unless that one is on trial or barred."""
    loading: frozenset[int] = frozenset()
    failures: dict[int, Failure] = field(default_factory=dict)
    stats: dict[int, Stats] = field(default_factory=dict)
    """For every version that has been tried, oldest first."""
    problem: Error | None = None
    """What is wrong with its settings or its location."""
    scanned: bool = False
    gate: Gate = field(default_factory=Gate)

    @property
    def labels(self) -> dict[str, int]:
        return {**self.spec.labels, **self.gate.labels}

    @property
    def settled(self) -> bool:
        """Whether only a change to its spec or its files can give the reconciler work."""
        if self.problem or self.loading or self.gate.stale or not self.serving:
            return False
        return all(failure.retry_at == math.inf for failure in self.failures.values())

    def serve(self, serving: dict[int, Loaded]) -> None:
        default = self.gate.arrange(serving)
        self.serving = serving
        self.latest = None if default is None else serving[default]

    def stats_for(self, version: int) -> Stats:
        kind = type(self.spec).__name__
        if version not in self.stats or self.stats[version].kind != kind:
            forgotten = set([old for old in self.stats if old not in self.serving][:-REMEMBERED_VERSIONS])
            kept = {old: stats for old, stats in self.stats.items() if old not in forgotten}
            self.stats = kept | {version: Stats(self.spec.name, version, kind)}
        return self.stats[version]

    def select(self, version: int | str | None) -> Loaded | None:
        """The serving version with this number or label. None means the default; so does an absent 0."""
        if version is None:
            return self.latest
        if isinstance(version, str):
            return self.serving.get(self.labels.get(version, -1))
        if self.spec.location is None:  # it has one version, and answers to any number
            return self.latest
        return self.serving.get(version) or (None if version else self.latest)

    def why_not(self, version: int | str | None, progress: Future[None]) -> Error:
        """Why `select` found nothing."""
        name = repr(self.spec.name)
        if isinstance(version, str):
            version = self.labels.get(version, -1)
        if not self.scanned or (version in self.loading if version else self.loading):
            return StillLoading(f"model {name} is still loading", progress)
        if (failure := self.failures.get(version or -1)) and isinstance(failure.error, HeldBack):
            return Unavailable(
                f"model {name} does not serve version {version}; the repository index says why"
            )
        if version in self.failures or (self.spec.location is None and self.failures):
            return Unavailable(f"model {name} failed to load; the repository index gives the reason")
        if version and self.serving:
            return NotFound(f"model {name} has no version {brief(version)}; it serves {sorted(self.serving)}")
        hint = "; the repository index gives the reason" if self.failures or self.problem else ""
        return NotFound(f"model {name} has no available version{hint}")

    def statuses(self, unloading: set[int]) -> list[Status]:
        serving, failures, loading = self.serving, self.failures, self.loading
        result = []
        for version in sorted({*self.stats, *serving, *failures, *loading}):
            failure = failures.get(version)
            if version in serving:
                state = State.AVAILABLE
            elif failure or version in loading:
                state = State.LOADING
            else:
                state = State.UNLOADING if version in unloading else State.END
            result.append(Status(version, state, failure.error if failure else None))
        return result
