"""The one shape that everything servable has, and the description of a call to it."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar
from urllib.parse import quote

from tensorgate.core.scheduling.threads import OwnThread
from tensorgate.core.tables import Prediction, Table
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.core.tensors import Tensors, TensorSpec
from tensorgate.errors import Code, Error, InvalidArgument, Unavailable, Unimplemented, brief

T = TypeVar("T")

DEFAULT_SIGNATURE = "serving_default"
NOTHING: Mapping[str, Any] = MappingProxyType({})

Parameter = bool | int | float | str
FINAL = "triton_final_response"
"""True in `Call.reply` with an answer of a stream that is known to be the last."""
FAILED = "triton_failed_response"
"""In `Call.reply`, the message of an error that an empty answer stands for. See `Call.survives_errors`."""


@dataclass(frozen=True, slots=True)
class Signature:
    """The tensors that one way of calling a servable takes and gives.

    The engine holds inputs to their types and shapes, and outputs to their types. An output's shape is only
    what the model declares.
    """

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    strict: bool = True
    """False where the declared shapes are only advice and the runtime decides what it can run."""
    typed: bool = True
    """False where only the names are known, as for a graph. It checks its inputs, which may be opaque."""
    extra_inputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    """Inputs that few callers give, such as weights to override. The runtime has its own value for each."""
    table: Table | None = None
    """For a model of rows and columns. It checks the inputs, which may have other forms than those shown."""
    defaults: Tensors = field(init=False, repr=False, compare=False)
    """The values of the inputs that a caller may leave out."""

    def __post_init__(self) -> None:
        defaults = {name: spec.default for name, spec in self.inputs.items() if spec.default is not None}
        object.__setattr__(self, "defaults", defaults)

    def input(self, name: str) -> TensorSpec | None:
        return self.inputs.get(name) or self.extra_inputs.get(name)


class Via(NamedTuple):
    """How a call arrived, in the words that metrics use."""

    api: str
    interface: str
    method: str
    infers: bool = True
    """False for calls, such as those for metadata, that are counted but not timed."""
    origin: "Via | None" = None
    """For a call made by a pipeline, how the pipeline was called."""


RESERVED_PARAMETERS = frozenset(
    {"priority", "timeout", "signature_name", "sequence_id", "sequence_start", "sequence_end"}
)
"""Those of a request that the server itself acts on."""
IN_PROCESS = Via("Python", "in-process", "infer")


@dataclass(slots=True)
class SequenceStep:
    """A call's place in a sequence of calls to a stateful servable."""

    id: int | str
    """0 with `start` asks the servable to choose an id, which it writes here."""
    start: bool = False
    end: bool = False
    slot: int | None = None
    """Its place among the sequences of one instance, for a model that keeps their state itself."""


class Timeout(NamedTuple):
    """The time that a request allows itself, which a model may take for its time in the queue alone."""

    seconds: float
    deadline: float | None
    """The call's, without it."""


class Caller(NamedTuple):
    """The model whose own code made a call."""

    name: str
    version: int
    process: int
    processes: int
    waits: bool
    """Whether that process can run nothing else until the call is answered."""
    depth: int
    """How many such calls led to this one, itself included."""


Batch = tuple[int, int, float]
"""The requests and the rows of one run, and when it began. It is a plain tuple since every run makes one."""
NOT_YET_RUN: Batch = (0, 0, math.inf)


class NodeTime(NamedTuple):
    """What one node of a pipeline took of one request. The queue, run and batch are of its last shard."""

    start_s: float
    """After the pipeline began."""
    total_s: float
    runs: int
    queue_s: float | None
    run_s: float | None
    batch: Batch | None
    failed: bool


