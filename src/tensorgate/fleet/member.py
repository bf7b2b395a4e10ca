"""A worker's engine, which speaks for all workers by way of their parent."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tensorgate.config.specs import Source
from tensorgate.engine import Engine
from tensorgate.errors import Error
from tensorgate.fleet.changes import Standing
from tensorgate.fleet.files import RelayedSource, RelayedStores
from tensorgate.fleet.readings import summed
from tensorgate.fleet.threads import on_own_thread
from tensorgate.isolation.link import Link
from tensorgate.metrics.stats import Stats

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)

RETRY_S = 1.0


class MemberEngine(Engine):
    def __init__(self, link: Link, sources: int, **options: Any) -> None:
        self._link = link
        self._enlisted = False
        relayed = (RelayedSource(link, index) for index in range(sources))
        super().__init__(*relayed, stores=RelayedStores(link), **options)

    @property
    def ready(self) -> bool:
        """A probe reaches any one worker, so none says yes before all have loaded."""
        return self._loaded and self._enlisted

    @ready.setter
    def ready(self, loaded: bool) -> None:
        self._loaded = loaded

    def start(self) -> None:
        self.adopt(self._link.call_blocking("changes.standing"))
        super().start()
        told = None
        while lacking := self._link.call_blocking("enlist", self._broken()):
            if lacking != told:
                log.error("not serving until it can load %r, as the other workers did", told := lacking)
            time.sleep(RETRY_S)
            self.adopt(self._link.call_blocking("changes.standing"))
            self.repository.sync()
        self._enlisted = True

    def adopt(self, standing: Standing) -> None:
        self.repository.unloaded = set(standing.unloaded)
        if standing.sources is not None:
            self.repository.sources = standing.sources

    def stats(self, name: str | None = None) -> list[Stats]:
        return [summed(readings) for readings in self._link.call_blocking("sums.gather", name)]

    def process_metrics(self) -> "Iterable[Metric]":
        return list(self._link.call_blocking("sums.processes"))

    def load(self, name: str) -> None:
        self._link.call_blocking("changes.load", name)

    def unload(self, name: str) -> None:
        self.catalog.entry(name)
        self._link.call_blocking("changes.unload", name)

    def reload(self) -> list[Error]:
        return list(self._link.call_blocking("changes.reload", None))

    def replace_sources(self, sources: Sequence[Source]) -> None:
        self._link.call_blocking("changes.reload", sources)

    def _broken(self) -> list[str]:
        entries = self.catalog.entries.items()
        return [name for name, entry in entries if (entry.failures or entry.problem) and not entry.serving]


class Member:
    """What the parent's `Changes` calls."""

    def __init__(self, engine: MemberEngine) -> None:
        self._engine = engine

    async def apply(self, standing: Standing, method: str, *arguments: Any) -> Any:
        self._engine.adopt(standing)
        return await on_own_thread(getattr(self._engine.repository, method), *arguments)

    async def serves(self, names: Collection[str]) -> list[str]:
        entries = self._engine.catalog.entries
        return [name for name in names if name in entries and entries[name].serving]

    async def evidence(self) -> list[Any]:
        return []

    async def decisions(self) -> Any:
        return None
