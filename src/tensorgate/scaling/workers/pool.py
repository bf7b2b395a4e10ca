"""The workers, as the parent's repository sees them: one set of replicas that all do the same."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import in_background
from tensorgate.engine.assembly import choose_backend
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.isolation.link import Link
from tensorgate.isolation.remote import ServableHost
from tensorgate.repository.loader import Loader
from tensorgate.repository.sources import underlying
from tensorgate.repository.versions import Copy, LoadReport, Replicas, Routing, TrialReport
from tensorgate.scaling.workers.monitoring import PATIENCE_S
from tensorgate.scaling.workers.worker import Worker

T = TypeVar("T")

TRIAL_ROUND_S = 0.2
"""How often the workers are asked for their counts during a trial or a watch."""


class WorkerPool(Replicas):
    """Carries out the repository's decisions in every worker, and brings a new worker up to date.

    A copy serves only once every member has loaded it. One that all workers share is loaded in the parent
    first, by `loader`, and they reach it through `host`. The methods of `Replicas` may be called from any
    thread but the event loop's, to which the others and all state belong.
    """

    def __init__(self, size: int, loader: Loader, on_report: Callable[[TrialReport], None]) -> None:
        self.host = ServableHost()
        self.disagreements: list[Error] = []
        """The first load that worked in only some of the workers."""
        self._size = size
        self._loader = loader
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._loaded: dict[Link, set[int]] = {}
        """The serials that each worker has, from its first `join`."""
        self._members: set[Link] = set()
        """The workers that have caught up."""
        self._can_load = asyncio.Event()
        self._stopped = False
        self._copies: dict[int, Copy] = {}
        self._shared: dict[int, int] = {}
        """By serial, the key in `host`."""
        self._routings: dict[str, Routing] | None = None

    def load(self, copy: Copy, check: bool) -> LoadReport:
        if _is_shared(copy):
            self._loader.load(copy, check=False)
            loaded = self._loader.copies[copy.serial]
            self._shared[copy.serial] = self.host.add(loaded.servable, loaded.stats)
        try:
            return self._run(self._load_everywhere(copy, check))
        except Exception:
            self._unload(copy, lambda: None)
            raise

    def publish(self, routings: Mapping[str, Routing | None]) -> None:
        self._loader.publish(routings)
        self._loop.call_soon_threadsafe(self._publish, routings)

    def flush(self) -> None:
        self._run(self._flush())

    def unload(self, copy: Copy, then: Callable[[], object]) -> Future[None]:
        return in_background(partial(self._unload, copy, then), "tensorgate-unload")

    def has_sequences(self, copy: Copy) -> bool:
        return self._loader.has_sequences(copy)

    def stats_for(self, name: str, version: int) -> Stats:
        return self._loader.stats_for(name, version)

    def observe(self) -> Mapping[str, int]:
        return self._run(self._observe())

    async def join(self, link: Link) -> list[Copy]:
        """Have a worker load all that the others have, and make it a member, or return the copies it lacks.

        Their files have changed or gone bad since, and it would fail calls that the others can answer.
        """
        loaded = self._loaded.setdefault(link, set())
        if self._routings is not None:
            link.post(Worker.publish, self._routings)
        while missing := [copy for copy in self._copies.values() if copy.serial not in loaded]:
            failed = []
            for copy in sorted(missing, key=lambda each: (bool(each.recipe.spec.uses), each.serial)):
                try:
                    if copy.serial in self._copies:
                        await self._load_in(link, copy._replace(lazy=True), check=False)
                except Error:
                    if link.broken:
                        raise
                    failed.append(copy)
                if copy.serial in self._copies and self._routings:
                    link.post(Worker.publish, {copy.name: self._routings.get(copy.name)})
                elif copy.serial in loaded:  # retired while it loaded
                    loaded.remove(copy.serial)
                    link.post(Worker.unload, copy)
            if lacking := [copy for copy in failed if copy.serial in self._copies]:
                return lacking
        self._members.add(link)
        if len(self._members) >= self._size:
            self._size = 1  # from now on, a load does not wait for a worker that is being replaced
            self._can_load.set()
        return []

    def is_lost(self, copy: Copy) -> bool:
        """Whether no worker has it any more, or it only stands by, and so must not keep a worker out."""
        routing = (self._routings or {}).get(copy.name)
        if routing and routing.standby == copy.serial and copy.serial not in routing.copies.values():
            return True
        return not any(copy.serial in loaded for loaded in self._loaded.values())

    def remove(self, link: Link) -> None:
        self._loaded.pop(link, None)
        self._members.discard(link)
        if not (self._members or self._stopped):
            self._can_load.clear()

    def stop(self) -> None:
        """No worker will join any more, so loads must not wait for one."""
        self._stopped = True
        self._can_load.set()

    async def follow_trials(self) -> None:
        while True:
            await asyncio.sleep(TRIAL_ROUND_S)
            if any(each.trial or each.standby is not None for each in (self._routings or {}).values()):
                await self._observe()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _load_everywhere(self, copy: Copy, check: bool) -> LoadReport:
        """Each worker checks the copy on its own samples, and any finding counts for all."""
        await self._can_load.wait()
        outcomes: dict[Link, LoadReport | BaseException] = {}
        while links := [link for link in self._members - outcomes.keys() if not link.broken]:  # more may join
            loads = (self._load_in(link, copy, check) for link in links)
            outcomes |= zip(links, await asyncio.gather(*loads, return_exceptions=True), strict=True)
        survived = [outcome for link, outcome in outcomes.items() if not link.broken]
        reports = [outcome for outcome in survived if isinstance(outcome, LoadReport)]
        errors = [outcome for outcome in survived if isinstance(outcome, BaseException)]
        if errors and reports and not isinstance(errors[0], Unavailable):
            why = f"loaded in another worker, but each needs a copy: {errors[0]}"
            why += "; make room for them, or lower --workers"
            self.disagreements = self.disagreements or [
                ConfigError(f"model {copy.name!r} version {copy.version} {why}")
            ]
            raise ConfigError(f"it {why}")
        if errors:
            raise errors[0]
        if not reports:  # a load that may be what ended the workers is not retried
            raise (ConfigError if outcomes else Unavailable)("every worker ended while it was loading")
        self._copies[copy.serial] = copy
        findings = [report.finding for report in reports if report.finding]
        return reports[0]._replace(
            finding=min(findings, key=lambda finding: finding.cause == "unchecked", default=None),
            splits=all(report.splits for report in reports),
        )

    async def _load_in(self, link: Link, copy: Copy, check: bool) -> LoadReport:
        loaded = self._loaded.get(link, set())
        report = await link.call(Worker.load, copy, check, self._shared.get(copy.serial))
        loaded.add(copy.serial)
        return report

    def _publish(self, routings: Mapping[str, Routing | None]) -> None:
        self._routings = known = self._routings or {}
        for name, routing in routings.items():
            if routing:
                known[name] = routing
            else:
                known.pop(name, None)
        for link in self._loaded:
            link.post(Worker.publish, routings)

    async def _flush(self) -> None:
        await asyncio.gather(*(link.call(Worker.flush) for link in self._members), return_exceptions=True)

    def _unload(self, copy: Copy, then: Callable[[], object]) -> None:
        self._run(self._unload_everywhere(copy))
        if (key := self._shared.pop(copy.serial, None)) is not None:
            self.host.remove(key)
            self._loader.unload(copy).result()
        then()

    async def _unload_everywhere(self, copy: Copy) -> None:
        self._copies.pop(copy.serial, None)
        links = [link for link, loaded in self._loaded.items() if copy.serial in loaded]
        for link in links:
            self._loaded[link].remove(copy.serial)
        await asyncio.gather(*(link.call(Worker.unload, copy) for link in links), return_exceptions=True)

    async def _observe(self) -> Mapping[str, int]:
        samples: Counter[str] = Counter()
        trials: dict[tuple[int, int], TrialReport] = {}

        async def ask(link: Link) -> None:
            with suppress(Error, TimeoutError):
                reports, counts = await asyncio.wait_for(link.call(Worker.observe), PATIENCE_S)
                samples.update(counts)
                for new in reports:
                    if old := trials.get(new.serials):
                        new = new._replace(tally=new.tally.plus(old.tally), stuck=new.stuck or old.stuck)
                    trials[new.serials] = new

        await asyncio.gather(*map(ask, self._members))
        for report in trials.values():
            self._on_report(report)
        return samples


def _is_shared(copy: Copy) -> bool:
    """A sequence must find its state from any worker, and a language model is too large to have twice."""
    spec, path = underlying(copy.recipe.spec, copy.path)
    if isinstance(spec, ModelSpec) and spec.sequence_limits is not None:
        return True
    chosen = choose_backend(spec, path)
    return chosen is not None and chosen.backend.own_process
