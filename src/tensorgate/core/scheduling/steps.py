"""Lets an event loop start a run in another process and collect it, with no thread in between.

Waking a thread costs about as much as a small call, and a pool thread would be woken twice for each run. So
such a run is written as a generator, which does all that blocks only after it has said so. It yields a
descriptor before it waits for that, and None before anything else that may take long. A thread just runs it
to its end. A loop goes on for as long as it would not block, and leaves the rest to a thread.
"""

import asyncio
import threading
from collections.abc import Callable, Generator
from typing import TypeVar

from tensorgate.core.scheduling.threads import ThreadPool

T = TypeVar("T")
Steps = Generator[int | None, None, T]

LOOP_WAIT_S = 0.05
"""A run that takes longer is left to a thread, whose cost no longer matters."""


class _Local(threading.local):
    loop: asyncio.AbstractEventLoop | None = None
    """This thread's, if it is a server's. Another might end with a model's slot in its hands."""


lasting = _Local()


def run_to_end(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def run_on_loop(
    steps: Steps[bool], loop: asyncio.AbstractEventLoop, pool: ThreadPool, more: Callable[[], None]
) -> None:
    """`more` is called, on whichever thread they end, if the steps return True."""

    def on_thread() -> bool:
        if run_to_end(steps):
            more()
        return False

    def advance(has_waited: bool) -> None:
        try:
            descriptor = next(steps)
        except StopIteration as done:
            if done.value and has_waited:
                more()  # at once, so that the runner works while the loop sends the answers
            elif done.value:
                loop.call_soon(more)  # or a queue of calls that fail at once would overflow the stack
            return
        if descriptor is None:
            pool.submit(on_thread)
            return

        def resume(readable: bool) -> None:
            loop.remove_reader(descriptor)
            timer.cancel()
            if readable:
                advance(has_waited=True)
            else:
                pool.submit(on_thread)

        loop.add_reader(descriptor, resume, True)
        timer = loop.call_later(LOOP_WAIT_S, resume, False)

    advance(has_waited=False)
