"""A replica's side of its links: the fronts that it answers, and the load that they put on it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.servable import Call, Message, Servable
from tensorgate.errors import Error, NotFound
from tensorgate.isolation.remote import FIRST, Report, ServableHost
from tensorgate.scaling.ray.link import Invitation, TcpLink, dial

_front: ContextVar[Invitation] = ContextVar("front")
"""Whose call this is."""


class Gate(ModelWrapper):
    """Lets so many calls and streams at a servable at once, from all fronts together, and measures them."""

    can_block = False

    def __init__(self, servable: Servable, max_ongoing: int) -> None:
        super().__init__(servable)
        self._places = asyncio.Semaphore(max_ongoing)
        self._began = self._asked = self._changed = monotonic()
        self._calls = 0
        self._call_seconds = 0.0

    def load(self) -> float:
        """The mean number of calls since it was last asked. A sample would miss short ones."""
        self._count(0)
        mean = self._call_seconds / (self._changed - self._asked or 1)
        self._asked, self._call_seconds = self._changed, 0.0
        return mean

    def busy_s(self) -> float:
        return self._model.busy_s()

    def notes(self) -> Mapping[str, str]:
        """The model was contained as in a server, but to a reader of these that word means the front."""
        notes = dict(self._model.notes())
        if where := notes.get("isolation"):
            notes["isolation"] = where.replace("in the server", "in its replica")
        return notes

    async def infer(self, request: Any, call: Call) -> Any:
        async with self._place():
            try:
                return await self._model.infer(request, call)
            except NotFound as error:
                if not (call.sequence and call.sequence.id):
                    raise
                age_s = monotonic() - self._began
                hint = f"if it began over {age_s:.0f} s ago, it was lost with the replica that held it"
                raise NotFound(f"{error}; {hint}") from None

    def stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        return self._in_place(self._model.stream(request, call))

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self._in_place(self._model.session(messages, call))

    async def _in_place(self, items: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
        async with self._place(), aclosing(items):
            async for item in items:
                yield item
                del item  # an idle stream must not hold its last frame

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        self._count(1)
        try:
            async with self._places:
                yield
        finally:
            self._count(-1)

    def _count(self, more: int) -> None:
        now = monotonic()
        self._call_seconds += self._calls * (now - self._changed)
        self._calls, self._changed = self._calls + more, now


class Fronts:
    """Serves one host to each front that invites it, over a link of its own. Use it on one loop."""

    def __init__(self, host: ServableHost) -> None:
        self._host = host
        self._joined: dict[Invitation, tuple[asyncio.Future[str | None], asyncio.Task[None]]] = {}
        self._links: set[TcpLink] = set()
        self._waiting: dict[Invitation, float] = {}
        self._leaving = False

    @property
    def waiting(self) -> float:
        """This replica's share of the calls that wait in fronts."""
        return sum(self._waiting.values())

    async def join(self, invitation: Invitation) -> str | None:
        """Connect to a front, unless that has been done. Returns why it failed."""
        if self._leaving:
            return None
        if invitation not in self._joined:
            failure: asyncio.Future[str | None] = asyncio.Future()
            self._joined[invitation] = failure, asyncio.create_task(self._serve(invitation, failure))
        return await asyncio.shield(self._joined[invitation][0])

    async def report(self, waiting: float) -> Report:
        """For a front to call."""
        if (front := _front.get()) in self._joined:
            self._waiting[front] = waiting
        return self._host.report_on(FIRST)

    async def leave(self) -> None:
        """Ask the fronts for no more calls, and return once each has ended its link."""
        self._leaving = True
        for link in self._links:
            link.note(None)
        await asyncio.gather(*(task for _, task in self._joined.values()))

    async def _serve(self, invitation: Invitation, failure: asyncio.Future[str | None]) -> None:
        _front.set(invitation)
        try:
            link = await dial(invitation)
        except Exception as error:
            failure.set_result(repr(error))
        else:
            failure.set_result(None)
            link.serve(self, self._host)
            self._links.add(link)
            if self._leaving:
                link.note(None)
            await link.run(lambda _: None)
            self._links.remove(link)
        finally:
            del self._joined[invitation]
            self._waiting.pop(invitation, None)
