"""Keeps one object alive in a child process. It knows nothing of tensors or servables.

    supervisor = Supervisor("model 'chat'", partial(ChatEngine, path), hang_s=60)
    count = await supervisor.link.call("count_tokens", text)
    async for event in supervisor.link.stream("generate", request): ...
    supervisor.close()

In the child, `ChatEngine(path, link)` builds a `Resident`, and may use the link to call the parent's host.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from time import monotonic
from typing import Any

from tensorgate.isolation.link import Link
from tensorgate.isolation.process import Process
from tensorgate.isolation.resident import Resident

log = logging.getLogger(__name__)

FIRST_DELAY_S = 0.5
MAX_DELAY_S = 30.0
STEADY_S = 60.0
"""A child that serves this long clears the record of those before it."""
RELOAD_PATIENCE = 10
"""A restart may take this many times as long as the first start, or `hang_s` if that is more."""


class Backoff:
    """The first restart is immediate, and the waits after it double."""

    def __init__(self) -> None:
        self._next_s = 0.0

    def after(self, served_s: float) -> float:
        """The wait before replacing a child that served this long."""
        delay = 0.0 if served_s > STEADY_S else self._next_s
        self._next_s = min(MAX_DELAY_S, 2 * delay or FIRST_DELAY_S)
        return delay


class Supervisor:
    link: Link
    """To the latest child that started. While that one is dead, calls raise `Unavailable`."""

    def __init__(
        self,
        name: str,
        build: Callable[[Link], Resident],
        hang_s: float,
        host: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_report: Callable[[Any], None] = lambda report: None,
    ) -> None:
        """Blocks until the first child is ready, and raises what `build` raised there.

        `build` must be picklable. `host` makes, for the life of each child, the object that it may call.
        """
        self._name = name
        self._build = build
        self._hang_s = hang_s
        self._host = host
        self._on_report = on_report
        self._process: Process | None = None
        self._closing = asyncio.Event()
        self._started: Future[None] = Future()
        self._start_limit_s = math.inf
        self._thread = threading.Thread(target=self._run, name="tensorgate-supervisor", daemon=True)
        self._thread.start()
        self._started.result()

    def close(self) -> None:
        """Let the resident close, and wait until its process has gone."""
        with suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._stop)
        self._thread.join()

    def _stop(self) -> None:
        self._closing.set()
        if self._process:
            self._process.stop()

    def _run(self) -> None:
        try:
            asyncio.run(self._supervise())
        except BaseException as error:
            self._started.set_exception(error)

    async def _supervise(self) -> None:
        self._loop = asyncio.get_running_loop()
        backoff = Backoff()
        while not self._closing.is_set():
            try:
                fate, served_s = await self._one_life()
            except Exception as error:
                if not self._started.done():
                    raise
                fate, served_s = f"could not be restarted: {error}", 0.0
            if self._closing.is_set():
                return
            delay = backoff.after(served_s)
            log.error("the process of %s %s; restarting it in %g s", self._name, fate, delay)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), delay)

    async def _one_life(self) -> tuple[str, float]:
        """What ended it, and for how long it had served."""
        with ExitStack() as life:
            host, began = life.enter_context(self._host()), monotonic()
            self._process = process = Process(self._name, self._build, host, self._hang_s, self._on_report)
            fate = "did not start"
            try:
                await process.start(self._start_limit_s)
                self.link, ready = process.link, monotonic()
                log.info("%s is running in process %d", self._name, process.pid)
                if not self._started.done():
                    self._start_limit_s = max(self._hang_s, RELOAD_PATIENCE * (ready - began))
                    self._started.set_result(None)
                fate = await process.watch()
                return fate, monotonic() - ready
            finally:
                await process.bury(f"the process of {self._name} {fate}; retry once it has restarted")
