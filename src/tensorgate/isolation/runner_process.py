"""One runner process as the server sees it: the models that it holds, and the batches that are in it."""

import asyncio
import itertools
import math
import socket
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NamedTuple

from tensorgate.core import footprint
from tensorgate.core.scheduling.steps import Steps
from tensorgate.core.scheduling.threads import promise
from tensorgate.core.servable import Call, Leaser
from tensorgate.errors import Error, Overloaded, ProcessLost, TooLarge, Unavailable
from tensorgate.isolation.channel import dump
from tensorgate.isolation.leases import LeaseService
from tensorgate.isolation.pipe import Pipe
from tensorgate.isolation.remote import Report, pack_call
from tensorgate.isolation.runner_host import LARGE_BYTES, QUIET_S, Batch, Cores, Load, RunnerHost, Status
from tensorgate.isolation.supervisor import STOP_WAIT_S, Backoff, Process

LOOP_BYTES = 4 * 2**20
"""Results in a larger buffer may take too long to read on an event loop."""
SLOW_LIST_S = 0.05
"""After this long, the requests of a list that have finished no longer wait for the rest."""
_keys, _batch_numbers = itertools.count(), itertools.count()


Sharing = Literal["never", "reluctantly", "freely"]
"""How readily a model shares a process with others of its kind."""


class RunnerKind(NamedTuple):
    """What models must have in common to share a process."""

    backend: str
    hang_s: float
    pure: bool
    device: str = "CPU"
    python: Path | None = None
    has_sequences: bool = False

    @property
    def grace_s(self) -> float:
        """The least time for which a run that nobody waits for may go on, before its process is killed."""
        if self.pure:
            return 1.0
        return self.hang_s if self.has_sequences else 5.0  # code may hold the state of others' sequences


