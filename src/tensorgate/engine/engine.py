"""Puts the repository, the loader and the threads together, and hands out leases."""

import asyncio
import os
from collections.abc import Collection, Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from tensorgate.config.specs import ModelSpec, Source
from tensorgate.core.expiring import ExpiringStore, Store
from tensorgate.core.metrics.request_log import RequestLog
from tensorgate.core.metrics.sampling import Observer
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.peers import Peers
from tensorgate.core.scheduling.threads import ThreadPool, core_budget
from tensorgate.core.servable import Call, Leased, Servable, StillLoading
from tensorgate.engine.lease import Lease, run_unrecorded
from tensorgate.engine.loading import Builder, Elsewhere, WarmUp
from tensorgate.errors import ConfigError, DeadlineExceeded, Error, Unavailable
from tensorgate.repository.catalog import Catalog, State, Status
from tensorgate.repository.loader import Loader
from tensorgate.repository.repository import Controller, Repository
from tensorgate.repository.snapshots import build_intact
from tensorgate.repository.sources import open_source
from tensorgate.repository.stores import Stores
from tensorgate.repository.versions import Copy, TrialReport

if TYPE_CHECKING:
    from prometheus_client import Metric

    from tensorgate.repository.residency import Residency

LOADING_WAIT_S = 10.0
"""How long a request waits for a model that is being loaded."""


