"""Asks the sources what to serve, now and at every poll, and has it loaded."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from tensorgate.config.specs import Source, Spec
from tensorgate.core.footprint import allocator, returned
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.errors import ConfigError, Error, NotFound, Unavailable, brief
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.changes import Mark
from tensorgate.repository.reconciler import Build, Reconciler
from tensorgate.repository.stores import Stores
from tensorgate.repository.versions import Entry

log = logging.getLogger(__name__)

SLOW_LOAD_S = 2.0
MAX_SLOW_LOADS = 8


class Repository:
    """Everything here blocks, and none of it holds up a request."""

    def __init__(self, sources: Sequence[Source], stores: Stores, build: Build, poll_s: float) -> None:
        self._wake = threading.Event()
        self.catalog = Catalog(on_idle=self._wake.set)
        self.sources = sources
        self._reconciler = Reconciler(self.catalog, stores, self._build_frugally)
        self._build = build
        self._built = False
        """Whether a load has left garbage since the allocator was last trimmed."""
        self._stores = stores
        self._changes = stores.disk.changes
        self._poll_s = poll_s
        self._last_specs: dict[Source, Sequence[Spec]] = {}
        self._specs: dict[str, Spec] = {}
        self._examined: dict[str, tuple[Spec, Mark | None]] = {}
        """For each name, its spec and its files when it was last reconciled."""
        self._spoiled: deque[tuple[str, Servable, Future[None]]] = deque()
        self._complaints: set[str] = set()
        self.unloaded: set[str] = set()
        """The names that `unload` has taken out of service."""
        self.tried: set[str] = set()
        """The names whose first versions have been dealt with."""
        self._syncing = threading.RLock()
        self._loaders: list[threading.Thread] = []
        self._busy: set[str] = set()
        """The names that a loader is working on."""
        self._closing = False
        self._thread = threading.Thread(target=self._watch, name="tensorgate-repository", daemon=True)

    def start(self) -> None:
        """Load everything and begin polling. Raises if a source cannot be read; a bad model only logs."""
        with self._syncing:
            specs, problems = self._wanted()
            if problems:
                raise problems[0]
            self._apply(specs, retry=False)
            if not self._closing:
                self._thread.start()

    def sync(self, retry: bool = False, wait: bool = True) -> list[Error]:
        """Apply every change now, and return all that is wrong. Without `wait`, slow loads go on."""
        with self._syncing:
            if retry:
                self._stores.refresh()
            if wait:
                self._changes.forget()
            else:
                self._changes.next_poll()
            specs, problems = self._wanted()
            complaints = {str(problem) for problem in problems}
            for complaint in complaints - self._complaints:
                log.error("%s", complaint)
            self._complaints = complaints
            self._apply(specs, retry, wait)
            return problems + self.problems()

    def problems(self, only: str | None = None) -> list[Error]:
        found: list[Error] = []
        for name, entry in self.catalog.entries.items():
            if only not in (None, name):
                continue
            if entry.problem:
                found.append(ConfigError(f"model {name!r}: {entry.problem}"))
            for version, failure in entry.failures.items():
                found.append(ConfigError(f"model {name!r} version {version}: {failure.error}"))
        return found

    def load(self, name: str) -> None:
        """Undo `unload`, or pick up a servable's changes now. The name must come from a source."""
        with self._syncing:
            self.unloaded.discard(name)
            self._stores.refresh()
            self._changes.forget()
            specs, _ = self._wanted()
            if name not in specs:
                raise NotFound(f"no source offers a model named {brief(name)}")
            self._apply(specs, retry=True)
            if problems := self.problems(name):
                raise problems[0]
            if not self.catalog.entry(name).serving:
                raise NotFound(f"model {name!r} has no version to load")

    def unload(self, name: str) -> None:
        """Stop serving a name until `load`, or until the server restarts."""
        with self._syncing:
            self.catalog.entry(name)
            self.unloaded.add(name)
            self.sync()

    def revisit(self, name: str, wait: bool = True) -> None:
        """Reconcile one name now, and the servables made of it, without asking the sources."""
        with self._syncing:
            if self._closing or name not in self._specs:
                return
            self._examined.pop(name, None)
            self._reconcile([self._specs[name]], False, wait)
            self._reconcile([spec for spec in self._specs.values() if name in spec.uses], False, wait)
            self._conclude()

    def withdraw(self, name: str, servable: Servable, replaced: Future[None]) -> None:
        """Soon, stop serving a copy that can no longer answer and load what can. This one does not block."""
        self._spoiled.append((name, servable, replaced))
        self._wake.set()

    def close(self, wait_s: float) -> bool:
        """Retire everything, waiting up to `wait_s` for calls to end. False if a load outlasts that."""
        self._closing = True
        self._wake.set()
        give_up = time.monotonic() + wait_s
        if self._thread.is_alive():
            self._thread.join(wait_s)
        if not self._syncing.acquire(timeout=max(0, give_up - time.monotonic())):
            return False
        try:
            for thread in self._loaders:
                thread.join(max(0, give_up - time.monotonic()))
            if self._busy:
                return False
            for entry in self.catalog.entries.values():
                self._reconciler.retire(entry)
            self.catalog.listed = True
            self.catalog.announce()
            with returned():
                while self.catalog.reap() and self._wake.wait(give_up - time.monotonic()):
                    self._wake.clear()
        finally:
            self._syncing.release()
        return True

    def _wanted(self) -> tuple[dict[str, Spec], list[Error]]:
        if self._closing:
            raise Unavailable("the engine is closed")
        specs: dict[str, Spec] = {}
        problems: list[Error] = []
        for replaced in self._last_specs.keys() - set(self.sources):
            del self._last_specs[replaced]
        for source in self.sources:
            try:
                self._last_specs[source] = source.specs()
            except Error as error:
                problems.append(error)
            for spec in self._last_specs.get(source, ()):
                if (first := specs.setdefault(spec.name, spec)) is not spec:
                    problems.append(
                        ConfigError(
                            f"{first.location!r} and {spec.location!r} are both named {spec.name!r}; "
                            "rename one, or serve it as NAME=SOURCE"
                        )
                    )
        return {name: spec for name, spec in specs.items() if name not in self.unloaded}, problems

    def _apply(self, specs: dict[str, Spec], retry: bool, wait: bool = True) -> None:
        catalog, self._specs = self.catalog, specs
        new = {name: Entry(spec) for name, spec in specs.items() if name not in catalog.entries}
        catalog.entries = catalog.entries | new
        catalog.listed = True
        plain = [spec for spec in specs.values() if not spec.uses and self._may_have_changed(spec)]
        composed = [spec for spec in specs.values() if spec.uses]
        self._reconcile(plain, retry, wait)
        # Between the two, so that a composed servable is checked against what will remain.
        for name, entry in catalog.entries.items():
            if name not in specs and name not in self._busy:
                self._reconciler.retire(entry)
        self._reconcile(composed, retry, wait)
        self._conclude()

    def _may_have_changed(self, spec: Spec) -> bool:
        if spec.name in self._busy:
            return False
        on_disk = spec.location and "://" not in spec.location and not spec.watches
        now = (spec, self._changes.mark(spec.location) if on_disk and spec.location else None)
        before, self._examined[spec.name] = self._examined.get(spec.name), now
        return not (on_disk and now == before and self.catalog.entries[spec.name].settled)

    def _conclude(self) -> None:
        self.catalog.announce()
        self.catalog.reap()
        if self._built:
            self._built = False
            allocator.trim()

    def _build_frugally(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        try:
            with allocator.keeping_nothing():
                return self._build(spec, path, stats)
        finally:
            self._built = True

    def _replace_spoiled(self) -> None:
        for _ in range(len(self._spoiled)):
            name, servable, replaced = item = self._spoiled.popleft()
            if name in self._busy:
                self._spoiled.append(item)
                continue
            entry = self.catalog.entries[name]
            kept = {n: loaded for n, loaded in entry.serving.items() if loaded.servable is not servable}
            if len(kept) < len(entry.serving):
                entry.scanned = False  # so that requests wait for what takes over
                self.catalog.publish(entry, kept)
                self.revisit(name, wait=False)
            replaced.set_result(None)

    def _reconcile(self, specs: list[Spec], retry: bool, wait: bool) -> None:
        """One at a time, except that a slow load is left to itself and another thread takes over the rest."""
        self._loaders = [thread for thread in self._loaders if thread.is_alive()]
        inherited = len(self._loaders)
        pending = deque(spec for spec in specs if spec.name not in self._busy)

        def work() -> None:
            with suppress(IndexError):
                while not self._closing:
                    self._reconcile_one(pending.popleft(), retry)

        while pending and not self._closing:
            if sum(thread.is_alive() for thread in self._loaders) < MAX_SLOW_LOADS:
                self._loaders.append(threading.Thread(target=work, name="tensorgate-loader", daemon=True))
                self._loaders[-1].start()
            self._loaders[-1].join(SLOW_LOAD_S)
        for thread in self._loaders[inherited:] if wait else ():
            thread.join()

    def _reconcile_one(self, spec: Spec, retry: bool) -> None:
        entry = self.catalog.entries[spec.name]
        self._busy.add(spec.name)
        try:
            self._reconciler.reconcile(entry, spec, retry)
        except Exception:
            log.exception("model %r: looking for changes failed", spec.name)
        finally:
            entry.scanned = True
            if entry.stats:
                self.tried.add(spec.name)
            self._busy.discard(spec.name)

    def _watch(self) -> None:
        due = time.monotonic() + self._poll_s
        while True:
            self._wake.wait(due - time.monotonic() if self._poll_s else None)
            self._wake.clear()
            if self._closing:
                return
            poll = self._poll_s and time.monotonic() >= due
            try:
                with self._syncing:
                    self._replace_spoiled()
                    self.catalog.reap()
                    if poll:
                        self.sync(wait=False)
            except Exception:
                if not self._closing:
                    log.exception("looking for changed models failed")
            if poll:
                due = time.monotonic() + self._poll_s
