"""Running a model on its caller's own thread or event loop, with no queue and no thread pool."""

import types
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from threading import get_ident
from time import monotonic

from tensorgate.core.scheduling.batching import Batcher
from tensorgate.core.scheduling.queue import Job, Outcome
from tensorgate.core.servable import Call, Runner
from tensorgate.core.tensors import Tensors, size_in_bytes

CHEAP_S = 200e-6
"""A call this short may run on the event loop, where it saves two hops between threads."""
MAX_OVERRUNS = 3
"""Overruns in a row that send a shape back to the threads. One alone is usually the system's doing."""
RETRY_S = 1.0
"""Then it is tried on the loop again: under load the pool waits for the GIL, and never proves it cheap."""
MAX_SHAPES = 1024

_SHAPE = attrgetter("shape")


@dataclass(slots=True)
class Cost:
    seconds: float
    overruns: int = 0


class CheapShapes(dict[Hashable, Cost]):
    """The input shapes whose calls were measured as cheap."""

    def __init__(self) -> None:
        self.demoted: dict[Hashable, float] = {}
        """Those that overran, and when."""

    def retry_demoted(self, now: float) -> None:
        for shapes, since in list(self.demoted.items()):
            if now - since >= RETRY_S and self.demoted.pop(shapes, 0.0):
                self.setdefault(shapes, Cost(CHEAP_S, MAX_OVERRUNS - 1))

    def observe(self, shapes: Hashable, seconds: float) -> None:
        cost = self.get(shapes)
        if cost is None:
            if seconds <= CHEAP_S:
                if len(self) >= MAX_SHAPES:
                    self.clear()
                self[shapes] = Cost(seconds)
        elif seconds <= CHEAP_S:
            cost.seconds, cost.overruns = seconds, 0
        else:
            cost.overruns += 1
            if cost.overruns >= MAX_OVERRUNS:
                self.pop(shapes, None)
                if seconds <= 10 * CHEAP_S and len(self.demoted) < MAX_SHAPES:  # else a try costs too much
                    self.demoted[shapes] = monotonic()


def shapes_of(inputs: Tensors) -> Hashable:
    return (*inputs, *map(_SHAPE, inputs.values()))


LOOP_SLICE_S = 0.001
"""How long one model may hold an event loop before the loop gets a turn."""
MAX_LOOP_BATCH = 128
MERGE_ON_LOOP_BYTES = 16 * 1024
"""Above this, copying a cheap request into a batch costs more than its own run."""
CONCURRENT_TURNS = 8
"""Turns with a lone call after which cheap calls stop waiting for others to join them."""


@dataclass(slots=True)
class LoopBatch:
    """Alike calls that reached a model in one turn of an event loop. The first to wake runs them all.

    Even where they cannot be merged, running them back to back keeps the runtime's code in the CPU's cache.
    """

    room: int
    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] | None = None
    """Empty if no slot was free."""


class DirectRuns:
    """Runs a model's calls without its queue, whenever one of its slots is free.

    A caller that may block runs the model on its own thread. A call whose shapes were measured as cheap
    runs on its event loop, together with the like calls of the same turn of that loop.
    """

    def __init__(
        self,
        runner: Runner,
        batcher: Batcher,
        claim_slot: Callable[[], bool],
        release_slot: Callable[..., None],
    ) -> None:
        """`release_slot` takes the rows of each run that was made with the slot."""
        self.cheap = CheapShapes()
        self._runner = runner
        self._batcher = batcher
        self._claim_slot = claim_slot
        self._release_slot = release_slot
        self._turns: dict[Hashable, LoopBatch] = {}
        self._concurrent_turns = 0
        self._held_loop_s = 0.0

    def run(self, inputs: Tensors, call: Call, cheap_shapes: Hashable = None) -> Tensors:
        """Run one call now, with a slot that the caller has claimed."""
        rows, started = _rows(inputs), monotonic()
        try:
            outputs: Tensors = self._runner.run(inputs, call)
        finally:
            finished = monotonic()
            if call.via.infers:
                self._release_slot(rows)
            else:  # a rollout's replay
                self._release_slot()
        call.ran, call.batch = (started, started, finished), (1, rows, started)
        if cheap_shapes:
            self.cheap.observe(cheap_shapes, finished - started)
        return outputs

    async def run_cheap(self, inputs: Tensors, call: Call, shapes: Hashable, cost: Cost) -> Tensors | None:
        """At once if calls come singly, else with those of this turn of the loop. None: go to the queue."""
        if call.blocking or not (self._concurrent_turns or self._held_loop_s >= LOOP_SLICE_S):
            self._held_loop_s += cost.seconds
            return self.run(inputs, call, shapes) if self._claim_slot() else None

        key = (get_ident(), shapes, call.signature, call.outputs)
        if (turn := self._turns.get(key)) is None:
            turn = self._turns[key] = LoopBatch(
                room=min(MAX_LOOP_BATCH, int(LOOP_SLICE_S / (cost.seconds or 1e-9)))
            )
        place = len(turn.jobs)
        if place >= turn.room:
            return None
        turn.jobs.append(Job(inputs, call))
        try:
            await _next_turn()
        finally:
            if self._turns.get(key) is turn:
                del self._turns[key]
        if turn.outcomes is None:
            turn.outcomes = self._run_turn(turn.jobs, shapes) if self._claim_slot() else []
        outcome = turn.outcomes[place] if turn.outcomes else None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _run_turn(self, jobs: list[Job], shapes: Hashable) -> list[Outcome]:
        self._held_loop_s = 0.0
        self._concurrent_turns = CONCURRENT_TURNS if len(jobs) > 1 else max(0, self._concurrent_turns - 1)
        first, batcher = jobs[0], self._batcher
        key, rows = batcher.classify(first.inputs, first.call)
        merge = batcher.merges and key is not None and size_in_bytes(first.inputs) <= MERGE_ON_LOOP_BYTES
        step = max(1, batcher.max_rows // rows) if merge else 1
        runs = [jobs[start : start + step] for start in range(0, len(jobs), step)]
        for job in jobs:
            job.key, job.rows = key, rows
        started = monotonic()
        try:
            outcomes = [outcome for run in runs for outcome in batcher.run(run)]
        finally:
            finished = monotonic()
            self._release_slot(*[rows * len(run) for run in runs])
        ran = (started, started, finished)
        for run in runs:
            batch = len(run), rows * len(run), started
            for job in run:
                job.call.ran, job.call.batch = ran, batch
        self.cheap.observe(shapes, (finished - started) / len(jobs))
        return outcomes


@types.coroutine
def _next_turn() -> Generator[None]:
    """`asyncio.sleep(0)` without its checks and its extra frame."""
    yield


def _rows(inputs: Tensors) -> int:
    for array in inputs.values():
        return len(array) if array.ndim else 1
    return 1
