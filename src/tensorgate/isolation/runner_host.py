"""The inside of a runner process: it loads models when told to, runs their batches, and minds its memory."""

import gc
import logging
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.core import footprint
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import (
    OwnThread,
    ThreadPool,
    in_background,
    on_own_thread,
)
from tensorgate.core.servable import Call, Leaser, Runner, Servable
from tensorgate.errors import Aborted, Internal, OutOfMemory, TooLarge
from tensorgate.isolation import channel
from tensorgate.isolation.channel import dump
from tensorgate.isolation.leases import RemoteLeaser
from tensorgate.isolation.link import Link
from tensorgate.isolation.pipe import Pipe
from tensorgate.isolation.remote import (
    RemoteCall,
    Reply,
    Report,
    ServableHost,
    unpack_call,
    with_defaults,
)
from tensorgate.isolation.resident import Heartbeat
from tensorgate.isolation.watched_pools import HostedPool

log = logging.getLogger(__name__)

RUNNER_FACTS = ("description", "traits", "slots", "streams", "threads", "lanes", "takes_lists", "tolerance")
"""The attributes of a `Runner` that its scheduler reads, in whichever process that is."""
LARGE_BYTES = 128 * 2**20
"""A result or a growth of this size is worth a look at the memory."""
LONG_RUN_S = 0.02
"""A shorter run cannot have touched that much memory."""
QUIET_S = 2.0
"""How long the memory of a large run is kept for another like it."""
NICENESS = 5
"""Every call passes through the server's one event loop, so that goes first when cores are short."""
LINGER_S = 0.005
MAX_LIST_S = 0.05
"""After this long, the rest of a list is left for the server to send again. That is before the server can
have given up on the list, so it never sends to another process a request that this one goes on to run."""

Load = Callable[[Stats, ThreadPool, Leaser], Runner | Servable]


class Cores(NamedTuple):
    """A runner's part in the server's thread budget."""

    budget: int
    counts: int
    """The descriptor of the memory in which each process keeps the number of cores that it is using."""
    own: int | None
    """None if there are more processes than counts."""

    def join(self, pool: ThreadPool) -> None:
        if self.own is not None:
            pool.share_cores(self.mapped(), self.own)

    def mapped(self) -> memoryview:
        return memoryview(mmap.mmap(self.counts, 0)).cast("H")


class Batch(NamedTuple):
    """Requests for one runner, as they cross in a pipe."""

    key: int
    number: int
    """By which the server names it when it interrupts."""
    in_lanes: bool
    requests: list[tuple[Any, list[Any]]]
    """Each with its packed `Call`."""


class _LoadedRunner:
    """A runner that can be closed while batches arrive for it."""

    def __init__(
        self, runner: Runner, reload: Callable[[], "Servable | _LoadedRunner"], load_s: float
    ) -> None:
        self.runner = runner
        self.reload = reload
        self.load_s = load_s
        self.long_s = LONG_RUN_S
        """Runs shorter than this are known not to make it grow."""
        self.longest_s = self.quiet_from = 0.0
        """The longest of its recent runs, if that was long, and when the last like it ended."""
        self._slots = max(runner.slots, runner.lanes)
        self._free = threading.Semaphore(self._slots)
        self._closed = False

    def __enter__(self) -> Runner | None:
        """Takes a slot. None if it has been closed."""
        self._free.acquire()
        return None if self._closed else self.runner

    def __exit__(self, *_: object) -> None:
        self._free.release()

    def close(self) -> None:
        """Waits for the runs in progress."""
        self._closed = True
        for _ in range(self._slots):
            self._free.acquire()
        self._free.release(self._slots)
        self.runner.close()


class Status(NamedTuple):
    """What a runner process says with each heartbeat."""

    reports: dict[int, Report]
    stuck: bool
    """Whether a hosted servable's run has long outlasted its callers."""


