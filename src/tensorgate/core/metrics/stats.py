"""The measurements themselves. They are plain counters, since every request pays for them."""

import copy
import pickle
import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import accumulate, groupby
from operator import add, itemgetter
from typing import Any, TypeVar
from weakref import WeakSet

from tensorgate.core.servable import Call, Via
from tensorgate.errors import Code

K = TypeVar("K")

MICROSECOND_BOUNDS = tuple(int(10 * 1.8**step) for step in range(33))
"""The buckets that dashboards made for OVMS and TensorFlow Serving expect."""
SECOND_BOUNDS = tuple(bound / 1e6 for bound in MICROSECOND_BOUNDS)
FINE_BOUNDS = tuple(1e-6 * 1.04**step for step in range(650))
"""From a microsecond to over a day. The middle of a bucket is within 2% of every time in it."""
ROW_BOUNDS = tuple(2**step for step in range(11))
OPEN_RUNS = ("current_graphs", None)
"""The one key of `Stats.counts` that is a level, and so must not outlive its process."""
CACHE_HITS, CACHE_MISSES = ("cache_hits", None), ("cache_misses", None)
"""In `Stats.histograms`, the time that each took in the response cache."""
ANSWERED_ROWS = ("answered_rows", None)
"""In `Stats.counts`, for a servable whose Triton config says what a row is."""
QUEUED_ELSEWHERE = "queued"
"""In `Stats.gauges`, the requests that wait in another process."""
_BULK = 128
_LEVELS = ("in_flight", "queued", "slots", "busy_slots", "streams")
_HIGHEST = ("last_inference", "load_s", "available")
_LOCAL = ("lock", "_uncounted", "queues")
_IDENTITY = ("name", "version", "kind", "location")


