"""A call that is stepped by hand must not be able to tell that it is no ordinary task."""

import asyncio
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import pytest
import uvloop

from tensorgate.server.stepping import Stepper

variable = ContextVar("variable", default="unset")


def outcomes(*works, cancel=False):
    """Starts the works in one turn, and does that three times so that tasks are reused."""

    async def main():
        loop, stepper, results = asyncio.get_running_loop(), Stepper(), []
        loop.set_exception_handler(lambda _, context: results.append(context))

        async def run(work, done, tasks, task):
            assert task is asyncio.current_task()
            tasks.append(task)
            try:
                done.set_result(await work())
            except BaseException as error:
                done.set_result(type(error))

        def start(futures):
            tasks = []
            for work, done in zip(works, futures, strict=True):
                stepper.start(SimpleNamespace(run=partial(run, work, done, tasks), on_wait=lambda: None))
            if cancel:
                tasks[0].cancel()

        for _ in range(3):
            loop.call_soon(start, futures := [loop.create_future() for _ in works])
            results.append(await asyncio.gather(*futures))
        return results

    first, *others = uvloop.run(main())
    assert others == [first, first]
    return first


async def at_once():
    return variable.get()


async def after_turns():
    for _ in range(3):
        await asyncio.sleep(0)
    return variable.get()


async def after_waiting():
    return await asyncio.sleep(0.001, variable.get())


async def spinning():
    while True:
        await asyncio.sleep(0)


async def for_ever():
    await asyncio.Event().wait()


@pytest.mark.parametrize("work", [spinning, for_ever])
def test_a_timeout_ends_its_own_call_and_no_other(work):
    async def timed():
        async with asyncio.timeout(0):
            await work()

    assert outcomes(after_turns, timed, at_once, after_waiting) == ["unset", TimeoutError, "unset", "unset"]


@pytest.mark.parametrize("work", [after_turns, for_ever])
def test_a_call_can_be_cancelled_before_its_task_has_taken_over(work):
    assert outcomes(work, after_turns, cancel=True) == [asyncio.CancelledError, "unset"]


def test_a_cancellation_reaches_what_the_call_waits_for():
    async def parent():
        try:
            await (child := asyncio.create_task(for_ever()))
        except asyncio.CancelledError:
            return child.cancelled()

    assert outcomes(parent, cancel=True) == [True]


def test_a_cancellation_that_comes_too_late_hits_no_later_call():
    assert outcomes(at_once, cancel=True) == ["unset"]


@pytest.mark.parametrize("work", [at_once, after_turns, after_waiting])
def test_a_context_variable_stays_with_its_call(work):
    async def setting():
        variable.set("mine")
        return await work()

    assert outcomes(setting, at_once, after_turns) == ["mine", "unset", "unset"]


def test_two_calls_can_wait_for_one_future():
    shared = []

    async def first():
        shared.append(asyncio.create_task(after_waiting()))
        return await shared[-1]

    async def second():
        return await shared[-1]

    assert outcomes(first, second) == ["unset", "unset"]