@dataclass(slots=True)
class Call:
    """Everything about one request except its content. Times are read from `time.monotonic`."""

    via: Via = IN_PROCESS
    deadline: float | None = None
    trace: tuple[str, str] | None = None
    """The caller's W3C `traceparent`, and its `tracestate`, which may be empty."""
    admin: bool = False
    """Whether it carried the admin key."""
    signature: str = DEFAULT_SIGNATURE
    outputs: tuple[str, ...] | None = None
    """The outputs wanted, or None for all. A servable may return more; the engine drops them."""
    out: Tensors | None = None
    """Arrays for results. A servable may fill them itself and return them; else the engine copies."""
    priority: int = 0
    """1 is served first, then 2, and so on. 0, for none, comes last."""
    parameters: Mapping[str, Parameter] | None = None
    sequence: SequenceStep | None = None
    state: dict[str, Any] | None = None
    """A sequence's memory, which a stateful runtime reads before the run and rewrites after it."""
    process: int | None = None
    """Which of a model's `processes` must run it, from 0. None leaves the choice to the server."""
    blocking: bool = False
    """The caller has a thread and no event loop: block that thread rather than suspend."""
    task: Task[Any, Any] = TENSORS
    began: float = field(default_factory=time.monotonic)
    ran: tuple[float, float, float] | None = None
    """Set by a model: when the call reached it, began to run and finished."""
    cheap: bool = False
    """Set by a model that answered on the caller's event loop, with no queue and no other thread."""
    reply: Mapping[str, Parameter] | None = None
    """Set by a servable that has parameters for the response."""
    id: str = ""
    """The client's name for the request, in the body of a KServe call."""
    caller: Caller | None = None
    survives_errors: bool = False
    """Whether the reader of its stream looks for `FAILED`. If not, the first error ends the stream."""
    timeout: Timeout | None = None
    suspect: bool = False
    """Its first run ended with the death of a process, so it must now run with no other."""
    more_ready: bool = field(default=False, init=False)
    """Set with a small answer of a stream whose next follows at once, so that they may travel together."""
    abandoned: bool = field(default=False, init=False)
    """Set once nobody waits for the answer. A long run may look at this, and stop."""
    answer_early: Callable[[Any], None] | None = field(default=None, init=False)
    """In a list for `Runner.run_each`: gives the caller its outcome now, while a later request is slow."""

    # The rest is for the request log. A time of 0 has not come.
    request_id: bytes = field(default=b"", init=False)
    """Read it with `metrics.request_ids.request_id`."""
    model: str = field(default="", init=False)
    """Set when its lease ends, like the next two."""
    version: int = field(default=0, init=False)
    code: Code | None = field(default=None, init=False)
    """How it failed."""
    received: float = field(default=0.0, init=False)
    """When the last of its body came, if that had to be waited for."""
    load_s: float = field(default=0.0, init=False)
    """How long it waited for its model to be loaded or compiled."""
    entered: float = field(default=0.0, init=False)
    """When the servable was called."""
    first_answer: float = field(default=0.0, init=False)
    """When its stream first gave something."""
    left: float = field(default=0.0, init=False)
    """When the servable returned, unless the call was cheap."""
    batch: Batch | None = field(default=None, init=False)
    nodes: dict[str, NodeTime] | None = field(default=None, init=False)


class Message(NamedTuple):
    """What passes either way in a session: any of the inputs or outputs, for one moment."""

    tensors: Tensors
    timestamp: int | None = None


class Box(NamedTuple):
    name: str
    remarks: tuple[str, ...] = ()
    model: str | None = None
    """The servable that it calls."""


class Arrow(NamedTuple):
    source: int
    """A place in `Diagram.boxes`, like `target`."""
    target: int
    label: str
    kind: Literal["plain", "gathers", "side"] = "plain"


class Diagram(NamedTuple):
    """The request comes first and the response last. An arrow to an earlier box closes a loop."""

    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]


