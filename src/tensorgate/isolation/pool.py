"""Decides which runner process holds which model, and ends the processes that hang, spin or swell."""

import asyncio
import logging
import math
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import uvloop

from tensorgate.core import footprint
from tensorgate.core.anonymous_file import anonymous_file
from tensorgate.core.scheduling.threads import ThreadPool, promise
from tensorgate.core.servable import Leaser
from tensorgate.errors import ConfigError, Error, ProcessLost, Unavailable
from tensorgate.isolation.remote import Report
from tensorgate.isolation.runner_host import Cores, RunnerHost
from tensorgate.isolation.runner_process import HostedModel, Run, RunnerProcess
from tensorgate.isolation.supervisor import RELOAD_PATIENCE, STOP_WAIT_S

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_MODELS = 256
MAX_FILE_BYTES = 2**30
"""A shared process takes models up to these limits, which bound the time that it needs to come back."""
MAX_SPREAD = 16
"""Models that share reluctantly get this many processes of a kind before any two are put together."""
MAX_COUNTED = 128
"""The processes whose runs count against the thread budget."""
MAX_QUARANTINED = 2
QUARANTINE_IDLE_S = 10.0
MAX_CRASHES = 3
"""A model that was at work beside others in this many crashes gets a process of its own."""
RELOAD_STEP_S = 0.05
"""Between the reloads of a lost process's models. One that a call waits for goes at once."""
UNREADY_AFTER_S = 5.0
"""Calls wait for a reload. Only one that takes this long is an outage."""
TICK_S = 0.05
ABANDONED = "was killed to stop a run that nobody waits for"
OUT_OF_MEMORY = "was killed as the host ran out of memory"


