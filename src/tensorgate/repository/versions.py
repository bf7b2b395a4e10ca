"""The plain data that passes between the side that decides what serves and the processes that obey it."""

import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from tensorgate.config.rollouts import Replay
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.errors import ConfigError, Error, Unavailable

Cause = Literal["errors", "nan", "signature", "drift", "latency", "unchecked", "trial", "watch", "operator"]


class Recipe(NamedTuple):
    """All that a version is loaded from. When any of it changes, the version is loaded anew."""

    spec: Spec
    location: str | None
    files: Mapping[str, Hashable]
    """The stamp of each place that it is read from."""
    uses: tuple[int, ...]
    """The serials of the copies that it calls."""


class Identity(NamedTuple):
    """What a version's files are, in a form that outlasts a restart."""

    content: str
    """A digest, which is the same for any copy of them."""
    folder: str
    """Differs once their folder has been removed and made anew. Empty in a bucket, which has none."""


class Copy(NamedTuple):
    """One load of one version. Its serial number is the same in every process."""

    serial: int
    version: int
    recipe: Recipe
    path: Path | None
    """Its files on the local disk."""
    lazy: bool
    """Whether a memory budget may put the load off until the first call."""

    @property
    def name(self) -> str:
        return self.recipe.spec.name

    @property
    def stateful(self) -> bool:
        return isinstance(spec := self.recipe.spec, ModelSpec) and spec.sequence_limits is not None


class HeldBack(ConfigError):
    """A version may not serve, although it might load."""


class Unfinished(Unavailable):
    """A version's files are still being written."""


class LoadFailure(NamedTuple):
    """Why a version does not serve from its present files."""

    error: Error
    retry_at: float = math.inf


class Trial(NamedTuple):
    """A version that serves beside the default one, and the calls that it is given."""

    serials: tuple[int, int]
    """Of its copy and the default's. When either changes, a new trial begins."""
    version: int
    percent: float
    shadow: bool


@dataclass(frozen=True)
class Routing:
    """All that a process needs to answer calls to one name, and questions about it."""

    spec: Spec
    copies: Mapping[int, int] = field(default_factory=dict)
    """The serial of each version that serves."""
    default: int | None = None
    """The version for calls that name none."""
    trial: Trial | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    loading: frozenset[int] = frozenset()
    failures: Mapping[int, LoadFailure] = field(default_factory=dict)
    passed_over: Mapping[int, HeldBack] = field(default_factory=dict)
    """Held versions that would not serve anyway, as when a higher one does. They are nobody's problem."""
    problem: Error | None = None
    """What is wrong with its settings or its location."""
    scanned: bool = False
    """Whether its location has been looked at yet."""
    standby: int | None = None
    """The serial of the copy that the default replaced, for as long as the default is watched."""
    draining: tuple[int, ...] = ()
    """The serials of replaced copies that may still have open sequences, newest first."""

    @property
    def awaited(self) -> bool:
        """Whether a version would serve if only its writer finished, or the operator promoted it."""
        return any(isinstance(each.error, HeldBack | Unfinished) for each in self.failures.values())

    def problems(self) -> list[Error]:
        about = f"model {self.spec.name!r}"
        texts = [f"{about}: {self.problem}"] if self.problem else []
        texts += [f"{about} version {version}: {each.error}" for version, each in self.failures.items()]
        return list(map(ConfigError, texts))


class Finding(NamedTuple):
    """A reason to hold a version back."""

    cause: Cause
    text: str
    """Says nothing of the request's values, since any client may read it."""
    error: Exception | None = None

    def in_full(self) -> str:
        """For the log."""
        return f"{self.text}: {str(self.error)!r}" if self.error else self.text


class LoadReport(NamedTuple):
    """What loading and checking a copy has shown."""

    finding: Finding | None = None
    splits: bool = False
    """Whether any call could go either to it or to the version that it was checked against."""
    replays: frozenset[Replay] = frozenset()
    """The values of the `replay` setting under which a request may be run on both."""
    notes: Mapping[str, str] | None = None
    """The servable's, or None if its load was put off."""


class Tally(NamedTuple):
    """The calls of one trial. Those that were the client's own mistake are in none of these."""

    answered: int = 0
    failed: int = 0
    """Known to be the new version's fault, since the old one did better with the same request."""
    doubtful: int = 0
    """Faults and missed deadlines that the old version might have had too."""
    baseline_answered: int = 0
    baseline_doubtful: int = 0

    @property
    def calls(self) -> int:
        return self.answered + self.failed + self.doubtful

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class TrialReport(NamedTuple):
    """What has happened in a trial, or a watch, since its last report."""

    name: str
    serials: tuple[int, int]
    tally: Tally
    stuck: bool
    """Whether the version on trial has an outage. A call that is stuck is in no count."""


class Replicas(Protocol):
    """The processes that answer requests, as the deciding side sees them: this one, or all the workers.

    Any thread may call any method. A call about one copy never waits for a call about another.
    """

    def load(self, copy: Copy, check: bool) -> LoadReport:
        """Load a copy, which gets no calls yet. With `check`, compare it with the one it would replace."""

    def publish(self, routings: Mapping[str, Routing | None]) -> None:
        """Route these names' calls anew, or with None forget a name. It does not block."""

    def flush(self) -> None:
        """Return once all that has been published is in force."""

    def unload(self, copy: Copy, then: Callable[[], object]) -> Future[None]:
        """Close a copy once its calls have ended, and call `then`. The future runs while that is done."""

    def has_sequences(self, copy: Copy) -> bool:
        """Whether a stateful copy has any that are open."""

    def stats_for(self, name: str, version: int) -> Stats:
        """Where to count what happens once in the server, however many processes it has."""

    def observe(self) -> Mapping[str, int]:
        """Have every trial report now, and return the number of samples that each name has."""
