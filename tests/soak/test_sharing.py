"""What a stuck or flooded model leaves for the others."""

import threading
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from tensorgate.core.scheduling import threads as threads_module
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.scheduling.watchdog import ActiveRuns
from tensorgate.core.servable import Call
from tests.support.server import PATIENCE_S


def test_stuck_runs_cannot_use_up_the_threads():
    pool, release, ran = ThreadPool(1), threading.Event(), threading.Event()
    runs = ActiveRuns("model 'stuck'", 0.01, pool.watchdog)

    def hang():
        with runs:
            return not release.wait(PATIENCE_S * 2)

    for _ in range(70):
        pool.submit(hang)
    pool.submit(ran.set)
    try:
        assert ran.wait(PATIENCE_S)
        assert runs.outage()
    finally:
        release.set()
    assert pool.close(PATIENCE_S)
    assert not runs.outage()


def test_a_long_run_loses_its_claim_on_the_cores(monkeypatch):
    monkeypatch.setattr(threads_module, "PATIENCE_S", 10**6)  # so that only a free core lets a run start
    monkeypatch.setattr(threads_module, "LONG_RUN_S", 0)
    pool, ran = ThreadPool(2), threading.Event()

    def run():
        with pool.cores(2):
            ran.set()

    with ExitStack() as long_run:
        long_run.enter_context(pool.cores(2))
        pool.submit(run)
        assert ran.wait(PATIENCE_S)
    assert pool.close(PATIENCE_S)


def test_a_run_on_one_core_waits_for_brief_runs_but_not_for_slow_ones():
    pool = ThreadPool(2)
    with pool.cores(2, expected_s=1):
        assert (pool.has_cores(1), pool.has_cores(2)) == (True, False)
        with pool.cores(1), pool.cores(1):
            assert not pool.has_cores(1)
    with pool.cores(2):
        assert not pool.has_cores(1)


def simulate(load, timeout, pass_over=True, refuse=True, runs=100):
    """Each run takes 1. Returns the share of the runs that ended in time, and the longest queue."""
    queue, arrived, answered, longest = JobQueue("m", QueueLimits(requests=10**6)), 0, 0, 0
    for now in range(runs):
        while (at := arrived / load) <= now:
            job = Job({}, Call(deadline=at + timeout), at)
            if not (refuse and queue.would_be_late(job, 1, 1)):
                queue.add(job)
            arrived += 1
        while (head := queue.next_batch(1)[0]) and head[0].call.deadline <= now:
            queue.remove(head)
        longest = max(longest, len(queue))
        jobs, _ = queue.next_batch(1, queue.first_in_time(now + 1) if pass_over else 0)
        queue.remove(jobs)
        answered += sum(now + 1 <= job.call.deadline for job in jobs)
    return answered / runs, longest


@given(load=st.floats(2, 20), timeout=st.floats(1.6, 10))
def test_under_overload_every_run_goes_to_a_request_that_is_answered_in_time(load, timeout):
    assert simulate(load, timeout)[0] == simulate(load, timeout, refuse=False)[0] == 1
    assert simulate(load, timeout, pass_over=False, refuse=False)[0] < 0.25


@given(load=st.floats(5, 20), timeout=st.floats(10, 40))
def test_under_overload_the_queue_holds_no_more_than_can_be_answered(load, timeout):
    in_time, longest = simulate(load, timeout)
    assert in_time == 1
    assert longest <= timeout


def test_a_request_with_no_deadline_or_a_better_priority_is_never_refused_as_late():
    queue = JobQueue("m", QueueLimits())
    for _ in range(50):
        queue.add(Job({}, Call()))
    calls = [Call(deadline=10), Call(deadline=200), Call(), Call(deadline=10, priority=1)]
    assert [queue.would_be_late(Job({}, call), 1, 1) for call in calls] == [True, False, False, False]


def test_passing_over_late_requests_respects_priority_and_those_without_a_deadline():
    queue = JobQueue("m", QueueLimits())
    for call in (Call(deadline=10), Call(), Call(deadline=100)):
        queue.add(Job({}, call))
    assert queue.first_in_time(ends=9) == 1
    queue.add(Job({}, Call(deadline=10, priority=1)))
    assert queue.first_in_time(ends=9) == 0
