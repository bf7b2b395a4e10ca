"""The `tensorgate_rollout_*` metrics, and the names under which `Stats` holds them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorgate.core.metrics.stats import Stats

if TYPE_CHECKING:
    from prometheus_client.core import Metric

_PREFIX = "rollout_"
_COUNTERS = {
    "decisions": ("Times a version was held back, promoted or rolled back.", "decision"),
    "trial_calls": ("Canary and shadow calls that a version on trial took.", "outcome"),
}
_GAUGES = {
    "held": ("1 while a version is held back or rolled back.", "cause"),
    "on_trial": ("1 while a version is on trial.",),
    "canary_percent": ("The share of calls that a version on trial is given.",),
}


def count(stats: Stats, metric: str, label: str) -> None:
    with stats.lock:
        stats.counts[f"{_PREFIX}{metric} {label}", None] += 1


def set_levels(stats: Stats, levels: Mapping[str, float]) -> None:
    """Each key is a gauge's name, and after a space its label if it has one."""
    with stats.lock:
        others = {key: level for key, level in stats.gauges.items() if not key.startswith(_PREFIX)}
        stats.gauges = others | {_PREFIX + key: level for key, level in levels.items()}


def families(all_stats: Sequence[Stats]) -> Iterator["Metric"]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    found = {
        _PREFIX + name: kind(f"tensorgate_{_PREFIX}{name}", meaning, labels=("model", "version", *label))
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES))
        for name, (meaning, *label) in table.items()
    }
    for stats in all_stats:
        for key, value in [*((key, n) for (key, _), n in stats.counts.items()), *stats.gauges.items()]:
            name, *label = key.split()
            if name in found:
                found[name].add_metric((stats.name, str(stats.version), *label), value)
    yield from found.values()
