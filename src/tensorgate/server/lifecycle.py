"""The life of a server: listen, load, serve until told to stop, drain."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import uvloop

from tensorgate.config.server import ServerSettings
from tensorgate.core import signals
from tensorgate.core.metrics import tracing
from tensorgate.core.scheduling.steps import lasting
from tensorgate.core.scheduling.threads import in_background
from tensorgate.engine import ServerCore
from tensorgate.server.app import App
from tensorgate.server.port import Port, raise_descriptor_limit
from tensorgate.server.tuning import tune_process

log = logging.getLogger(__name__)

CLOSE_WAIT_S = 2.0
"""After the drain no call is left, so this only bounds the wait for a load or a run that is stuck."""


class Bound(NamedTuple):
    """The addresses in use, with the real number in place of a port 0."""

    http: list[str]
    grpc: list[str]
    descriptors: Sequence[int] = ()
    """Of the listening sockets."""
    metrics: Sequence[str] = ()


def serve(
    engine: ServerCore,
    settings: ServerSettings,
    on_ready: Callable[[Bound], None],
    within: AbstractContextManager[object] | None = None,
) -> None:
    """Start the engine and serve it until SIGTERM or SIGINT. An error from `on_ready` stops the start.

    `within` is left even if the process has to exit in mid-load, which a block around this call is not.
    """

    def announce(bound: Bound) -> None:
        on_ready(bound)
        tune_process()
        lasting.loop = asyncio.get_running_loop()

    async def traced(stop: asyncio.Future[None]) -> None:
        with tracing.from_environment(settings.traces) as engine.observer:
            await serve_until(engine, settings, announce, stop)

    with within or nullcontext():
        closed = until_signalled(engine, traced)
    if not closed:
        exit_with_work_in_progress()


def until_signalled(engine: ServerCore, work: Callable[[asyncio.Future[None]], Awaitable[None]]) -> bool:
    """Run `work` with a future that SIGTERM or SIGINT completes. Returns whether the engine then closed."""

    async def run() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(_UnawaitedPool(thread_name_prefix="asyncio"))
        stop: asyncio.Future[None] = loop.create_future()
        signals.keep_handlers_from_forks()
        for number in signals.STOPPING:
            loop.add_signal_handler(number, _on_signal, stop, number)
        await work(stop)

    raise_descriptor_limit()
    try:
        uvloop.run(run())
    finally:
        closed = engine.close(CLOSE_WAIT_S)
    return closed


class _UnawaitedPool(ThreadPoolExecutor):
    """A loop that ends waits for its pool, where an admin call may be in a load of any length."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def exit_with_work_in_progress() -> NoReturn:
    """The interpreter's own exit would abort, with a thread still inside a native library."""
    log.warning("exiting while a load or a run is still in progress")
    logging.shutdown()
    os._exit(0)


@contextmanager
def serving_in_background(engine: ServerCore, settings: ServerSettings) -> Iterator[Bound]:
    """Start the engine and serve it from another thread until the block ends, with no signal handlers.

    The block begins once the models are loaded. Closing the engine is left to the caller.
    """
    ready: Future[Bound] = Future()
    stop: Future[None] = Future()

    async def until_stopped() -> None:
        await serve_until(engine, settings, ready.set_result, asyncio.wrap_future(stop))

    def run() -> None:
        # In a C program nothing ignores this signal, so writing to a client that has left would end it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        uvloop.run(until_stopped())

    serving = in_background(run, "tensorgate-server")
    try:
        either: list[Future[Any]] = [ready, serving]
        wait(either, return_when=FIRST_COMPLETED)
        if serving.done():
            serving.result()
        yield ready.result()
    finally:
        if not serving.done():
            stop.set_result(None)
            serving.result()


async def serve_until(
    engine: ServerCore,
    settings: ServerSettings,
    on_ready: Callable[[Bound], None],
    stop: asyncio.Future[None],
    shared: bool = False,
) -> None:
    """Listen, load, serve and drain. With `shared`, other processes listen on the same ports."""
    ports = App(engine, settings).ports(shared)
    listening: list[Port] = []

    def listen() -> None:
        for port in filter(None, ports):
            port.start()
            listening.append(port)

    try:
        if settings.listen_before_ready:
            listen()
        loading = asyncio.wrap_future(in_background(engine.start, "tensorgate-start"))
        await asyncio.wait([loading, stop], return_when=asyncio.FIRST_COMPLETED)
        if not stop.done():
            loading.result()
            if not settings.listen_before_ready:
                listen()
            descriptors = [each.fileno() for port in listening for each in port.sockets]
            http, grpc, metrics = (port.addresses if port else [] for port in ports)
            on_ready(Bound(http, grpc, descriptors, metrics))
            ends = [stop, *(port.failure for port in listening)]
            for ended in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        loading.cancel()
        engine.turn_unready()
        log.info("stopping: accepted requests have %g s to finish", settings.drain_s)
        await asyncio.sleep(settings.unready_s)
    finally:
        await asyncio.gather(*(port.stop(settings.drain_s) for port in listening))


def _on_signal(stop: asyncio.Future[None], number: int) -> None:
    if not stop.done():
        stop.set_result(None)
    elif number == signal.SIGINT:  # a second Ctrl-C does not wait
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
