"""The measurements under the names, labels and buckets that dashboards made for TensorFlow Serving expect."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from tensorgate.core.metrics.prometheus import Family, Labels, Series
from tensorgate.core.metrics.stats import Histogram, Stats
from tensorgate.core.servable import Via
from tensorgate.errors import encodable

_EXAMPLE_BOUNDS = tuple(2**step for step in range(15))
_EXAMPLES = ("examples", None)
_WARMUPS = {status: (f"warmup {status}", None) for status in ("OK", "FAILED")}


def count_examples(stats: Stats, count: int) -> None:
    with stats.lock:
        stats.histograms.setdefault(_EXAMPLES, Histogram(_EXAMPLE_BOUNDS)).add(count)


def count_warmup(stats: Stats, records: int, seconds: float, succeeded: bool) -> None:
    key = _WARMUPS["OK" if succeeded else "FAILED"]
    with stats.lock:
        stats.counts[key] += records
        stats.histograms[key].add(seconds)


def _method(via: Via) -> str:
    """Calls over KServe count as Predict, so that a dashboard shows all of a model's traffic."""
    return via.method if via.api == "TensorFlowServing" else "Predict"


def _requests(stats: Stats) -> Series:
    for (via, code), count in stats.outcomes.items():
        if via.interface == "REST" or (via.interface == "gRPC" and via.infers):
            yield {"model_name": stats.name, "status": code.name}, count


def _request_latency(stats: Stats) -> Series:
    for via, times in stats.total.items():
        if via.interface in ("REST", "gRPC"):
            entrypoint = _method(via).lower() if via.interface == "REST" else _method(via)
            yield {"model_name": stats.name, "API": via.interface.upper(), "entrypoint": entrypoint}, times


def _runtime_latency(stats: Stats) -> Series:
    for via, times in stats.inference.items():
        yield {"model_name": stats.name, "API": _method(via), "runtime": "TF1"}, times


def _example_counts(stats: Stats) -> Series:
    if counts := stats.histograms.get(_EXAMPLES):
        yield {"model": stats.name}, counts


def _example_total(stats: Stats) -> Series:
    if counts := stats.histograms.get(_EXAMPLES):
        yield {"model": stats.name}, round(counts.sum)


def _path(stats: Stats) -> Labels:
    return {"model_path": encodable(stats.location or stats.name)}


def _warmup_latency(stats: Stats) -> Series:
    for status, key in _WARMUPS.items():
        if times := stats.histograms.get(key):
            yield _path(stats) | {"status": status}, times


def _warmup_records(stats: Stats) -> Series:
    for status, key in _WARMUPS.items():
        if (count := stats.counts.get(key)) is not None:
            yield _path(stats) | {"status": status}, count


def _queuing(stats: Stats) -> Series:
    yield {"thread_pool_name": "batch_threads"}, stats.queue


def _runs(stats: Stats) -> Series:
    yield {}, stats.batch_rows.count


def _load_attempts(stats: Stats) -> Series:
    for status, count in (("success", stats.loads), ("fail", stats.failed_loads)):
        if count:
            yield _path(stats) | {"status": status}, count


def _load_latency(stats: Stats) -> Series:
    if stats.loads:
        yield _path(stats), round(stats.load_s * 1e6)


_SERVING, _LOADER = "/tensorflow/serving", "/tensorflow/cc/saved_model"
FAMILIES = {
    f"{_SERVING}/request_count": Family("counter", "Calls that have ended.", _requests),
    f"{_SERVING}/request_latency": Family("histogram", "Successful inference calls.", _request_latency),
    f"{_SERVING}/runtime_latency": Family("histogram", "Time in the runtime.", _runtime_latency),
    f"{_SERVING}/request_example_counts": Family("histogram", "Examples in a call.", _example_counts),
    f"{_SERVING}/request_example_count_total": Family("counter", "Examples in all calls.", _example_total),
    f"{_SERVING}/model_warmup_latency": Family("histogram", "Warm-ups.", _warmup_latency),
    f"{_SERVING}/model_warmup_records_read": Family("counter", "Warm-up records run.", _warmup_records),
    f"{_SERVING}/batching_session/queuing_latency": Family("histogram", "Time waiting to run.", _queuing),
    f"{_SERVING}/batching_session/wrapped_run_count": Family("counter", "Runs of all models.", _runs),
    f"{_LOADER}/load_attempt_count": Family("counter", "Attempts to load a version.", _load_attempts),
    f"{_LOADER}/load_latency": Family("counter", "The time a version took to load.", _load_latency),
}


def families(all_stats: Sequence[Stats]) -> Iterator[Metric]:
    for path, family in FAMILIES.items():
        yield family.metric(path.replace("/", ":"), all_stats, microseconds=True)


def counter_totals(snapshots: Sequence[Stats]) -> dict[str, int]:
    """Each counter over all its labels, by its name with slashes."""
    return {
        path: sum(n for stats in snapshots for _, n in family.series(stats) if isinstance(n, int))
        for path, family in FAMILIES.items()
        if family.type == "counter"
    }
