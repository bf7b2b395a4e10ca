"""Offers load, and times the answers. It knows nothing of what is called, nor how.

Calls end in callbacks, because a task and a future for each would cost as much as a fast server's work.
"""

import asyncio
import math
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorgate.core.tensors import Array

MAX_IN_FLIGHT = 512
"""At a fixed rate. Calls that fall due beyond it wait in the client, and that wait is timed too."""
PERCENTILES = (50, 90, 99)
UNANSWERED = "no answer"
UNSENT = "never sent"
_FINEST_PACE_S = 0.0002


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str
    """One of few, such as a status, to count by."""
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message!r}"


Done = Callable[[object], None]
Send = Callable[[int, Done], None]
"""Starts the call with this number. `Done` gets its answer or a `Failure`, on a later turn of the loop."""


@dataclass(frozen=True, slots=True)
class LoadResult:
    answered: int
    rate: float
    latency_ms: dict[str, float]
    """`p50` and so on, and `max`. Empty if every call was refused."""
    failures: dict[str, int]
    examples: dict[str, str]
    """The first message of each kind of failure."""
    client_cpu: float
    """The share of one core that the sending thread used."""
    late_ms: float
    """How long after it was free to go a call was sent, on average."""


def percentiles(seconds: Array) -> dict[str, float]:
    """In milliseconds. Each is a time that some call took, so few calls give a high p99 and not a low one."""
    if not seconds.size:
        return {}
    values = np.percentile(seconds, [*PERCENTILES, 100], method="inverted_cdf") * 1000
    return dict(zip([*(f"p{each}" for each in PERCENTILES), "max"], values.tolist(), strict=True))


class LoadGenerator:
    """The calls of one run. It reads the clock but never waits, so it can be driven in simulated time."""

    def __init__(self, send: Send, seconds: float, clock: Callable[[], float]) -> None:
        self._send = send
        self._clock = clock
        self.start = self._last_answer = clock()
        self.end = self.start + seconds
        self.sent = 0
        self.in_flight: dict[int, float] = {}
        """When the wait began, by the call's number."""
        self.on_idle: Callable[[], object] = lambda: None
        self._waits = array("d")
        self._failures: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._late_s = 0.0

    def advance(self, now: float) -> None:
        """Send whatever may go now."""
        raise NotImplementedError

    def conclude(self, client_cpu: float = 0.0) -> LoadResult:
        """Calls that are still waiting have failed, and count in the percentiles with their wait so far."""
        now, answered = self._clock(), len(self._waits)
        abandoned = now - np.fromiter(self.in_flight.values(), float)
        self.in_flight.clear()
        self._fail(Failure(UNANSWERED, "the server was given up on"), abandoned.size)
        unsent = now - self._unsent()
        self._fail(Failure(UNSENT, f"{MAX_IN_FLIGHT} calls were in flight when the time was up"), unsent.size)
        return LoadResult(
            answered,
            answered / (max(self.end, now if abandoned.size else self._last_answer) - self.start),
            percentiles(np.concatenate([self._waits, abandoned, unsent])),
            dict(self._failures),
            self._examples,
            client_cpu,
            1000 * self._late_s / max(1, self.sent),
        )

    def _unsent(self) -> Array:
        """When the calls that were never sent fell due."""
        return np.empty(0)

    def _issue(self, since: float) -> None:
        number = self.sent
        self.sent += 1
        self.in_flight[number] = since
        self._send(number, partial(self._ended, number))

    def _ended(self, number: int, outcome: object) -> None:
        if (since := self.in_flight.pop(number, None)) is None:
            return  # the run is over
        now = self._clock()
        if isinstance(outcome, Failure):
            self._fail(outcome)  # a quick refusal must not flatter the percentiles
        else:
            self._waits.append(now - since)
            self._last_answer = now
        if now < self.end:
            self.advance(now)
        elif not self.in_flight:
            self.on_idle()

    def _fail(self, failure: Failure, count: int = 1) -> None:
        if count:
            self._failures[failure.kind] += count
            self._examples.setdefault(failure.kind, failure.message)


class ClosedLoop(LoadGenerator):
    """A number of callers, each of which asks again as soon as it is answered."""

    def __init__(
        self, send: Send, count: int, seconds: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__(send, seconds, clock)
        self._count = count

    def advance(self, now: float) -> None:
        while len(self.in_flight) < self._count:
            self._issue(now)


class OpenLoop(LoadGenerator):
    """Calls fall due at a fixed rate, whatever the server does, and each is timed from when it fell due.

    Timing from when it was sent would leave out the very calls that a stall holds up.
    """

    def __init__(
        self, send: Send, rate: float, seconds: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__(send, seconds, clock)
        self.gap = 1 / rate
        self._total = math.ceil(rate * seconds)
        self._held_until = self.start

    def advance(self, now: float) -> None:
        while self.sent < self._total and (due := self.start + self.sent * self.gap) <= now:
            if len(self.in_flight) >= MAX_IN_FLIGHT:
                self._held_until = now  # by the server, so the client is not to blame
                return
            self._late_s += now - max(due, self._held_until)
            self._issue(due)

    def _unsent(self) -> Array:
        return self.start + np.arange(self.sent, self._total) * self.gap


async def with_callers(send: Send, count: int, seconds: float, patience_s: float) -> LoadResult:
    generator = ClosedLoop(send, count, seconds)
    cpu_s = time.thread_time()
    generator.advance(generator.start)
    await asyncio.sleep(seconds)
    return await _drained(generator, cpu_s, patience_s)


async def at_rate(send: Send, rate: float, seconds: float, patience_s: float) -> LoadResult:
    generator = OpenLoop(send, rate, seconds)
    cpu_s = time.thread_time()
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def advance() -> None:
        generator.advance(time.perf_counter())

    def pace() -> None:  # the loop's timers count in milliseconds, which would be added to every call
        step = max(generator.gap, _FINEST_PACE_S)
        while (now := time.perf_counter()) < generator.end:
            loop.call_soon_threadsafe(advance)
            if stop.wait(min(step - (now - generator.start) % step, generator.end - now)):
                return

    try:
        await asyncio.to_thread(pace)
    finally:
        stop.set()
    advance()
    return await _drained(generator, cpu_s, patience_s)


async def _drained(generator: LoadGenerator, cpu_s: float, patience_s: float) -> LoadResult:
    client_cpu = (time.thread_time() - cpu_s) / (time.perf_counter() - generator.start)
    if generator.in_flight:
        idle = asyncio.Event()
        generator.on_idle = idle.set
        timer = asyncio.get_running_loop().call_later(patience_s, idle.set)
        await idle.wait()
        timer.cancel()
    return generator.conclude(client_cpu)
