"""The limits that an operator sets on batches, queues and sequences."""

from msgspec import Struct

HANG_S = 60.0


class Batching(Struct, frozen=True, kw_only=True):
    """Explicit limits. With them the operator vouches that the model's rows are independent."""

    max_size: int = 32
    """Rows in one run."""
    max_wait_s: float = 0.0
    """How long a request may wait for others to join it."""
    allowed_sizes: tuple[int, ...] = ()
    """If given, a run is padded to the next of these numbers of rows."""
    pad_lengths: bool = False
    """Join requests that differ in other dimensions, by padding them to the largest."""
    max_request_size: int | None = None
    """If given, a request with more rows, or one that cannot be batched at all, is refused."""
    ragged: tuple[str, ...] = ()
    """Inputs whose shapes may differ within a run. The runner must take lists."""


class LevelPolicy(Struct, frozen=True, kw_only=True):
    """How requests of one priority wait. 0 sets no limit."""

    requests: int = 0
    timeout_s: float = 0.0
    """For the time in the queue."""
    overridable: bool = False
    """Whether a request's own timeout may shorten that."""
    delays: bool = False
    """Whether one that times out goes behind the others of its priority. If not, it is refused."""


class Priorities(Struct, frozen=True, kw_only=True):
    levels: int = 0
    default: int = 0
    """For a request whose priority is not from 1 to `levels`."""
    policy: LevelPolicy = LevelPolicy()
    policies: dict[int, LevelPolicy] = {}
    """For the levels that differ from `policy`."""

    @property
    def overridable(self) -> bool:
        return any(each.overridable for each in (self.policy, *self.policies.values()))


class QueueLimits(Struct, frozen=True, kw_only=True):
    """How much may wait for one version of one model."""

    requests: int = 4096
    bytes: int = 2**30
    preferred_rows: frozenset[int] = frozenset()
    """A batch that can have one of these sizes has the largest, and waits for no more."""
    priorities: Priorities | None = None


class SequenceLimits(Struct, frozen=True, kw_only=True):
    max_open: int = 500
    idle_s: float | None = 300.0
    """A sequence is dropped after this long without a call. None keeps it."""
