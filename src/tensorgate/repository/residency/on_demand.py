"""A servable that is in memory only while it is wanted."""

import asyncio
import math
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import aclosing
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.backends import registry
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import promise
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Message, Servable, Signature
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import DeadlineExceeded, Error, Unavailable

CLAIM_S = 1.0
"""How long a model that has just been loaded is kept for the calls that asked for it."""


class Unloadable(Unavailable):
    """This copy will never load again. The repository is looking for one to take its place."""


class RecentRefusal(NamedTuple):
    reason: str
    until: float


class _Unknown(Description):
    def signature(self, name: str = DEFAULT_SIGNATURE) -> Signature:
        raise Unavailable("the model has not been loaded yet; retry")


UNKNOWN = _Unknown({}, "dormant")
"""Stands in for the description of a model that has never been in memory."""


class OnDemand(Servable):
    """A servable that loads the model inside it at the first call, and lets the budget evict it again.

    It keeps its place in the catalog, and its description, while the model comes and goes. A model is not
    evicted while it has a call or an open sequence. Any thread may call any method.
    """

    def __init__(
        self,
        spec: Spec,
        file_bytes: int,
        intact: Callable[[], bool],
        stats: Stats,
        build: Callable[[], Servable],
        request_load: Callable[["OnDemand"], None],
    ) -> None:
        """`request_load` must not block, and must lead to a call of `loaded` or `failed`."""
        self.name = spec.name
        self.file_bytes = file_bytes
        self.intact = intact
        """Whether its files are as they were, so that it could be loaded again."""
        self.stats = stats
        self.build = build
        self.size = 0
        """The memory that its last load took."""
        self.least = file_bytes
        """The memory that it is known to need."""
        self.used = 0.0
        self.refusal: RecentRefusal | None = None
        self.replaced: Future[None] = promise()
        self._request_load = request_load
        self._description: Description = UNKNOWN
        task = spec.task if isinstance(spec, ModelSpec) else None
        if task and TENSORS not in (
            tasks := registry.installed()[task].tasks
        ):  # there is nothing to find out
            self._description = Description.of_tasks(task, *tasks)
        limits = spec.sequence_limits if isinstance(spec, ModelSpec) else None
        self._idle_s = (limits and limits.idle_s) or math.inf
        self._waiting = WaitQueue(spec.name, spec.queue if isinstance(spec, ModelSpec) else QueueLimits())
        self._lock = threading.Lock()
        self._inner: Servable | None = None
        self._loading: Future[None] | None = None
        self._closed = False
        self._calls = 0
        self._kept_until = 0.0
        self._sequences: OrderedDict[int | str, float] = OrderedDict()
        """When each open one was last used, oldest first. Noted here, since a child process may hold them."""

    @property
    def description(self) -> Description:
        return inner.description if (inner := self._inner) else self._description

    @property
    def dormant(self) -> bool:
        return self._inner is None

    def outage(self) -> str | None:
        if inner := self._inner:
            return inner.outage()
        refusal = self.refusal
        return refusal.reason if refusal and monotonic() < refusal.until else None

    def notes(self) -> Mapping[str, str]:
        return inner.notes() if (inner := self._inner) else {"memory": "taken on first use"}

    async def infer(self, inputs: Any, call: Call) -> Any:
        succeeded = False
        try:
            inner = self._enter() or await self._awake(call.task.size(inputs), call)
            outputs = await inner.infer(inputs, call)
            succeeded = True
            return outputs
        finally:
            self._leave(call, succeeded)

    async def stream(self, inputs: Any, call: Call) -> AsyncGenerator[Any]:
        succeeded = False
        try:
            inner = self._enter() or await self._awake(call.task.size(inputs), call)
            async with aclosing(inner.stream(inputs, call)) as answers:
                async for outputs in answers:
                    succeeded = True
                    yield outputs
        finally:
            self._leave(call, succeeded)

    async def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        try:
            inner = self._enter() or await self._awake(0, call)
            async with aclosing(inner.session(messages, call)) as replies:
                async for reply in replies:
                    yield reply
        finally:
            self._leave(call, False)

    async def wake(self, call: Call) -> None:
        await self.wait_for(self.load(), 0, call)

    async def wait_for(self, future: Future[None], size: int, call: Call) -> None:
        if call.blocking or call.deadline is None:
            return await self._waiting.until(future, size, call)
        try:
            async with asyncio.timeout(call.deadline - monotonic()):
                await self._waiting.until(future, size, call)
        except TimeoutError:
            raise DeadlineExceeded(f"the deadline passed while model {self.name!r} was loading") from None

    def load(self) -> Future[None]:
        """The one load that all callers share. It is done already if the model is in memory."""
        with self._lock:
            if self._loading:
                return self._loading
            loading = self._loading = promise()
        self._request_load(self)
        return loading

    def loaded(self, inner: Servable) -> None:
        with self._lock:
            loading = self._loading
            self._loading = Future()
            self._loading.set_result(None)
            if not (closed := self._closed):
                self._inner, self._description, self.can_block = inner, inner.description, inner.can_block
                self._kept_until = monotonic() + CLAIM_S if loading else 0.0
        if closed:
            inner.close()
        if loading:
            loading.set_result(None)

    def failed(self, error: Error) -> None:
        with self._lock:
            loading = self._loading
            if not isinstance(error, Unloadable):
                self._loading = None
        if loading:
            loading.set_exception(error)

    @property
    def in_use(self) -> bool:
        return bool(self._calls or self.stats.in_flight) or monotonic() < self._kept_until

    @property
    def has_sequences(self) -> bool:
        with self._lock:
            return self._any_sequence()

    def evict(self) -> bool:
        """Free the model, unless somebody needs it."""
        with self._lock:
            if (inner := self._inner) is None or self.in_use or self._any_sequence():
                return False
            self._description, self._inner, self._loading = inner.description, None, None
        inner.close()
        return True

    def close(self) -> None:
        with self._lock:
            inner, self._inner, self._closed = self._inner, None, True
        if inner:
            inner.close()

    def _enter(self) -> Servable | None:
        with self._lock:
            self._calls += 1
            return self._inner

    async def _awake(self, size: int, call: Call) -> Servable:
        await self.wait_for(self.load(), size, call)
        if (inner := self._inner) is None:
            raise Unavailable(f"model {self.name!r} has been unloaded")
        return inner

    def _leave(self, call: Call, succeeded: bool) -> None:
        with self._lock:
            self._calls -= 1
            self.used, self._kept_until = monotonic(), 0.0
            step = call.sequence
            if step and self._description.stateful and (succeeded or step.id in self._sequences):
                self._sequences.pop(step.id, None)
                if not (succeeded and step.end):
                    self._sequences[step.id] = self.used
                self._any_sequence()

    def _any_sequence(self) -> bool:
        """With the lock held: forget those that have expired, and say whether any is left."""
        cutoff = monotonic() - self._idle_s
        while self._sequences and next(iter(self._sequences.values())) < cutoff:
            self._sequences.popitem(last=False)
        return bool(self._sequences)
