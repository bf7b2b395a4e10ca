"""The measurements under the names and labels that dashboards made for Triton expect."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import nan
from operator import sub
from pathlib import Path
from time import monotonic

from prometheus_client.core import GaugeMetricFamily, Metric

from tensorgate.core import footprint
from tensorgate.core.metrics.prometheus import Family, Labels, Series
from tensorgate.core.metrics.stats import CACHE_HITS, CACHE_MISSES, SECOND_BOUNDS, Histogram, Stats, merged
from tensorgate.errors import Code

WINDOW_S = 60.0
"""Quantiles are of the calls since the last scrape that is at least this old."""

_REASONS = {
    Code.CANCELLED: "CANCELED",
    Code.RESOURCE_EXHAUSTED: "REJECTED",
    Code.DEADLINE_EXCEEDED: "REJECTED",
    Code.UNAVAILABLE: "REJECTED",
    Code.UNKNOWN: "BACKEND",
    Code.INTERNAL: "BACKEND",
}
_STAGES: dict[str, tuple[str, Callable[[Stats], Histogram]]] = {
    "request": ("successful requests took", lambda stats: merged(stats.total.values())),
    "queue": ("requests waited to run", lambda stats: stats.queue),
    "compute_input": ("inputs took, which counts as part of the run", lambda stats: Histogram()),
    "compute_infer": ("requests spent in their runs", lambda stats: merged(stats.inference.values())),
    "compute_output": ("outputs took, which counts as part of the run", lambda stats: Histogram()),
}


def _version(stats: Stats) -> Labels:
    return {"model": stats.name, "version": str(stats.version)}


def _of_all(kind: str, meaning: str, read: Callable[[Stats], float]) -> Family:
    return Family(kind, meaning, lambda stats: [(_version(stats), read(stats))])


def _failures(stats: Stats) -> Series:
    for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER"):
        yield _version(stats) | {"reason": reason}, 0
    for (via, code), count in stats.outcomes.items():
        if via.infers and code is not Code.OK:
            yield _version(stats) | {"reason": _REASONS.get(code, "OTHER")}, count


def _microseconds(times: Callable[[Stats], Histogram], stats: Stats) -> int:
    return round(times(stats).sum * 1e6)


def _cached(key: tuple[str, None], timed: bool, stats: Stats) -> Series:
    if (times := stats.histograms.get(key)) is not None:
        yield _version(stats), round(times.sum * 1e6) if timed else times.count


FAMILIES = {
    "nv_inference_request_success": _of_all(
        "counter", "Successful inference requests.", lambda stats: merged(stats.total.values()).count
    ),
    "nv_inference_request_failure": Family("counter", "Failed inference requests.", _failures),
    "nv_inference_count": _of_all("counter", "Rows that the model has answered.", Stats.inferences),
    "nv_inference_exec_count": _of_all("counter", "Runs of the model.", Stats.executions),
    "nv_inference_pending_request_count": _of_all("gauge", "Requests waiting to run.", Stats.waiting),
    "nv_model_load_duration_secs": _of_all("gauge", "The time that it took to load.", lambda s: s.load_s),
    "nv_cache_num_hits_per_model": Family("counter", "Cache hits.", partial(_cached, CACHE_HITS, False)),
    "nv_cache_num_misses_per_model": Family(
        "counter", "Cache misses.", partial(_cached, CACHE_MISSES, False)
    ),
}
TIMES = {
    **{
        f"nv_inference_{stage}_duration_us": _of_all(
            "counter", f"Microseconds that {what}.", partial(_microseconds, times)
        )
        for stage, (what, times) in _STAGES.items()
    },
    "nv_cache_hit_duration_per_model": Family(
        "counter", "Microseconds in the cache for hits.", partial(_cached, CACHE_HITS, True)
    ),
    "nv_cache_miss_duration_per_model": Family(
        "counter", "Microseconds in the cache for misses.", partial(_cached, CACHE_MISSES, True)
    ),
}


class Exporter:
    """Spells the versions that serve. It remembers earlier scrapes, for the figures that cover a period."""

    def __init__(self, counters: bool, quantiles: Sequence[float], host: bool) -> None:
        self._families = FAMILIES | TIMES if counters else FAMILIES
        self._quantiles = quantiles
        self._host = host
        self._lock = threading.Lock()
        self._scrapes: deque[tuple[float, dict[tuple[str, str, int], Histogram]]] = deque([(0.0, {})])
        self._ticks = (0, 0)

    def families(self, all_stats: Sequence[Stats]) -> list[Metric]:
        serving = [stats for stats in all_stats if stats.available]
        found = [family.metric(name, serving) for name, family in self._families.items()]
        with self._lock:
            found += self._summaries(serving) if self._quantiles else ()
            found += self._of_host() if self._host else ()
        return [metric for metric in found if metric.samples]

    def _summaries(self, serving: Sequence[Stats]) -> Iterator[Metric]:
        now, scrapes, latest = monotonic(), self._scrapes, {}
        while len(scrapes) > 1 and now - scrapes[1][0] >= WINDOW_S:
            scrapes.popleft()
        for stage, (what, read) in _STAGES.items():
            metric = Metric(
                name := f"nv_inference_{stage}_summary_us", f"Microseconds that {what}.", "summary"
            )
            for stats in serving:
                latest[key := (stage, stats.name, stats.version)] = times = read(stats)
                recent = list(map(sub, times.counts, scrapes[0][1].get(key, Histogram()).counts))
                metric.add_sample(f"{name}_count", _version(stats), times.count)
                metric.add_sample(f"{name}_sum", _version(stats), round(times.sum * 1e6))
                for share in self._quantiles:
                    labels = _version(stats) | {"quantile": f"{share:g}"}
                    metric.add_sample(name, labels, _quantile(recent, share) * 1e6)
            yield metric
        if now - scrapes[-1][0] >= WINDOW_S / 6:
            scrapes.append((now, latest))

    def _of_host(self) -> Iterator[Metric]:
        total = footprint.total_bytes()
        yield GaugeMetricFamily("nv_cpu_memory_total_bytes", "The memory that the server may use.", total)
        yield GaugeMetricFamily(
            "nv_cpu_memory_used_bytes", "How much of it is taken.", total - footprint.available_bytes()
        )
        with suppress(OSError):  # it is not Linux
            ticks = list(map(int, Path("/proc/stat").read_text().split(maxsplit=9)[1:9]))
            before, self._ticks = self._ticks, (sum(ticks), sum(ticks) - ticks[3] - ticks[4])
            passed, busy = map(sub, self._ticks, before)
            yield GaugeMetricFamily(
                "nv_cpu_utilization", "The host's busy share since the last scrape.", busy / max(1, passed)
            )


def _quantile(counts: Sequence[int], share: float) -> float:
    """In seconds, taking the values in a bucket to be spread evenly."""
    rank = share * sum(counts)
    for low, high, count in zip(
        (0, *SECOND_BOUNDS), (*SECOND_BOUNDS, SECOND_BOUNDS[-1]), counts, strict=True
    ):
        if count > 0 and rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return nan
