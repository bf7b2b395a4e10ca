"""What this process serves right now. Requests read it from any thread, and the loader writes it."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import in_background, promise
from tensorgate.core.servable import Call, Servable, StillLoading
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error, InvalidArgument, NotFound, Unavailable, brief
from tensorgate.repository.near_names import NearNames
from tensorgate.repository.versions import Copy, HeldBack, Routing, Unfinished

MAX_REASON = 1000
REMEMBERED_VERSIONS = 100
"""For each name, how many versions that no longer serve keep their status and their metrics."""


class State(IntEnum):
    """Where a version is in its life, numbered as in TensorFlow Serving and OVMS."""

    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


class Status(NamedTuple):
    version: int
    state: State
    error: Error | None = None
    """Why the latest attempt to load it failed. It stays LOADING, or AVAILABLE if an earlier copy serves.

    A held version that has been passed over is at its END, and keeps the reason for the hold.
    """


class Routable(Protocol):
    """A lease, as a router sees it."""

    def pin(self, loaded: "Loaded") -> bool:
        """Hold another copy too until the lease ends. False if that one is retired."""

    def move_to(self, loaded: "Loaded") -> None:
        """Have the call count under a copy that it holds."""

    def run_on(self, loaded: "Loaded", request: Any, call: Call) -> Awaitable[Any]:
        """Answer with a copy that it holds, under whose version the call then counts."""

    def stream_on(self, loaded: "Loaded", request: Any, call: Call) -> AsyncGenerator[Any]: ...


class Router(ABC):
    """Chooses the copy that answers a call to the default version. `named` says that the call chose it."""

    @abstractmethod
    def run(self, lease: Routable, request: Any, call: Call, named: bool) -> Awaitable[Any]: ...

    @abstractmethod
    def stream(self, lease: Routable, request: Any, call: Call, named: bool) -> AsyncGenerator[Any]: ...

    async def recover(
        self, lease: Routable, inputs: Tensors, call: Call, named: bool, error: Exception
    ) -> Tensors:
        """Answer a call that did not go by way of `run` and has failed, or raise its error."""
        raise error


@dataclass(slots=True, eq=False)
class Loaded:
    """A copy in this process. It stays open while it is pinned, and cannot be pinned once it is retired."""

    copy: Copy
    servable: Servable
    stats: Stats
    pins: int = 0
    """Guarded by the lock of `stats`, like all below."""
    retired: bool = False
    on_idle: Callable[[], None] | None = None
    router: Router | None = None
    slots: tuple[int, int] = (0, 0)
    """The slots and streams that `stats` showed when it last served."""
    route_after: float = math.inf
    """Calls that begin after this time go by way of `router`. The others pay only for that test."""

    def pin(self, calls: int = 1) -> bool:
        """`calls` is what counts as in flight."""
        with self.stats.lock:
            if not self.retired:
                self.pins += 1
                self.stats.in_flight += calls
            return not self.retired

    def release(self, calls: int = 1) -> None:
        with self.stats.lock:
            self.pins -= 1
            self.stats.in_flight -= calls
            last = self.on_idle and not self.pins
        if last and self.on_idle:
            in_background(self.on_idle, "tensorgate-unload")

    def set_router(self, router: Router | None) -> None:
        with self.stats.lock:
            self.router, self.route_after = router, 0.0 if router else math.inf

    def close_when_idle(self, close: Callable[[], None]) -> None:
        """Retire it, and call `close` now or after its last release."""
        with self.stats.lock:
            self.retired, self.on_idle, idle = True, close, not self.pins
        if idle:
            close()


@dataclass(frozen=True)
class Entry(Routing):
    """A snapshot of one name: its routing, with this process's copies and statistics."""

    serving: Mapping[int, Loaded] = field(default_factory=dict)
    latest: Loaded | None = None
    """The copy of the default version."""
    stats: Mapping[int, Stats] = field(default_factory=dict)
    """For every version that has been tried, oldest first."""
    previous: Loaded | None = None
    """The copy of `standby`."""
    earlier: tuple[Loaded, ...] = ()
    """The copies of `draining`."""

    def select(self, version: int | str | None) -> Loaded | None:
        """The serving version with this number or label. None means the default; so does an absent 0."""
        if version is None:
            return self.latest
        if isinstance(version, str):
            return self.serving.get(self.labels.get(version, -1))
        if self.spec.location is None:  # it has one version, and answers to any number
            return self.latest
        return self.serving.get(version) or (None if version else self.latest)

    def finishing(self, version: int | str | None) -> Loaded | None:
        """A retired version, which still takes the steps of its open sequences."""
        return next((loaded for loaded in self.earlier if loaded.copy.version == version), None)

    def why_not(self, version: int | str | None, progress: Future[None]) -> Error:
        """Why `select` found nothing."""
        name = repr(self.spec.name)
        if isinstance(version, str):
            if version not in self.labels:
                return InvalidArgument(f"model {name} has no version label {brief(version)}")
            version = self.labels[version]
        if not self.scanned or (version in self.loading if version else self.loading):
            return StillLoading(f"model {name} is still loading", progress)
        if (failure := self.failures.get(version or -1)) and isinstance(failure.error, HeldBack):
            return Unavailable(f"model {name} does not serve version {version}: {_reason(failure.error)}")
        for number, each in self.failures.items():
            if version in (number, None) and isinstance(each.error, Unfinished):
                return Unavailable(f"the files of model {name} are unfinished: {_reason(each.error)}")
        if self.failures and (version in self.failures or self.spec.location is None):
            failure = self.failures.get(version or 0) or self.failures[max(self.failures)]
            return Unavailable(f"model {name} failed to load: {_reason(failure.error)}")
        if version and self.serving:
            return NotFound(f"model {name} has no version {brief(version)}; it serves {sorted(self.serving)}")
        hint = f": {_reason(self.problem)}" if self.problem else ""
        if self.failures and not hint:
            last = max(self.failures)
            what = "is not served" if isinstance(self.failures[last].error, HeldBack) else "failed to load"
            hint = f"; version {last} {what}: {_reason(self.failures[last].error)}"
        return NotFound(f"model {name} has no available version{hint}")


