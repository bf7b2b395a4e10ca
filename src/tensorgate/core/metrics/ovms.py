"""The measurements under the names, labels and buckets that dashboards made for OVMS expect."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from prometheus_client.core import Metric

from tensorgate.core.metrics.stats import MICROSECOND_BOUNDS, OPEN_RUNS, Histogram, Stats, merged
from tensorgate.core.servable import Via
from tensorgate.errors import Code

Labels = dict[str, str]
Series = Iterator[tuple[Labels, int | Histogram]]

_INTERFACES = ("gRPC", "REST")
_MODEL_METHODS = {
    "KServe": ("ModelInfer", "ModelMetadata", "ModelReady"),
    "TensorFlowServing": ("Predict", "GetModelMetadata", "GetModelStatus"),
}
_WITHOUT_VERSION = ("ModelReady", "GetModelStatus")

# OVMS shows these at 0 before the first call, which `rate()` needs in order to see that call.
_MODEL_CALLS = [
    Via(api, interface, method)
    for api, methods in _MODEL_METHODS.items()
    for interface in _INTERFACES
    for method in methods
]
_GRAPH_RUNS = [
    Via("KServe", "gRPC", "ModelInfer"),
    Via("KServe", "gRPC", "ModelInferStream"),
    Via("KServe", "REST", "ModelInfer"),
    Via("V3", "REST", "Unary"),
    Via("V3", "REST", "Stream"),
]
_GRAPH_QUESTIONS = [
    Via("KServe", interface, method)
    for interface in _INTERFACES
    for method in ("ModelMetadata", "ModelReady")
]


def _version(stats: Stats) -> Labels:
    return {"name": stats.name, "version": str(stats.version)}


def _call(stats: Stats, via: Via) -> Labels:
    return {"api": via.api, "interface": via.interface, "method": via.method, "name": stats.name}


def _requests(succeeded: bool, stats: Stats) -> Series:
    counted = [
        (via.origin or via, count)  # a pipeline's node counts as the call to the pipeline does
        for (via, code), count in stats.outcomes.items()
        if (code is Code.OK) == succeeded
    ]
    for via, count in [*((via, 0) for via in _MODEL_CALLS), *counted]:
        if via.interface in _INTERFACES:
            yield _call(stats, via) | ({} if via.method in _WITHOUT_VERSION else _version(stats)), count


def _request_time(stats: Stats) -> Series:
    for interface in _INTERFACES:
        times = merged(each for via, each in stats.total.items() if via.interface == interface)
        yield {"interface": interface} | _version(stats), times


def _by_version(read: Callable[[Stats], int | Histogram]) -> Callable[[Stats], Series]:
    return lambda stats: iter([(_version(stats), read(stats))])


def _graph_events(event: str, stats: Stats) -> Series:
    yield from ((_call(stats, via), 0) for via in _GRAPH_RUNS)
    for (counted, via), count in stats.counts.items():
        if counted == event and via and via.interface in _INTERFACES:
            yield _call(stats, via), count


def _graph_requests(accepted: bool, stats: Stats) -> Series:
    yield from _graph_events("accepted" if accepted else "rejected", stats)
    yield from ((_call(stats, via), 0) for via in _GRAPH_QUESTIONS)
    for (via, code), count in stats.outcomes.items():
        if not via.infers and (code is Code.OK) == accepted:
            yield _call(stats, via), count


def _current_graphs(stats: Stats) -> Series:
    yield {"name": stats.name}, stats.counts[OPEN_RUNS]


def _graph_time(stats: Stats) -> Series:
    yield from (({"method": via.method, "name": stats.name}, Histogram()) for via in _GRAPH_RUNS)
    for (timed, via), times in stats.histograms.items():
        if timed == "graph_processing" and via and via.interface in _INTERFACES:
            yield {"method": via.method, "name": stats.name}, times


class _Family(NamedTuple):
    type: str
    help: str
    kinds: tuple[str, ...]
    series: Callable[[Stats], Series]
    """Series with the same labels are added up."""


_MODELS, _GRAPHS = ("ModelSpec",), ("GraphSpec", "GenerativeSpec")
_CALLED = (*_MODELS, "PipelineSpec")

FAMILIES = {
    "ovms_requests_success": _Family("counter", "Calls that succeeded.", _CALLED, partial(_requests, True)),
    "ovms_requests_fail": _Family("counter", "Calls that failed.", _CALLED, partial(_requests, False)),
    "ovms_request_time_us": _Family("histogram", "Successful inference calls.", _CALLED, _request_time),
    "ovms_inference_time_us": _Family(
        "histogram",
        "Time in the runtime.",
        _MODELS,
        _by_version(lambda each: merged(each.inference.values())),
    ),
    "ovms_wait_for_infer_req_time_us": _Family(
        "histogram", "Time a request waited to run.", _MODELS, _by_version(attrgetter("queue"))
    ),
    "ovms_streams": _Family("gauge", "Execution streams.", _MODELS, _by_version(attrgetter("streams"))),
    "ovms_current_requests": _Family(
        "gauge", "Calls waiting or running.", _MODELS, _by_version(attrgetter("in_flight"))
    ),
    "ovms_infer_req_queue_size": _Family("gauge", "Slots.", _MODELS, _by_version(attrgetter("slots"))),
    "ovms_infer_req_active": _Family(
        "gauge", "Slots in use.", _MODELS, _by_version(attrgetter("busy_slots"))
    ),
    "ovms_requests_accepted": _Family(
        "counter", "Requests that a graph took.", _GRAPHS, partial(_graph_requests, True)
    ),
    "ovms_requests_rejected": _Family(
        "counter", "Requests that a graph refused.", _GRAPHS, partial(_graph_requests, False)
    ),
    "ovms_responses": _Family("counter", "A graph's answers.", _GRAPHS, partial(_graph_events, "responses")),
    "ovms_graph_error": _Family(
        "counter", "Runs of a graph that failed.", _GRAPHS, partial(_graph_events, "graph_error")
    ),
    "ovms_current_graphs": _Family("gauge", "Runs of a graph in progress.", _GRAPHS, _current_graphs),
    "ovms_graph_processing_time_us": _Family("histogram", "Runs of a graph.", _GRAPHS, _graph_time),
}


def families(all_stats: Sequence[Stats], names: Iterable[str]) -> Iterator[Metric]:
    for name in names:
        family = FAMILIES[name]
        numbers: Counter[tuple[tuple[str, str], ...]] = Counter()
        histograms: defaultdict[tuple[tuple[str, str], ...], Histogram] = defaultdict(Histogram)
        for stats in all_stats:
            for labels, value in family.series(stats) if stats.loads and stats.kind in family.kinds else ():
                if isinstance(value, Histogram):
                    histograms[tuple(labels.items())].merge(value)
                else:
                    numbers[tuple(labels.items())] += value
        metric = Metric(name, family.help, family.type)
        for key, number in numbers.items():
            metric.add_sample(name, dict(key), number)
        for key, histogram in histograms.items():
            _add_microseconds(metric, dict(key), histogram)
        if metric.samples:
            yield metric


def _add_microseconds(metric: Metric, labels: Labels, seconds: Histogram) -> None:
    for bound, count in zip((*MICROSECOND_BOUNDS, "+Inf"), seconds.cumulative(), strict=True):
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": str(bound)}, count)
    metric.add_sample(f"{metric.name}_count", labels, seconds.count)
    metric.add_sample(f"{metric.name}_sum", labels, seconds.sum * 1e6)
