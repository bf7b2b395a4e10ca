"""The side that obeys: loads, checks, publishes and closes copies in this process. It decides nothing."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from time import monotonic
from weakref import WeakValueDictionary

from tensorgate.config.specs import ModelSpec
from tensorgate.core import footprint
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import is_open
from tensorgate.core.servable import Servable, run_blocking
from tensorgate.errors import Error
from tensorgate.repository.catalog import Catalog, Entry, Loaded
from tensorgate.repository.handover import SequenceRouter, Turns
from tensorgate.repository.rollouts.checks import Checker, RunCall
from tensorgate.repository.rollouts.samples import Samples
from tensorgate.repository.rollouts.traffic import Sampler, TrialRouter, WatchRouter
from tensorgate.repository.versions import Copy, LoadReport, Routing, TrialReport

log = logging.getLogger(__name__)

Build = Callable[[Copy, Stats], Servable]

INQUIRY_WAIT_S = 5.0
TRIM_AFTER_S = 0.02
"""A quicker load leaves too little garbage to be worth a walk over the whole heap."""


class Loader:
    """Holds the copies of one process, and implements `Replicas` for it.

    `run_call` runs a request on a copy, for checks and shadows. `on_report` hears of every call of a trial as
    it ends; without it, the counts wait for `trial_reports`.
    """

    def __init__(
        self,
        catalog: Catalog,
        build: Build,
        run_call: RunCall,
        on_report: Callable[[TrialReport], None] | None,
    ) -> None:
        self.copies: dict[int, Loaded] = {}
        """By serial, from `load` until `unload`."""
        self._catalog = catalog
        self._build = build
        self._run_call = run_call
        self._on_report = on_report
        self._samples = Samples()
        self._turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()

    def load(self, copy: Copy, check: bool, build: Build | None = None) -> LoadReport:
        """`build` takes the place of the usual one for this copy."""
        stats, started = self.stats_for(copy.name, copy.version), monotonic()
        with ExitStack() as on_failure:
            try:
                with footprint.allocator.keeping_nothing():
                    loaded = Loaded(copy, (build or self._build)(copy, stats), stats)
            finally:
                if monotonic() - started > TRIM_AFTER_S:
                    footprint.allocator.trim()
            on_failure.callback(loaded.servable.close)
            report = self._check(loaded) if check else LoadReport()
            on_failure.pop_all()
        if isinstance(spec := copy.recipe.spec, ModelSpec) and copy.stateful:
            turns = self._turns.setdefault(copy.name, Turns(WaitQueue(copy.name, spec.queue)))
            loaded.set_router(SequenceRouter(loaded, self._catalog, turns))
        self.copies[copy.serial] = loaded
        if not report.finding:
            stats.loads += 1
            if not loaded.servable.dormant:
                stats.load_s = monotonic() - started
        return report._replace(notes=None if loaded.servable.dormant else dict(loaded.servable.notes()))

    def publish(self, routings: Mapping[str, Routing | None]) -> None:
        before = {name: self._catalog.entries.get(name) for name in routings}
        self._catalog.publish(routings, self.copies)
        for name, old in before.items():
            self._route(name, old, self._catalog.entries.get(name))

    def flush(self) -> None:
        """In one process, a routing is in force as soon as it is published."""

    def unload(self, copy: Copy, then: Callable[[], object] = lambda: None) -> Future[None]:
        loaded = self.copies.pop(copy.serial)
        closed: Future[None] = Future()

        def close() -> None:
            closed.set_running_or_notify_cancel()
            try:
                with footprint.returned(), ExitStack() as afterwards:
                    afterwards.callback(then)
                    loaded.servable.close()
            except Exception:
                log.exception("model %r version %d did not close cleanly", copy.name, copy.version)
            self._catalog.unloading.discard(loaded)
            loaded.on_idle = loaded.router = None  # they refer back to the copy, and would keep its memory
            closed.set_result(None)

        loaded.close_when_idle(close)
        return closed

    def has_sequences(self, copy: Copy) -> bool:
        if not ((loaded := self.copies.get(copy.serial)) and loaded.pin(calls=0)):
            return False
        try:
            blocking = loaded.servable.can_block
            asking = is_open(loaded.servable, 0, monotonic() + INQUIRY_WAIT_S, blocking)
            return run_blocking(asking) if blocking else asyncio.run(asking)
        except Error:  # it may be out of reach only for now
            return True
        finally:
            loaded.release(calls=0)

    def stats_for(self, name: str, version: int) -> Stats:
        return self._catalog.stats_for(name, version)

    def observe(self) -> Mapping[str, int]:
        return self._samples.counts()

    def trial_reports(self) -> list[TrialReport]:
        routers = (entry.latest.router for entry in self._catalog.entries.values() if entry.latest)
        return [router.report() for router in routers if isinstance(router, TrialRouter | WatchRouter)]

    def _route(self, name: str, old: Entry | None, new: Entry | None) -> None:
        """Put a router on the default version if it has rollout settings. A trial or watch keeps its own."""
        before, settings, default = old and old.spec.rollout, new and new.spec.rollout, new and new.latest
        if old and old.latest and old.latest is not default and not old.latest.copy.stateful:
            old.latest.set_router(None)
        if not (default and settings and settings.samples and before and before.replay == settings.replay):
            self._samples.forget(name)
        if not (new and default) or default.copy.stateful:
            return
        if settings and new.previous:
            if isinstance(router := default.router, WatchRouter) and router.previous is new.previous:
                router.settings = settings
            else:
                default.set_router(WatchRouter(new, settings, self._samples, self._run_call, self._on_report))
        elif not (settings and (trial := new.trial) and trial.version in new.serving):
            default.set_router(Sampler(default, settings, self._samples) if settings else None)
        elif isinstance(router := default.router, TrialRouter) and router.trial.serials == trial.serials:
            router.trial, router.settings = trial, settings
        else:
            default.set_router(
                TrialRouter(new, trial, settings, self._samples, self._run_call, self._on_report)
            )

    def _check(self, new: Loaded) -> LoadReport:
        """A higher version is compared with the default, and files overwritten in place with their copy."""
        name, version = new.copy.name, new.copy.version
        while (entry := self._catalog.entries.get(name)) and entry.latest and entry.spec.rollout:
            is_higher, settings = version > entry.latest.copy.version, entry.spec.rollout
            if (old := entry.latest if is_higher else entry.serving.get(version)) is None:
                break
            if old.pin(calls=0):
                try:
                    checker = Checker(new, old, settings, self._run_call)
                    return checker.check(self._samples.of(name), for_trial=is_higher and settings.tries)
                finally:
                    old.release(calls=0)
        return LoadReport()
