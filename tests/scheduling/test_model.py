"""The scheduler, on runners whose every run the test can see and hold."""

import asyncio
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import SAMPLE_EVERY, choose_batcher
from tensorgate.core.scheduling.direct import CHEAP_S, MAX_OVERRUNS, RETRY_S, CheapShapes, LoopBatch
from tensorgate.core.scheduling.model import Model
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import Batching, QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool, cgroup_quota
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tensors import ANY, TensorSpec
from tensorgate.errors import InvalidArgument, Overloaded
from tests.support import models

MATRIX = TensorSpec(np.dtype(float), (ANY, ANY))


class Spy(Runner):
    """Its graph looks harmless whatever `function` does, so only the probe stands between it and clients."""

    description = Description({DEFAULT_SIGNATURE: Signature({"x": MATRIX}, {"y": MATRIX})}, "spy")
    traits = Traits(None, fixed_work=False)

    def __init__(self, function=lambda x: 2 * x):
        self.function = function
        self.runs = []
        self.entered, self.gate = threading.Event(), threading.Event()
        self.gate.set()

    def run(self, inputs, call):
        self.runs.append(inputs["x"][:, 0].tolist())
        self.entered.set()
        assert self.gate.wait(60)
        return {"y": self.function(inputs["x"])}


def picky(x):
    if (x < 0).any():
        raise InvalidArgument("negative")
    return x


@pytest.fixture
def model_of():
    pool = ThreadPool(2)
    yield lambda runner, batching="auto": Model(
        runner, choose_batcher("spy", runner, batching), pool, QueueLimits(), Stats("spy", 1, "ModelSpec")
    )
    pool.close(60)


def pile_up(model, runner, requests, calls=None):
    """Queue requests behind one that is held, release them all, and return their answers."""

    async def main():
        runner.entered.clear()
        runner.gate.clear()
        first = asyncio.create_task(model.infer({"x": np.zeros((1, 1))}, Call()))
        await asyncio.to_thread(runner.entered.wait)
        runner.runs.clear()
        pairs = zip(requests, calls or [Call() for _ in requests], strict=True)
        waiting = [asyncio.create_task(model.infer({"x": np.array(x, float)}, call)) for x, call in pairs]
        await asyncio.sleep(0)
        runner.gate.set()
        _, *answers = await asyncio.gather(first, *waiting, return_exceptions=True)
        return [each if isinstance(each, Exception) else each["y"].tolist() for each in answers]

    return asyncio.run(main())


def test_a_free_worker_merges_what_is_queued_and_alike(model_of):
    runner = Spy()
    requests = [[[1]], [[2, 2]], [[3], [4]], [[5, 5]], [[6]], [[7]]]
    answers = pile_up(model_of(runner, Batching(max_size=4)), runner, requests)
    assert answers == [(2 * np.array(x)).tolist() for x in requests]
    assert runner.runs == [[1, 3, 4, 6], [2, 5], [7]]


def test_heavy_load_is_shared_among_lanes_and_a_lone_request_gets_all_the_threads(model_of, monkeypatch):
    monkeypatch.setattr("tensorgate.core.scheduling.model.SPLIT_S", 0)
    runner = Spy(lambda x: np.full_like(x, runner.in_lanes))
    runner.lanes = 2
    model = model_of(runner, Batching(max_size=64))
    answers = pile_up(model, runner, [[[n]] for n in range(16)])
    assert [[1]] in answers
    assert sorted(n for run in runner.runs for n in run) == list(range(16))
    assert max(map(len, runner.runs)) <= 9
    assert asyncio.run(model.infer({"x": np.zeros((1, 1))}, Call()))["y"].item() == 0


def test_heavy_load_is_shared_among_slots_too(model_of, monkeypatch):
    monkeypatch.setattr("tensorgate.core.scheduling.model.SPLIT_S", 0)
    runner = Spy()
    runner.slots = 2
    model = model_of(runner, Batching(max_size=64))
    pile_up(model, runner, [[[n]] for n in range(16)])
    assert sorted(n for run in runner.runs for n in run) == list(range(16))
    assert max(map(len, runner.runs)) <= 9


def test_priority_goes_first_and_an_expired_request_never_runs(model_of):
    runner = Spy()
    calls = [Call(), Call(priority=2), Call(deadline=0.0), Call(priority=1), Call()]
    answers = pile_up(model_of(runner, "off"), runner, [[[n]] for n in range(5)], calls)
    assert runner.runs == [[3], [1], [0], [4]]
    assert "deadline passed" in str(answers[2])


