"""A front's links to the replicas of one application, and which of them gets a call."""

import asyncio
import logging
import random
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic

from tensorgate.errors import Unavailable
from tensorgate.isolation.remote import Report
from tensorgate.scaling.ray.fronts import Fronts
from tensorgate.scaling.ray.link import Invitation, Listener, TcpLink

log = logging.getLogger(__name__)

INVITING_S = 0.5
"""The pause between invitations, while a replica is missing."""
MAX_MISSES = 3
"""Invitations in a row that bring nobody before that counts as trouble. Serve's lists lag a little."""
SLOW_S = 1.0
"""A replica that takes longer over a report gets no calls while another is quicker."""

Invite = Callable[[Invitation, bool], Awaitable[str | None]]
"""Passes an invitation to the running replicas, or with True to one that may have to start first. It returns
why one could not take it up."""


@dataclass(eq=False)
class Route:
    """One replica, as a front sees it."""

    link: TcpLink
    ongoing: int = 0
    leaving: bool = False
    """Serve is removing it. It finishes what it has, and the front then ends the link."""
    slow: bool = False
    report: asyncio.Task[Report] | None = None


class Router:
    """Gives each call the replica that has the fewest, or has it wait for one with room.

    `acquire` and `release` are for any thread and loop. All else is for the loop that it was made on.
    """

    def __init__(self, model: str, max_ongoing: int, listener: Listener, invite: Invite) -> None:
        self.expected = 0
        """How many replicas Serve is running. They are invited until that many are linked."""
        self.trouble: str | None = None
        """Why the last replica was lost, or did not connect."""
        self.wanted_since: float | None = None
        """When a call found no replica. One is asked for until it comes, even if that call has left."""
        self._model = model
        self._max_ongoing = max_ongoing
        self._invite = invite
        self._lock = threading.Lock()
        self._routes: list[Route] = []
        self._waiting: deque[Future[Route]] = deque()
        self._closed = False
        self._resources = ExitStack()
        self._invitation = self._resources.enter_context(listener.inviting(self._add))
        self._tasks = {asyncio.create_task(self._keep_inviting())}

    @property
    def linked(self) -> int:
        """The replicas that take calls."""
        return sum(not route.leaving for route in self._routes)

    async def acquire(self) -> Route:
        with self._lock:
            if not self._waiting and (route := self._take()):
                return route
            if self._closed:
                raise self._unloaded()
            self._waiting.append(turn := Future[Route]())
            self._note_want()
        try:
            return await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.cancel() and not turn.exception():  # its turn came as it left
                self.release(turn.result())
            raise

    def release(self, route: Route) -> None:
        with self._lock:
            route.ongoing -= 1
            self._wake()

    async def reports(self, busy: bool) -> list[Report]:
        """From the replicas that answer soon; a late one's comes next time. Call it every second or so."""
        if not (routes := [each for each in self._routes if busy or each.leaving or each.report]):
            return []
        drained = [each for each in routes if each.leaving and not each.ongoing and not each.report]
        share = len(self._waiting) / len(routes)
        for route in routes:
            route.report = route.report or asyncio.create_task(route.link.call(Fronts.report, share))
        await asyncio.wait([each.report for each in routes if each.report], timeout=SLOW_S)
        reports = []
        for route in routes:
            assert route.report
            route.slow = not route.report.done()
            if not route.slow:
                with suppress(Unavailable):
                    reports.append(route.report.result())
                route.report = None
        for route in drained:
            route.link.close()
        with self._lock:
            self._wake()
        return reports

    def close(self) -> None:
        self._resources.close()
        with self._lock:
            self._closed = True
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    turn.set_exception(self._unloaded())
        for route in self._routes:
            route.link.close()
        for task in self._tasks:
            task.cancel()

    def _take(self) -> Route | None:
        """With the lock held. Chance settles ties, so that several fronts do not all choose the same."""
        routes = [each for each in self._routes if not (each.leaving or each.link.broken)]
        if not routes:
            return None
        route = min(routes, key=lambda each: (each.slow, each.ongoing, random.random()))
        if route.ongoing >= self._max_ongoing:
            return None
        route.ongoing += 1
        return route

    def _wake(self) -> None:
        """With the lock held."""
        while self._waiting and (route := self._take()):
            if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                turn.set_result(route)
            else:
                route.ongoing -= 1

    def _note_want(self) -> None:
        """With the lock held."""
        if self.linked:
            self.wanted_since = None
        elif self._waiting and self.wanted_since is None:
            self.wanted_since = monotonic()

    def _add(self, link: TcpLink) -> None:
        route, self.trouble = Route(link), None
        self._tasks.add(task := asyncio.create_task(self._follow(route)))
        task.add_done_callback(self._tasks.discard)
        with self._lock:
            self._routes.append(route)
            self._note_want()
            self._wake()

    async def _follow(self, route: Route) -> None:
        def on_leaving(_: object) -> None:
            with self._lock:
                route.leaving = True

        try:
            await route.link.run(on_leaving)
        finally:
            with self._lock:
                self._routes.remove(route)
                self._wake()
            if route.report:
                route.report.add_done_callback(lambda task: task.cancelled() or task.exception())
        if not route.leaving:
            self.trouble = route.link.broken
            log.warning("%s lost a replica: %s", self._model, self.trouble)

    async def _keep_inviting(self) -> None:
        host, port, *_ = self._invitation
        misses = 0
        while True:
            with self._lock:
                self._note_want()
            if self.linked < self.expected:
                failure = await self._invite(self._invitation, False)
                misses = 0 if self.linked else misses + 1
                if failure or misses >= MAX_MISSES:
                    self.trouble = (
                        f"its replicas must reach this front at {host}, port {port}, which --ray-port sets: "
                        f"{failure or 'none has'}"
                    )
            else:
                misses = 0
                if self.wanted_since is not None:
                    await self._invite(self._invitation, True)
            await asyncio.sleep(INVITING_S)

    def _unloaded(self) -> Unavailable:
        return Unavailable(f"{self._model} has been unloaded; retry")
