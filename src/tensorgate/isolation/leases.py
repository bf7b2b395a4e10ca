"""How a servable in a child reaches the other models, and whatever else its parent's `Peers` offer."""

import asyncio
import itertools
import socket
import threading
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Self

from tensorgate.core.metrics.custom import Kind, Labels
from tensorgate.core.peers import Peers
from tensorgate.core.scheduling.threads import in_background, on_own_thread
from tensorgate.core.servable import (
    Call,
    Description,
    Leased,
    Leaser,
    StillLoading,
    lease_described,
    run_blocking,
)
from tensorgate.core.tasks import Task
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error, Unavailable
from tensorgate.isolation.channel import dump
from tensorgate.isolation.link import Link
from tensorgate.isolation.pipe import Pipe
from tensorgate.isolation.remote import Reply, make_reply, open_reply, pack_call, portable, unpack_call

LOADING_WAIT_S = 30.0
"""How long a model's own code waits for another that is being loaded, as it may from its own load."""

IDLE_PIPES = 8
"""How many a child keeps for its next calls. Each holds a thread of the parent."""
IDLE_PIPE_BYTES = 64 * 2**20

_Descriptions = dict[tuple[str, int | None], tuple[int, Description]]
"""By name and version, each with a serial number, so that it crosses only when it has changed."""
_Found = tuple[int, tuple[int, Description] | None]
"""The version that was leased, and its description unless the child has that."""


class _Wanted(NamedTuple):
    name: str
    version: int | None
    call: Call | None
    serial: int
    """Of the description that the child has."""


