"""Turns measurements into Prometheus's families and its page, and lists the `tensorgate_*` families."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tensorgate.core.metrics.lifecycle import MEMORY_COUNTERS, Levels
from tensorgate.core.metrics.process_tree import ProcessTree
from tensorgate.core.metrics.stats import MICROSECOND_BOUNDS, SECOND_BOUNDS, Histogram, Stats, merged

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]
Series = Iterable[tuple[Labels, float | Histogram]]
Families = Callable[[Sequence[Stats]], Iterable[Metric]]
"""One spelling of the measurements. It gets copies, so it needs no locks."""


class Family(NamedTuple):
    """How one metric is read from the measurements of a version."""

    type: str
    help: str
    series: Callable[[Stats], Series]

    def metric(self, name: str, all_stats: Iterable[Stats], microseconds: bool = False) -> Metric:
        """Series with the same labels are added up. Times are in seconds unless `microseconds` is set."""
        totals: dict[tuple[tuple[str, str], ...], Any] = {}
        for stats in all_stats:
            for labels, value in self.series(stats):
                key = tuple(labels.items())
                totals[key] = totals[key] + value if key in totals else value
        metric = Metric(
            name.removesuffix("_total") if name.startswith(_PREFIX) else name, self.help, self.type
        )
        for key, total in totals.items():
            if not isinstance(total, Histogram):
                metric.add_sample(name, dict(key), total)
                continue
            scaled = microseconds and total.bounds == SECOND_BOUNDS
            bounds = MICROSECOND_BOUNDS if scaled else total.bounds
            for bound, count in zip((*bounds, "+Inf"), total.cumulative(), strict=True):
                metric.add_sample(f"{name}_bucket", dict(key, le=str(bound)), count)
            metric.add_sample(f"{name}_count", dict(key), total.count)
            metric.add_sample(f"{name}_sum", dict(key), total.sum * (1e6 if scaled else 1))
        return metric


def render(snapshots: Sequence[Stats], spellings: Sequence[Families]) -> bytes:
    return b"".join(_text(family) for families in spellings for family in families(snapshots))


def process_families(worker: int | None = None) -> Iterable[Metric]:
    """The usual `process_*`, with time and memory for the whole tree. So a worker's have neither."""
    for family in ProcessCollector(pid=lambda: worker or "self", registry=CollectorRegistry()).collect():
        if not family.name.endswith(("_cpu_seconds", "_memory_bytes")):
            yield family
    if worker is None and (usage := _PROCESSES.usage()):
        whose = "of the server and all its processes."
        yield CounterMetricFamily("process_cpu_seconds", f"CPU time {whose}", usage.cpu_s)
        yield GaugeMetricFamily(
            "process_resident_memory_bytes", f"Resident memory {whose}", usage.resident_bytes
        )
        yield GaugeMetricFamily(
            "process_virtual_memory_bytes", f"Virtual memory {whose}", usage.virtual_bytes
        )
        yield CounterMetricFamily(
            f"{_PREFIX}main_cpu_seconds", "CPU time of the main process.", usage.own_cpu_s
        )


def level_families(levels: Levels) -> Iterable[Metric]:
    meanings = (
        "The memory budget.",
        "Memory held by the server and its children.",
        "Versions now in memory.",
    )
    for name, meaning, value in zip(Levels._fields, meanings, levels, strict=True):
        yield GaugeMetricFamily(f"{_PREFIX}memory_{name}", meaning, value)


def own_families(all_stats: Sequence[Stats]) -> Iterable[Metric]:
    """A family that only some kinds of servable have is left out while there is none of them."""
    for name, family in OWN_FAMILIES.items():
        metric = family.metric(_PREFIX + name, all_stats)
        if metric.samples or name in _ALWAYS:
            yield metric


def _version(stats: Stats) -> Labels:
    return {"model": stats.name, "version": str(stats.version)}


def _requests(stats: Stats) -> Series:
    for (via, code), count in stats.outcomes.items():
        call = {"api": via.api, "interface": via.interface, "method": via.method, "code": code.name}
        yield _version(stats) | call, count


def _of_all(kind: str, meaning: str, read: Callable[[Stats], float | Histogram]) -> Family:
    return Family(kind, meaning, lambda stats: [(_version(stats), read(stats))])


