"""An event loop on a thread of its own, for callers that have none."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from tensorgate.errors import Unavailable

T = TypeVar("T")

_END: Any = object()


class BackgroundLoop:
    """Starts when it is first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise Unavailable("the engine is closed")
            if self._thread is None:
                self._loop = asyncio.new_event_loop()
                self._stop = self._loop.create_future()
                self._thread = threading.Thread(target=self._run, name="tensorgate-loop", daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return _result(self.submit(work))

    def iterate(self, items: AsyncGenerator[T]) -> Generator[T]:
        """One task drives the generator from start to end, as its timeouts and task groups require."""
        wanted = asyncio.Semaphore(0)
        made: SimpleQueue[T] = SimpleQueue()

        async def drive() -> None:
            async with aclosing(items):
                await wanted.acquire()
                async for item in items:
                    made.put(item)
                    await wanted.acquire()

        driver = self.submit(drive())
        driver.add_done_callback(lambda _: made.put(_END))
        try:
            while True:
                with suppress(RuntimeError):  # the loop has closed, and `driver` says so
                    self._loop.call_soon_threadsafe(wanted.release)
                if (item := made.get()) is _END:
                    return _result(driver)
                yield item
        finally:
            driver.cancel()

    def close(self, wait_s: float) -> None:
        """Cancels whatever still runs."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._thread and not was_closed:
            self._loop.call_soon_threadsafe(self._stop.set_result, None)
            self._thread.join(wait_s)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which also ends the loop's threads
            runner.get_loop().run_until_complete(self._stop)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise Unavailable("the engine was closed during the call") from None
    finally:
        future.cancel()  # after Ctrl-C; otherwise it is already done
