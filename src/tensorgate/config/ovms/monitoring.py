"""Which of the `ovms_*` metrics to export."""

from collections.abc import Sequence

from tensorgate.config.ovms.document import suggestion
from tensorgate.errors import ConfigError, brief

DEFAULT_METRICS = (
    "ovms_requests_success",
    "ovms_requests_fail",
    "ovms_request_time_us",
    "ovms_inference_time_us",
    "ovms_wait_for_infer_req_time_us",
    "ovms_streams",
    "ovms_current_requests",
    "ovms_requests_accepted",
    "ovms_requests_rejected",
    "ovms_responses",
    "ovms_graph_error",
    "ovms_current_graphs",
    "ovms_graph_processing_time_us",
)
ALL_METRICS = (*DEFAULT_METRICS, "ovms_infer_req_queue_size", "ovms_infer_req_active")


def chosen_metrics(listed: Sequence[str] | None) -> tuple[str, ...]:
    names = [name.strip() for name in listed or DEFAULT_METRICS]
    for index, name in enumerate(names):
        if name not in ALL_METRICS:
            raise ConfigError(f"there is no metric named {brief(name)}{suggestion(name, ALL_METRICS)}")
        if name in names[:index]:
            raise ConfigError(f"the metric {name!r} is listed twice")
    return tuple(names)
