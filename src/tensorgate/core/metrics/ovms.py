"""The measurements under the names, labels and buckets that dashboards made for OVMS expect."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from prometheus_client.core import Metric

from tensorgate.core.metrics.prometheus import Family, Labels, Series
from tensorgate.core.metrics.stats import OPEN_RUNS, Histogram, Stats, merged
from tensorgate.core.servable import Via
from tensorgate.errors import Code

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
    return lambda stats: [(_version(stats), read(stats))]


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


_MODEL_FAMILIES = {
    "ovms_inference_time_us": Family(
        "histogram", "Time in the runtime.", _by_version(lambda each: merged(each.inference.values()))
    ),
    "ovms_wait_for_infer_req_time_us": Family(
        "histogram", "Time a request waited to run.", _by_version(attrgetter("queue"))
    ),
    "ovms_streams": Family("gauge", "Execution streams.", _by_version(attrgetter("streams"))),
    "ovms_current_requests": Family(
        "gauge", "Calls waiting or running.", _by_version(attrgetter("in_flight"))
    ),
    "ovms_infer_req_queue_size": Family("gauge", "Slots.", _by_version(attrgetter("slots"))),
    "ovms_infer_req_active": Family("gauge", "Slots in use.", _by_version(attrgetter("busy_slots"))),
}
_CALL_FAMILIES = {
    "ovms_requests_success": Family("counter", "Calls that succeeded.", partial(_requests, True)),
    "ovms_requests_fail": Family("counter", "Calls that failed.", partial(_requests, False)),
    "ovms_request_time_us": Family("histogram", "Successful inference calls.", _request_time),
}
_GRAPH_FAMILIES = {
    "ovms_requests_accepted": Family(
        "counter", "Requests that a graph took.", partial(_graph_requests, True)
    ),
    "ovms_requests_rejected": Family(
        "counter", "Requests that a graph refused.", partial(_graph_requests, False)
    ),
    "ovms_responses": Family("counter", "A graph's answers.", partial(_graph_events, "responses")),
    "ovms_graph_error": Family(
        "counter", "Runs of a graph that failed.", partial(_graph_events, "graph_error")
    ),
    "ovms_current_graphs": Family("gauge", "Runs of a graph in progress.", _current_graphs),
    "ovms_graph_processing_time_us": Family("histogram", "Runs of a graph.", _graph_time),
}
FAMILIES = _CALL_FAMILIES | _MODEL_FAMILIES | _GRAPH_FAMILIES
_BY_KIND = {
    "ModelSpec": _CALL_FAMILIES | _MODEL_FAMILIES,
    "PipelineSpec": _CALL_FAMILIES,
    "GraphSpec": _GRAPH_FAMILIES,
}


def families(all_stats: Sequence[Stats], names: Iterable[str]) -> Iterator[Metric]:
    for name in names:
        having = (stats for stats in all_stats if stats.loads and name in _BY_KIND.get(stats.kind, ()))
        if (metric := FAMILIES[name].metric(name, having, microseconds=True)).samples:
            yield metric
