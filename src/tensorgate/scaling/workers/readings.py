"""`Stats` on their way between processes, and their sum."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple, Self

from tensorgate.core.metrics.stats import OPEN_RUNS, Histogram, Stats

_LEVELS = ("in_flight", "slots", "busy_slots", "streams")
_TOTALS = ("failed_s", "loads", "failed_loads")
_HIGHEST = ("last_inference", "load_s", "available")
_HISTOGRAMS = ("queue", "batch_rows")
_COUNT_TABLES = ("outcomes", "counts", "gauges")
_HISTOGRAM_TABLES = ("total", "inference", "histograms")
FIELDS = (
    *("name", "version", "kind", "location"),
    *(*_LEVELS, *_TOTALS, *_HIGHEST, *_HISTOGRAMS, *_COUNT_TABLES, *_HISTOGRAM_TABLES),
)


class Reading(NamedTuple):
    """A snapshot, packed, so that the parent passes it on without the cost of reading it."""

    name: str
    version: int
    available: bool
    packed: bytes

    @classmethod
    def of(cls, snapshot: Stats) -> Self:
        packed = pickle.dumps([getattr(snapshot, field) for field in FIELDS])
        return cls(snapshot.name, snapshot.version, snapshot.available, packed)

    def stats(self) -> Stats:
        stats = Stats(self.name, self.version, "")
        vars(stats).update(zip(FIELDS, pickle.loads(self.packed), strict=True))
        return stats


def summed(readings: Sequence[Reading]) -> Stats:
    """Of one version. The last reading names its kind."""
    *others, total = (reading.stats() for reading in readings)
    for part in others:
        total.location = total.location or part.location
        for field in _LEVELS + _TOTALS:
            setattr(total, field, getattr(total, field) + getattr(part, field))
        for field in _HIGHEST:
            setattr(total, field, max(getattr(total, field), getattr(part, field)))
        for field in _HISTOGRAMS:
            getattr(total, field).merge(getattr(part, field))
        for field in _COUNT_TABLES:
            counts = getattr(total, field)
            for key, count in getattr(part, field).items():
                counts[key] = counts.get(key, 0) + count
        for field in _HISTOGRAM_TABLES:
            for key, histogram in getattr(part, field).items():
                getattr(total, field).setdefault(key, Histogram(histogram.bounds)).merge(histogram)
    return total


def remains(readings: Sequence[Reading]) -> Reading:
    """What still counts of dead workers' readings: their totals, but not their levels."""
    stats = summed(readings)
    vars(stats).update(dict.fromkeys(_LEVELS, 0), available=False, gauges={})
    stats.counts.pop(OPEN_RUNS, None)
    return Reading.of(stats)