@dataclass(eq=False)
class HostedModel:
    """One copy of a model, which the pool keeps loaded in some runner process."""

    identity: tuple[str, int, str]
    """The arguments of its `Stats`."""
    load: Load
    kind: RunnerKind
    sharing: Sharing
    file_bytes: int = 0
    on_report: Callable[[Report], None] = lambda report: None
    key: int = field(default_factory=_keys.__next__)
    runner: "Future[RunnerProcess]" = field(default_factory=promise)
    """Where it is. Whenever it has to be loaded again, this is replaced by one that is not done yet."""
    outage: str | None = None
    closed: bool = False
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set if a call waits for it to be loaded again."""
    backoff: Backoff = field(default_factory=Backoff)
    loaded_at: float = 0.0
    load_s: float = 0.0
    """The time of its last load, with the start of the process."""
    longest_run_s: float = 0.0
    request_s: float = math.inf
    """What each request of its last batch took in the runner. Unlike the round trip, a busy server cannot
    lengthen that."""
    calls: "list[Future[RunnerProcess]]" = field(default_factory=list)
    """For each call in progress, where it runs."""
    crashes: int = 0
    """How many it may have caused."""

    def __str__(self) -> str:
        return f"model {self.identity[0]!r}"

    def is_in(self, runner: "RunnerProcess") -> bool:
        return self.runner.done() and not self.runner.exception() and self.runner.result() is runner


@dataclass(slots=True, eq=False)
class Run:
    """A batch that is in a runner process."""

    model: HostedModel
    calls: list[Call]
    pipe: Pipe
    number: int
    began: float
    abandoned_at: float | None = None
    failure: Error | None = None


class RunnerProcess:
    """A child that holds models of one kind. `run` is for any thread, and the rest for the pool's loop."""

    def __init__(self, name: str, kind: RunnerKind, cores: Cores, lease: Leaser) -> None:
        self.kind = kind
        self.cores = cores
        self.models: dict[int, HostedModel] = {}
        self.shared = False
        """Whether more models may be placed here."""
        self.retired_at: float | None = None
        """Since when it has only been finishing its work, in order to be killed."""
        self.runs: dict[int, Run] = {}
        """By number. Whoever removes one owns its pipe."""
        self.ended: Future[str] = promise()
        """What ended it. By then its models have been told to find other places."""
        self.stuck = False
        """Whether a hosted servable's run has long outlasted its callers."""
        self.usual_bytes = 0
        """Its size after its last load."""
        self._loads: dict[int, asyncio.Task[Any]] = {}
        self._loading = 0
        self._idle_pipes: deque[tuple[Pipe, float]] = deque()
        self._listener, theirs = socket.socketpair()
        self._leases = LeaseService(lease, self._listener)
        with theirs:
            build = partial(RunnerHost, theirs.fileno(), cores, kind.pure, kind.grace_s)
            self.process = Process(
                name,
                build,
                self._leases,
                kind.hang_s,
                self._on_reports,
                descriptors=[theirs.fileno(), cores.counts],
                python=kind.python,
            )
        self.link = self.process.link
        self._started = asyncio.create_task(self.process.start(math.inf))

    @property
    def busy(self) -> bool:
        return bool(self.runs or self.link.open_calls)

    @property
    def resident_bytes(self) -> int:
        return footprint.resident_bytes(self.process.pid)

    @property
    def loading(self) -> bool:
        return bool(self._loading)

    async def watch(self) -> str:
        """Returns what ended its service. `finish` must follow."""
        try:
            await self._started
        except Exception as error:
            return f"did not start: {error}"
        return await self.process.watch()

    async def finish(self, fate: str) -> None:
        """Kill what is left, and fail the calls that were in it."""
        with self._leases, self._listener:
            await self.process.kill(fate)
            self.ended.set_result(fate)
            for run in list(self.runs.values()):
                run.pipe.abort()  # a process that it forked may hold the other end open
            self._idle_pipes.clear()

    async def load(self, model: HostedModel) -> Report | dict[str, Any]:
        """What `RunnerHost.load` said. A model is loaded once, however often this is called."""
        if model.key not in self._loads:
            self.models[model.key] = model
            self._loads[model.key] = asyncio.create_task(self._load(model))
        loaded: Report | dict[str, Any] = await asyncio.shield(self._loads[model.key])
        return loaded

    async def unload(self, model: HostedModel, wait_s: float = STOP_WAIT_S) -> None:
        """Raises `TimeoutError` if the model does not close."""
        self.models.pop(model.key, None)
        if loading := self._loads.pop(model.key, None):
            with suppress(ProcessLost):
                async with asyncio.timeout(wait_s):
                    await asyncio.wait([loading])
                    if not loading.exception():
                        await self.link.call(RunnerHost.unload, model.key)

    def run(
        self, model: HostedModel, requests: Sequence[tuple[Any, Call]], in_lanes: bool
    ) -> Steps[list[Any]]:
        """An outcome for each request that was started. If this process has ended, that may be none."""
        calls = [call for _, call in requests]
        portables = [(content, pack_call(call)) for content, call in requests]
        parts = dump(tuple(Batch(model.key, number := next(_batch_numbers), in_lanes, portables)))
        try:
            pipe = self._take_pipe()
            pipe.put_batch(parts)
        except OSError as error:
            yield None
            if wait([self.ended], 1.0).done:
                return []
            raise Unavailable(
                f"cannot pass the request to the process of {model}: {error.strerror}"
            ) from None
        self.runs[number] = run = Run(model, calls, pipe, number, monotonic())
        pipe.wake()
        yield None if self.ended.done() else pipe.fileno()
        outcomes: list[Any] = []
        while len(calls) > 1 and not (self.ended.done() or pipe.is_woken(SLOW_LIST_S)):
            for call, outcome in zip(calls[len(outcomes) :], _read_on(pipe, calls, outcomes), strict=False):
                if call.answer_early:
                    call.answer_early(outcome)
        answered = not self.ended.done() and pipe.wait()
        if not answered or pipe.size > LOOP_BYTES:
            yield None
        if not (answered or run.failure or wait([self.ended], 5.0).done):
            self.link.loop.call_soon_threadsafe(self.process.end, "lost its connection")
            self.ended.result()
        reusable = self.runs.pop(number, None) and answered and pipe.size < LARGE_BYTES
        _read_on(pipe, calls, outcomes)
        if answered:
            model.longest_run_s = max(model.longest_run_s, (now := monotonic()) - run.began)
            model.request_s = pipe.spent_s / max(1, len(outcomes))
            if reusable:
                self._idle_pipes.append((pipe, now))
            return outcomes
        cut_off = calls[len(outcomes) : pipe.running.stop]
        return outcomes + [run.failure or ProcessLost(self.ended.result())] * len(cut_off)

    def close_idle_pipes(self) -> None:
        """Each holds a thread there, and as much memory as its largest batch."""
        cutoff = monotonic() - 2 * QUIET_S
        with suppress(IndexError):
            while self._idle_pipes[0][1] < cutoff:
                self._idle_pipes.popleft()

    def _take_pipe(self) -> Pipe:
        lent = []
        try:
            while not (idle := self._idle_pipes.pop())[0].free:
                lent.append(idle)
            return idle[0]
        except IndexError:
            return Pipe.connect(self._listener)
        finally:
            self._idle_pipes.extend(reversed(lent))

    async def _load(self, model: HostedModel) -> Report | dict[str, Any]:
        self._loading += 1
        self.process.limit_silence(math.inf)  # a load may hold the GIL for as long as it likes
        try:
            await asyncio.shield(self._started)
            return await self.link.call(RunnerHost.load, model.key, model.load, model.identity)
        finally:
            self._loading -= 1
            self.usual_bytes = self.resident_bytes
            if not self._loading:
                self.process.limit_silence(self.kind.hang_s)

    def _on_reports(self, status: Status) -> None:
        self.stuck = status.stuck
        for key, report in status.reports.items():
            if (model := self.models.get(key)) and model.is_in(self):
                model.on_report(report)


def _read_on(pipe: Pipe, calls: list[Call], outcomes: list[Any]) -> list[Any]:
    """Add those that have finished since to `outcomes`, and return them."""
    known = len(outcomes)
    results = _results(pipe, finished)[known:] if (finished := pipe.running.start) > known else []
    outcomes += [_opened(*pair) for pair in zip(results, calls[known:], strict=False)]
    return outcomes[known:]


def _results(pipe: Pipe, count: int) -> list[Any]:
    try:
        return pipe.get_results(count, borrow=True)
    except (Overloaded, TooLarge) as error:
        return [(error.with_traceback(None), None, None)] * count
    except (MemoryError, OSError):
        return [(TooLarge("the server has no memory for the answer; ask for less"), None, None)] * count


def _opened(result: tuple[Any, Any, dict[str, Any] | None], call: Call) -> Any:
    """The outcome, once what the runner wrote into its call is in the caller's own."""
    outcome, call.reply, state = result
    if call.state is not None and state is not None:
        call.state.clear()
        call.state.update(state)
    return outcome
