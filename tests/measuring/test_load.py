"""What the percentiles count, against a simulated server and clock."""

import asyncio
import heapq
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.cli.measuring.load import (
    MAX_IN_FLIGHT,
    UNANSWERED,
    UNSENT,
    ClosedLoop,
    Failure,
    LoadResult,
    OpenLoop,
    percentiles,
)
from tensorgate.cli.measuring.sweep import Level, Point, sweep
from tests.support.server import PATIENCE_S


class Simulation:
    """A server that answers one call at a time, in order. Times are sums of powers of two, and so exact."""

    def __init__(self, service_s, outcome=lambda number: "answer"):
        self.now = self.free_at = 0.0
        self.events = []
        self.most_in_flight = 0
        self.service_s, self.outcome = service_s, outcome

    def clock(self):
        return self.now

    def send(self, number, done):
        self.free_at = max(self.free_at, self.now) + self.service_s(number)
        heapq.heappush(self.events, (self.free_at, number, lambda: done(self.outcome(number))))

    def run(self, generator, ticks=(0.0,), until=math.inf):
        for tick in ticks:
            heapq.heappush(self.events, (tick, -1, lambda: generator.advance(self.now)))
        while self.events and self.events[0][0] <= until:
            self.now, _, happen = heapq.heappop(self.events)
            happen()
            self.most_in_flight = max(self.most_in_flight, len(generator.in_flight))
        self.now = self.now if until == math.inf else until
        return generator.conclude()

    def at_rate(self, rate, seconds, every=1, until=math.inf):
        ticks = np.arange(0, rate * seconds + 1, every) / rate
        return self.run(OpenLoop(self.send, rate, seconds, self.clock), ticks.tolist(), until)


@given(st.lists(st.floats(0, 100), min_size=1))
def test_a_percentile_is_the_least_time_that_covers_its_share_of_the_calls(times):
    ranked = sorted(times)
    expected = {f"p{share}": ranked[-(-share * len(times) // 100) - 1] * 1000 for share in (50, 90, 99)}
    assert percentiles(np.array(times)) == pytest.approx(expected | {"max": ranked[-1] * 1000})


@given(st.lists(st.integers(0, 400), min_size=64, max_size=64))
def test_at_a_fixed_rate_every_call_is_timed_from_when_it_fell_due(work):
    run = Simulation(lambda number: work[number] / 1024).at_rate(32, 2)
    waits, backlog = [], 0.0
    for each in work:  # Lindley's recursion
        waits.append(backlog + each / 1024)
        backlog = max(0, waits[-1] - 1 / 32)
    assert (run.answered, run.failures, run.late_ms) == (64, {}, 0)
    assert run.latency_ms == pytest.approx(percentiles(np.array(waits)))


def test_a_stall_counts_against_the_calls_that_the_client_had_to_hold_back():
    server = Simulation(lambda number: 2.0 if number == 0 else 0.0)
    run = server.at_rate(1024, 2.5)
    assert server.most_in_flight == MAX_IN_FLIGHT
    assert (run.answered, run.failures) == (2560, {})
    assert run.latency_ms["p50"] == pytest.approx(750, abs=2)  # timed from their sending, most took no time
    assert Point(Level("rate", 1024), run).client_bound is None


def test_calls_that_are_never_answered_or_sent_fail_and_stay_in_the_percentiles():
    run = Simulation(lambda number: 1000.0).at_rate(1024, 1, until=3.0)
    assert run.failures == {UNANSWERED: MAX_IN_FLIGHT, UNSENT: 1024 - MAX_IN_FLIGHT}
    assert (run.answered, run.rate, run.latency_ms["max"]) == (0, 0, 3000)
    assert run.latency_ms["p50"] == pytest.approx(2500, abs=2)


def test_an_overloaded_server_shows_its_own_rate_and_is_said_to_fall_behind():
    run = Simulation(lambda number: 1 / 64).at_rate(128, 2)
    assert run.rate == 64
    assert Point(Level("rate", 128), run).fell_behind
    assert not Point(Level("rate", 32), Simulation(lambda number: 1 / 64).at_rate(32, 2)).fell_behind


def test_a_client_that_sends_late_or_is_busy_is_named_as_the_bottleneck():
    late = Simulation(lambda number: 0.0).at_rate(1024, 1, every=16)
    assert "late" in Point(Level("rate", 1024), late).client_bound
    for share, blamed in ((0.95, True), (0.5, False)):
        run = LoadResult(1, 1.0, {"p50": 1.0}, {}, {}, share, 0.0)
        assert bool(Point(Level("concurrency", 1), run).client_bound) == blamed


@given(st.integers(1, 40), st.integers(1, 64))
def test_callers_keep_their_number_in_flight_and_find_the_servers_rate(count, work):
    server = Simulation(lambda number: work / 1024)
    run = server.run(ClosedLoop(server.send, count, 4, server.clock))
    assert server.most_in_flight == count
    assert run.rate == pytest.approx(1024 / work)
    assert run.latency_ms["max"] == pytest.approx(1000 * count * work / 1024)


def test_quick_refusals_are_counted_and_flatter_neither_rate_nor_latency():
    server = Simulation(
        lambda number: 0.0 if number % 4 else 1 / 128,
        lambda number: Failure("HTTP 429", f"call {number}") if number % 4 else "answer",
    )
    run = server.at_rate(64, 1)
    assert (run.rate, run.failures, run.examples) == (16, {"HTTP 429": 48}, {"HTTP 429": "call 1"})
    assert run.latency_ms["p50"] == 1000 / 128


@pytest.mark.parametrize(
    ("outcome", "kind"), [(Failure("cannot connect", ""), "cannot connect"), (None, UNANSWERED)]
)
def test_a_sweep_ends_when_the_server_stops_answering(outcome, kind):
    def send(number, done):
        if outcome:
            asyncio.get_running_loop().call_soon(done, outcome)

    async def points():
        levels = [Level("concurrency", 2), Level("share", 0.5)]
        return [point async for point in sweep(send, levels, 0.01, PATIENCE_S if outcome else 0.01)]

    [point] = asyncio.run(points())
    assert list(point.run.failures) == [kind]
