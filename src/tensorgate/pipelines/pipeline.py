"""Runs a pipeline. A node runs for all its shards before its readers start, which fills a model's batches."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cache, lru_cache, partial
from time import monotonic
from typing import Any

import numpy as np

from tensorgate.config.pipelines import MAX_SHARDS, PipelineSpec
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import INQUIRY
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    NOTHING,
    Call,
    Description,
    NodeTime,
    SequenceStep,
    Servable,
    Via,
)
from tensorgate.core.tensors import Array, Tensors, TensorSpec, format_shape
from tensorgate.errors import Error, InvalidArgument, NoResults, NotFound, Overloaded, Unimplemented
from tensorgate.pipelines.drawing import diagram
from tensorgate.pipelines.nodes import PLATFORM, PipelineNode
from tensorgate.pipelines.topology import REQUEST, RESPONSE, Feed, ScheduledStep, Stage, Topology, schedule

LOOP_COPY_BYTES = 4 * 2**20
"""A larger gather would hold the event loop for a millisecond or more, so it goes to a thread."""

MAX_WAITING_SHARDS = 2048
"""The shards that all requests to a pipeline may have waiting at once: half of a model's default queue."""
FAIR_SHARE = 8
"""A wave takes at most one part in so many of the free room, so that requests even out."""

_OF_SEQUENCES = ("sequence_id", "sequence_start", "sequence_end")


@cache
def _node_via(via: Via) -> Via:
    return Via("Pipeline", "in-process", "infer", origin=via.origin or via)


class Pipeline(Servable):
    """A servable that answers a request by running its nodes in the order of their links.

    Only the nodes behind the requested outputs run, and independent ones overlap. The first failure cancels
    the rest, and its message names the node. The pipeline owns `code`, and closes it with itself.
    """

    def __init__(
        self, spec: PipelineSpec, topology: Topology, nodes: Mapping[str, PipelineNode], code: Servable
    ) -> None:
        self.spec = spec
        self.topology = topology
        self.nodes = nodes
        self.throttle = ShardThrottle()
        self._code = code
        self._order = SequenceOrder(spec.name)
        self._schedule = lru_cache(64)(partial(schedule, topology))
        self._all_outputs = tuple(topology.signature.outputs)
        labels = {
            feed.name: names
            for feed in topology.outputs
            if feed.node in nodes and (names := nodes[feed.node].description.class_labels.get(feed.output))
        }
        members = tuple((node.model_name, node.version) for node in spec.entry.nodes if node.model_name)
        self._description = Description(
            {DEFAULT_SIGNATURE: topology.signature},
            PLATFORM,
            class_labels=labels,
            stateful=any(node.description.stateful for node in nodes.values()),
            streams=bool(topology.streaming),
            decoupled=bool(topology.streaming),
            members=members,
            diagram=diagram(topology, nodes),
        )

    @property
    def description(self) -> Description:
        return self._description

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        if call.via == INQUIRY:
            raise NotFound("its models keep the sequences")
        if self.topology.streaming:
            raise Unimplemented(
                f"ensemble {self.spec.name!r} is decoupled, so it may give many responses; "
                "call it with ModelStreamInfer"
            )
        if call.sequence and self._description.stateful:
            async with self._order.turn(inputs, call):
                return await self._answer(inputs, call)
        return await self._answer(inputs, call)

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        if not self.topology.streaming:
            yield await self.infer(inputs, call)
            return
        wanted = call.outputs or self._all_outputs
        async with self._order.turn(inputs, call) as end_turn:
            run = _Execution(self, inputs, call)
            async with aclosing(run.answers(self._schedule(wanted), wanted, end_turn)) as answers:
                async for outputs in answers:
                    yield outputs

    async def _answer(self, inputs: Tensors, call: Call) -> Tensors:
        wanted = call.outputs or self._all_outputs
        run = _Execution(self, inputs, call)
        for stage in self._schedule(wanted):
            if len(stage.jobs) == 1:
                await run.perform(stage.jobs[0])
            else:
                await run.perform_together(stage.jobs)
            run.forget(stage.spent)
        return await run.response(wanted)

    def outage(self) -> str | None:
        """Of its own code. The engine looks at the models that it calls."""
        return self._code.outage()

    def notes(self) -> Mapping[str, str]:
        return self._code.notes()

    def close(self) -> None:
        self._code.close()


