"""Writes the `tensorgate_rollout_*` metrics, under the names by which `prometheus` reads them."""

from collections.abc import Mapping

from tensorgate.core.metrics.stats import Stats

_PREFIX = "rollout_"


def count(stats: Stats, metric: str, label: str) -> None:
    with stats.lock:
        stats.counts[f"{_PREFIX}{metric} {label}", None] += 1


def set_levels(stats: Stats, levels: Mapping[str, float]) -> None:
    """Each key is a gauge's name, and after a space its label if it has one."""
    with stats.lock:
        others = {key: level for key, level in stats.gauges.items() if not key.startswith(_PREFIX)}
        stats.gauges = others | {_PREFIX + key: level for key, level in levels.items()}