@dataclass(frozen=True, slots=True)
class Description:
    """What a servable says about itself."""

    signatures: Mapping[str, Signature]
    platform: str
    info: Mapping[str, Any] = field(default_factory=dict)
    """The model's own metadata: nested mappings with text leaves."""
    native: Mapping[str, bytes] = field(default_factory=dict)
    """Descriptions in the model format's own encoding, for a protocol that shows them as stored."""
    class_labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of the classes that an output scores."""
    schemas: Mapping[str, Any] = field(default_factory=dict)
    """JSON Schemas of what `predict` takes and gives, as "request" and "response"."""
    prediction: Prediction | None = None
    """None stands for the only output, or for all by name."""
    output_ranks: Mapping[str, int] = field(default_factory=dict)
    """The rank of an output without its batch dimension, where a configuration states it."""
    stateful: bool = False
    streams: bool = False
    """One request may have any number of answers, so it should go to `Servable.stream`."""
    decoupled: bool = False
    """The answers that it streams need not wait for those to earlier requests."""
    reads_sequences: bool = False
    """It takes `Call.sequence` although it is not stateful, as when it passes that on to another."""
    queue_timeouts: bool = False
    """A request's own timeout is not a deadline, and bounds at most its wait in the queue."""
    sessions: bool = False
    """The requests of one stream belong together, so they should go to `Servable.session`."""
    takes_http: bool = False
    """Its input is a client's whole HTTP request, and not a tensor."""
    adapts_shape: bool = False
    """Inputs may differ from the shapes shown, and the model is rebuilt to fit them."""
    members: tuple[tuple[str, int | None], ...] = ()
    """The name and version of each servable that it calls. It is ready only while they are."""
    diagram: Diagram | None = None
    """The nodes of a pipeline or graph, for drawing."""
    tasks: tuple[Task[Any, Any], ...] = (TENSORS,)
    """What it can be asked to do, the main one first."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """What its backend decided at load, for `Servable.notes`."""
    second_signature: str | None = None
    """Its inputs have names of their own, so a request that has one of them need not name the signature."""

    @classmethod
    def of_tasks(cls, platform: str, *tasks: Task[Any, Any]) -> Self:
        """For a servable that takes no tensors."""
        return cls({DEFAULT_SIGNATURE: Signature({}, {}, typed=False)}, platform, tasks=tasks)

    @property
    def main_signature(self) -> Signature:
        """For a protocol that can show only one."""
        return self.signatures.get(DEFAULT_SIGNATURE) or next(
            iter(self.signatures.values()), Signature({}, {})
        )

    @property
    def takes_table(self) -> bool:
        return (main := self.signatures.get(DEFAULT_SIGNATURE)) is not None and main.table is not None

    def url_paths(self, name: str) -> list[str]:
        """Where a REST client calls it, for each of its tasks."""
        escaped = quote(name, "")
        return [f"/v3/{escaped}"] if self.takes_http else [task.url_path(escaped) for task in self.tasks]

    def signature_for(self, inputs: Iterable[str], named: str) -> str:
        """The signature that takes a request with these inputs."""
        second = self.second_signature if named == DEFAULT_SIGNATURE else None
        return second if second and not self.signatures[second].inputs.keys().isdisjoint(inputs) else named

    def signature(self, name: str = DEFAULT_SIGNATURE) -> Signature:
        try:
            return self.signatures[name]
        except KeyError:
            raise InvalidArgument(
                f"there is no signature {brief(name)}; expected one of {sorted(self.signatures)}"
            ) from None


class Servable(ABC):
    """One loaded version of anything that answers calls: a model, a pipeline or a graph.

    All have this shape, so they nest, and callers cannot tell them apart. Calls come through a lease, from
    any thread or event loop. A request and its results have the types of `call.task`, which is one of the
    description's tasks.
    """

    can_block = False
    """Whether `infer` honours `Call.blocking`, and so can run with no event loop."""

    @property
    @abstractmethod
    def description(self) -> Description: ...

    @abstractmethod
    async def infer(self, request: Any, call: Call, /) -> Any:
        """Answer a validated request, without writing to it. No later call may overwrite the result."""

    async def stream(self, request: Any, call: Call, /) -> AsyncGenerator[Any]:
        """The answers to one request, as they are made. Closing the generator cancels the work."""
        yield await self.infer(request, call)

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        """A two-way stream. An `Error` in either direction stands for one refused message only."""
        raise Unimplemented("only a graph can hold a session")

    @property
    def dormant(self) -> bool:
        """Whether it is out of memory just now, under a budget. A call brings it back."""
        return False

    async def wake(self, call: Call) -> None:  # noqa: B027 - most servables are never dormant
        """Return once it is in memory."""

    def outage(self) -> str | None:
        """Why it cannot answer just now although it is loaded, as while a run is stuck."""
        return None

    def busy_s(self) -> float:
        """How long its oldest work outside the thread pool has run. In a child, too long gets it killed."""
        return 0.0

    def notes(self) -> Mapping[str, str]:
        """Decisions an operator may want to know about, by topic."""
        return NOTHING

    def close(self) -> None:  # noqa: B027 - most servables hold nothing that needs closing
        """Free what the servable holds. Called once, off the event loop, after the last lease ends."""


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Finish a blocking call on this thread. It never suspends, so it needs no event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    work.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


class Leased(Protocol):
    """One version of a servable, pinned for one call until the `with` block ends."""

    @property
    def version(self) -> int: ...

    @property
    def description(self) -> Description: ...

    @property
    def can_block(self) -> bool: ...

    async def infer(self, inputs: Tensors) -> Tensors: ...

    def stream(self, task: Task[Any, Any], request: Any) -> AsyncGenerator[Any]: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any, /) -> None: ...


class Leaser(Protocol):
    """How a servable that is made of others reaches them. With no call, nothing is counted."""

    def __call__(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased: ...


class StillLoading(Unavailable):
    def __init__(self, message: str, progress: Future[None]) -> None:
        super().__init__(message)
        self.progress = progress
        """Completes when asking again is worthwhile."""


class NotDescribed(Unavailable):
    """A `Leaser` cannot hold up an event loop while a dormant model is loaded for the first time."""

    def __init__(self, message: str, load: Future[None] | None = None) -> None:
        super().__init__(message)
        self.load = load


async def lease_described(lease: Leaser, name: str, version: int | None, call: Call | None) -> Leased:
    try:
        return lease(name, version, call)
    except NotDescribed as dormant:
        if dormant.load:
            await asyncio.wrap_future(dormant.load)
        return lease(name, version, call)


@dataclass(frozen=True, slots=True)
class Traits:
    """What a model's graph proves about it."""

    mixes_rows: str | None
    """Why requests may not be joined along their first dimension, or None if they may."""
    fixed_work: bool
    """Whether the time of a run depends on the shapes of the inputs alone."""
    hazard: str | None = "its graph is not analysed"
    """Why a request could crash, hang or exhaust the process that runs the model, or None if none can."""
    cost: Callable[[Mapping[str, tuple[int, ...]]], int | None] | None = field(
        default=None, compare=False, repr=False
    )
    """Where there is no hazard: for these input shapes, at most how many bytes a run's tensors take. It
    gives None for shapes that it cannot vouch for."""


