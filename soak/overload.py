"""Finds a slow model's peak rate, then offers it ten times that while its neighbours are called."""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from soak.ledger import Ledger
from soak.rest import KServeJson, Route
from soak.wire import Connection

FACTOR = 10
DEADLINE_S = 1.0
PEAK_CALLERS = 8
NEIGHBOURS = ("neighbour", "plain")
"""One needs a worker and cores, as the flooded model does. The other runs on the event loop."""
TICK_S = 0.02
"""Requests that are due go out in bursts, which leaves more of the shared cores to the server."""
NEIGHBOUR_RATE = 20
NEIGHBOUR_DEADLINE_S = 0.25


@dataclass
class Tally:
    sent: int = 0
    in_time: int = 0
    """Right answers, within their deadline and before the phase ended."""
    waits_s: list[float] = field(default_factory=list)


@dataclass
class Overload:
    """Rates are per second."""

    peak: float
    peak_after: float
    """A machine's speed drifts, so the flood is judged by the peaks on both sides of it."""
    offered: float
    in_time: float
    neighbour_waits_s: list[float]


async def measure_overload(port: int, ledger: Ledger, peak_s: float, flood_s: float) -> Overload:
    callers = _Callers(port, ledger)
    with closing(callers):
        before = await callers.peak(peak_s / 2)
        with ledger.excusing("heavy", 429, 504):
            flooding = callers.offer(
                KServeJson("heavy", DEADLINE_S), FACTOR * before or 1, flood_s, DEADLINE_S
            )
            flood, waits_s = await callers.beside_neighbours(flooding, flood_s)
        after = await callers.peak(peak_s / 2)
    return Overload(before, after, flood.sent / flood_s, flood.in_time / flood_s, waits_s)


class _Callers:
    def __init__(self, port: int, ledger: Ledger) -> None:
        self._port = port
        self._ledger = ledger
        self._idle: list[Connection] = []

    def close(self) -> None:
        for connection in self._idle:
            connection.close()

    async def beside_neighbours(
        self, work: Coroutine[Any, Any, Tally], seconds: float
    ) -> tuple[Tally, list[float]]:
        others = (
            self.offer(KServeJson(name), NEIGHBOUR_RATE, seconds, NEIGHBOUR_DEADLINE_S) for name in NEIGHBOURS
        )
        result, *tallies = await asyncio.gather(work, *others)
        return result, [wait for tally in tallies for wait in tally.waits_s]

    async def peak(self, seconds: float) -> float:
        tally, _ = await self.beside_neighbours(self.saturate(seconds), seconds)
        return tally.in_time / seconds

    async def saturate(self, seconds: float) -> Tally:
        tally, route, end = Tally(), KServeJson("heavy"), monotonic() + seconds

        async def repeat() -> None:
            while monotonic() < end:
                await self._ask(route, tally, monotonic(), end)

        await asyncio.gather(*(repeat() for _ in range(PEAK_CALLERS)))
        return tally

    async def offer(self, route: Route, rate: float, seconds: float, deadline_s: float) -> Tally:
        """On a schedule, whatever becomes of earlier requests. A wait counts from when a request was due."""
        tally, start = Tally(), monotonic()
        async with asyncio.TaskGroup() as calls:
            while (now := monotonic()) < start + seconds:
                while (due := start + tally.sent / rate) <= now:
                    tally.sent += 1
                    calls.create_task(self._ask(route, tally, due, min(due + deadline_s, start + seconds)))
                await asyncio.sleep(max(due - now, TICK_S))
        return tally

    async def _ask(self, route: Route, tally: Tally, due: float, limit: float) -> None:
        connection = self._idle.pop() if self._idle else await Connection.open(self._port)
        right = await route.ask(connection, self._ledger)
        self._idle.append(connection)
        tally.waits_s.append(monotonic() - due if right else float("inf"))
        tally.in_time += right and monotonic() <= limit
