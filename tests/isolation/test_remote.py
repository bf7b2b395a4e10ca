"""The remote servable and its host, with tasks that Tensorgate does not know."""

import asyncio
import os
from contextlib import ExitStack, aclosing, closing
from time import monotonic

import pytest

from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, run_blocking
from tensorgate.errors import DeadlineExceeded, InvalidArgument, Unavailable
from tensorgate.isolation.contained import Copies, HostedServable
from tensorgate.isolation.link import WINDOW
from tensorgate.isolation.pool import RunnerPool
from tensorgate.isolation.remote import RemoteCall, RemoteState, Report, ServableHost, open_reply
from tensorgate.isolation.runner_process import HostedModel, RunnerKind
from tests.support.counting import ASK, COUNT, Count, Counting
from tests.support.server import eventually


def new_stats():
    return Stats("counter", 1, "ModelSpec")


@pytest.fixture(scope="module")
def stats():
    return new_stats()


@pytest.fixture(scope="module")
def remote(stats):
    model = HostedModel(("counter", 1, "ModelSpec"), Counting, RunnerKind("counting", 60, False), "never")
    with closing(RunnerPool(ThreadPool(1), None)) as pool:
        yield HostedServable(Copies(pool, [model], ExitStack()), stats, WaitQueue("counter", QueueLimits()))


def ask(remote, question, **fields):
    return run_blocking(remote.infer(question, Call(task=ASK, blocking=True, **fields)))


def test_it_is_described_as_it_is_in_the_child(remote, stats):
    assert ask(remote, "pid") != os.getpid()
    assert remote.description.tasks == (COUNT, ASK)
    assert remote.notes() == {"base": "ten", "isolation": "a process of its own"}
    assert stats.slots == 3


def test_an_error_of_another_package_arrives_as_our_nearest_class(remote):
    with pytest.raises(InvalidArgument, match="what is 'love'") as raised:
        ask(remote, "love")
    assert raised.type is InvalidArgument


def test_a_blocking_call_ends_at_its_deadline(remote):
    with pytest.raises(DeadlineExceeded):
        ask(remote, "closed stream", deadline=monotonic())


def test_a_stream_waits_for_its_reader_stops_with_it_and_is_measured(remote, stats):
    async def read():
        async with aclosing(remote.stream(Count(10**9), Call(task=COUNT))) as numbers:
            assert [await anext(numbers) for _ in range(20)] == list(range(20))
            assert ask(remote, "made") <= 20 + WINDOW
        assert await remote.infer("closed stream", Call(task=ASK)) == 10**9

    stats.gauges = {"of the server": 1}
    asyncio.run(read())
    made = ask(remote, "made")
    eventually(lambda: stats.snapshot().counts["numbers", None] == made)
    assert stats.snapshot().histograms["values", None].sum == sum(range(made))
    assert stats.gauges == {"of the server": 1, "last": made - 1}


def test_an_outage_in_the_child_shows_until_it_ends(remote):
    ask(remote, "outage")
    assert eventually(remote.outage) == "it is out of numbers"
    ask(remote, "mend")
    eventually(lambda: remote.outage() is None)


def test_a_servable_that_says_it_hangs_is_replaced(remote):
    before = ask(remote, "pid")
    with pytest.raises(Unavailable, match="spent over 60 s on one run"):
        ask(remote, "hang")
    assert ask(remote, "pid") != before


@pytest.mark.parametrize("skew", [-1e6, 1e6])
def test_a_deadline_and_a_runs_time_survive_a_host_with_another_clock(skew):
    host, stats, theirs = ServableHost(), new_stats(), monotonic() + skew
    key = host.add(Counting(stats), stats)
    reply = run_blocking(
        host.infer(RemoteCall(key, "deadline", Call(task=ASK, deadline=theirs + 500), theirs))
    )
    call, sent = Call(), monotonic() - 100
    assert 400 < open_reply(reply, call, sent) <= 500.001
    arrived, started, finished = call.ran
    assert (arrived, finished - started, call.reply) == (sent, pytest.approx(2), {"unit": "s"})
    assert started >= sent + 98


def test_a_host_keeps_its_servables_apart_and_refuses_one_that_has_gone():
    host, one, other = ServableHost(), new_stats(), new_stats()
    keys = [host.add(Counting(stats), stats) for stats in (one, other)]
    other.counts["numbers", None] = 5
    assert [report.counts for report in host.report().values()] == [{}, {("numbers", None): 5}]
    assert [(report.description, report.counts) for report in host.report().values()] == [(None, {})] * 2
    assert host.remove(keys[0]).stats is one
    with pytest.raises(Unavailable, match="has been unloaded"):
        run_blocking(host.infer(RemoteCall(keys[0], "pid", Call(task=ASK), monotonic())))


def test_the_levels_of_copies_add_up_and_leave_with_them():
    stats = new_stats()
    old, new = RemoteState(stats, {}), RemoteState(stats, {})
    report = Report(Counting.description, {}, None, (2, 1), 1, 4, {"size": 10, "use_ratio": 0.5})
    old.update(report)
    new.copies = 2
    new.update(report, report._replace(outage="stuck", gauges={"size": 30, "use_ratio": 1}))
    assert (stats.busy_slots, stats.counts[OPEN_RUNS], new.outage) == (3, 12, None)
    assert stats.gauges == {"size": 40, "use_ratio": 0.75}
    old.update()
    assert (stats.slots, stats.streams, stats.busy_slots, stats.counts[OPEN_RUNS]) == (4, 2, 2, 8)
