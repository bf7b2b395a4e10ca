"""The batch policy of encoders, alone and in a model's slot loop."""

import asyncio
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.backends.encoders.batching import FREE_PADDING, PADDING_SHARE, LengthBatcher
from tensorgate.backends.huggingface.tokenizer import Row
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling import watchdog
from tensorgate.core.scheduling.model import Model
from tensorgate.core.scheduling.queue import JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Description, Runner
from tensorgate.errors import DeadlineExceeded, InvalidArgument, Overloaded, Unavailable

HANG_S = 60
LENGTHS = st.lists(st.integers(1, 512) | st.integers(8, 20), min_size=1, max_size=30)


class Held(Runner):
    """A row's vector is its first token and its length. Runs wait for `release`, and refuse token -1."""

    description = Description.of_tasks("held")

    def __init__(self):
        self.runs, self.entered, self.release = [], threading.Event(), threading.Event()

    def run(self, rows, call=None):
        self.entered.set()
        assert self.release.wait(60)
        self.runs.append(sorted(row.ids[0] for row in rows))
        if -1 in self.runs[-1]:
            raise InvalidArgument("a bad row")
        return np.array([[row.ids[0], len(row.ids)] for row in rows], np.float32)


def rows_of(name, *lengths):
    return [Row([name] * length, [0] * length) for length in lengths]


def queued(requests, max_tokens=1024, priorities=()):
    """Request n has rows of token n. Gives the policy, its queue, and the answers as they come."""
    (runner := Held()).release.set()
    batcher, queue, answers = (
        LengthBatcher(runner, runner.run, 2, max_tokens),
        JobQueue("m", QueueLimits()),
        {},
    )
    for name, lengths in enumerate(requests):
        job = batcher.job(
            rows_of(name, *lengths), Call(priority=dict(priorities).get(name, 0), ran=(0, 0, 0))
        )
        job.finish = lambda vectors, name=name: answers.update({name: vectors.tolist()})
        queue.add(job)
    return batcher, queue, answers


def next_run(batcher, queue):
    parts = batcher.take(queue, 0, None)
    for part, outcome in zip(parts, batcher.run(parts), strict=True):
        part.finish(outcome)
    return sorted((row.ids[0], len(row.ids)) for part in parts for row in part.inputs)


@given(
    st.lists(LENGTHS, max_size=12),
    st.integers(0, 2048),
    st.dictionaries(st.integers(0, 11), st.integers(0, 2)),
)
def test_every_row_runs_once_with_little_padding_and_returns_to_its_place(requests, max_tokens, priorities):
    batcher, queue, answers = queued(requests, max_tokens, priorities)
    count = 0
    while queue:
        lengths = [length for _, length in next_run(batcher, queue)]
        padded, count = max(lengths) * len(lengths), count + len(lengths)
        assert len(lengths) == 1 or padded <= max_tokens
        assert padded <= sum(lengths) * (1 + PADDING_SHARE) + FREE_PADDING
    assert count == sum(map(len, requests))
    assert answers == {name: [[name, each] for each in lengths] for name, lengths in enumerate(requests)}


def test_rows_of_about_one_length_share_a_run_across_requests():
    batcher, queue, _ = queued([[10, 300], [290], [12, 9]])
    assert next_run(batcher, queue) == [(0, 10), (2, 9), (2, 12)]
    assert next_run(batcher, queue) == [(0, 300), (1, 290)]


@pytest.mark.parametrize(("priorities", "second"), [({}, [(1, 5)]), ({0: 1}, [(0, 100)] * 10)])
def test_requests_of_one_priority_take_turns(priorities, second):
    batcher, queue, _ = queued([[100] * 2000, [5]], 1000, priorities)
    next_run(batcher, queue)
    assert next_run(batcher, queue) == second


@pytest.fixture
def behind_a_held_run():
    """Calls `then(model, runner)` while the first of request 0's two runs is held."""
    pool, runner = ThreadPool(1), Held()

    async def main(then, requests=9):
        batcher = LengthBatcher(runner, runner.run, 2, 100)
        model = Model(runner, batcher, pool, QueueLimits(requests=requests), Stats("m", 1, "Spec"), HANG_S)
        first = asyncio.create_task(model.infer(rows_of(0, 100, 100), Call()))
        await asyncio.to_thread(runner.entered.wait)
        await then(model, runner, first)

    yield lambda then, **settings: asyncio.run(main(then, **settings))
    runner.release.set()
    assert pool.close(60)


def test_priorities_go_first_late_requests_never_run_and_a_bad_row_fails_alone(behind_a_held_run):
    async def then(model, runner, first):
        calls = {1: Call(deadline=0.0), 2: Call(), -1: Call(), 3: Call(priority=1)}
        lengths = {1: 30, 2: 5, -1: 5, 3: 70}
        others = [asyncio.create_task(model.infer(rows_of(n, lengths[n]), call)) for n, call in calls.items()]
        await asyncio.sleep(0)
        runner.release.set()
        late, good, bad, _, whole = await asyncio.gather(*others, first, return_exceptions=True)
        assert (type(late), good.tolist(), type(bad)) == (DeadlineExceeded, [[2, 5]], InvalidArgument)
        assert whole.tolist() == [[0, 100]] * 2
        assert runner.runs[:2] == [[0], [3]]
        assert [1] not in runner.runs

    behind_a_held_run(then)


def test_a_full_queue_refuses_and_a_departed_caller_takes_its_rows_along(behind_a_held_run):
    async def then(model, runner, first):
        with pytest.raises(Overloaded, match="limit of 1 requests"):
            await model.infer(rows_of(1, 5), Call())
        first.cancel()
        await asyncio.wait([first])
        runner.release.set()
        await model.infer(rows_of(2, 5), Call())
        assert runner.runs == [[0], [2]]

    behind_a_held_run(then, requests=1)


def test_a_stuck_run_fails_those_that_wait(behind_a_held_run, monkeypatch):
    async def then(model, runner, first):
        monkeypatch.setattr(watchdog, "monotonic", lambda: time.monotonic() + HANG_S)
        with pytest.raises(Unavailable, match="holds up all others"):
            await first
        assert "has lasted over" in model.outage()

    behind_a_held_run(then)
