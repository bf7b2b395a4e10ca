"""A worker's engine, which speaks for all workers by way of their parent."""

import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorgate.config.specs import Source, Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.engine import ServerCore
from tensorgate.engine.loading import underlying
from tensorgate.errors import DeadlineExceeded, Error, Unavailable
from tensorgate.isolation.link import Link
from tensorgate.isolation.remote import connect
from tensorgate.repository.gate import HeldBack
from tensorgate.scaling.workers.changes import Standing, Version
from tensorgate.scaling.workers.commons import Commons, is_common
from tensorgate.scaling.workers.files import RelayedSource, RelayedStores
from tensorgate.scaling.workers.holdings import Holder
from tensorgate.scaling.workers.readings import summed
from tensorgate.scaling.workers.threads import on_own_thread

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)

RETRY_S = 1.0
MEASURING_S = 20.0


class MemberEngine(ServerCore):
    def __init__(self, link: Link, sources: int, **options: Any) -> None:
        self._link = link
        self._enlisted = False
        relayed = (RelayedSource(link, index) for index in range(sources))
        super().__init__(*relayed, stores=RelayedStores(link), elsewhere=self._stand_in, **options)
        if self.residency:
            self.residency.underlying = _outside_the_budget_if_common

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
        while lacking := self._link.call_blocking("enlist"):
            if lacking != told:
                log.error("not serving until it can load %r, as the other workers did", told := lacking)
            time.sleep(RETRY_S)
        self._enlisted = True

    def adopt(self, standing: Standing) -> None:
        self.repository.unloaded = set(standing.unloaded)
        if standing.sources is not None:
            self.repository.sources = standing.sources

    def stats(self, name: str | None = None) -> list[Stats]:
        return [summed(readings) for readings in self._measure("sums.gather", name)]

    def process_metrics(self) -> "Iterable[Metric]":
        return list(self._measure("census.metrics"))

    def load(self, name: str) -> None:
        self._link.call_blocking("changes.load", name)

    def unload(self, name: str) -> None:
        self.catalog.entry(name)
        self._link.call_blocking("changes.unload", name)

    def reload(self) -> list[Error]:
        return list(self._link.call_blocking("changes.reload", None))

    def replace_sources(self, sources: Sequence[Source]) -> None:
        self._link.call_blocking("changes.reload", sources)

    def _measure(self, method: str, *arguments: Any) -> Any:
        """With a limit, since scrapes keep coming and would take every thread that requests also need."""
        try:
            return self._link.call_blocking(method, *arguments, deadline=time.monotonic() + MEASURING_S)
        except DeadlineExceeded:
            raise Unavailable(f"the workers' parent gave no metrics in {MEASURING_S:g} s") from None

    def _stand_in(self, spec: Spec, path: Path | None, stats: Stats) -> Servable | None:
        if path is None or not is_common(spec):
            return None
        if self.residency:
            log.warning("model %r serves all workers from one copy, outside the memory budget", spec.name)
        number, key = self._link.call_blocking(
            Commons.hold, spec, path, stats.version, stats.kind, stats.location
        )
        return connect(self._link, key, stats, lambda: self._link.call_blocking(Holder.release, number))


def _outside_the_budget_if_common(spec: Spec, path: Path | None) -> tuple[Spec, Path | None]:
    """A stand-in has no weights here, and evicting it would free nothing."""
    real, weights = underlying(spec, path)
    return real, None if is_common(real) else weights


class Member:
    """What the parent's `Changes` calls."""

    def __init__(self, engine: MemberEngine) -> None:
        self._engine = engine

    async def apply(self, standing: Standing, method: str, *arguments: Any) -> Any:
        self._engine.adopt(standing)
        return await on_own_thread(getattr(self._engine.repository, method), *arguments)

    async def serving(self) -> dict[Version, bool]:
        """Each with whether it is in memory, which alone proves that its files load."""
        return {
            (name, version): not loaded.servable.dormant
            for name, entry in self._engine.catalog.entries.items()
            for version, loaded in entry.serving.items()
        }

    async def failed(self) -> dict[Version, str]:
        return {
            (name, version): str(failure.error)
            for name, entry in self._engine.catalog.entries.items()
            for version, failure in entry.failures.copy().items()
            if version not in entry.serving and not isinstance(failure.error, HeldBack)
        }