class LeaseService:
    """Takes leases in the parent on behalf of one child. Those still held end with the `with` block.

    A call names a lease that `acquire` gave, or says what it wants and has one for just that call.
    """

    def __init__(self, lease: Leaser, pipes: socket.socket | None = None) -> None:
        """`pipes` is where the child's `RemoteLeaser` connects its own."""
        self._pipes = pipes
        self._peers = lease if isinstance(lease, Peers) else Peers(lease)
        self._numbers = itertools.count(1)
        self._held: dict[int, tuple[Leased, _Wanted]] = {}
        self._descriptions: _Descriptions = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for leased, _wanted in self._held.values():
            leased.__exit__(Unavailable, Unavailable("the process that made the call has ended"), None)
        self._held.clear()
        self._peers.metrics.forget(self)

    async def acquire(
        self, name: str, version: int | None, call: Call | None, serial: int
    ) -> tuple[int, _Found]:
        """The lease's number, and what it is on."""
        wanted = _Wanted(name, version, call, serial)
        leased = (await self._take(wanted)).__enter__()
        self._held[number := next(self._numbers)] = leased, wanted
        return number, self._found(leased, wanted)

    async def infer(self, lease: int | _Wanted, inputs: Tensors) -> tuple[Reply, _Found]:
        held, wanted = await self._open(lease)
        with held as leased, self._waiting(leased, wanted):
            return make_reply(await leased.infer(inputs), wanted.call or Call()), self._found(leased, wanted)

    async def stream(
        self, lease: int | _Wanted, task: Task[Any, Any], request: Any
    ) -> AsyncGenerator[tuple[Reply | None, _Found | None]]:
        """First what the lease is on, and then each reply."""
        held, wanted = await self._open(lease)
        with held as leased, self._waiting(leased, wanted):
            yield None, self._found(leased, wanted)
            async with aclosing(leased.stream(task, request)) as results:
                async for result in results:
                    yield make_reply(result, wanted.call or Call()), None

    async def release(self, number: int, error: BaseException | None, cancelled: bool) -> None:
        error = asyncio.CancelledError() if cancelled else error
        if held := self._held.pop(number, None):
            held[0].__exit__(error and type(error), error, None)

    async def accept_pipe(self) -> None:
        """Give a thread to the pipe that the child has just connected."""
        assert self._pipes
        serve = partial(self._serve, Pipe.accept(self._pipes), asyncio.get_running_loop())
        in_background(serve, "tensorgate-lease")

    async def is_ready(self, name: str, version: int | None) -> bool:
        return await asyncio.to_thread(self._peers.is_ready, name, version)

    async def load(self, name: str, config: str | None) -> None:
        await on_own_thread(self._peers.load, name, config)

    async def unload(self, name: str, dependents: bool) -> None:
        await on_own_thread(self._peers.unload, name, dependents)

    async def add_family(self, name: str, kind: Kind, meaning: str) -> None:
        self._peers.metrics.add_family(self, name, kind, meaning)

    async def add_series(self, name: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        self._peers.metrics.add_series(self, name, labels, bounds)

    async def update_series(self, name: str, labels: Labels, amount: float, replace: bool) -> None:
        self._peers.metrics.update(name, labels, amount, replace)

    async def series_value(self, name: str, labels: Labels) -> float:
        return self._peers.metrics.value(name, labels)

    def _serve(self, pipe: Pipe, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while pipe.wait():
                try:
                    pipe.put_result(dump(self._infer_here(loop, *pipe.get_batch())))
                except Exception as error:
                    pipe.put_result(dump(error))
                pipe.wake()
        finally:
            pipe.abort()

    def _infer_here(
        self,
        loop: asyncio.AbstractEventLoop,
        model: tuple[Any, ...],
        packed: list[Any],
        inputs: Tensors,
    ) -> tuple[Reply, _Found]:
        """Like `infer`, but a model with a free slot is run from this thread, with no event loop between."""
        name, version, serial = model
        wanted = _Wanted(name, version, call := unpack_call(packed), serial)
        try:
            held = self._peers(name, version, call)
        except Unavailable:  # it may be worth waiting for
            held = asyncio.run_coroutine_threadsafe(self._take(wanted), loop).result()
        with held as leased, self._waiting(leased, wanted):
            call.blocking, work = leased.can_block, leased.infer(inputs)
            outputs = (
                run_blocking(work) if call.blocking else asyncio.run_coroutine_threadsafe(work, loop).result()
            )
            return make_reply(outputs, call), self._found(leased, wanted)

    async def _open(self, lease: int | _Wanted) -> tuple[AbstractContextManager[Leased], _Wanted]:
        if isinstance(lease, int):
            leased, wanted = self._held[lease]
            return nullcontext(leased), wanted
        return await self._take(lease), lease

    async def _take(self, wanted: _Wanted) -> Leased:
        name, version, call, _ = wanted
        give_up = monotonic() + LOADING_WAIT_S
        while True:
            try:
                return await lease_described(self._peers, name, version, call)
            except StillLoading as loading:
                if not (call and call.caller) or monotonic() >= give_up:
                    raise
                await asyncio.wait([asyncio.wrap_future(loading.progress)], timeout=give_up - monotonic())

    def _waiting(self, leased: Leased, wanted: _Wanted) -> AbstractContextManager[None]:
        if (caller := wanted.call and wanted.call.caller) and caller.waits:
            return self._peers.waits.waiting(caller, self._peers.reach(wanted.name, leased))
        return nullcontext()

    def _found(self, leased: Leased, wanted: _Wanted) -> _Found:
        known = self._descriptions.get(key := (wanted.name, wanted.version))
        if known is None or known[1] is not leased.description:
            self._descriptions[key] = known = next(self._numbers), leased.description
        return leased.version, None if known[0] == wanted.serial else known


class RemoteLeaser:
    """The `Leaser` of a child, which asks the parent's `LeaseService` over `link`.

    A lease for a call is taken only when it is first used. So a call alone costs one round trip, and the
    error for a model that is not served comes from that use.
    """

    def __init__(self, link: Link, pipes: socket.socket | None = None) -> None:
        """With `pipes`, a call that blocks has a pipe to itself, which spares it four changes of thread."""
        self.link = link
        self.pipes = pipes
        self.descriptions: _Descriptions = {}
        self._idle: deque[Pipe] = deque(maxlen=IDLE_PIPES)
        self._connecting = threading.Lock()

    def __call__(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        lease = _RemoteLease(self, name, version, call)
        if call is None:
            lease.acquire()
        return lease

    def infer_by_pipe(self, wanted: _Wanted, inputs: Tensors) -> tuple[Reply, _Found]:
        name, version, call, serial = wanted
        assert call
        pipe = self._take_pipe()
        pipe.put_batch(dump(((name, version, serial), pack_call(call), inputs)))
        pipe.wake()
        if not pipe.wait():
            raise Unavailable("the server did not answer this call")
        result: tuple[Reply, _Found] | Error = pipe.get_results(1)[0]
        if pipe.size <= IDLE_PIPE_BYTES:
            self._idle.append(pipe)
        if isinstance(result, Error):
            raise result
        return result

    def _take_pipe(self) -> Pipe:
        with suppress(IndexError):
            return self._idle.pop()
        assert self.pipes
        with self._connecting:
            pipe = Pipe.connect(self.pipes)
            self.link.call_blocking(LeaseService.accept_pipe)
        return pipe


class _RemoteLease:
    can_block = True

    def __init__(self, leaser: RemoteLeaser, name: str, version: int | None, call: Call | None) -> None:
        self._leaser = leaser
        self._link = leaser.link
        self._descriptions = leaser.descriptions
        self._call = call or Call()
        self._known = self._descriptions.get((name, version))
        self._wanted = _Wanted(name, version, call, self._known[0] if self._known else 0)
        self._number: int | None = None
        self._leased: tuple[int, Description] | None = None

    @property
    def version(self) -> int:
        return (self._leased or self.acquire())[0]

    @property
    def description(self) -> Description:
        return (self._leased or self.acquire())[1]

    def acquire(self) -> tuple[int, Description]:
        self._number, found = self._link.call_blocking(LeaseService.acquire, *self._portable())
        return self._learn(found)

    async def infer(self, inputs: Tensors) -> Tensors:
        sent = monotonic()
        if self._call.blocking and self._leaser.pipes and not self._number:
            reply, found = self._leaser.infer_by_pipe(self._wanted, inputs)
        elif self._call.blocking:
            reply, found = self._link.call_blocking(
                LeaseService.infer, self._number or self._portable(), inputs
            )
        else:
            reply, found = await self._link.call(LeaseService.infer, self._number or self._portable(), inputs)
        self._learn(found)
        outputs: Tensors = open_reply(reply, self._call, sent)
        return outputs

    async def stream(self, task: Task[Any, Any], request: Any) -> AsyncGenerator[Any]:
        sent, lease = monotonic(), self._number or self._portable()
        async with aclosing(self._link.stream(LeaseService.stream, lease, task, request)) as items:
            async for reply, found in items:
                if found:
                    self._learn(found)
                if reply:
                    yield open_reply(reply, self._call, sent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any, /) -> None:
        if self._number:
            cancelled = error is not None and not isinstance(error, Exception)
            self._link.post(LeaseService.release, self._number, None if cancelled else error, cancelled)

    def _portable(self) -> _Wanted:
        return self._wanted._replace(call=self._wanted.call and portable(self._wanted.call))

    def _learn(self, found: _Found) -> tuple[int, Description]:
        version, news = found
        if news:
            self._known = self._descriptions[self._wanted.name, self._wanted.version] = news
            self._wanted = self._wanted._replace(serial=news[0])
        assert self._known
        self._leased = version, self._known[1]
        return self._leased
