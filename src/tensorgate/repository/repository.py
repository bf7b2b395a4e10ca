"""Asks the sources what to serve, now and at every poll, and has it loaded."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from tensorgate.config.specs import Source, Spec
from tensorgate.errors import ConfigError, Error, NotFound, Unavailable, brief
from tensorgate.repository.catalog import Catalog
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
        self._reconciler = Reconciler(self.catalog, stores, build)
        self._stores = stores
        self._poll_s = poll_s
        self._last_specs: dict[Source, Sequence[Spec]] = {}
        self._complaints: set[str] = set()
        self.unloaded: set[str] = set()
        """The names that `unload` has taken out of service."""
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
        catalog = self.catalog
        new = {name: Entry(spec) for name, spec in specs.items() if name not in catalog.entries}
        catalog.entries = catalog.entries | new
        catalog.listed = True
        plain = [spec for spec in specs.values() if not spec.uses]
        composed = [spec for spec in specs.values() if spec.uses]
        self._reconcile(plain, retry, wait)
        # Between the two, so that a composed servable is checked against what will remain.
        for name, entry in catalog.entries.items():
            if name not in specs and name not in self._busy:
                self._reconciler.retire(entry)
        self._reconcile(composed, retry, wait)
        catalog.announce()
        catalog.reap()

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
                    self.catalog.reap()
                    if poll:
                        self.sync(wait=False)
            except Exception:
                if not self._closing:
                    log.exception("looking for changed models failed")
            if poll:
                due = time.monotonic() + self._poll_s