class Histogram:
    """Counts of values by bucket, with one more bucket for those over the last bound. `+` makes a new one."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = SECOND_BOUNDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def extend(self, values: Sequence[float]) -> None:
        for bucket, count in _by_bucket(sorted(values), self.bounds):
            self.counts[bucket] += count
        self.sum += sum(values)

    def copy(self) -> "Histogram":
        result = Histogram(self.bounds)
        result.counts, result.sum = self.counts.copy(), self.sum
        return result

    def __add__(self, other: "Histogram") -> "Histogram":
        result = Histogram(self.bounds)
        result.counts, result.sum = list(map(add, self.counts, other.counts)), self.sum + other.sum
        return result

    @property
    def count(self) -> int:
        return sum(self.counts)

    def cumulative(self) -> list[int]:
        """The count at or under each bound, and then the whole count."""
        return list(accumulate(self.counts))


class Stats:
    """The measurements of one version of one servable. Hold `lock` to write them, and read a `snapshot`."""

    def __init__(self, name: str, version: int, kind: str) -> None:
        self.name = name
        self.version = version
        self.kind = kind
        """The name of its spec's class."""
        self.lock = threading.Lock()
        self._uncounted: deque[tuple[Via, Code, float, tuple[float, float, float] | None, float]] = deque()
        self.outcomes: defaultdict[tuple[Via, Code], int] = defaultdict(int)
        self.total: defaultdict[Via, Histogram] = defaultdict(Histogram)
        """Successful inference calls, from lease to reply."""
        self.fine_total: defaultdict[int, int] = defaultdict(int)
        """The same calls, counted by their bucket of `FINE_BOUNDS`, for percentiles."""
        self.failed_s = 0.0
        self.queue = Histogram()
        self.inference: defaultdict[Via, Histogram] = defaultdict(Histogram)
        self.batch_rows = Histogram(ROW_BOUNDS)
        """One entry for each run of the model."""
        self.last_inference = 0.0
        self.location: str | None = None
        self.loads = self.failed_loads = 0
        self.load_s = 0.0
        self.available = False
        self.in_flight = 0
        self.queues: WeakSet[Sized] = WeakSet()
        """Those of its copies in this process."""
        self.queued = 0
        """In a snapshot, the requests in them."""
        self.slots = 0
        self.busy_slots = 0
        self.streams = 0
        """The runtime's parallel execution streams."""
        self.counts: defaultdict[tuple[str, Via | None], int] = defaultdict(int)
        """By name, what only some kinds of servable count, such as a graph's responses."""
        self.histograms: defaultdict[tuple[str, Via | None], Histogram] = defaultdict(Histogram)
        """Likewise."""
        self.gauges: dict[str, float] = {}
        """Likewise, for levels such as a cache's use. Replaced whole."""

    def snapshot(self) -> "Stats":
        """A consistent copy, to read at leisure."""
        with self.lock:
            self._count()
            result = copy.copy(self)
            result.outcomes, result.counts = self.outcomes.copy(), self.counts.copy()
            result.total, result.inference = _copied(self.total), _copied(self.inference)
            result.histograms, result.fine_total = _copied(self.histograms), self.fine_total.copy()
            result.queue, result.batch_rows = self.queue.copy(), self.batch_rows.copy()
            result.queued = sum(map(len, self.queues))
        return result

    def add_queue(self, queue: Sized) -> None:
        with self.lock:
            self.queues.add(queue)

    def waiting(self) -> int:
        """This and the next two are for a snapshot."""
        return self.queued + round(self.gauges.get(QUEUED_ELSEWHERE, 0))

    def inferences(self) -> int:
        rows = self.counts.get(ANSWERED_ROWS)
        return (round(self.batch_rows.sum) or self.executions()) if rows is None else rows

    def executions(self) -> int:
        """A servable that is made of others runs once for each call."""
        return self.batch_rows.count or merged(self.total.values()).count

    def record(self, call: Call, code: Code) -> None:
        """Calls are noted as they end and counted in bulk, which is cheaper."""
        self._uncounted.append((call.via, code, call.began, call.ran, time.monotonic()))
        if len(self._uncounted) >= _BULK:
            with self.lock:
                self._count()

    def pack(self) -> bytes:
        """A snapshot, for another process to `unpack`."""
        return pickle.dumps({key: value for key, value in vars(self).items() if key not in _LOCAL})

    @staticmethod
    def unpack(packed: bytes) -> "Stats":
        vars(stats := Stats("", 0, "")).update(pickle.loads(packed))
        return stats

    def merge(self, other: "Stats") -> None:
        """Add to a snapshot what another process has measured of the same version."""
        mine = vars(self)
        for key in mine.keys() - {*_LOCAL, *_IDENTITY}:
            mine[key] = (max if key in _HIGHEST else _sum)(mine[key], getattr(other, key))

    def clear_levels(self) -> None:
        """Leave a snapshot with only what still counts once its process has died."""
        vars(self).update(dict.fromkeys(_LEVELS, 0), available=False, gauges={})
        self.counts.pop(OPEN_RUNS, None)

    def _count(self) -> None:
        calls = [self._uncounted.popleft() for _ in range(len(self._uncounted))]
        for (via, code), alike in groupby(calls, itemgetter(0, 1)):
            group = list(alike)
            self.outcomes[via, code] += len(group)
            if not via.infers:
                continue
            seconds = sorted([ended - began for _, _, began, _, ended in group])
            if code:
                self.failed_s += sum(seconds)
                continue
            self.last_inference = group[-1][-1]
            self.total[via].extend(seconds)
            for bucket, count in _by_bucket(seconds, FINE_BOUNDS):
                self.fine_total[bucket] += count
            if runs := [ran for _, _, _, ran, _ in group if ran]:
                self.queue.extend([started - arrived for arrived, started, _ in runs])
                self.inference[via].extend([finished - started for _, started, finished in runs])


def merged(histograms: Iterable[Histogram]) -> Histogram:
    return sum(histograms, Histogram())


def _by_bucket(ordered: Sequence[float], bounds: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Each bucket that has any of these values, and how many. It takes a step for a bucket, not a value."""
    start = 0
    while start < len(ordered):
        bucket = bisect_left(bounds, ordered[start])
        end = bisect_right(ordered, bounds[bucket], start + 1) if bucket < len(bounds) else len(ordered)
        yield bucket, end - start
        start = end


def _sum(mine: Any, theirs: Any) -> Any:
    """Of two numbers, histograms, or tables of those. It may change `mine`."""
    if not isinstance(mine, dict):
        return mine + theirs
    mine.update({key: mine[key] + each if key in mine else each for key, each in theirs.items()})
    return mine


def _copied(histograms: defaultdict[K, Histogram]) -> defaultdict[K, Histogram]:
    return defaultdict(Histogram, {key: histogram.copy() for key, histogram in histograms.items()})
