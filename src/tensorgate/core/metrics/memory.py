"""The metrics of a memory budget."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorgate.core.metrics.stats import Stats

if TYPE_CHECKING:
    from prometheus_client import Metric

LOADS, EVICTIONS, REFUSALS = "memory_loads", "memory_evictions", "memory_refusals"
_COUNTERS = {
    LOADS: "Times the version was brought into memory.",
    EVICTIONS: "Times it was evicted to keep to the memory budget.",
    REFUSALS: "Loads refused for want of room.",
}


class Levels(NamedTuple):
    budget_bytes: int
    used_bytes: int
    resident_models: int


_GAUGES = ("The memory budget.", "Memory held by the server and its children.", "Versions now in memory.")


def families(all_stats: Sequence[Stats]) -> "Iterator[Metric]":
    from prometheus_client.core import CounterMetricFamily

    counted = [stats for stats in all_stats if any((name, None) in stats.counts for name in _COUNTERS)]
    for name, meaning in _COUNTERS.items() if counted else ():
        counter = CounterMetricFamily(f"tensorgate_{name}", meaning, labels=("model", "version"))
        for stats in counted:
            counter.add_metric((stats.name, str(stats.version)), stats.counts[name, None])
        yield counter


def level_families(levels: Levels) -> "Iterator[Metric]":
    from prometheus_client.core import GaugeMetricFamily

    for name, meaning, value in zip(Levels._fields, _GAUGES, levels, strict=True):
        yield GaugeMetricFamily(f"tensorgate_memory_{name}", meaning, value)