class RunnerHost(ServableHost):
    """Holds the models of one runner process, each under the key that the server gave it.

    A `Runner` gets its batches from the server's scheduler through pipes, each served by a thread. A
    `Servable` schedules its own work here, and gets its calls through the link.
    """

    lends_main_thread = True

    def __init__(self, listener: int, cores: Cores, pure: bool, grace_s: float, link: Link) -> None:
        """`pure` says that the models have no state, so that one may be loaded afresh at any time."""
        super().__init__()
        with suppress(OSError):
            os.nice(NICENESS)
        self._pool = HostedPool(cores.budget)
        cores.join(self._pool)
        self._lease = RemoteLeaser(link, pipes := socket.socket(fileno=listener))
        self._link = link
        self._pure = pure
        self._grace_s = grace_s
        self._runners: dict[int, _LoadedRunner] = {}
        self._running: dict[int, tuple[Runner, list[Call]]] = {}
        """By the number of the batch."""
        self._replacing = threading.Lock()
        self._limit = footprint.AllocationLimit(enabled=pure)
        self._usual_bytes = footprint.resident_bytes()
        with suppress(OSError):  # if the kernel must kill for memory, let it take this and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")
        sys.setswitchinterval(0.001)
        footprint.allocator.keep_buffers(LARGE_BYTES // 2)
        in_background(lambda: self._accept_pipes(pipes), "tensorgate-pipes")
        in_background(self._mind_memory, "tensorgate-memory")

    async def load(self, key: int, load: Load, identity: tuple[str, int, str]) -> Report | dict[str, Any]:
        """A servable's first report, or the `RUNNER_FACTS` of a runner."""
        loaded = await on_own_thread(self._load, load, stats := Stats(*identity))
        if isinstance(loaded, Servable):
            return self.report_on(self.add(loaded, stats, key))
        self._runners[key], runner = loaded, loaded.runner
        facts = {name: getattr(runner, name) for name in RUNNER_FACTS}
        # No run in another process is cheap enough for the server's event loop to wait for.
        return facts | {"traits": replace(runner.traits, fixed_work=False, cost=None)}

    async def unload(self, key: int) -> None:
        with self._replacing:
            loaded = self._runners.pop(key, None) or self.remove(key)
        await on_own_thread(self._close, loaded.close)

    async def infer(self, request: RemoteCall) -> Reply:
        """The shapes that a model has taken on reach the server before its answer does."""
        before = self._servable(request.key).description
        reply = await super().infer(request)
        if before.adapts_shape and self._servable(request.key).description is not before:
            self._link.note(Heartbeat(self.busy_s(), self.report()))
        return reply

    async def interrupt(self, number: int, place: int) -> None:
        """Nobody waits for that request of that batch."""
        if running := self._running.get(number):
            runner, calls = running
            calls[place].abandoned = True
            runner.interrupt(calls[place])

    def report(self) -> Status:  # type: ignore[override]
        runners = {key: Report(None, {}, each.runner.outage()) for key, each in self._runners.copy().items()}
        return Status(super().report() | runners, self._pool.find_stuck(self._grace_s))

    def close(self) -> None:
        super().close()
        for runner in self._runners.values():
            runner.close()

    def _load(self, load: Load, stats: Stats) -> Servable | _LoadedRunner:
        before, began = footprint.resident_bytes(), monotonic()
        with self._limit.lifted(), footprint.returned():
            try:
                loaded = load(stats, self._pool, self._lease)
            except (SystemExit, KeyboardInterrupt) as error:  # which would end the thread unheard
                raise Internal(repr(error)) from error
        after = footprint.resident_bytes()
        self._usual_bytes = min(after, self._usual_bytes + max(0, after - before))
        if isinstance(loaded, Servable):
            self._grace_s = max(self._grace_s, monotonic() - began)
            return loaded
        return _LoadedRunner(loaded, partial(self._load, load, stats), monotonic() - began)

    def _close(self, close: Callable[[], object]) -> None:
        with footprint.returned():
            close()
        self._usual_bytes = min(self._usual_bytes, footprint.resident_bytes())

    def _accept_pipes(self, listener: socket.socket) -> None:
        listener.set_inheritable(False)
        while True:
            thread = partial(threading.Thread, target=self._serve, args=[Pipe.accept(listener)], daemon=True)
            while True:
                with suppress(RuntimeError):  # at a limit on threads or memory, until an idle pipe closes
                    thread(name="tensorgate-run").start()
                    break
                time.sleep(QUIET_S / 20)
            del thread  # the pipe closes when its thread ends

    def _serve(self, pipe: Pipe) -> None:
        try:
            while pipe.wait():
                if not (batch := _next_batch(pipe)):
                    continue
                loaded = self._runners.get(batch.key)
                if thread := loaded and loaded.runner.thread:
                    thread.submit(partial(self._linger, pipe, batch, thread)).result()
                else:
                    self._run(pipe, batch)
                    pipe.wake()
                del batch, loaded
        finally:
            pipe.abort()

    def _linger(self, pipe: Pipe, batch: Batch, thread: OwnThread) -> None:
        """On a runner's own thread, which serves the pipe itself while batches follow each other closely."""
        while True:
            self._run(pipe, batch)
            may_be_lent = pipe.used >= channel.LARGE_BYTES  # the next batch then comes through another pipe
            pipe.wake()
            if may_be_lent or thread.is_wanted or not (pipe.is_woken(LINGER_S) and pipe.wait()):
                return
            if not (following := _next_batch(pipe)):
                return
            batch = following

    def _run(self, pipe: Pipe, batch: Batch) -> None:
        if (loaded := self._runners.get(batch.key)) is None:
            return  # it has moved, and the server will see that no request was started
        with loaded as runner:
            if runner is None:
                return
            calls = [unpack_call(packed) for _, packed in batch.requests]
            requests = [
                (with_defaults(runner.description, content, call), call)
                for (content, _), call in zip(batch.requests, calls, strict=True)
            ]
            runner.in_lanes, began, ran_out = batch.in_lanes, monotonic(), False
            self._running[batch.number] = runner, calls
            try:
                for outcome, call in zip(_outcomes(runner, requests, pipe), calls, strict=False):
                    _put_result(pipe, outcome, call)
                    ran_out |= isinstance(outcome, OutOfMemory)
            finally:
                del self._running[batch.number]
        if ran_out and self._pure and runner.traits.fixed_work:  # its arena would ask for as much again
            try:
                self._renew(batch.key, loaded)
            except Exception:
                log.exception("a model that ran out of memory could not be loaded afresh")
        pipe.mark_spent(seconds := monotonic() - began)
        if seconds > loaded.long_s and seconds > loaded.longest_s / 2:
            loaded.longest_s, loaded.quiet_from = max(seconds, loaded.longest_s), monotonic()

    def _mind_memory(self) -> None:
        while True:
            time.sleep(QUIET_S / 4)
            self._limit.renew()
            self._pool.drop_long_claims()
            try:
                self._shrink()
            except Exception:
                log.exception("the memory of a large run could not be returned")

    def _shrink(self) -> None:
        """Runtimes keep the buffers of their largest run. The one way to free those of any is a new copy."""
        for key, loaded in self._runners.copy().items():
            if not loaded.longest_s or monotonic() - loaded.quiet_from < max(QUIET_S, 3 * loaded.load_s):
                continue
            longest_s, loaded.longest_s = loaded.longest_s, 0.0
            if footprint.resident_bytes() - self._usual_bytes < LARGE_BYTES:
                continue
            self._close(gc.collect)
            if not self._pure:  # what is left is the code's own
                self._usual_bytes = footprint.resident_bytes()
            elif (before := footprint.resident_bytes()) - self._usual_bytes >= LARGE_BYTES:
                fresh = self._renew(key, loaded)
                if before - footprint.resident_bytes() < LARGE_BYTES / 4:  # it was a neighbour that grew
                    fresh.long_s = 2 * longest_s

    def _renew(self, key: int, old: _LoadedRunner) -> _LoadedRunner:
        usual, fresh = self._usual_bytes, old.reload()
        assert isinstance(fresh, _LoadedRunner)
        with self._replacing:
            if wanted := self._runners.get(key) is old:
                self._runners[key] = fresh
        self._usual_bytes = usual
        self._close((old if wanted else fresh).close)
        return fresh


def _next_batch(pipe: Pipe) -> Batch | None:
    """None for one that cannot be read, whose first request is then refused."""
    try:
        return Batch._make(pipe.get_batch(borrow=True))
    except Exception as error:
        pipe.mark_started(1)
        _put_result(pipe, error, Call())
        pipe.wake()
        return None


def _outcomes(runner: Runner, requests: list[tuple[Any, Call]], pipe: Pipe) -> Iterable[Any]:
    """The pipe shows the server which requests a crash or a hang belongs to."""
    if runner.takes_lists > 1:
        pipe.mark_started(len(requests))
        try:
            yield from runner.run_each(requests)
        except BaseException as error:
            yield from [error] * len(requests[pipe.running])
        return
    enough = monotonic() + MAX_LIST_S
    for count, (request, call) in enumerate(requests, 1):
        pipe.mark_started(count)
        try:
            outcome = Aborted("nobody waits for this call") if call.abandoned else runner.run(request, call)
        except BaseException as error:
            outcome = error
        yield outcome
        if monotonic() > enough:
            return


def _put_result(pipe: Pipe, outcome: Any, call: Call) -> None:
    try:
        if isinstance(outcome, MemoryError):
            raise outcome
        parts = dump((outcome, call.reply, call.state))
        size = sum(part.nbytes for part in parts)
        if size > LARGE_BYTES and 3 * size > footprint.available_bytes():  # the pipe, the server, the reply
            raise TooLarge(f"the answer has {size} bytes, which the server has no room for; ask for less")
        pipe.put_result(parts)
    except Exception as error:
        failure = error
        if isinstance(error, MemoryError | OSError):
            failure = TooLarge("the request needs more memory than there is; send a smaller one")
        pipe.put_result(dump((failure, None, None)))