class ServerCore:
    """The engine behind every protocol and API: it keeps models loaded, and hands out leases on them.

    It serves what its sources hold, from `start` until `close`. Its `repository` decides what that is, and
    its `catalog` shows the result. Any thread may call any method.
    """

    def __init__(
        self,
        *sources: str | os.PathLike[str] | Source,
        poll_seconds: float = 1.0,
        threads: int | None = None,
        defaults: ModelSpec | None = None,
        stores: Stores | None = None,
        memory_budget: int | None = None,
        pinned: Collection[str] = (),
        elsewhere: Elsewhere | None = None,
        warm_up: WarmUp | None = None,
        controller: Controller | None = None,
    ) -> None:
        """`threads` is the budget for all models together. `defaults` holds for models with no config.

        With a `controller`, which is in another process, it needs no sources and decides nothing.
        """
        self._stores = stores = stores or Stores()
        opened = [
            open_source(source, stores, defaults or ModelSpec(name=""))
            if isinstance(source, str | os.PathLike)
            else source
            for source in sources
        ]
        self._pool = ThreadPool(threads or core_budget())
        self.peers = Peers(
            self.lease if memory_budget is None else self._lease_described,
            lambda name, version: self.health.is_ready(name, version),
            lambda name, config: self.repository.load(name, config),
            lambda name, dependents: self.repository.unload(name, dependents),
        )
        self.builder = Builder(self._pool, self.peers, elsewhere, warm_up)
        self.catalog = Catalog()
        self.residency: Residency | None = None
        if memory_budget is not None:
            from tensorgate.repository import residency

            self.residency = residency.Residency(
                memory_budget, pinned, self.catalog, stores.disk, self._build, self._withdraw
            )
        build = self.residency.build if self.residency else self._build
        self.loader = Loader(self.catalog, build, run_unrecorded, None if controller else self._count)
        self.repository: Controller = controller or Repository(opened, stores, self.loader, poll_seconds)
        self.responses: Store = ExpiringStore()
        """Of OpenAI's responses. Where several processes answer requests, it is replaced by one for all."""
        self.health = Health(self.catalog)
        self.observer: Observer | None = None
        self.requests = RequestLog()
        self._unready_for_good = False
        self.ready = False
        """True from the end of the first pass over the sources until shutdown begins."""

    def start(self) -> None:
        self.repository.start()
        if self.residency:
            self.residency.start()
        self.ready = not self._unready_for_good

    def can_answer(self) -> bool:
        """What the server's readiness probes are told."""
        return self.ready and not self.health.all_down()

    def turn_unready(self) -> None:
        """For good, even if the first pass has yet to end. Calls are still answered."""
        self._unready_for_good = True
        self.ready = False

    def check_usable(self, patient: bool = False) -> None:
        """Raise if there were servables to load and not one of them did, or if `patient`, may yet do."""
        problems, entries = self.repository.problems(), self.catalog.entries.values()
        if problems and not any(entry.serving or (patient and entry.awaited) for entry in entries):
            raise ConfigError(f"nothing could be loaded; {problems[0]}")

    def close(self, wait_s: float = 30.0) -> bool:
        """Waits up to `wait_s` for work in progress. False if a load or a run is still going after that."""
        self.turn_unready()
        give_up = monotonic() + wait_s
        self.requests.close()
        self.builder.expect_close()
        unloaded = self.repository.close(wait_s)
        if self.residency:
            unloaded &= self.residency.close(give_up - monotonic())
        self.builder.close()
        return self._pool.close(max(1.0, give_up - monotonic())) and unloaded

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    # These three block. In a server of several processes, they speak for all.

    def stats(self, name: str | None = None) -> list[Stats]:
        """A snapshot for each version that has been served or tried, of one name or of all."""
        return [stats.snapshot() for stats in self.catalog.stats() if name in (None, stats.name)]

    def process_metrics(self) -> "Iterable[Metric]":
        from tensorgate.core.metrics.prometheus import level_families, process_families

        levels = level_families(self.residency.levels()) if self.residency else ()
        return [*process_families(), *levels, *self.peers.metrics.families()]

    def reload(self) -> list[Error]:
        """Apply every change now, try again what has failed, and return all that is wrong."""
        return self.repository.sync(retry=True)

    def lease(self, name: str, version: int | str | None = None, call: Call | None = None, /) -> Lease:
        """Pin a version, given by number or by label, for use in a `with` block. It loads nothing."""
        return Lease(self.catalog.acquire(name, version), version, call, self.observer)

    def _lease_described(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        if self.residency:
            self.residency.describe(name, version)
        return self.lease(name, version, call)

    def lease_blocking(self, name: str, version: int | str | None, call: Call | None) -> Lease:
        """Like `lease`, but blocks while it loads a dormant model."""
        if self.residency:
            self.residency.wake_blocking(name, version, call)
        return Lease(self.catalog.acquire(name, version), version, call, self.observer)

    async def lease_when_loaded(
        self, name: str, version: int | str | None, call: Call | None, patient: bool = True
    ) -> Lease:
        """Like `lease`, but loads a dormant model and, if `patient`, waits a while for any other load."""
        give_up = None
        while True:
            if self.residency:
                with _LoadWait(call):
                    await self.residency.wake(name, version, call)
            try:
                return Lease(self.catalog.acquire(name, version), version, call, self.observer)
            except StillLoading as loading:
                if not patient:
                    raise
                give_up = give_up or monotonic() + LOADING_WAIT_S
                limit = min(give_up, (call and call.deadline) or give_up)
                try:
                    with _LoadWait(call):
                        await asyncio.wait_for(asyncio.wrap_future(loading.progress), limit - monotonic())
                except TimeoutError:
                    raise DeadlineExceeded(str(loading)) if limit < give_up else loading from None

    def _build(self, copy: Copy, stats: Stats) -> Servable:
        build = partial(self.builder, copy.recipe.spec, copy.path, stats)
        return build_intact(copy.recipe.files, self._stores.disk, build)

    def _count(self, report: TrialReport) -> None:
        self.repository.count(report)

    def _withdraw(self, copy: Copy) -> None:
        self.repository.withdraw(copy)


class _LoadWait:
    """Counts a block's time as a call's wait for a load, unless it was too short to have been one."""

    __slots__ = ("_began", "_call")

    def __init__(self, call: Call | None) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._began = monotonic()

    def __exit__(self, *_: Any) -> None:
        if self._call and (seconds := monotonic() - self._began) > 0.001:
            self._call.load_s += seconds


class Health:
    """Says whether what is loaded can answer. Every health route of every protocol asks here.

    It takes no lease and waits for nothing, so a probe is answered whatever the models are doing.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def all_down(self) -> bool:
        """Whether there are servables, loaded or awaited, and not one of them can answer."""
        copies = (loaded for entry in self._catalog.entries.values() for loaded in entry.serving.values())
        outages = (self.outage(loaded.servable) for loaded in copies)
        if (first := next(outages, False)) is False:
            return any(entry.awaited for entry in self._catalog.entries.values())
        return bool(first) and all(outages)

    def is_ready(self, name: str, version: int | None) -> bool:
        return (loaded := self._catalog.find(name, version)) is not None and not self.outage(loaded.servable)

    def statuses(self, name: str) -> list[Status]:
        """The catalog's, except that a version with an outage shows as one that is yet to load."""
        serving, result = self._catalog.entry(name).serving, []
        for status in self._catalog.statuses(name):
            outage = (loaded := serving.get(status.version)) and self.outage(loaded.servable)
            result.append(
                status._replace(state=State.LOADING, error=Unavailable(outage)) if outage else status
            )
        return result

    def outage(self, servable: Servable, seen: set[tuple[str, int | None]] | None = None) -> str | None:
        """Its own, or that of a servable which it calls."""
        seen = seen or set()
        if own := servable.outage():
            return own
        for member in servable.description.members:
            if member in seen:  # graphs may call each other
                continue
            seen.add(member)
            name, version = member
            loaded = self._catalog.find(name, version)
            if reason := self.outage(loaded.servable, seen) if loaded else "it is not being served":
                return f"it needs {name!r}, and {reason}"
        return None
