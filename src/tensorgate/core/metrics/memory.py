"""The metrics of a memory budget."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from prometheus_client import Metric

LOADS, EVICTIONS, REFUSALS = "memory_loads", "memory_evictions", "memory_refusals"
COUNTERS = {
    LOADS: "Times the version was brought into memory.",
    EVICTIONS: "Times it was evicted to keep to the memory budget.",
    REFUSALS: "Loads refused for want of room.",
}


class Levels(NamedTuple):
    budget_bytes: int
    used_bytes: int
    resident_models: int


_GAUGES = ("The memory budget.", "Memory held by the server and its children.", "Versions now in memory.")


def level_families(levels: Levels) -> "Iterator[Metric]":
    from prometheus_client.core import GaugeMetricFamily

    for name, meaning, value in zip(Levels._fields, _GAUGES, levels, strict=True):
        yield GaugeMetricFamily(f"tensorgate_memory_{name}", meaning, value)