class Runner(ABC):
    """A model as its library has loaded it, which the engine gives a queue, batching and statistics.

    `run` blocks, and is called from up to `slots` threads at once. A subclass needs only that method and a
    `description`. For a task that streams, `run` returns an iterator of the results.
    """

    description: Description
    traits = Traits("its backend does not say that its rows are independent", fixed_work=False)
    slots: int = 1
    streams: int | None = None
    """Runs that the runtime really executes side by side, where that differs from `slots`."""
    threads: int = 1
    """The cores that one run keeps busy."""
    lanes: int = 0
    """If not 0, it can also do this many runs at once on one thread each, which gets more done under load."""
    in_lanes = False
    """Whether to run that way now. The scheduler sets it."""
    takes_lists = 1
    """How many waiting requests `run_each` may be given at once. Above 1, requests are never merged."""
    thread: OwnThread | None = None
    """The one thread on which its work must happen. `run` gets there by itself, but is spared that hop if it
    is called there."""
    steps: Callable[[Sequence[tuple[Any, Call]]], Generator[int | None, None, list[Any]]] | None = None
    """For a runner in another process: `run_each` in the form that `scheduling.steps` describes."""
    renames_itself = False
    """Whether it has applied `mapping_config.json`, because its settings go by the served names."""
    tolerance: tuple[float, float] = (1e-4, 1e-5)
    """The relative and absolute difference within which two of its answers count as the same."""

    @abstractmethod
    def run(self, request: Any, call: Call, /) -> Any: ...

    def run_each(self, requests: Sequence[tuple[Any, Call]], /) -> Iterable[Any]:
        """Run several requests on one slot. For each, in order, its result or the exception in its place."""
        for request, call in requests:
            try:
                yield self.run(request, call)
            except Exception as error:
                yield error

    def interrupt(self, call: Call) -> None:  # noqa: B027 - a run that cannot be stopped is waited for
        """Ask this call's run, if it has one, to stop and raise. It is on another thread; do not block."""

    def outage(self) -> str | None:
        """Why the model itself says that it cannot answer just now. It must not block."""
        return None

    def notes(self) -> Mapping[str, str]:
        """As for a `Servable`, where they can change. Others belong in the description."""
        return NOTHING

    def open_lanes(self) -> None:  # noqa: B027 - few runtimes have them
        """Spend the memory that `lanes` take, where they pay."""

    def prepare(self, inputs: Tensors) -> Future[Any] | None:
        """Begin, without blocking, slow work that `run` would otherwise wait for, such as a compilation."""
        return None

    def close(self) -> None:  # noqa: B027 - most runtimes free a model with its last reference
        """Free the model. No run is in progress."""


class RunnerWrapper(Runner):
    """The base of a runner that changes requests or results on their way to and from one other."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.description, self.tolerance = runner.description, runner.tolerance
        self.slots, self.threads = runner.slots, runner.threads

    def interrupt(self, call: Call) -> None:
        self._runner.interrupt(call)

    def close(self) -> None:
        self._runner.close()
