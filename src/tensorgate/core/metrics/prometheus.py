"""The `tensorgate_*` metrics, and the page that shows every family."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tensorgate.core.metrics.stats import Histogram, Stats, merged

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Families = Callable[[Sequence[Stats]], Iterable[Metric]]
"""One spelling of the measurements. It gets copies, so it needs no locks."""

_MODEL = ("model", "version")
_VIA = ("api", "interface", "method")


def render(snapshots: Sequence[Stats], spellings: Sequence[Families]) -> bytes:
    return b"".join(_text(family) for families in spellings for family in families(snapshots))


def own_families(all_stats: Sequence[Stats]) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "tensorgate_requests", "Calls that have ended.", labels=(*_MODEL, *_VIA, "code")
    )
    total = HistogramMetricFamily(
        "tensorgate_request_seconds",
        "Successful inference calls, decoding and encoding included.",
        labels=_MODEL,
    )
    queue = HistogramMetricFamily("tensorgate_queue_seconds", "Time a request waited to run.", labels=_MODEL)
    inference = HistogramMetricFamily(
        "tensorgate_inference_seconds", "Time a request's run took.", labels=_MODEL
    )
    batch = HistogramMetricFamily("tensorgate_batch_rows", "Rows in each run of a model.", labels=_MODEL)
    in_flight = GaugeMetricFamily("tensorgate_requests_in_flight", "Calls waiting or running.", labels=_MODEL)
    serving = GaugeMetricFamily("tensorgate_model_available", "1 while the version is served.", labels=_MODEL)
    for stats in all_stats:
        model = (stats.name, str(stats.version))
        outcomes: Counter[tuple[str, ...]] = Counter()
        for (via, code), count in stats.outcomes.items():
            outcomes[via.api, via.interface, via.method, code.name] += count
        for labels, count in outcomes.items():
            requests.add_metric((*model, *labels), count)
        add_histogram(total, model, merged(stats.total.values()))
        add_histogram(queue, model, stats.queue)
        add_histogram(inference, model, merged(stats.inference.values()))
        add_histogram(batch, model, stats.batch_rows)
        in_flight.add_metric(model, stats.in_flight)
        serving.add_metric(model, stats.available)
    yield from (requests, total, queue, inference, batch, in_flight, serving)


def process_families(pid: int | str = "self") -> Iterable[Metric]:
    return ProcessCollector(pid=lambda: pid, registry=CollectorRegistry()).collect()


def add_histogram(family: HistogramMetricFamily, labels: Sequence[str], histogram: Histogram) -> None:
    bounds = [*map(str, histogram.bounds), "+Inf"]
    family.add_metric(labels, list(zip(bounds, histogram.cumulative(), strict=True)), histogram.sum)


def _text(family: Metric) -> bytes:
    """The library adds `_total` to every counter's header, which is wrong for the originals' bare names."""
    text = generate_latest(SimpleNamespace(collect=lambda: [family]))
    bare = family.type == "counter" and family.samples and family.samples[0].name == family.name
    return text.replace(b"_total ", b" ", 2) if bare else text