def _stored(kind: str, applies: Callable[[Stats], object], **meanings: str) -> dict[str, Family]:
    """Families that `Stats` holds under their own names, for the versions to which they apply."""

    def series(name: str, stats: Stats) -> Series:
        if applies(stats):
            store = stats.histograms if kind == "histogram" else stats.counts
            yield _version(stats), stats.gauges.get(name, 0) if kind == "gauge" else store[name, None]

    suffix = "_total" * (kind == "counter")
    return {name + suffix: Family(kind, text, partial(series, name)) for name, text in meanings.items()}


def _labelled(kind: str, name: str, label: str, meaning: str) -> dict[str, Family]:
    """A family that `Stats` holds under its name, then a space and the value of its label, if it has one."""

    def series(stats: Stats) -> Series:
        stored = stats.gauges if kind == "gauge" else {key: count for (key, _), count in stats.counts.items()}
        for key, value in stored.items():
            if (parts := key.partition(" "))[0] == name:
                yield _version(stats) | ({label: parts[2]} if label else {}), value

    return {name + "_total" * (kind == "counter"): Family(kind, meaning, series)}


def _generates(stats: Stats) -> bool:
    return "generation_running" in stats.gauges


def _has_replicas(stats: Stats) -> bool:
    return "replicas" in stats.gauges


def _is_budgeted(stats: Stats) -> bool:
    return any((name, None) in stats.counts for name in MEMORY_COUNTERS)


_PREFIX = "tensorgate_"
_PROCESSES = ProcessTree()
_ALWAYS = {
    "requests_total": Family("counter", "Calls that have ended.", _requests),
    "request_seconds": _of_all(
        "histogram",
        "Successful inference calls, decoding and encoding included.",
        lambda stats: merged(stats.total.values()),
    ),
    "queue_seconds": _of_all("histogram", "Time a request waited to run.", attrgetter("queue")),
    "inference_seconds": _of_all(
        "histogram", "Time a request's run took.", lambda stats: merged(stats.inference.values())
    ),
    "batch_rows": _of_all("histogram", "Rows in each run of a model.", attrgetter("batch_rows")),
    "requests_in_flight": _of_all("gauge", "Calls waiting or running.", attrgetter("in_flight")),
    "model_available": _of_all("gauge", "1 while the version is served.", attrgetter("available")),
    **_labelled(
        "counter", "rollout_decisions", "decision", "Times a version was held back, promoted or rolled back."
    ),
    **_labelled(
        "counter", "rollout_trial_calls", "outcome", "Canary and shadow calls that a version on trial took."
    ),
    **_labelled("gauge", "rollout_held", "cause", "1 while a version is held back or rolled back."),
    **_labelled(
        "gauge", "rollout_not_durable", "", "1 while a decision about the model could not be stored."
    ),
    **_labelled("gauge", "rollout_on_trial", "", "1 while a version is on trial."),
    **_labelled(
        "gauge", "rollout_canary_percent", "", "The share of calls that a version on trial is given."
    ),
}
OWN_FAMILIES = {
    **_ALWAYS,
    **_stored(
        "counter",
        _generates,
        prompt_tokens="Tokens in the prompts of accepted requests.",
        generated_tokens="Tokens generated, for clients that left too.",
    ),
    **_stored(
        "histogram",
        _generates,
        time_to_first_token_seconds="From a request's arrival at its model to its first token.",
        time_between_tokens_seconds="From one token of a request to its next.",
    ),
    **_stored(
        "gauge",
        _generates,
        generation_running="Requests in the engine's latest step.",
        generation_waiting="Requests that were left out of the engine's latest step.",
        kv_cache_use_ratio="The share of the KV cache that requests hold.",
        kv_cache_bytes="The size of the KV cache.",
    ),
    **_stored("counter", _is_budgeted, **MEMORY_COUNTERS),
    **_stored("gauge", _has_replicas, replicas="Replicas that are running."),
    **_stored("counter", _has_replicas, replica_retries="Calls sent again because their replica died."),
}


def _text(family: Metric) -> bytes:
    """The library adds `_total` to every counter's header, which is wrong for the originals' bare names."""
    text = generate_latest(SimpleNamespace(collect=lambda: [family]))
    bare = family.type == "counter" and family.samples and family.samples[0].name == family.name
    return text.replace(b"_total ", b" ", 2) if bare else text