class RunnerPool:
    """The runner processes of one engine. Its methods are for any thread but its own, which holds all state.

    A process is never restarted as such. When one is lost, each of its models is placed again.
    """

    def __init__(self, threads: ThreadPool, lease: Leaser) -> None:
        self._counts_file = anonymous_file()
        self._counts_file.truncate(2 * MAX_COUNTED)
        self._cores = Cores(threads.budget, self._counts_file.fileno(), own=0)
        self._cores.join(threads)
        self._free_counts = list(range(1, MAX_COUNTED))
        self._lease = lease
        self._runners: set[RunnerProcess] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._quarantines: asyncio.LifoQueue[RunnerProcess | None] = asyncio.LifoQueue()
        """Those that are free, and None for each that has yet to be started."""
        for _ in range(MAX_QUARANTINED):
            self._quarantines.put_nowait(None)
        self._idle_since: dict[RunnerProcess, float] = {}
        self._sizes: dict[RunnerProcess, int] = {}
        """At the last tick, while memory is short."""
        self._watching: asyncio.Task[None] | None = None
        self.closing = False
        """Whether all models are about to go, so that pure ones may as well close with their process."""
        self._closed = False
        self._loop = uvloop.new_event_loop()
        # Linux kills a child when the thread that started it ends, so one thread starts them all.
        self._thread = threading.Thread(target=self._loop.run_forever, name="tensorgate-runners", daemon=True)
        self._thread.start()

    def add(self, model: HostedModel) -> Future[Report | dict[str, Any]]:
        """Load it, and keep it loaded until `remove`. The result is that of `RunnerHost.load`."""
        return self._submit(self._add(model))

    def remove(self, model: HostedModel) -> None:
        """Returns once it has closed, and its process has gone if that held nothing else."""
        with suppress(Unavailable):
            self._submit(self._remove(model)).result()

    def runner_of(self, model: HostedModel) -> Future[RunnerProcess]:
        """For a call. It fails during an outage."""
        if model.closed or self._closed:
            raise Unavailable(f"{model} has been unloaded")
        if not (runner := model.runner).done():
            if model.outage:
                raise Unavailable(model.outage)
            self._loop.call_soon_threadsafe(model.wanted.set)
        return runner

    def borrow(self, model: HostedModel) -> Future[RunnerProcess]:
        """A quarantine: a process that has the model and runs nothing else, until `give_back`."""
        return self._submit(self._borrow(model))

    def give_back(self, borrowed: Future[RunnerProcess]) -> None:
        def free(_: object) -> None:
            if not borrowed.exception():
                with suppress(RuntimeError):  # the pool has closed
                    self._loop.call_soon_threadsafe(self._free, borrowed.result())

        borrowed.add_done_callback(free)

    def isolate(self, model: HostedModel) -> None:
        """From now on it has a process of its own."""
        with suppress(Unavailable):
            self._submit(self._isolate(model))

    def close(self) -> None:
        """Kill the processes that are left."""
        with suppress(Unavailable):
            self._submit(self._close()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._counts_file.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._closed:
            work.close()
            raise Unavailable("the server is stopping")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _close(self) -> None:
        self._closed = True
        for runner in self._runners:
            runner.process.end("was stopped")
        await asyncio.gather(*(asyncio.wrap_future(runner.ended) for runner in self._runners))
        for task in self._tasks:
            task.cancel()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:  # threads wait for those submitted
            await asyncio.wait(others, timeout=STOP_WAIT_S)
        await self._loop.shutdown_default_executor()

    # Placing

    async def _add(self, model: HostedModel) -> Report | dict[str, Any]:
        runner, loaded = await self._place(model)
        model.runner.set_result(runner)
        return loaded

    async def _place(
        self, model: HostedModel, limit_s: float | None = None
    ) -> tuple[RunnerProcess, Report | dict[str, Any]]:
        if model.closed:
            raise Unavailable(f"{model} has been unloaded")
        began, runner = monotonic(), self._runner_for(model)
        crowded = bool(runner.models)
        try:
            loaded = await asyncio.wait_for(runner.load(model), limit_s)
        except TimeoutError:
            self._retire(runner)
            raise ConfigError(f"its process was still loading after {limit_s:.0f} s") from None
        except ProcessLost as lost:
            if self._closed or not (crowded or len(runner.models) > 1):
                raise ConfigError(f"its process {lost} while loading") from None
            model.crashes += 1
            if not model.loaded_at or model.crashes >= MAX_CRASHES:
                model.sharing = "never"  # which shows whether this load was the cause
            return await self._place(model, limit_s)
        except Exception:
            await self._unload(model, runner)
            raise
        if runner not in self._runners or runner.retired_at:
            return await self._place(model, limit_s)
        model.loaded_at = monotonic()
        model.load_s = model.loaded_at - began
        log.log(
            logging.DEBUG if crowded else logging.INFO,
            "%s is running in process %d",
            model,
            runner.process.pid,
        )
        return runner, loaded

    def _runner_for(self, model: HostedModel) -> RunnerProcess:
        peers = [
            runner
            for runner in self._runners
            if runner.shared and runner.kind == model.kind and len(runner.models) < MAX_MODELS
            if sum(each.file_bytes for each in (model, *runner.models.values())) <= MAX_FILE_BYTES
        ]
        wanted = {"never": math.inf, "reluctantly": MAX_SPREAD, "freely": 1}[model.sharing]
        if len(peers) >= wanted:
            return min(peers, key=lambda runner: len(runner.models))
        runner = self._start(model, f"{model.kind.backend} models" if wanted == 1 else str(model))
        runner.shared = model.sharing != "never"
        return runner

    def _start(self, model: HostedModel, name: str) -> RunnerProcess:
        if self._closed:
            raise Unavailable("the server is stopping")
        try:
            cores = self._cores._replace(own=self._free_counts[-1] if self._free_counts else None)
            runner = RunnerProcess(name, model.kind, cores, self._lease)
        except OSError as error:
            raise Unavailable(f"cannot start a process for {model}: {error}") from None
        del self._free_counts[-1:]
        self._runners.add(runner)
        self._spawn(self._supervise(runner))
        if not self._watching or self._watching.done():
            self._watching = self._spawn(self._watch())
        return runner

    async def _remove(self, model: HostedModel) -> None:
        model.closed = True
        model.wanted.set()
        for runner in [runner for runner in self._runners if model.key in runner.models]:
            await self._unload(model, runner)

    async def _unload(self, model: HostedModel, runner: RunnerProcess) -> None:
        if runner.retired_at is None and runner.models.keys() <= {model.key}:
            runner.models.clear()
            runner.shared = False
            self._idle_since.pop(runner, None)
            runner.process.stop()
            await asyncio.wrap_future(runner.ended)
            return
        if self.closing and model.kind.pure:
            runner.models.pop(model.key, None)
            return
        try:
            await runner.unload(model, 0 if runner.retired_at else model.kind.hang_s)
        except TimeoutError:
            self._retire(runner)
        except Error:
            log.exception("%s did not close cleanly", model)

    async def _isolate(self, model: HostedModel) -> None:
        if model.sharing == "never":
            return
        model.sharing = "never"
        with suppress(Error):  # it is loaded again anyway, and now alone
            old = await asyncio.wrap_future(former := model.runner)
            if len(old.models) == 1:
                old.shared = False
                return
            new, _ = await self._place(model)
            if model.is_in(old) and not model.closed:
                model.runner = promise()
                model.runner.set_result(new)
                await asyncio.sleep(TICK_S)
                while former in model.calls and not old.ended.done():
                    await asyncio.sleep(TICK_S)
                await self._unload(model, old)
            else:
                await self._unload(model, new)

    async def _borrow(self, model: HostedModel) -> RunnerProcess:
        runner = await self._quarantines.get()
        try:
            idle = runner and self._idle_since.pop(runner, None) and not runner.retired_at
            if runner and idle and runner.kind != model.kind:
                runner.process.stop()
            if not (runner and idle and runner.kind == model.kind):
                runner = self._start(model, "a quarantine")
            await runner.load(model)
        except Exception as error:
            self._free(runner)
            raise Unavailable(f"the process of {model} has ended, and another failed to load it") from error
        return runner

    def _free(self, quarantine: RunnerProcess | None) -> None:
        if quarantine and quarantine.models and quarantine in self._runners:
            self._idle_since[quarantine] = monotonic()
        self._quarantines.put_nowait(quarantine)

    # Losing a process

    async def _supervise(self, runner: RunnerProcess) -> None:
        fate = await runner.watch()
        self._runners.remove(runner)
        self._idle_since.pop(runner, None)
        if is_own_fault(fate):
            _blame(runner)
        _log_restart(logging.ERROR, self._vacate(runner, fate, blameless=not runner.busy), fate)
        await runner.finish(fate)
        if (own := runner.cores.own) is not None:
            self._cores.mapped()[own] = 0
            self._free_counts.append(own)

    def _retire(self, runner: RunnerProcess) -> list[HostedModel]:
        """Move its models out, and kill it once its other work is done."""
        runner.retired_at, runner.shared = runner.retired_at or monotonic(), False
        return self._vacate(runner, "was stuck", blameless=False)

    def _vacate(self, runner: RunnerProcess, fate: str, blameless: bool) -> list[HostedModel]:
        """A process that dies with no call to blame may do so every time, so it comes back ever later."""
        models = [model for model in runner.models.values() if model.is_in(runner) and not self._closed]
        for place, model in enumerate(models):
            model.runner = promise()
            model.wanted.clear()
            delay_s = model.backoff.after(monotonic() - model.loaded_at) if blameless else 0.0
            self._spawn(self._reload(model, f"the process of {model} {fate}", delay_s, place))
        return models

    async def _reload(self, model: HostedModel, cause: str, delay_s: float, place: int) -> None:
        outage = f"{cause}; retry once it has restarted"
        slow = self._loop.call_later(
            UNREADY_AFTER_S + place * RELOAD_STEP_S, setattr, model, "outage", outage
        )
        limit_s = max(model.kind.hang_s, RELOAD_PATIENCE * model.load_s)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(model.wanted.wait(), place * RELOAD_STEP_S)
            while not model.closed:
                if delay_s:
                    model.outage, waited_for, model.runner = outage, model.runner, promise()
                    waited_for.set_exception(Unavailable(outage))
                    await asyncio.sleep(delay_s)
                    delay_s = 0.0
                    continue
                try:
                    runner, _ = await self._place(model, limit_s)
                except Exception as error:
                    delay_s = model.backoff.after(0.0) or model.backoff.after(0.0)
                    if not (model.closed or self._closed):
                        log.error(
                            "%s could not be restarted: %s; restarting it in %g s", model, error, delay_s
                        )
                else:
                    model.outage = None
                    model.runner.set_result(runner)
                    return
            model.runner.set_exception(Unavailable(f"{model} has been unloaded"))
        except asyncio.CancelledError:
            model.runner.set_exception(Unavailable("the server is stopping"))
            raise
        finally:
            slow.cancel()

    # Watching

    async def _watch(self) -> None:
        while self._runners:
            await asyncio.sleep(TICK_S)
            now = monotonic()
            for runner in list(self._runners):
                runner.close_idle_pipes()
                for run in list(runner.runs.values()):
                    self._check(runner, run, now)
                if runner.stuck and not runner.retired_at:
                    _log_restart(logging.WARNING, self._retire(runner), ABANDONED)
                retired_s = now - (runner.retired_at or now)
                if retired_s > (runner.kind.hang_s if runner.busy else TICK_S):
                    runner.process.end("was killed, because another run in it was stuck")
                if now - self._idle_since.get(runner, now) > QUARANTINE_IDLE_S:
                    self._retire(runner)
            if any(runner.busy for runner in self._runners):
                self._check_memory()

    def _check(self, runner: RunnerProcess, run: Run, now: float) -> None:
        """Interrupt what nobody waits for. A run that goes on regardless can end only with its process."""
        model, running = run.model, run.pipe.running
        for place, call in enumerate(run.calls[running.start :], running.start):
            if call.abandoned:
                runner.link.post(RunnerHost.interrupt, run.number, place)
        abandoned = running.stop > running.start and all(call.abandoned for call in run.calls[running])
        run.abandoned_at = (run.abandoned_at or now) if abandoned else None
        # Waiting out a run of the usual length costs less than a reload.
        grace_s = max(model.kind.grace_s, 2 * model.longest_run_s, model.load_s)
        if hung := now - run.began > model.kind.hang_s:
            fate = f"spent over {model.kind.hang_s:g} s on one run and was killed"
        elif run.abandoned_at and now - run.abandoned_at > grace_s:
            fate = ABANDONED
        else:
            return
        run.failure = Unavailable(f"the process of {model} {fate}")
        if runner.runs.pop(run.number, None):
            log.log(logging.ERROR if hung else logging.WARNING, "%s; restarting it", run.failure)
            runner.process.hung |= hung
            model.sharing = "never"
            self._retire(runner)
            run.pipe.abort()  # last, so that its thread finds the model moving

    def _check_memory(self) -> None:
        """Kill the process that is using up the host's memory, before the kernel kills more than that."""
        reserve = min(max(footprint.total_bytes() // 32, 32 * 2**20), 2**30)
        if footprint.available_bytes() > reserve:
            self._sizes = {}
            return
        before, self._sizes = self._sizes, {each: each.resident_bytes for each in self._runners}
        growth = {
            runner: size - runner.usual_bytes
            for runner, size in self._sizes.items()
            if runner.busy and not runner.loading and size > before.get(runner, 0)
        }
        if growth and growth[largest := max(growth, key=growth.__getitem__)] > reserve:
            largest.process.end(OUT_OF_MEMORY)


def is_own_fault(fate: str) -> bool:
    """Whether a process that ended so did that by itself, and was not killed for some other reason."""
    return fate == OUT_OF_MEMORY or (fate.startswith(("died", "exited")) and "signal 9" not in fate)


def _log_restart(level: int, models: list[HostedModel], fate: str) -> None:
    if models:
        others = f" and {len(models) - 1} more" * (len(models) > 1)
        log.log(level, "the process of %s%s %s; restarting it", models[0], others, fate)


def _blame(crashed: RunnerProcess) -> None:
    """Spare the neighbours the next crash, even if the caller does not stay for a run in quarantine."""
    suspects = [
        model for model in crashed.models.values() if model.is_in(crashed) and model.runner in model.calls
    ]
    for model in suspects:
        model.crashes += 1
        if model.crashes >= MAX_CRASHES or (len(suspects) == 1 and not crashed.loading):
            model.sharing = "never"