def test_a_bad_request_fails_alone_when_its_batch_is_retried(model_of):
    runner = Spy(picky)
    first, second, third = pile_up(model_of(runner), runner, [[[1]], [[-1]], [[3]]])
    assert (first, str(second), third) == ([[1]], "negative", [[3]])
    assert runner.runs[0] == [1, -1, 3]


def test_a_configured_delay_gathers_a_full_batch(model_of):
    runner = Spy()
    model = model_of(runner, Batching(max_size=3, max_wait_s=600))

    async def main():
        await asyncio.gather(*(model.infer({"x": np.full((1, 1), n)}, Call()) for n in range(3)))

    asyncio.run(main())
    assert runner.runs == [[0, 1, 2]]


@pytest.mark.parametrize(
    "mix", [lambda x: x - x.mean(0) / 2, lambda x: x[::-1], lambda x: x * len(x), lambda x: x[:1]]
)
def test_the_probe_keeps_a_model_that_mixes_rows_from_ever_merging(model_of, mix):
    runner = Spy(mix)
    model = model_of(runner)
    assert model.notes()["batching"].startswith("off")
    assert pile_up(model, runner, [[[1]], [[5]]]) == [mix(np.array([[n]])).tolist() for n in (1, 5)]


def test_a_model_that_refuses_made_up_inputs_is_probed_on_live_ones(model_of):
    runner = Spy(lambda x: x.reshape(len(x), 1))
    model = model_of(runner)
    assert model.notes()["batching"].startswith("undecided")
    assert pile_up(model, runner, [[[1]], [[2]]]) == [[[1]], [[2]]]
    assert model.notes()["batching"].startswith("on")


def test_rows_that_are_all_the_same_prove_nothing(model_of):
    runner = Spy(lambda x: x.reshape(len(x), 1)[::-1])
    model = model_of(runner)
    assert pile_up(model, runner, [[[1]], [[1]]]) == [[[1]], [[1]]]
    assert model.notes()["batching"].startswith("undecided")


def test_sampling_switches_batching_off_when_answers_begin_to_differ(model_of):
    runner = Spy()
    model = model_of(runner)
    assert pile_up(model, runner, [[[1]], [[2]]]) == [[[2]], [[4]]]
    runner.function = lambda x: x[::-1]
    for _ in range(SAMPLE_EVERY):
        answers = pile_up(model, runner, [[[1]], [[2]]])
    assert answers == [[[1]], [[2]]]
    assert "live request differed" in model.notes()["batching"]


def test_batches_that_a_loop_drives_are_sampled_and_retried_like_any_other():
    def cross(requests):
        yield 0
        return list(runner.run_each(requests))

    def run(*values):
        """The answers, and whether they needed a thread."""
        steps = batcher.steps([batcher.job({"x": np.array([[x]], float)}, Call()) for x in values])
        waits = [next(steps)]
        try:
            while True:
                waits.append(next(steps))
        except StopIteration as done:
            answers = [str(each) if isinstance(each, Exception) else each["y"].item() for each in done.value]
        return answers, None in waits

    runner = Spy(picky)
    runner.steps, batcher = cross, choose_batcher("spy", runner, "auto")
    assert [run(1, 2), run(1, 2)] == [([1, 2], True), ([1, 2], False)]
    assert run(1, -1, 3) == ([1, "negative", 3], True)
    runner.function = lambda x: x[::-1]
    assert [run(1, 2) for _ in range(SAMPLE_EVERY)][-1] == ([1, 2], False)
    assert "live request differed" in batcher.status


@pytest.fixture
def cheap_spy(monkeypatch):
    """Counts as cheap however slow this machine is."""
    monkeypatch.setattr("tensorgate.core.scheduling.direct.CHEAP_S", 60)
    monkeypatch.setattr("tensorgate.core.scheduling.model.CHEAP_S", 60)
    monkeypatch.setattr("tensorgate.core.scheduling.direct.LOOP_SLICE_S", 1000)
    runner = Spy(picky)
    runner.traits = Traits(None, fixed_work=True)
    return runner