class _Execution:
    """One request's way through a pipeline."""

    __slots__ = ("_began", "_call", "_counts", "_failed", "_pipeline", "_sequence", "_times", "_values")

    def __init__(self, pipeline: Pipeline, inputs: Tensors, call: Call) -> None:
        self._pipeline = pipeline
        self._call = call
        self._values: dict[str, list[Tensors]] = {}
        """Each node's outputs, shard by shard. The innermost split varies fastest."""
        self._counts: dict[str, int] = {}
        self._failed = False
        self._sequence = call.sequence
        self._began = monotonic()
        self._times: dict[str, NodeTime] = {}
        call.nodes = self._times
        self.keep(REQUEST, [inputs])

    async def answers(
        self, stages: Sequence[Stage], wanted: Sequence[str], on_stream: Callable[[], None]
    ) -> AsyncGenerator[Tensors]:
        """The stages after a streaming node run once for each of its answers, in turn."""
        for number, stage in enumerate(stages):
            job = stage.jobs[0]
            if job.step.name not in self._pipeline.topology.streaming:
                await self.perform_together(stage.jobs)
                continue
            node = self._pipeline.nodes[job.step.name]
            inputs, call = await self._inputs(job, 0, 1), self._node_call(node, job)
            on_stream()
            async with aclosing(node.stream(inputs, call)) as items:
                while (outputs := await self._next(items, job, call)) is not None:
                    self._note_reply(call)
                    self.keep(job.step.name, [outputs])
                    async with aclosing(self.answers(stages[number + 1 :], wanted, on_stream)) as rest:
                        async for answer in rest:
                            yield answer
            return
        yield await self.response(wanted)

    async def perform(self, job: ScheduledStep) -> None:
        step = job.step
        node = self._pipeline.nodes[step.name]
        if not step.level:
            self.keep(step.name, [await self._run_node(node, job, 0, 1)])
            return
        runs = math.prod(self._counts[split] for split in step.level)
        results: list[Tensors] = [{}] * runs

        async def run_shard(index: int) -> None:
            results[index] = await self._run_node(node, job, index, runs)

        await self._pipeline.throttle.run(runs, run_shard, lambda: node.cheap)
        self.keep(step.name, results)

    async def perform_together(self, jobs: Sequence[ScheduledStep]) -> None:
        done = {job.step.name: asyncio.Event() for job in jobs}

        async def when_fed(job: ScheduledStep) -> None:
            for feed in job.step.feeds:
                if feed.node in done:
                    await done[feed.node].wait()
            if self._failed:  # and its cancellation is on the way
                return
            try:
                await self.perform(job)
            except Exception:
                self._failed = True
                raise
            done[job.step.name].set()

        await together(map(when_fed, jobs))

    def keep(self, name: str, results: list[Tensors]) -> None:
        if name in self._pipeline.topology.splits:
            results = [shard for outputs in results for shard in self._split(name, outputs)]
        self._values[name] = results

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            del self._values[name]

    async def response(self, wanted: Sequence[str]) -> Tensors:
        if self._pipeline.spec.is_ensemble:  # as Triton's do, even outside a sequence
            step = self._sequence or SequenceStep(0)
            self._call.reply = dict(zip(_OF_SEQUENCES, (step.id, step.start, step.end), strict=True))
        outputs = {}
        for feed in self._pipeline.topology.outputs:
            if feed.name not in wanted:
                continue
            if feed.gathers:
                outputs[feed.name] = await self._gather(
                    RESPONSE, feed, 0, (self._call.out or {}).get(feed.name)
                )
            elif (array := self._values[feed.node][0].get(feed.output)) is not None:
                outputs[feed.name] = _rebatched(array, feed) if feed.batch else array
        return outputs

    async def _run_node(self, node: PipelineNode, job: ScheduledStep, index: int, runs: int) -> Tensors:
        inputs, call = await self._inputs(job, index, runs), self._node_call(node, job)
        try:
            outputs = await node.run(inputs, call)
        except BaseException as error:
            self._note_time(
                job, call, failed=isinstance(error, Exception) and not isinstance(error, Overloaded)
            )
            if isinstance(error, Error):
                raise self._located(error, job, index) from error
            raise
        self._note_time(job, call)
        if call.reply:
            self._note_reply(call)
        return outputs

    async def _next(self, items: AsyncIterator[Tensors], job: ScheduledStep, call: Call) -> Tensors | None:
        try:
            outputs = await anext(items, None)
        except Error as error:
            self._note_time(job, call, failed=True, runs=0)
            raise self._located(error, job, 0) from error
        self._note_time(job, call, runs=outputs is not None)
        return outputs

    def _note_time(self, job: ScheduledStep, call: Call, failed: bool = False, runs: int = 1) -> None:
        """A node's time runs from the start of its first shard to the end of its last."""
        start_s, queue_s, run_s = call.began - self._began, None, None
        if earlier := self._times.get(job.step.name):
            start_s, runs = min(start_s, earlier.start_s), runs + earlier.runs
            failed |= earlier.failed
        if ran := call.ran:
            queue_s, run_s = ran[1] - ran[0], ran[2] - ran[1]
        total_s = monotonic() - self._began - start_s
        self._times[job.step.name] = NodeTime(start_s, total_s, int(runs), queue_s, run_s, call.batch, failed)

    def _node_call(self, node: PipelineNode, job: ScheduledStep) -> Call:
        caller, sequence = self._call, self._sequence
        call = Call(
            _node_via(caller.via),
            caller.deadline,
            caller.trace,
            outputs=job.outputs,
            priority=caller.priority,
            parameters=caller.parameters,
            timeout=caller.timeout and caller.timeout._replace(deadline=caller.deadline),
            id=caller.id,
            caller=caller.caller,
        )
        if sequence and (node.description.stateful or node.description.reads_sequences):
            call.sequence = SequenceStep(sequence.id, sequence.start, sequence.end)
        return call

    def _note_reply(self, call: Call) -> None:
        """In an ensemble, a response's parameters may say to which sequence the later steps belong."""
        reply = call.reply or NOTHING
        if self._pipeline.spec.is_ensemble and any(key in reply for key in _OF_SEQUENCES):
            name, start, end = map(reply.get, _OF_SEQUENCES)
            known = self._sequence.id if self._sequence else 0
            self._sequence = SequenceStep(
                name if isinstance(name, int | str) else known, bool(start), bool(end)
            )

    async def _inputs(self, job: ScheduledStep, index: int, runs: int) -> Tensors:
        """An optional tensor that its source left out is left out here too."""
        inputs = {}
        for feed in job.step.feeds:
            if feed.gathers:
                inputs[feed.name] = await self._gather(job.step.name, feed, index)
                continue
            # A source outside some of the splits has fewer shards, each shared by a row of runs.
            shards = self._values[feed.node]
            if (array := shards[index * len(shards) // runs].get(feed.output)) is not None:
                inputs[feed.name] = _rebatched(array, feed) if feed.batch else array
        return inputs

    def _located(self, error: Error, job: ScheduledStep, index: int) -> Error:
        """A copy, since the requests of one batch may share an error. Its constructor could take anything."""
        shard = f", shard {index}" if job.step.level else ""
        located = Error.__new__(type(error), f"{self._place(job.step.name)}{shard}: {error}")
        vars(located).update(vars(error), nodes=self._times)
        return located

    def _split(self, name: str, outputs: Tensors) -> list[Tensors]:
        """Each shard is a view."""
        spec = self._pipeline.spec
        refusal = InvalidArgument if name == REQUEST and not spec.ovms else Error
        fixed = self._pipeline.topology.splits[name]
        sizes = {array.shape[0] if array.ndim else None for array in outputs.values()}
        count = sizes.pop() if len(sizes) == 1 else None
        if count is None or (isinstance(fixed, int) and count != fixed):
            shapes = ", ".join(f"{key!r} {format_shape(array.shape)}" for key, array in outputs.items())
            expected = fixed if isinstance(fixed, int) else "one size"
            raise refusal(
                f"{self._place(name)}: cannot split {shapes}; expected {expected} in the first dimension"
            )
        if count > MAX_SHARDS:
            raise refusal(f"{self._place(name)}: cannot split into {count} shards; the limit is {MAX_SHARDS}")
        if not count and spec.ovms:
            raise NoResults(f"{self._place(name)}: the split has no shards, so there are no results")
        self._counts[name] = count
        return [{key: array[index, ...] for key, array in outputs.items()} for index in range(count)]

    async def _gather(self, target: str, feed: Feed, index: int, out: Array | None = None) -> Array:
        counts = [self._counts[split] for split in feed.gathers]
        if not (size := math.prod(counts)):
            smallest = [dim if isinstance(dim, int) else dim.low for dim in feed.spec.shape or ()]
            return np.empty((0, *smallest[1:]), feed.spec.dtype)
        shards = [shard[feed.output] for shard in self._values[feed.node][index * size : (index + 1) * size]]
        shape, dtype = shards[0].shape, shards[0].dtype
        for number, shard in enumerate(shards):
            if shard.shape != shape or shard.dtype != dtype:
                first, other = TensorSpec(dtype, shape), TensorSpec(shard.dtype, shard.shape)
                raise Error(
                    f"{self._place(target)}: cannot gather {feed.name!r}: "
                    f"shard 0 is {first}, but shard {number} is {other}"
                )
        whole = (*counts, *shape)
        if out is not None and out.shape == whole and out.dtype == dtype and out.flags.c_contiguous:
            # Never on a thread, which could still be writing to the caller's array after a cancellation.
            np.stack(shards, out=out.reshape(size, *shape))
            return out
        large = size * shards[0].nbytes > LOOP_COPY_BYTES
        return (await asyncio.to_thread(np.stack, shards) if large else np.stack(shards)).reshape(whole)

    def _place(self, node: str) -> str:
        spec = self._pipeline.spec
        return (
            f"in ensemble {spec.name!r}, step {node!r}"
            if spec.is_ensemble
            else f"pipeline {spec.name!r}, node {node!r}"
        )


def _rebatched(array: Array, feed: Feed) -> Array:
    if array.ndim + feed.batch != len(feed.spec.shape or ()):
        return array
    return array[None] if feed.batch > 0 else array[0, ...] if len(array) == 1 else array


async def together(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure cancels the rest, and is raised as it is once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


class ShardThrottle:
    """Limits how many shards of a pipeline wait in models' queues at once.

    Shards go out in waves, which shrink when a queue refuses some. A wave is queued in one turn of the loop,
    and so shares batches.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # requests may come from several event loops
        self._free = MAX_WAITING_SHARDS

    async def run(
        self, count: int, run_shard: Callable[[int], Awaitable[None]], cheap: Callable[[], bool]
    ) -> None:
        """While `cheap` says that a shard finishes without waiting, they run in turn and cost no task."""
        pending = deque(range(count))
        width = count
        refused: list[int] = []

        async def attempt(index: int) -> None:
            try:
                await run_shard(index)
            except Overloaded:
                refused.append(index)

        while pending:
            with self._reserved(1 if cheap() else min(width, len(pending))) as size:
                if size == 1:
                    await run_shard(pending.popleft())  # if even one is refused, so is the request
                    width = min(2 * width, count)
                    continue
                await together(attempt(pending.popleft()) for _ in range(size))
            # The queue may be shorter than the default, or busy with other callers.
            width = max(1, size - len(refused)) if refused else width + 1
            pending.extendleft(refused)
            refused.clear()

    @contextmanager
    def _reserved(self, wanted: int) -> Iterator[int]:
        with self._lock:
            size = max(1, min(wanted, self._free // FAIR_SHARE))
            self._free -= size
        try:
            yield size
        finally:
            with self._lock:
                self._free += size


class SequenceOrder:
    """Keeps the steps of a sequence from overtaking each other on their way to a stateful node."""

    def __init__(self, name: str) -> None:
        self._lock = threading.Lock()
        self._waiting = WaitQueue(name, QueueLimits())
        self._lines: dict[int | str, deque[Future[None]]] = {}

    @asynccontextmanager
    async def turn(self, inputs: Tensors, call: Call) -> AsyncIterator[Callable[[], None]]:
        """Gives a function that ends the turn early."""
        key, own = call.sequence.id if call.sequence else 0, Future[None]()

        def end() -> None:
            with self._lock:
                if own in line:
                    line.remove(own)
                    if not line:
                        del self._lines[key]
                    elif not line[0].done():
                        line[0].set_result(None)

        with self._lock:
            line = self._lines.setdefault(key, deque())
            line.append(own)
            if len(line) == 1 or not key:
                own.set_result(None)
        try:
            await self._waiting.until(own, call.task.size(inputs), call)
            yield end
        finally:
            end()
