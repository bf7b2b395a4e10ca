"""More models than fit in memory: each loads when it is first used, and goes when its room is needed.

`on_demand` wraps one model, `budget` decides which are in memory, and this module joins them to an engine.
"""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from time import monotonic

from tensorgate.core import footprint
from tensorgate.core.metrics.lifecycle import Levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import in_background
from tensorgate.core.servable import Call, NotDescribed, Servable, Via, run_blocking
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.disk import Disk
from tensorgate.repository.loader import Build
from tensorgate.repository.residency.budget import MemoryBudget, NoRoom
from tensorgate.repository.residency.on_demand import UNKNOWN, OnDemand, Unloadable
from tensorgate.repository.snapshots import is_intact
from tensorgate.repository.sources import underlying
from tensorgate.repository.versions import Copy

log = logging.getLogger(__name__)

MAX_LOADS = 4
"""At once, on demand."""
ENFORCE_EVERY_S = 0.5
KEPT_SHARE = 128
"""Each of the allocator's arenas may keep one part in this many of the budget, free but resident."""
_METADATA = Via("Python", "in-process", "metadata", infers=False)


class Residency:
    """Builds each model as an `OnDemand`, and loads those within a memory budget when calls ask for them.

    Pipelines and graphs have no weights of their own, and stay in memory. `withdraw` is told of a copy that
    can no longer be loaded, and blocks until another has taken its place.
    """

    def __init__(
        self,
        limit: int,
        pinned: Collection[str],
        catalog: Catalog,
        disk: Disk,
        build: Build,
        withdraw: Callable[[Copy], None],
    ) -> None:
        if sys.platform != "linux":
            raise ConfigError("a memory budget needs Linux, where a process can see what it holds")
        if limit <= (held := footprint.held()):
            raise ConfigError(
                f"the memory budget is {limit / 2**20:,.1f} MiB, and this process holds "
                f"{held / 2**20:,.1f} MiB before any model is loaded; the budget covers the whole process, "
                "so raise it"
            )
        footprint.allocator.keep_buffers(limit // KEPT_SHARE)
        self._pinned = frozenset(pinned)
        self._catalog = catalog
        self._disk = disk
        self._build = build
        self._withdraw = withdraw
        self._budget = MemoryBudget(
            limit, lambda model: self._is_pinned(model.name) and not self._stands_by(model)
        )
        self._load_slots = threading.Semaphore(MAX_LOADS)
        self._threads: set[Future[None]] = set()
        self._closing = threading.Event()

    def start(self) -> None:
        """Call once the repository has started."""
        for name in sorted(self._pinned - self._catalog.entries.keys()):
            log.warning("%r is pinned, but there is no model of that name yet", name)
        self._spawn(self._keep_to_budget)

    def close(self, wait_s: float) -> bool:
        """False if a load outlasts `wait_s`."""
        self._closing.set()
        return not wait(self._threads.copy(), max(1.0, wait_s)).not_done

    def build(self, copy: Copy, stats: Stats) -> Servable:
        spec, weights = underlying(copy.recipe.spec, copy.path)
        if weights is None:
            return self._build(copy, stats)
        model: OnDemand = OnDemand(
            spec,
            sum(status.st_size for status in self._disk.files(str(weights)).values()),
            lambda: self._stands_by(model) or is_intact(copy.recipe.files, self._disk),
            stats,
            partial(self._build, copy, stats),
            lambda asked: self._spawn(partial(self._load, asked, copy)),
        )
        # Whatever replaces a version, or follows a failure, must show that it works before it serves.
        if self._is_pinned(copy.name) or not copy.lazy:
            model.used = max((other.used for other in self._versions(copy.name)), default=0.0)
            self._budget.load(model)
        return model

    async def wake(self, name: str, version: int | str | None, call: Call | None) -> None:
        """Load the version that a lease would get. A call that does not infer needs only a description."""
        call = call or Call(_METADATA)
        while model := self._dormant(name, version):
            if not call.via.infers and model.description is not UNKNOWN:
                return
            try:
                await model.wake(call)
                return
            except Unloadable:
                await model.wait_for(model.replaced, 0, call)
                if self._dormant(name, version) is model:
                    raise
            except Error as error:
                model.stats.record(call, error.code)
                raise

    def wake_blocking(self, name: str, version: int | str | None, call: Call | None) -> None:
        if self._dormant(name, version):
            run_blocking(self.wake(name, version, replace(call or Call(_METADATA), blocking=True)))

    def describe(self, name: str, version: int | None) -> None:
        """For a pipeline or a graph, which reads a model's description before it calls the model."""
        model = self._dormant(name, version)
        if model and model.description is UNKNOWN:
            if _on_a_loop():
                raise NotDescribed(f"model {name!r} is being loaded", model.load())
            model.load().result()

    def levels(self) -> Levels:
        return Levels(self._budget.limit, footprint.held(), len(self._budget.resident()))

    def _dormant(self, name: str, version: int | str | None) -> OnDemand | None:
        loaded = self._catalog.find(name, version)
        return model if loaded and isinstance(model := loaded.servable, OnDemand) and model.dormant else None

    def _versions(self, name: str) -> list[OnDemand]:
        serving = entry.serving.values() if (entry := self._catalog.entries.get(name)) else ()
        return [loaded.servable for loaded in serving if isinstance(loaded.servable, OnDemand)]

    def _stands_by(self, model: OnDemand) -> bool:
        """Such a copy may always go, whatever has become of its files."""
        entry = self._catalog.entries.get(model.name)
        previous = entry and entry.previous
        return bool(
            entry and previous and previous.servable is model and previous not in entry.serving.values()
        )

    def _is_pinned(self, name: str) -> bool:
        return name in self._pinned or bool((entry := self._catalog.entries.get(name)) and entry.spec.pinned)

    def _spawn(self, work: Callable[[], None]) -> None:
        self._threads.add(thread := in_background(work, "tensorgate-memory"))
        thread.add_done_callback(self._threads.discard)

    def _load(self, model: OnDemand, copy: Copy) -> None:
        name, version = copy.name, copy.version
        try:
            with self._load_slots:
                if self._closing.is_set():
                    return model.failed(Unavailable("the engine is closed"))
                model.used = started = monotonic()
                self._budget.load(model)
        except NoRoom as error:
            model.failed(NoRoom(str(error)))  # a fresh one, whose traceback holds nothing
        except Exception as error:
            log.warning("model %r version %d did not load on demand: %r", name, version, str(error))
            model.failed(Unloadable(f"model {name!r} could not be loaded, and is being replaced; retry"))
            try:
                self._withdraw(copy)
            finally:
                model.replaced.set_result(None)
        else:
            model.stats.load_s = monotonic() - started
            log.info("model %r version %d loaded on demand in %.2f s", name, version, model.stats.load_s)

    def _keep_to_budget(self) -> None:
        while not self._closing.wait(ENFORCE_EVERY_S):
            try:
                self._budget.enforce()
                for name, entry in self._catalog.entries.items():
                    if entry.spec.pinned:  # perhaps since it went dormant
                        for model in self._versions(name):
                            if not model.outage():
                                model.load()
            except Exception:
                log.exception("keeping to the memory budget failed")


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
