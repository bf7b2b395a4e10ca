"""What is being served right now. Requests read it from any thread; the reconciler writes it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tensorgate.core import footprint
from tensorgate.core.metrics.stats import Stats
from tensorgate.errors import InvalidArgument, NotFound, brief
from tensorgate.repository.gate import Gate
from tensorgate.repository.versions import Entry, Loaded, Status, StillLoading

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called when a retired version loses its last lease, and should lead to `reap`."""
        self.entries: dict[str, Entry] = {}
        self.listed = False
        """Whether the sources have been read yet."""
        self.gate_for: Callable[[Entry], Gate] = lambda entry: entry.gate
        self._on_idle = on_idle
        self._lock = threading.Lock()  # among loaders, each of which has an entry to itself
        self._retired: list[Loaded] = []
        self._progress = _promise()

    def entry(self, name: str) -> Entry:
        if entry := self.entries.get(name):
            return entry
        progress = self._progress
        if not self.listed:
            raise StillLoading("the server is still looking for its models", progress)
        raise NotFound(f"there is no model named {brief(name)}")

    def acquire(self, name: str, version: int | str | None) -> Loaded:
        """Pin a version until `release`."""
        while True:
            progress = self._progress  # read first, so that no later change can be missed
            entry = self.entries.get(name) or self.entry(name)
            loaded = entry.select(version)
            if loaded is None:
                if isinstance(version, str) and version not in entry.labels:
                    raise InvalidArgument(f"model {name!r} has no version label {brief(version)}")
                error = entry.why_not(version, progress)
                if entry.select(version) is None:
                    raise error
                continue
            with loaded.stats.lock:
                if not loaded.retired:  # else its successor is already in the entry
                    loaded.leases += 1
                    loaded.stats.in_flight += 1
                    return loaded

    def pin(self, loaded: Loaded, calls: int = 1) -> bool:
        """Like `acquire`, for one very copy. False if it is retired. `calls` is what counts as in flight."""
        with loaded.stats.lock:
            if not loaded.retired:
                loaded.leases += 1
                loaded.stats.in_flight += calls
            return not loaded.retired

    def release(self, loaded: Loaded, calls: int = 1) -> None:
        with loaded.stats.lock:
            loaded.leases -= 1
            loaded.stats.in_flight -= calls
            idle = loaded.retired and not loaded.leases
        if idle:
            self._on_idle()

    def statuses(self, name: str) -> list[Status]:
        """Every version that has been served or tried, lowest first."""
        unloading = {old.stats.version for old in self._retired if old.stats.name == name}
        return self.entry(name).statuses(unloading)

    def stats(self) -> list[Stats]:
        return [stats for entry in self.entries.values() for stats in entry.stats.values()]

    def publish(self, entry: Entry, serving: dict[int, Loaded]) -> None:
        """Switch an entry to these versions. Those it served before close once their calls have ended."""
        leaving = [old for number, old in entry.serving.items() if serving.get(number) is not old]
        with self._lock:
            self._retired = [*self._retired, *leaving]
        entry.serve(serving)
        for version, stats in entry.stats.items():
            stats.available = version in serving
        for old in leaving:
            with old.stats.lock:
                old.retired = True
            if old.stats.version not in serving:
                old.stats.slots = old.stats.streams = 0
                log.info("model %r version %d is retired", old.stats.name, old.stats.version)
        entry.gate.published()

    def announce(self) -> None:
        """Wake the requests that wait for a load."""
        with self._lock:
            done, self._progress = self._progress, _promise()
        done.set_result(None)

    def reap(self) -> bool:
        """Close the retired versions that are no longer in use, and say whether any remain."""
        for old in [old for old in self._retired if old.retired and not old.leases]:
            try:
                with footprint.returned():
                    old.resources.close()
            except Exception:
                log.exception("model %r version %d did not close cleanly", old.stats.name, old.stats.version)
            with self._lock:
                self._retired = [other for other in self._retired if other is not old]
        return bool(self._retired)


def _promise() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that one waiter giving up cancels nobody else
    return future
