"""Starts a call at once, and gives it a task of its own only if it waits.

Most small calls never wait, or only let the event loop take a turn, and making a task costs a sixth of such
a call. Its code may still ask for the current task, as `asyncio.timeout` does. So each call borrows an idle
task, which is woken to take the call over if it waits or is cancelled, and otherwise goes back unused.
"""

import asyncio
import contextvars
import types
from collections.abc import Coroutine, Generator
from typing import Any, Protocol

MAX_IDLE = 256


class Job(Protocol):
    def run(self, task: asyncio.Task[None]) -> Coroutine[Any, Any, None]:
        """Raises nothing but a cancellation. `task` is the current one throughout."""

    def on_wait(self) -> None:
        """Called when the task takes over."""


class Stepper:
    """Runs jobs on the current loop. Call `start` from a callback, and never from within a task."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._idle: list[_Loan] = []
        self._next_turn: list[_Loan] = []

    def start(self, job: Job) -> None:
        loan = self._idle.pop() if self._idle else None
        if not loan or loan.task.cancelling():
            loan = _Loan(self._loop, self._context.copy())
        loan.job = job
        loan.work = work = job.run(loan.task)
        self._step(loan, work)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().task.cancel()

    def _step(self, loan: "_Loan", work: Coroutine[Any, Any, None]) -> None:
        asyncio._enter_task(self._loop, loan.task)
        try:
            awaited = loan.context.run(work.send, None)
        except (StopIteration, asyncio.CancelledError):
            loan.work = loan.job = None
            if len(self._idle) < MAX_IDLE and loan.context == self._context:
                self._idle.append(loan)
            else:
                loan.task.cancel()
            return
        finally:
            asyncio._leave_task(self._loop, loan.task)
        if awaited is not None:
            loan.hand_over(awaited)
        else:
            if not self._next_turn:
                self._loop.call_soon(self._take_turn)
            self._next_turn.append(loan)

    def _take_turn(self) -> None:
        loans, self._next_turn = self._next_turn, []
        for loan in loans:
            if loan.work and not loan.task.cancelling():
                self._step(loan, loan.work)


class _Loan:
    """An idle task, and the call that runs in its name."""

    def __init__(self, loop: asyncio.AbstractEventLoop, context: contextvars.Context) -> None:
        self.context = context
        self.work: Coroutine[Any, Any, None] | None = None
        self.job: Job | None = None
        self._awaited: Any = None
        self._needed: asyncio.Future[None] = loop.create_future()
        body = self._stand_by()
        body.send(None)  # so that a cancellation before the task's first step is caught too
        self.task: asyncio.Task[None] = loop.create_task(body, context=context)

    def hand_over(self, awaited: Any) -> None:
        awaited._asyncio_future_blocking = False  # as a task does, or nobody else could await it
        self._awaited = awaited
        if not self._needed.done():
            self._needed.set_result(None)

    async def _stand_by(self) -> None:
        try:
            await asyncio.sleep(0)
            await self._needed
        except asyncio.CancelledError:
            if self.work:  # the task will pass it on at the next `yield`
                self.task.uncancel()
                self.task.cancel()
        work, job, awaited = self.work, self.job, self._awaited
        self.work = self.job = self._awaited = None
        if work and job:
            job.on_wait()
            await _resume(work, awaited)


@types.coroutine
def _resume(work: Coroutine[Any, Any, None], awaited: Any) -> Generator[Any]:
    """Like `await work`, for a coroutine that has begun and has yielded `awaited`."""
    if awaited is not None:
        awaited._asyncio_future_blocking = True
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration:
        return