def _reason(error: object) -> str:
    text = str(error)
    return text if len(text) <= MAX_REASON else f"{text[:MAX_REASON]}... (the repository index has the rest)"


class Catalog:
    """The entries of one process, by name. Readers take no lock, since an entry is only ever replaced."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.unloading: set[Loaded] = set()
        """The copies that have left their entry and are not closed yet."""
        self._listed = False
        self._near: tuple[object, NearNames | None] = None, None
        """The table of entries that it was made of, which is replaced whenever a name comes or goes."""
        self._lock = threading.Lock()
        self._progress: Future[None] = promise()

    def entry(self, name: str) -> Entry:
        progress, listed = self._progress, self._listed
        if entry := self.entries.get(name):
            return entry
        if not listed:
            raise StillLoading("the server is still looking for its models", progress)
        raise NotFound(f"there is no model named {brief(name)}{self.suggestion(name)}")

    def suggestion(self, name: str) -> str:
        """For the end of a message about a name that is not known. Only a caller with the key may see it."""
        entries, (indexed, near) = self.entries, self._near
        if near is None or indexed is not entries:
            self._near = entries, (near := NearNames(entries))
        return near.suggestion(name)

    def find(self, name: str, version: int | str | None) -> Loaded | None:
        entry = self.entries.get(name)
        return entry.select(version) if entry else None

    def acquire(self, name: str, version: int | str | None) -> Loaded:
        """Pin a version until its `release`."""
        while True:
            progress = self._progress  # read first, so that no later change can be missed
            entry = self.entries.get(name) or self.entry(name)
            if (loaded := entry.select(version) or entry.finishing(version)) is None:
                raise entry.why_not(version, progress)
            with loaded.stats.lock:  # as in `pin`, which would cost every request one more call
                if not loaded.retired:  # else its successor is already in a new entry
                    loaded.pins += 1
                    loaded.stats.in_flight += 1
                    return loaded

    def statuses(self, name: str) -> list[Status]:
        """Every version that has been served or tried, lowest first."""
        entry, result = self.entry(name), []
        unloading = {old.copy.version for old in self.unloading.copy() if old.copy.name == name}
        for version in sorted(
            {*entry.stats, *entry.serving, *entry.failures, *entry.loading, *entry.passed_over}
        ):
            failure = entry.failures.get(version)
            if version in entry.serving:
                state = State.AVAILABLE
            elif failure or version in entry.loading:
                state = State.LOADING
            else:
                state = State.UNLOADING if version in unloading else State.END
            result.append(
                Status(version, state, failure.error if failure else entry.passed_over.get(version))
            )
        return result

    def stats(self) -> list[Stats]:
        return [stats for entry in self.entries.values() for stats in entry.stats.values()]

    def stats_for(self, name: str, version: int) -> Stats:
        with self._lock:
            if (entry := self.entries.get(name)) is None:  # forgotten while a load was in progress
                return Stats(name, version, "")
            kind = entry.spec.kind
            if (stats := entry.stats.get(version)) is None or stats.kind != kind:
                forgotten = set([n for n in entry.stats if n not in entry.copies][:-REMEMBERED_VERSIONS])
                kept = {n: old for n, old in entry.stats.items() if n not in forgotten}
                stats = Stats(name, version, kind)
                self.entries[name] = replace(entry, stats=kept | {version: stats})
            return stats

    def publish(self, routings: Mapping[str, Routing | None], copies: Mapping[int, Loaded]) -> None:
        """Switch names to new routings, and wake the requests that wait for a load. `copies` is by serial."""
        with self._lock:
            # Readers loop over the table, so its size must not change under them.
            resized = any(not (routing and name in self.entries) for name, routing in routings.items())
            entries = self.entries.copy() if resized else self.entries
            for name, routing in routings.items():
                if routing:
                    entries[name] = self._switched(entries.get(name), routing, copies)
                else:
                    entries.pop(name, None)
            self.entries, self._listed = entries, True
            done, self._progress = self._progress, promise()
        done.set_result(None)

    def _switched(self, old: Entry | None, routing: Routing, copies: Mapping[int, Loaded]) -> Entry:
        serving = {n: loaded for n, serial in routing.copies.items() if (loaded := copies.get(serial))}
        previous = None if routing.standby is None else copies.get(routing.standby)
        for version, loaded in old.serving.items() if old else ():
            if serving.get(version) is not loaded and loaded is not previous:
                self.unloading.add(loaded)
            if version not in serving:
                stats, loaded.slots = loaded.stats, (loaded.stats.slots, loaded.stats.streams)
                stats.available, stats.slots, stats.streams = False, 0, 0
        for loaded in serving.values():
            if old and loaded is old.previous and not loaded.stats.available:
                loaded.stats.slots, loaded.stats.streams = loaded.slots
            loaded.stats.available = True
        return Entry(
            **vars(routing),
            serving=serving,
            latest=None if routing.default is None else serving.get(routing.default),
            stats=old.stats if old else {},
            previous=previous,
            earlier=tuple(filter(None, map(copies.get, routing.draining))),
        )
