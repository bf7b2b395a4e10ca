"""Runs that an event loop begins and collects, and arrays that are lent from a pipe."""

import asyncio
import socket
import threading

import numpy as np
import pytest

from tensorgate.core.scheduling import steps
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.isolation.channel import dump
from tensorgate.isolation.pipe import MAX_LOANS, Pipe


def drive(make_steps, count):
    """Returns once `count` runs have followed each other on one slot."""

    async def main():
        loop, ended, left = asyncio.get_running_loop(), asyncio.Event(), iter(range(count))

        def more():
            if next(left, None) is None:
                loop.call_soon_threadsafe(ended.set)
            else:
                steps.run_on_loop(make_steps(), loop, pool, more)

        more()
        await asyncio.wait_for(ended.wait(), 60)

    pool = ThreadPool(1)
    asyncio.run(main())
    assert pool.close(60)


def test_runs_that_end_without_waiting_do_not_nest():
    ended = []

    def at_once():
        ended.append(True)
        return True
        yield

    drive(at_once, 5000)
    assert len(ended) == 5000


@pytest.mark.parametrize("answers", [True, False])
def test_the_loop_collects_an_answer_and_leaves_a_slow_run_to_a_thread(answers):
    ours, theirs = socket.socketpair()
    threads = []

    def waiting():
        if answers:
            theirs.send(b".")
        yield ours.fileno()
        threads.append(threading.current_thread())
        return True

    with ours, theirs:
        drive(waiting, 1)
    assert (threads == [threading.current_thread()]) == answers


def test_a_lent_array_keeps_its_pipe_until_its_last_view_goes_and_hoarders_get_copies():
    listener, other = socket.socketpair()
    kept, pipes = [], []
    with listener, other:
        for number in range(MAX_LOANS + 1):
            pipes.append(server := Pipe.connect(listener))
            server.put_batch(dump(np.full(100_000, number)))
            kept.append(Pipe.accept(other).get_batch(borrow=True)[5:])
    assert not pipes[0].free
    assert pipes[-1].free
    pipes[-1].put_batch(dump(np.full(100_000, -1)))
    assert [set(array) for array in kept] == [{number} for number in range(MAX_LOANS + 1)]
    kept.clear()
    assert all(pipe.free for pipe in pipes)
