"""Lets a stateful model's open sequences finish on the copy that they began on, after another took over."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, nullcontext
from time import monotonic
from typing import Any

from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import is_open
from tensorgate.core.scheduling.threads import promise
from tensorgate.core.servable import Call, SequenceStep
from tensorgate.errors import DeadlineExceeded, NotFound, Unavailable
from tensorgate.repository.catalog import Catalog, Entry, Loaded, Routable, Router


class Turns:
    """Keeps the steps of each sequence of one name in their order of arrival while their copy is sought."""

    def __init__(self, waiting: WaitQueue) -> None:
        self.last: dict[int | str, Future[None]] = {}
        """For each sequence that has steps here, what completes when they have all ended."""
        self.waiting = waiting
        self._lock = threading.Lock()

    def join(self, sequence_id: int | str) -> tuple[Future[None], Future[None]]:
        """What to wait for, and what to give to `leave`."""
        with self._lock:
            before, self.last[sequence_id] = self.last.get(sequence_id, _NOBODY), (mine := promise())
        return before, mine

    def leave(self, sequence_id: int | str, mine: Future[None]) -> None:
        with self._lock:
            if self.last[sequence_id] is mine:
                del self.last[sequence_id]
        mine.set_result(None)


_NOBODY: Future[None] = Future()
_NOBODY.set_result(None)


class SequenceRouter(Router):
    """The router of every copy of a stateful model.

    While earlier copies are draining, it asks them about each step's sequence. It keeps no list of its own,
    since another worker or front may have begun the sequence.
    """

    def __init__(self, own: Loaded, catalog: Catalog, turns: Turns) -> None:
        self._turns = turns
        self._own = own
        self._catalog = catalog

    async def run(self, lease: Routable, request: Any, call: Call, named: bool) -> Any:
        if not (found := self._in_doubt(call)):
            return await lease.run_on(self._own, request, call)
        async with self._placed(lease, *found, call.task.size(request), call, named) as loaded:
            return await lease.run_on(loaded, request, call)

    async def stream(self, lease: Routable, request: Any, call: Call, named: bool) -> AsyncGenerator[Any]:
        found, size = self._in_doubt(call), call.task.size(request)
        place = self._placed(lease, *found, size, call, named) if found else nullcontext(self._own)
        async with place as loaded, aclosing(lease.stream_on(loaded, request, call)) as results:
            async for result in results:
                yield result

    def _in_doubt(self, call: Call) -> tuple[Entry, SequenceStep] | None:
        entry, step = self._catalog.entries.get(self._own.stats.name), call.sequence
        return (entry, step) if entry and step and (entry.earlier or step.id in self._turns.last) else None

    @asynccontextmanager
    async def _placed(
        self, lease: Routable, entry: Entry, step: SequenceStep, size: int, call: Call, named: bool
    ) -> AsyncIterator[Loaded]:
        """The copy for a step, in its turn."""
        if not (sequence_id := step.id):
            yield await self._choose(lease, entry, step, call, named)
            return
        before, mine = self._turns.join(sequence_id)
        limit = None if call.blocking or call.deadline is None else call.deadline - monotonic()
        try:
            try:
                async with nullcontext() if limit is None else asyncio.timeout(limit):
                    await self._turns.waiting.until(before, size, call)
                    entry = self._catalog.entries.get(entry.spec.name, entry)
                    chosen = await self._choose(lease, entry, step, call, named)
            except TimeoutError:
                raise DeadlineExceeded(f"the deadline passed before {entry.spec.name!r} answered") from None
            yield chosen
        finally:
            before.add_done_callback(lambda _: self._turns.leave(sequence_id, mine))

    async def _choose(
        self, lease: Routable, entry: Entry, step: SequenceStep, call: Call, named: bool
    ) -> Loaded:
        """A start goes to an earlier copy only if its id is open there, which then refuses it."""
        version = self._own.stats.version
        current = entry.serving.get(version) if named else entry.latest
        by_number = named and version not in entry.labels.values()
        for earlier in entry.earlier if step.id else ():
            if earlier is current or (by_number and earlier.stats.version != version):
                continue
            if await _has(earlier, step, call):
                if not (current and await _has(current, step, call)) and lease.pin(earlier):
                    return earlier
                break
        if current and lease.pin(current):
            return current
        if step.start and not current:
            name = entry.spec.name
            raise NotFound(f"version {version} of model {name!r} is retired, and starts no more sequences")
        return self._own


async def _has(loaded: Loaded, step: SequenceStep, call: Call) -> bool:
    if not loaded.pin(calls=0):
        return False
    try:
        return await is_open(loaded.servable, step.id, call.deadline, call.blocking)
    except Unavailable:  # its process has ended, and its sequences with it
        return False
    finally:
        loaded.release(calls=0)
