"""Runs a pipeline. A node runs for all its shards before its readers start, which fills a model's batches."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from tensorgate.config.pipelines import MAX_SHARDS, PipelineSpec
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Servable, Via
from tensorgate.core.tensors import Array, Tensors, TensorSpec, format_shape
from tensorgate.errors import Error, InvalidArgument, NoResults, Overloaded
from tensorgate.pipelines.drawing import diagram
from tensorgate.pipelines.nodes import PLATFORM, PipelineNode
from tensorgate.pipelines.topology import REQUEST, RESPONSE, Feed, ScheduledStep, Topology, schedule

LOOP_COPY_BYTES = 4 * 2**20
"""A larger gather would hold the event loop for a millisecond or more, so it goes to a thread."""

MAX_WAITING_SHARDS = 2048
"""The shards that all requests to a pipeline may have waiting at once: half of a model's default queue."""
FAIR_SHARE = 8
"""A wave takes at most one part in so many of the free room, so that requests even out."""


@cache
def _node_via(via: Via) -> Via:
    return Via("Pipeline", "in-process", "infer", origin=via.origin or via)


class Pipeline(Servable):
    """A servable that answers a request by running its nodes in the order of their links.

    Only the nodes behind the requested outputs run, and independent ones overlap. The first failure cancels
    the rest, and its message names the node. The pipeline owns `resources`, and closes them with itself.
    """

    def __init__(
        self, spec: PipelineSpec, topology: Topology, nodes: Mapping[str, PipelineNode], resources: ExitStack
    ) -> None:
        self.spec = spec
        self.topology = topology
        self.nodes = nodes
        self.throttle = ShardThrottle()
        self._resources = resources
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
            members=members,
            diagram=diagram(topology, nodes),
        )

    @property
    def description(self) -> Description:
        return self._description

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        wanted = call.outputs or self._all_outputs
        run = _Execution(self, call)
        run.keep(REQUEST, [inputs])
        for stage in self._schedule(wanted):
            if len(stage.jobs) == 1:
                await run.perform(stage.jobs[0])
            else:
                await run.perform_together(stage.jobs)
            run.forget(stage.spent)
        return {feed.name: await run.output(feed) for feed in self.topology.outputs if feed.name in wanted}

    def outage(self) -> str | None:
        return next(filter(None, (node.outage() for node in self.nodes.values())), None)

    def close(self) -> None:
        self._resources.close()


class _Execution:
    """One request's way through a pipeline."""

    __slots__ = ("_call", "_counts", "_failed", "_pipeline", "_values")

    def __init__(self, pipeline: Pipeline, call: Call) -> None:
        self._pipeline = pipeline
        self._call = call
        self._values: dict[str, list[Tensors]] = {}
        """Each node's outputs, shard by shard. The innermost split varies fastest."""
        self._counts: dict[str, int] = {}
        self._failed = False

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

    async def output(self, feed: Feed) -> Array:
        if not feed.gathers:
            return self._values[feed.node][0][feed.output]
        return await self._gather(RESPONSE, feed, 0, (self._call.out or {}).get(feed.name))

    async def _run_node(self, node: PipelineNode, job: ScheduledStep, index: int, runs: int) -> Tensors:
        caller = self._call
        call = Call(
            _node_via(caller.via),
            caller.deadline,
            caller.trace,
            outputs=job.outputs,
            priority=caller.priority,
            parameters=caller.parameters,
        )
        inputs = {}
        for feed in job.step.feeds:
            if feed.gathers:
                inputs[feed.name] = await self._gather(job.step.name, feed, index)
            else:  # a source outside some of the splits has fewer shards, each shared by a row of runs
                shards = self._values[feed.node]
                inputs[feed.name] = shards[index * len(shards) // runs][feed.output]
        try:
            return await node.run(inputs, call)
        except Error as error:
            shard = f", shard {index}" if job.step.level else ""
            # A copy, since the requests of one batch may share an error. Its constructor could take anything.
            located = Error.__new__(type(error), f"{self._place(job.step.name)}{shard}: {error}")
            vars(located).update(vars(error))
            raise located from error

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
        return f"pipeline {self._pipeline.spec.name!r}, node {node!r}"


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
