"""The queue's policies and the cache's bound, with no server and no clock."""

import numpy as np
import pytest

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import LevelPolicy, Priorities, QueueLimits
from tensorgate.core.servable import Call, Description, Servable, Timeout, run_blocking
from tensorgate.engine.triton.cache import Cached
from tensorgate.errors import Code, Overloaded

PRIORITIES = Priorities(
    levels=3,
    default=2,
    policy=LevelPolicy(requests=2, timeout_s=10, overridable=True),
    policies={1: LevelPolicy(timeout_s=1, delays=True)},
)


def filled(limits, *jobs):
    queue = JobQueue("m", limits)
    for job in jobs:
        queue.add(job)
    return queue


def job(name, priority=0, arrived=0.0, timeout_s=None, rows=1):
    call = Call(priority=priority, timeout=timeout_s and Timeout(timeout_s, None))
    return Job(name, call, arrived, rows=rows, key="alike")


def names(jobs):
    return "".join(each.inputs for each in jobs)


def test_each_level_has_its_place_and_its_own_room():
    queue = filled(QueueLimits(priorities=PRIORITIES), job("a", 3), job("b"), job("c", 7), job("d", 1))
    with pytest.raises(Overloaded) as refusal:
        queue.add(job("e", 2))
    assert refusal.value.code is Code.UNAVAILABLE
    queue.add(job("f", 3))
    assert names(queue.after(0)) == "dbcaf"


def test_a_timeout_refuses_or_delays_and_a_request_can_only_shorten_it():
    jobs = job("a", 1), job("b", 1, arrived=1.5), job("c", timeout_s=2), job("d", timeout_s=99)
    queue = filled(QueueLimits(priorities=PRIORITIES), *jobs)
    assert (names(queue.expire(2.0)), names(queue.after(0))) == ("c", "bad")
    assert (names(queue.expire(10.0)), names(queue.after(0))) == ("d", "ba")


@pytest.mark.parametrize(
    ("rows", "taken", "waits"),
    [([1], 1, True), ([1, 2], 2, True), ([2, 2, 1], 2, False), ([2, 3, 3], 3, False)],
)
def test_a_batch_has_the_largest_preferred_size_unless_it_is_full(rows, taken, waits):
    queue = filled(QueueLimits(preferred_rows=frozenset({2, 4})), *(job("x", rows=each) for each in rows))
    batch, has_room = queue.next_batch(8)
    assert (len(batch), has_room) == (taken, waits)


class Doubler(Servable):
    description = Description({}, "test")
    runs = 0

    async def infer(self, inputs, call):
        self.runs += 1
        return {"y": inputs["x"] * 2}


def test_the_cache_drops_the_longest_unused_answers_and_shares_no_array():
    cache = Cached(model := Doubler(), 250_000, Stats("m", 1, "ModelSpec"))
    runs = []
    for value in (1, 2, 1, 3, 1, 2):
        answer = run_blocking(cache.infer({"x": np.full(100_000, value, np.uint8)}, Call()))["y"]
        assert (answer == 2 * value).all()
        answer[:] = 0
        runs.append(model.runs)
    assert runs == [1, 2, 2, 3, 3, 4]
