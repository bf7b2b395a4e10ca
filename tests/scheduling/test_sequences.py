import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import Sequences
from tensorgate.core.scheduling.settings import QueueLimits, SequenceLimits
from tensorgate.core.servable import Call, Description, SequenceStep, Servable, run_blocking
from tensorgate.errors import (
    AlreadyExists,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Overloaded,
    Unavailable,
)


class Recorder(Servable):
    """Answers with all that its sequence has been sent. It writes the state before it waits or fails."""

    description = Description({}, "test")

    async def infer(self, inputs, call):
        seen = call.state["seen"] = (*call.state.get("seen", ()), inputs["x"].item())
        if call.blocking:
            time.sleep(0)  # lets another thread in
        if gate := call.parameters["gate"]:
            await gate.wait()
        if call.parameters["fail"]:
            raise InvalidArgument("as asked")
        return seen


class Harness:
    def __init__(self, waiting=100, **limits):
        self.now = 0
        room = WaitQueue("m", QueueLimits(requests=waiting))
        self.servable = Sequences(Recorder(), SequenceLimits(**limits), room, lambda: self.now)

    def send(self, key, x=0, start=False, end=False, gate=None, fail=False, **call):
        self.step = SequenceStep(key, start, end)
        call = Call(sequence=self.step, parameters={"gate": gate, "fail": fail}, **call)
        return self.servable.infer({"x": np.array(x)}, call)

    def __call__(self, *arguments, **options):
        return run_blocking(self.send(*arguments, blocking=True, **options))

    async def begin(self, *arguments, **options):
        task = asyncio.create_task(self.send(*arguments, **options))
        await asyncio.sleep(0)
        return task


def test_sequences_keep_apart_and_an_ended_id_starts_afresh():
    send = Harness()
    assert [send(1, 10, start=True), send("1", 20, start=True), send(1, 11)] == [(10,), (20,), (10, 11)]
    assert send(1, 12, end=True) == (10, 11, 12)
    with pytest.raises(NotFound):
        send(1)
    assert [send(1, 13, start=True, end=True), send("1", 21)] == [(13,), (20, 21)]


def test_the_server_chooses_an_id_when_the_client_does_not():
    send = Harness()
    send(0, 1, start=True)
    first = send.step.id
    send(0, 2, start=True)
    assert 0 != first != send.step.id
    assert send(first, 3) == (1, 3)


def test_each_misuse_has_its_own_error():
    send = Harness(max_open=2)
    send(1, start=True)
    with pytest.raises(AlreadyExists):
        send(1, start=True)
    for key in (0, "x" * 2000):
        with pytest.raises(InvalidArgument, match="sequence_id"):
            send(key)
    with pytest.raises(InvalidArgument, match="stateful"):
        run_blocking(send.servable.infer({}, Call()))
    send(2, start=True)
    with pytest.raises(Unavailable, match="limit of 2"):
        send(1, start=True)


def test_idle_sequences_expire_and_make_room_with_no_thread():
    threads = set(threading.enumerate())
    send = Harness(max_open=2, idle_s=10)
    send(1, start=True)
    send(2, start=True)
    send.now = 9
    send(1)
    send.now = 18
    send(3, start=True)
    assert len(send(1)) == 3
    with pytest.raises(NotFound, match="expired"):
        send(2)
    assert set(threading.enumerate()) <= threads


def test_without_idle_cleanup_a_sequence_stays():
    send = Harness(idle_s=None)
    send(1, start=True)
    send.now = 1e9
    assert len(send(1)) == 2


def test_a_running_sequence_is_not_idle_and_holds_up_only_its_own_calls():
    async def scenario():
        send, gate = Harness(waiting=1, idle_s=10), asyncio.Event()
        first = await send.begin(1, 1, start=True, gate=gate)
        with pytest.raises(DeadlineExceeded):
            send(1, 9, deadline=time.monotonic() + 0.01)
        send.now = 100
        second = await send.begin(1, 2)
        with pytest.raises(Overloaded):
            await send.send(1, 9, end=True)
        assert await send.send(2, 5, start=True) == (5,)
        gate.set()
        assert [await first, await second, await send.send(1, 3)] == [(1,), (1, 2), (1, 2, 3)]

    asyncio.run(scenario())


def test_an_ending_sequence_takes_no_more_calls():
    async def scenario():
        send, gate = Harness(), asyncio.Event()
        send(1, start=True)
        ending = await send.begin(1, end=True, gate=gate, fail=True)
        with pytest.raises(FailedPrecondition):
            send(1, start=True)
        with pytest.raises(NotFound):
            send(1)
        gate.set()
        await asyncio.gather(ending, return_exceptions=True)
        assert send(1, 7, end=True) == (0, 7)

    asyncio.run(scenario())


def test_a_start_that_fails_frees_its_id_and_fails_its_followers():
    async def scenario():
        send = Harness(max_open=1)
        start, follower = await send.begin(1, start=True, gate=asyncio.Event()), await send.begin(1, end=True)
        start.cancel()
        with pytest.raises(NotFound, match="first request failed"):
            await follower
        assert send(1, 7, start=True) == (7,)

    asyncio.run(scenario())


@given(st.lists(st.sampled_from(["succeed", "fail", "cancel"]), max_size=8), st.randoms())
def test_the_state_holds_just_the_successful_calls_in_their_order_of_arrival(fates, random):
    async def scenario():
        send = Harness()
        send(1, -1, start=True)
        gates = [asyncio.Event() for _ in fates]
        tasks = [await send.begin(1, n, gate=gates[n], fail=fate == "fail") for n, fate in enumerate(fates)]
        for n in random.sample(range(len(fates)), len(fates)):
            tasks[n].cancel() if fates[n] == "cancel" else gates[n].set()
            for _ in range(random.randrange(4)):
                await asyncio.sleep(0)
        await asyncio.gather(*tasks, return_exceptions=True)
        assert send(1, -1) == (-1, *(n for n, fate in enumerate(fates) if fate == "succeed"), -1)

    asyncio.run(scenario())


def test_threads_and_their_own_loops_lose_no_step():
    send = Harness()
    send(1, -1, start=True)
    with ThreadPoolExecutor(6) as threads:
        answers = list(
            threads.map(lambda n: send(1, n) if n % 2 else asyncio.run(send.send(1, n)), range(300))
        )
    assert sorted(map(len, answers)) == list(range(2, 302))