@pytest.mark.parametrize(
    ("batching", "runs"), [(Batching(max_size=3), [[1, 2, 3], [4, 5]]), ("off", [[1], [2], [3], [4], [5]])]
)
def test_cheap_calls_of_one_loop_turn_run_together_on_the_loop(
    model_of, cheap_spy, batching, runs, monkeypatch
):
    model = model_of(cheap_spy, batching)

    async def main():
        def start(*values):
            return [asyncio.create_task(model.infer({"x": np.full((1, 1), n)}, Call())) for n in values]

        await asyncio.gather(*start(0))  # measured on the pool
        with monkeypatch.context() as patch:  # with the loop's slice used up, calls begin to share turns
            patch.setattr("tensorgate.core.scheduling.direct.LOOP_SLICE_S", 0)
            patch.setattr("tensorgate.core.scheduling.direct.LoopBatch", lambda room: LoopBatch(room=2))
            await asyncio.gather(*start(0, 0))
        cheap_spy.runs.clear()
        cheap_spy.function = lambda x: (
            picky(x) if threading.current_thread() is threading.main_thread() else None
        )
        assert [answer["y"].item() for answer in await asyncio.gather(*start(1, 2, 3, 4, 5))] == [
            1,
            2,
            3,
            4,
            5,
        ]
        assert cheap_spy.runs == runs
        await model.infer({"x": np.ones((1, 1), int)}, call := Call())
        assert call.ran[0] == call.ran[1]

        leader, bad, good = start(6, -7, 8)
        await asyncio.sleep(0)
        leader.cancel()
        assert (await good)["y"].item() == 8
        with pytest.raises(InvalidArgument, match="negative"):
            await bad

    asyncio.run(main())


def test_a_shape_leaves_the_event_loop_after_overruns_in_a_row():
    cheap = CheapShapes()
    cheap.observe("slow", 2 * CHEAP_S)
    for seconds in [CHEAP_S, *[1] * (MAX_OVERRUNS - 1), CHEAP_S, *[1] * (MAX_OVERRUNS - 1)]:
        cheap.observe("quick", seconds)
    assert list(cheap) == ["quick"]
    cheap.observe("quick", 1)
    assert not cheap


JOBS = st.builds(
    Job,
    inputs=st.just({}),
    call=st.builds(Call, priority=st.integers(0, 2)),
    size=st.integers(0, 50),
    rows=st.integers(1, 5),
    key=st.sampled_from([None, "a", "b"]),
)


@given(st.lists(JOBS, max_size=30), st.integers(1, 8))
def test_every_admitted_job_leaves_the_queue_once_and_in_a_legal_batch(jobs, max_rows):
    queue, admitted = JobQueue("m", QueueLimits(requests=12, bytes=300)), []
    for job in jobs:
        if len(admitted) < 12 and sum(other.size for other in admitted) + job.size <= 300:
            queue.add(job)
            admitted.append(job)
        else:
            with pytest.raises(Overloaded):
                queue.add(job)
    admitted.sort(key=lambda job: job.call.priority or 99)
    while admitted:
        batch, _ = queue.next_batch(max_rows)
        queue.remove(batch)
        assert batch == [job for job in admitted if job.key == admitted[0].key][: len(batch)]
        assert len(batch) == 1 or (batch[0].key and sum(job.rows for job in batch) <= max_rows)
        admitted = [job for job in admitted if job not in batch]
    assert not queue


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 1.5),
        ("0::/seen/from/outside", {"cpu.max": "400000 100000\n"}, 4),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_the_budget_follows_the_tightest_cgroup_quota(tmp_path, membership, files, expected):
    for name, text in files.items():
        models.write(tmp_path / name, text)
    assert cgroup_quota(tmp_path, models.write(tmp_path / "membership", membership)) == expected


@pytest.mark.parametrize(("overrun_s", "tried_again"), [(2 * CHEAP_S, True), (100 * CHEAP_S, False)])
def test_a_shape_that_overran_a_little_returns_to_the_loop_after_a_rest(overrun_s, tried_again):
    cheap = CheapShapes()
    for seconds in (CHEAP_S, *[overrun_s] * MAX_OVERRUNS):
        before = time.monotonic()
        cheap.observe("shape", seconds)
    cheap.retry_demoted(before)
    assert "shape" not in cheap
    cheap.retry_demoted(time.monotonic() + 2 * RETRY_S)
    assert ("shape" in cheap) == tried_again
