"""What to serve. A spec is plain data, so another process can build the same servable from it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from tensorgate.config.cluster import Placement
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.rollouts import RolloutSettings
from tensorgate.core.scheduling.settings import HANG_S, Batching, QueueLimits, SequenceLimits


class VersionPolicy(Struct, frozen=True, kw_only=True):
    """Which of the versions on offer to serve: those in `specific` if it is given, else the highest."""

    latest: int | None = 1
    """How many, or None for all."""
    specific: tuple[int, ...] | None = None


class Retries(Struct, frozen=True, kw_only=True):
    """How often a version that failed to load is tried again while its files stay the same."""

    count: int
    interval_s: float


class TensorFlowOptions(Struct, frozen=True, kw_only=True):
    """The settings of a model that concern TensorFlow and LiteRT."""

    tags: tuple[str, ...] = ("serve",)
    """Which of a SavedModel's graphs to load."""
    signature: str | None = None
    """The signature to serve as the default one."""
    intra_op_threads: int = 0
    """0, here and below, leaves the choice to us."""
    inter_op_threads: int = 0
    any_gpu: bool = False
    """Use whatever GPUs TensorFlow finds, though the device is CPU."""
    gpu_memory_fraction: float = 0.0
    session_config: str = ""
    """A ConfigProto in text format, applied last."""
    prefer_tflite: bool = False
    """Serve `model.tflite`, not the SavedModel beside it, and key its tensors as TensorFlow Serving does."""
    interpreters: int = 0
    """LiteRT runs at the same time."""
    batching_per_version: bool = False
    """Take the batching limits from `batching_params.pbtxt` in each version's folder."""


class TritonOptions(Struct, frozen=True, kw_only=True):
    """What a servable has from a Triton repository. `config.triton.model_config` reads it."""

    config: bytes | None = None
    """Its config.pbtxt as a serialised ModelConfig, less the name and the version policy."""
    data: dict[str, bytes] = {}
    """The files of its warm-up and of its initial state, by their paths in the model's folder."""
    usual_file: str | None = None
    """What its backend's models are called. A version's file of that name is preferred to others."""
    sequences: SequenceLimits | None = None
    """Given under `sequence_batching`."""
    strict: bool = False
    """Hold requests to the config even where the model could take more, and folders to Triton's names."""
    auto_complete: bool = True
    """False requires a config, and leaves a Python model's `auto_complete_config` uncalled."""
    config_name: str = ""
    """If given, a model's `configs/NAME.pbtxt` is preferred to its config.pbtxt."""
    default_max_batch_sizes: dict[str, int] = {}
    """By backend, or under "" for all, what completion gives a model that can take batches."""
    cache_bytes: int = 64 * 2**20
    """For each version whose config enables the response cache. 0 turns it off."""


class Spec(Struct, frozen=True, kw_only=True, tag=True):
    """The settings that every kind of servable has. A loaded version is loaded again when they change."""

    name: str
    location: str | None = None
    """A file, a folder or a bucket URL. A servable with no files has the single version 1."""
    policy: VersionPolicy = VersionPolicy()
    labels: dict[str, int] = {}
    """Other names for versions."""
    rollout: RolloutSettings | None = None
    """None lets any version that loads take over at once."""
    isolation: Literal["auto", "none", "process"] = "none"
    """The commands default to `auto`: all but harmless small models run in shared runner processes."""
    hang_s: float = HANG_S
    """A run that takes this long is stuck: the servable turns unready, and is killed if it is isolated."""
    ray: Placement = Placement()
    pinned: bool = False
    """Under a memory budget, it is loaded at once and never evicted."""
    ovms: bool = False
    """Whether to answer as OVMS does, where that differs."""
    retries: Retries | None = None
    """None retries only the failures that may pass by themselves, and for ever."""
    triton: TritonOptions = TritonOptions()

    @property
    def kind(self) -> str:
        """It decides which of OVMS's metrics the servable has."""
        return type(self).__name__

    @property
    def uses(self) -> tuple[str, ...]:
        """The servables that this one calls. It is loaded after them, and again when they change."""
        return ()

    @property
    def watches(self) -> tuple[str, ...]:
        """Local files outside `location` that it is built from. It is loaded again when they change."""
        return ()

    def for_loading(self) -> Self:
        """The spec without the parts that can change while a loaded version stays as it is."""
        return replace(self, policy=VersionPolicy(), labels={}, rollout=None, pinned=False)


class Invalid(Spec, frozen=True, kw_only=True):
    """Stands in for an entry that could not be read. Whatever serves under its name keeps serving."""

    reason: str


class ModelSpec(Spec, frozen=True, kw_only=True):
    """A model that a backend loads from files. One with no name holds the command line's defaults."""

    file: str | None = None
    """The model's file in each version's folder. None finds it."""
    runtime: str | None = None
    """None chooses by the model's format and settings."""
    task: str | None = None
    """For a folder that Hugging Face's tools wrote, what it is served for, which names its backend."""
    options: dict[str, Any] = {}
    """For the backend, which says what it takes."""
    allow_remote_code: bool = False
    """Whether a pickle or a Python model may load from a hub or a bucket."""
    device: str = "CPU"
    batching: Literal["auto", "off"] | Batching = "auto"
    queue: QueueLimits = QueueLimits()
    slots: int | None = None
    """Runs at the same time. None lets the runtime choose within the thread budget."""
    processes: int = 1
    """Copies that share the calls, each in a process of its own and each with `slots`. It needs isolation."""
    threads: int | None = None
    """Threads for one run. None is as for `slots`."""
    full_precision: bool = True
    """False lets a device compute in a smaller type where that is its default."""
    sequences: SequenceLimits | None = None
    """Given for a stateful model."""
    class_labels: dict[str, tuple[str, ...]] = {}
    output_ranks: dict[str, int] = {}
    """The rank of one row of each output that a config.pbtxt describes."""
    openvino: OpenVINOOptions = OpenVINOOptions()
    tensorflow: TensorFlowOptions = TensorFlowOptions()

    @property
    def sequence_limits(self) -> SequenceLimits | None:
        """Of either kind of stateful model."""
        return self.sequences or self.triton.sequences

    @property
    def kind(self) -> str:
        return "GraphSpec" if self.task else "ModelSpec"  # to OVMS, a generative model is a graph


class Source(Protocol):
    """Says what should be served. It is asked again at every poll, always from one thread at a time."""

    def specs(self) -> Sequence[Spec]:
        """Raises an `Error` when it cannot tell, in which case its last answer stands."""
        ...


class FixedSource:
    """A source that always gives the same specs."""

    def __init__(self, *specs: Spec) -> None:
        self._specs = specs

    def specs(self) -> Sequence[Spec]:
        return self._specs
