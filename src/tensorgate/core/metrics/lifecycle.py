"""What the memory budget and rollouts write to `Stats`, under the names by which `prometheus` reads it."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorgate.core.metrics.stats import Stats

LOADS, EVICTIONS, REFUSALS = "memory_loads", "memory_evictions", "memory_refusals"
MEMORY_COUNTERS = {
    LOADS: "Times the version was brought into memory.",
    EVICTIONS: "Times it was evicted to keep to the memory budget.",
    REFUSALS: "Loads refused for want of room.",
}

_ROLLOUT = "rollout_"


class Levels(NamedTuple):
    budget_bytes: int
    used_bytes: int
    resident_models: int


def count_rollout(stats: Stats, metric: str, label: str) -> None:
    with stats.lock:
        stats.counts[f"{_ROLLOUT}{metric} {label}", None] += 1


def set_rollout_levels(stats: Stats, levels: Mapping[str, float]) -> None:
    """Each key is a gauge's name, and after a space its label if it has one."""
    with stats.lock:
        others = {key: level for key, level in stats.gauges.items() if not key.startswith(_ROLLOUT)}
        stats.gauges = others | {_ROLLOUT + key: level for key, level in levels.items()}
