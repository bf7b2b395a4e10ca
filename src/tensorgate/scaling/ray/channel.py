"""The channel from a front to the replicas of one version."""

import asyncio
import logging
import secrets
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.sequences import INQUIRY
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.errors import Aborted, NotFound, Unavailable, brief
from tensorgate.isolation.channel import Channel
from tensorgate.isolation.remote import RemoteCall, Report
from tensorgate.scaling.ray import relay
from tensorgate.scaling.ray.deployer import DEPLOYMENT, ApplicationStatus
from tensorgate.scaling.ray.placement import USUAL_RETRIES, is_stateful
from tensorgate.scaling.ray.relay import pack, unpack
from tensorgate.scaling.ray.replica import Replica

log = logging.getLogger(__name__)

OUTAGE_PATIENCE_S = 60.0
"""Calls wait for a replica to start, but new ones are refused once there has been none for this long."""
SETTLING_ROUNDS = 3
"""Replicas are asked for their reports this often after a call. More would keep idle ones alive."""
_LOST = (RayError, RayServeException)


class RayChannel(Channel):
    """A channel to the Serve applications of one version. Making one blocks for a moment.

    Serve chooses the replica, and a call whose replica dies is sent again up to `retries` times. A stateful
    model has an application for each replica, and a sequence's id chooses one, the same in every front.
    """

    def __init__(
        self, spec: Spec, applications: Sequence[str], stats: Stats, find_relay: Callable[[], Any]
    ) -> None:
        self.retries = USUAL_RETRIES
        self.running = 0
        """How many replicas run, or 0 while the version does not serve."""
        self._model = f"model {spec.name!r}"
        self._stateful = is_stateful(spec)
        self._stats = stats
        self._find_relay = find_relay
        self._queue = JobQueue(spec.name, getattr(spec, "queue", QueueLimits()))
        self._turns: WeakValueDictionary[int | str, asyncio.Lock] = WeakValueDictionary()
        self._down_since: dict[int, float] = {}
        self._rounds_due = 1
        # Serve keeps the handles that it makes itself for ever, and versions come and go.
        self._handles: list[Any] = [DeploymentHandle(DEPLOYMENT, name) for name in applications]
        self._calls = [handle.options(method_name=Replica.call.__name__) for handle in self._handles]
        self._streams = self._handles[0].options(method_name=Replica.stream.__name__, stream=True)

    def observe(self, health: Sequence[ApplicationStatus]) -> None:
        """An application that has scaled to zero is complete, and so is not down."""
        down = [shard for shard, state in enumerate(health) if not (state.running or state.complete)]
        was_broken, self.broken = self.broken, f"{self._model} has no running replica" if down else None
        if down and not was_broken:
            log.error("%s; Ray Serve says: %s", self.broken, health[down[0]].message or "nothing")
        self._down_since = {shard: self._down_since.get(shard, monotonic()) for shard in down}
        self._count(sum(state.running for state in health))

    async def reports(self, even_if_idle: bool) -> list[Report]:
        """From each running replica. A count goes to the one front that asks next, so theirs add up."""
        if not (even_if_idle or self._queue or self._rounds_due):
            return []
        self._rounds_due = max(0, self._rounds_due - 1)
        answers = []
        for handle in self._handles:
            with suppress(*_LOST):
                answers += await handle.broadcast(Replica.report.__name__).results_async(
                    return_exceptions=True
                )
        return [unpack(answer) for answer in answers if not isinstance(answer, BaseException)]

    def close(self) -> None:
        for handle in self._handles:
            handle.shutdown()
        self._count(self.running)

    def _count(self, running: int) -> None:
        self.running = running if self._stats.available else 0
        with self._stats.lock:
            self._stats.gauges = self._stats.gauges | {"replicas": self.running}

    async def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        request = _request_in(arguments)
        if not (request and self._stateful and (step := request.call.sequence)):
            with self._admitted(request, 0):
                return await self._send(0, method, arguments, None)
        if request.call.via == INQUIRY and not step.id:  # about any sequence, so for every replica
            for shard in range(1, len(self._calls)):
                with suppress(NotFound):
                    await self._send(shard, method, arguments, None)
            return await self._send(0, method, arguments, None)
        while step.start and not step.id:
            step.id = secrets.randbits(53)
        with self._admitted(request, shard := zlib.crc32(ascii(step.id).encode()) % len(self._calls)):
            async with self._turns.setdefault(step.id, asyncio.Lock()):  # Serve does not keep calls in order
                try:
                    return await self._send(shard, method, arguments, secrets.token_bytes(12))
                except _ReplicaLost as error:
                    raise Aborted(
                        f"sequence {brief(step.id)} was lost with the replica that held it; start a new one"
                    ) from error

    async def _send(self, shard: int, method: str, arguments: tuple[Any, ...], step: bytes | None) -> Any:
        retries = self.retries
        while True:
            response = self._calls[shard].remote(_packed(method, arguments), step)
            try:
                return unpack(await response)
            except _LOST as error:
                retries = self._spend(retries, error)
            except asyncio.CancelledError:
                _cancel(response)
                raise

    async def _stream(
        self, method: str, arguments: tuple[Any, ...], feed: AsyncIterator[Any] | None
    ) -> AsyncGenerator[Any]:
        """It is retried only until its first item, and never if it has a feed."""
        retries, taken = 0 if feed else self.retries, 0
        with self._admitted(_request_in(arguments), 0):
            async with relay.opened(self._find_relay(), feed) as relayed:
                while True:
                    response = self._streams.remote(_packed(method, arguments), relayed, feed is not None)
                    try:
                        async for packed in response:
                            relayed.give_credit(taken := taken + 1)
                            yield unpack(packed).pop()
                        return
                    except _LOST as error:
                        retries = self._spend(0 if taken else retries, error)
                    except BaseException:
                        _cancel(response)
                        raise

    @contextmanager
    def _admitted(self, request: RemoteCall | None, shard: int) -> Iterator[None]:
        """Ray's own queue has no limit in bytes, so the model's limits hold here too."""
        since = self._down_since.get(shard)
        if since and (down_s := monotonic() - since) > OUTAGE_PATIENCE_S:
            raise Unavailable(f"{self._model} has had no running replica for {down_s:.0f} s")
        if request is None:
            yield
            return
        job = Job(None, request.call, size=request.call.task.size(request.content))
        with self._stats.lock:
            self._queue.add(job)
        try:
            yield
        finally:
            self._rounds_due = SETTLING_ROUNDS
            with self._stats.lock:
                self._queue.remove([job])

    def _spend(self, retries: int, error: Exception) -> int:
        if not retries:
            raise _ReplicaLost(f"{self._model} lost the replica that had this call") from error
        with self._stats.lock:
            self._stats.counts["replica_retries", None] += 1
        return retries - 1


class _ReplicaLost(Unavailable):
    """The call may or may not have run."""


def _request_in(arguments: tuple[Any, ...]) -> RemoteCall | None:
    return arguments[0] if isinstance(arguments[0], RemoteCall) else None


def _packed(method: str, arguments: tuple[Any, ...]) -> relay.Packed:
    """With the time of this attempt, so that waiting for a turn or a retry does not put off a deadline."""
    request = _request_in(arguments)
    return pack((method, (request._replace(sent=monotonic()),) if request else arguments))


def _cancel(response: Any) -> None:
    with suppress(*_LOST):
        response.cancel()
