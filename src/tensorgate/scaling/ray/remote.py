"""The front's stand-in for a servable that lives in replicas."""

import asyncio
import secrets
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tensorgate.config.cluster import Placement
from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call, Description, Message, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Aborted, Error, brief
from tensorgate.isolation.calls import given
from tensorgate.scaling.ray import relay
from tensorgate.scaling.ray.replica import Facts
from tensorgate.scaling.ray.route import ReplicaLost, Route

USUAL_RETRIES = 2
SETTLING_ROUNDS = 3
"""Replicas are asked for their measurements this often after a call. More would keep idle ones alive."""
_USERS_CODE = ("python", "graph")
"""Platforms whose calls may have side effects, and so are sent again only when the operator says so."""


class Deployed(NamedTuple):
    routes: list[Route]
    facts: Facts
    placement: Placement
    queue: QueueLimits
    relay: Any
    """None unless it streams tensors."""
    release: Callable[[], None]


class Remote(Servable):
    def __init__(self, deployed: Deployed, stats: Stats) -> None:
        self.routes = deployed.routes
        self._deployed = deployed
        self._stats = stats
        self._description, self._remote_notes = deployed.facts.description, deployed.facts.notes
        self._queue = JobQueue(stats.name, deployed.queue)
        self._rounds_due = 1
        self._busy_slots = 0
        usual = 0 if self._description.platform in _USERS_CODE else USUAL_RETRIES
        self._retries = usual if deployed.placement.retries is None else deployed.placement.retries

    @property
    def description(self) -> Description:
        return self._description

    def outage(self) -> str | None:
        return next(filter(None, (route.outage() for route in self.routes)), None)

    def notes(self) -> Mapping[str, str]:
        fewest, most = self._deployed.placement.replicas, self._deployed.placement.max_replicas
        count = f"{fewest} to {most} replicas" if most else f"{fewest} replica{'s' * (fewest != 1)}"
        return {**self._remote_notes, "placement": f"{count} on Ray"}

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        inputs = given(self._description, inputs, call)
        outputs: Tensors = await self._call("infer", call, call.task.size(inputs), inputs)
        return outputs

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        if call.task is not TENSORS:
            async with aclosing(self._stream("results", call, call.task.size(inputs), inputs)) as results:
                async for result in results:
                    yield result
            return
        if self._deployed.relay is None:
            yield await self.infer(inputs, call)
            return
        inputs = given(self._description, inputs, call)
        async with relay.opened(self._deployed.relay) as line:
            answers = self._stream("answers", call, call.task.size(inputs), inputs, line=line)
            async with aclosing(line.acknowledged(answers)) as items:
                async for item in items:
                    yield item

    async def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        async with relay.opened(self._deployed.relay) as line:
            with self._admitted(call, 0):
                replies = self.routes[0].stream("session", call, line=line)
                feeder = asyncio.create_task(line.feed(messages))
                try:
                    async with aclosing(line.acknowledged(replies)) as items:
                        async for item in items:
                            yield item
                finally:
                    feeder.cancel()
                    await asyncio.wait([feeder])  # their owner may close the messages once this returns

    def close(self) -> None:
        self._deployed.release()
        self._set_busy_slots(0)

    def count_replicas(self) -> None:
        stats, facts = self._stats, self._deployed.facts
        running = sum(route.health.running for route in self.routes) if stats.available else 0
        with stats.lock:
            stats.gauges = stats.gauges | {"replicas": running}
            stats.slots, stats.streams = running * facts.slots, running * facts.streams

    async def measure(self) -> None:
        """Each count goes to the one front that asks next, so that the fronts' counters add up."""
        if not (self._queue or self._rounds_due):
            self._set_busy_slots(0)
            return
        self._rounds_due = max(0, self._rounds_due - 1)
        found = [each for route in self.routes for each in await route.reports()]
        levels: dict[str, float] = {}
        with self._stats.lock:
            for report, gauges in found:
                self._description, self._remote_notes = report.description or self._description, report.notes
                report.add_to(self._stats)
                for name, level in gauges.items():
                    levels[name] = levels.get(name, 0) + level / (len(found) if name.endswith("ratio") else 1)
            self._stats.gauges = self._stats.gauges | levels
        self._set_busy_slots(sum(report.busy_slots for report, _ in found))

    async def _call(self, method: str, call: Call, size: int, *arguments: Any) -> Any:
        with self._admitted(call, size):
            return await self.routes[0].call(method, call, *arguments, retries=self._retries)

    async def _stream(
        self, method: str, call: Call, size: int, *arguments: Any, line: relay.Line | None = None
    ) -> AsyncGenerator[Any]:
        with self._admitted(call, size):
            stream = self.routes[0].stream(method, call, *arguments, line=line, retries=self._retries)
            async with aclosing(stream) as items:
                async for item in items:
                    yield item

    @contextmanager
    def _admitted(self, call: Call, size: int) -> Iterator[None]:
        """Ray's own queue has no limit in bytes, so the model's limits hold here too."""
        job, stats, is_graph = Job({}, call, size=size), self._stats, self._description.sessions
        with stats.lock:
            self._queue.add(job)
            if is_graph:
                stats.counts[OPEN_RUNS] += 1
        try:
            yield
        finally:
            self._rounds_due = SETTLING_ROUNDS
            with stats.lock:
                self._queue.remove([job])
                if is_graph:
                    stats.counts[OPEN_RUNS] -= 1

    def _set_busy_slots(self, count: int) -> None:
        with self._stats.lock:
            self._stats.busy_slots += count - self._busy_slots
            self._busy_slots = count


class RemoteSequences(Remote):
    """Each replica is a deployment of its own, and a sequence's id says which, the same in every front."""

    def __init__(self, deployed: Deployed, stats: Stats) -> None:
        super().__init__(deployed, stats)
        self._turns: WeakValueDictionary[int | str, asyncio.Lock] = WeakValueDictionary()

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        if (step := call.sequence) is None:
            return await super().infer(inputs, call)  # which the replica refuses
        while step.start and not step.id:
            step.id = secrets.randbits(53)
        route = self.routes[zlib.crc32(ascii(step.id).encode()) % len(self.routes)]
        inputs = given(self._description, inputs, call)
        with self._admitted(call, call.task.size(inputs)):
            async with self._turns.setdefault(step.id, asyncio.Lock()):  # Serve does not keep calls in order
                try:
                    outputs: Tensors = await route.call("step", call, inputs, secrets.token_bytes(12))
                except ReplicaLost as error:
                    raise Aborted(
                        f"sequence {brief(step.id)} was lost with the replica that held it; start a new one"
                    ) from error
        return outputs
