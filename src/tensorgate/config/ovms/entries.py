"""What a config.json may hold. These types read the file, and the JSON Schema is made from them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tensorgate.config.cluster import Placement
from tensorgate.config.pipelines import LibraryEntry, PipelineEntry
from tensorgate.config.rollouts import RolloutEntry
from tensorgate.errors import ConfigError, brief, suggestion

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
PerChannel = str | float | list[float]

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


class Latest(Struct):
    num_versions: Positive = 1


class Specific(Struct):
    versions: list[Positive]


class All(Struct):
    pass


class PolicyEntry(Struct):
    """Which versions to serve. Give exactly one key."""

    latest: Latest | None = None
    specific: Specific | None = None
    all: All | None = None


class BatchingEntry(Struct):
    """Explicit limits for joining requests. With them you vouch that the model's rows are independent."""

    max_size: Positive | None = None
    max_wait_s: Annotated[float, Meta(ge=0, le=3600)] | None = None
    allowed_sizes: tuple[Positive, ...] | None = None
    pad_lengths: bool | None = None


class QueueEntry(Struct):
    """How much may wait for one version of the model."""

    requests: Positive | None = None
    bytes: Positive | None = None


class GraphEntry(Struct, kw_only=True):
    """A graph."""

    name: Name
    base_path: str | None = None
    graph_path: str | None = None
    subconfig: str | None = None
    isolation: Literal["auto", "none", "process"] | None = None
    hang_seconds: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    ray: Placement | None = None
    pinned: bool = False


class ModelEntry(GraphEntry, kw_only=True):
    """A model, or a graph if its folder holds a graph file."""

    model_version_policy: PolicyEntry | None = None
    batch_size: Annotated[int, Meta(ge=-1)] | str | None = None
    shape: str | dict[str, str] | None = None
    layout: str | dict[str, str] | None = None
    mean: PerChannel | None = None
    scale: PerChannel | None = None
    color_format: str | None = None
    precision: str | None = None
    nireq: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    target_device: str | None = None
    plugin_config: dict[str, str | bool | int | float] = {}
    allow_cache: bool = False
    custom_loader_options: dict[str, Any] | None = None
    stateful: bool = False
    low_latency_transformation: bool | None = None
    idle_sequence_cleanup: bool | None = None
    max_sequence_number: Annotated[int, Meta(ge=0, le=2**32 - 1)] | None = None

    # OVMS does not know these, nor `isolation`, `hang_seconds`, `ray` and `pinned`.
    runtime: str | None = None
    task: str | None = None
    options: dict[str, Any] | None = None
    batching: Literal["auto", "off"] | BatchingEntry | None = None
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    queue: QueueEntry | None = None
    version_labels: dict[str, Positive] = {}
    full_precision: bool | None = None
    allow_remote_code: bool | None = None
    rollout: RolloutEntry | bool | None = None


class ModelItem(Struct):
    config: ModelEntry


class MetricsEntry(Struct):
    """The ovms_* metrics. Read once, at the start."""

    enable: bool
    metrics_list: list[str] | None = None


class Monitoring(Struct):
    metrics: MetricsEntry | None = None


class Subconfig(Struct):
    """The models that come with a graph."""

    model_config_list: list[ModelItem]
    schema: str | None = field(default=None, name="$schema")


class Config(Subconfig):
    """What Tensorgate serves: the config.json of OpenVINO Model Server, with some more optional keys."""

    pipeline_config_list: list[PipelineEntry] = []
    custom_node_library_config_list: list[LibraryEntry] = []
    mediapipe_config_list: list[GraphEntry] = []
    custom_loader_config_list: list[dict[str, Any]] = []
    monitoring: Monitoring | None = None


def chosen_metrics(listed: Sequence[str] | None) -> tuple[str, ...]:
    names = [name.strip() for name in listed or DEFAULT_METRICS]
    for index, name in enumerate(names):
        if name not in ALL_METRICS:
            raise ConfigError(f"there is no metric named {brief(name)}{suggestion(name, ALL_METRICS)}")
        if name in names[:index]:
            raise ConfigError(f"the metric {name!r} is listed twice")
    return tuple(names)
