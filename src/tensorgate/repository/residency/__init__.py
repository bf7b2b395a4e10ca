"""More models than fit in memory: each loads when it is first used, and goes when its room is needed.

`on_demand` wraps one model, `budget` decides which are in memory, and this module joins them to an engine.
"""

import asyncio
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from tensorgate.config.specs import Spec
from tensorgate.core import footprint
from tensorgate.core.metrics.memory import Levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call, NotDescribed, Servable, Via, run_blocking
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.repository.reconciler import Build
from tensorgate.repository.repository import Repository
from tensorgate.repository.residency.budget import Budget, NoRoom
from tensorgate.repository.residency.files import Files
from tensorgate.repository.residency.on_demand import UNKNOWN, OnDemand, Spoiled
from tensorgate.repository.stores import Disk

log = logging.getLogger(__name__)

MAX_LOADS = 4
"""At once, on demand."""
TEND_S = 0.5
KEPT_SHARE = 128
"""Each of the allocator's arenas may keep one part in this many of the budget, free but resident."""
_LOOKING = Via("Python", "in-process", "metadata", infers=False)

Underlying = Callable[[Spec, Path | None], tuple[Spec, Path | None]]
"""The model that a spec stands for, and its files."""


class Residency:
    """A repository's `Build`. Pipelines and graphs have no weights of their own, and stay in memory."""

    def __init__(
        self, limit: int, pinned: Collection[str], build: Build, underlying: Underlying, disk: Disk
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
        self._build, self._disk = build, disk
        self.underlying = underlying
        self._budget = Budget(limit, self._stays)
        self._lock = threading.Lock()
        self._asked: deque[OnDemand] = deque()
        self._loaders: list[threading.Thread] = []
        self._closing = threading.Event()
        self._tender = threading.Thread(target=self._tend, name="tensorgate-memory", daemon=True)

    def join(self, repository: Repository) -> None:
        """Name the repository that this builds for, before it starts."""
        self._repository, self._catalog = repository, repository.catalog

    def start(self) -> None:
        """Call once the repository has started."""
        for name in sorted(self._pinned - self._catalog.entries.keys()):
            log.warning("%r is pinned, but there is no model of that name yet", name)
        self._tender.start()

    def close(self, wait_s: float) -> bool:
        """False if a load outlasts `wait_s`."""
        self._closing.set()
        give_up = monotonic() + max(1.0, wait_s)
        threads = [thread for thread in (self._tender, *self._loaders) if thread.is_alive()]
        for thread in threads:
            thread.join(max(0, give_up - monotonic()))
        return not any(thread.is_alive() for thread in threads)

    def __call__(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        real, weights = self.underlying(spec, path)
        if weights is None:
            return self._build(spec, path, stats)
        files = Files(self._disk, weights, watched=weights == path)
        model = OnDemand(real, files, stats, partial(self._build_from, files, spec, path, stats), self._ask)
        # Whatever replaces a version, or follows a failure, must show that it works before it serves.
        if self._is_pinned(spec.name) or spec.name in self._repository.tried:
            model.used = max((other.used for other in self._versions(spec.name)), default=0.0)
            self._budget.load(model)
        return model

    async def wake(self, name: str, version: int | str | None, call: Call | None) -> None:
        """Load the version that a lease would get. A call that does not infer needs only a description."""
        call = call or Call(_LOOKING)
        while model := self._dormant(name, version):
            if not call.via.infers and model.description is not UNKNOWN:
                return
            try:
                await model.wake(call)
                return
            except Spoiled:
                await model.wait_for(model.replaced, 0, call)
                if self._dormant(name, version) is model:
                    raise
            except Error as error:
                model.stats.record(call, error.code)
                raise

    def wake_blocking(self, name: str, version: int | str | None, call: Call | None) -> None:
        if self._dormant(name, version):
            run_blocking(self.wake(name, version, replace(call or Call(_LOOKING), blocking=True)))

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
        entry = self._catalog.entries.get(name)
        loaded = entry.select(version) if entry else None
        return model if loaded and isinstance(model := loaded.servable, OnDemand) and model.dormant else None

    def _versions(self, name: str) -> list[OnDemand]:
        serving = self._catalog.entries[name].serving.values()
        return [loaded.servable for loaded in serving if isinstance(loaded.servable, OnDemand)]

    def _is_pinned(self, name: str) -> bool:
        return name in self._pinned or self._catalog.entries[name].spec.pinned

    def _stays(self, model: OnDemand) -> bool:
        return self._is_pinned(model.name)

    def _build_from(self, files: Files, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        """Other files than those that were checked must not answer under this version's name."""
        if files.intact():
            servable = self._build(spec, path, stats)
            if files.intact():
                return servable
            servable.close()
        raise Unavailable("its files have changed")

    def _ask(self, model: OnDemand) -> None:
        with self._lock:
            self._asked.append(model)
            if len(self._loaders) < MAX_LOADS:
                thread = threading.Thread(target=self._load_asked, name="tensorgate-loader", daemon=True)
                thread.start()
                self._loaders = [*self._loaders, thread]

    def _load_asked(self) -> None:
        while True:
            with self._lock:
                if not self._asked:
                    self._loaders = [each for each in self._loaders if each is not threading.current_thread()]
                    return
                model = self._asked.popleft()
            self._load(model)

    def _load(self, model: OnDemand) -> None:
        started, version = monotonic(), model.stats.version
        if self._closing.is_set():
            return model.failed(Unavailable("the engine is closed"))
        try:
            model.used = started
            self._budget.load(model)
        except NoRoom as error:
            model.failed(NoRoom(str(error)))  # a fresh one, whose traceback holds nothing
        except Exception as error:
            log.warning("model %r version %d did not load on demand: %r", model.name, version, str(error))
            model.failed(Spoiled(f"model {model.name!r} could not be loaded, and is being replaced; retry"))
            self._repository.withdraw(model.name, model, model.replaced)
        else:
            log.info(
                "model %r version %d loaded on demand in %.2f s", model.name, version, monotonic() - started
            )

    def _tend(self) -> None:
        while not self._closing.wait(TEND_S):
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
