"""Brings the versions of one servable in line with its spec and its files."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping, Set
from contextlib import ExitStack
from pathlib import Path

from tensorgate.config.specs import Invalid, Spec
from tensorgate.core import footprint
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.errors import ConfigError, Error, Internal, Unavailable
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.gate import HeldBack
from tensorgate.repository.layout import find_versions
from tensorgate.repository.policy import to_retire, wanted_versions
from tensorgate.repository.stores import Stores
from tensorgate.repository.versions import Entry, Failure, Loaded, Recipe

log = logging.getLogger(__name__)

Build = Callable[[Spec, Path | None, Stats], Servable]

MAX_BACKOFF_S = 60


class Reconciler:
    """A new copy always loads beside the old one, and takes over only once it works."""

    def __init__(self, catalog: Catalog, stores: Stores, build: Build) -> None:
        self._catalog = catalog
        self._stores = stores
        self._build = build
        self._serials = itertools.count()

    def reconcile(self, entry: Entry, spec: Spec, retry: bool) -> None:
        """With `retry`, versions that failed are tried again even if nothing about them has changed."""
        entry.gate = self._catalog.gate_for(entry)
        self._reconcile(entry, spec, retry)
        while entry.gate.stale:  # decided while a version was loading
            self._reconcile(entry, spec, False)
        self._follow_dependencies(entry)

    def retire(self, entry: Entry) -> None:
        entry.failures, entry.problem, entry.loading = {}, None, frozenset()
        self._catalog.publish(entry, {})

    def _reconcile(self, entry: Entry, spec: Spec, retry: bool) -> None:
        try:
            if isinstance(spec, Invalid):
                raise ConfigError(spec.reason)
            offered = self._offered(spec)
        except Error as error:
            if str(error) != str(entry.problem):
                log.error("model %r: %s", spec.name, error)
            entry.problem = error.with_traceback(None)
            # A trial can still end, since both of its versions are loaded.
            entry.gate.begin(entry.spec, frozenset(), False)
            entry.loading = frozenset()
            self._publish_without(entry, frozenset())
            return
        entry.spec, entry.problem = spec, None

        policy = entry.gate.begin(spec, offered.keys(), retry)
        early: set[int] = set()
        broken: set[int] = set()
        seen: set[int] = set()
        while pending := wanted_versions(policy, offered.keys(), broken) - seen:
            entry.loading = frozenset(early | (pending - entry.serving.keys() - entry.failures.keys()))
            entry.scanned = True
            seen.add(version := max(pending))
            if not self._update(entry, version, offered[version], retry):
                early.add(version)
            if version not in entry.serving or entry.gate.bars(version):
                broken.add(version)
        entry.loading = frozenset(early)
        entry.failures = {version: failure for version, failure in entry.failures.items() if version in seen}
        self._publish_without(entry, to_retire(policy, offered.keys(), broken, entry.serving.keys()))

    def _publish_without(self, entry: Entry, leaving: Set[int]) -> None:
        kept = entry.gate.keep(entry.serving.keys(), leaving)
        self._catalog.publish(entry, {n: loaded for n, loaded in entry.serving.items() if n in kept})

    def _offered(self, spec: Spec) -> Mapping[int, str | None]:
        if spec.location is None:
            return {1: None}
        return find_versions(self._stores[spec.location], spec.location)

    def _update(self, entry: Entry, version: int, location: str | None, retry: bool) -> bool:
        """Load one version, unless it already serves, or has already failed, just as it is now.

        False if the gate says that it is too early.
        """
        current, failure = entry.serving.get(version), entry.failures.get(version)
        recipe = Recipe(entry.spec.essence(), location, None, self._dependencies(entry.spec))
        try:
            recipe = recipe._replace(files=self._stamp(entry.spec, location))
            entry.gate.screen(version, recipe)
            if not current or current.recipe != recipe:
                tried = failure and failure.recipe == recipe and not isinstance(failure.error, HeldBack)
                if failure and tried and not retry and time.monotonic() < failure.retry_at:
                    return True
                known = any(each and each.recipe.files == recipe.files for each in (current, failure))
                if entry.gate.waits(version, recipe, known):
                    return False
                self._load(entry, version, recipe)
        except HeldBack as held:  # the gate logs it, and remembers it for as long as it holds
            entry.failures = {**entry.failures, version: Failure(recipe, HeldBack(*held.args), 1, math.inf)}
        except Exception as raised:
            entry.failures = {**entry.failures, version: _failure(raised, recipe, version, failure)}
        else:
            if failure:
                entry.failures = {n: other for n, other in entry.failures.items() if n != version}
        return True

    def _load(self, entry: Entry, version: int, recipe: Recipe) -> None:
        spec, location = recipe.spec, recipe.location
        stats = entry.stats_for(version)
        stats.location = location
        started = time.monotonic()
        with ExitStack() as resources:
            try:
                path = resources.enter_context(self._stores[location].fetch(location)) if location else None
                servable = self._build(spec, path, stats)
                resources.callback(servable.close)
                if self._stamp(spec, location) != recipe.files:
                    raise Unavailable("its files changed while they were being read")
            except Exception:
                stats.failed_loads += 1
                raise
            loaded = Loaded(servable, stats, recipe, next(self._serials), resources)
            try:
                entry.gate.admit(version, loaded)
            except Error:
                with footprint.returned():
                    resources.close()
                raise
            loaded.resources = resources.pop_all()
        stats.loads += 1
        stats.load_s = time.monotonic() - started
        self._catalog.publish(entry, {**entry.serving, version: loaded})
        self._catalog.announce()
        if servable.dormant:
            log.debug("model %r version %d will load on first use", spec.name, version)
            return
        notes = "".join(f"; {topic} is {note}" for topic, note in servable.notes().items())
        log.info("model %r version %d loaded in %.2f s%s", spec.name, version, stats.load_s, notes)

    def _follow_dependencies(self, entry: Entry) -> None:
        """An old definition that outlives a bad edit must still fit the servables it uses, or go."""
        for version, loaded in entry.serving.items():
            recipe = loaded.recipe._replace(uses=self._dependencies(loaded.recipe.spec))
            if recipe.uses == loaded.recipe.uses:
                continue
            try:
                self._load(entry, version, recipe)
            except Exception:
                self._catalog.publish(entry, {n: kept for n, kept in entry.serving.items() if n != version})

    def _dependencies(self, spec: Spec) -> tuple[int, ...]:
        used = (self._catalog.entries.get(name) for name in spec.uses)
        copies = (loaded for entry in used if entry for loaded in (entry.latest, *entry.serving.values()))
        return tuple(loaded.serial for loaded in copies if loaded)

    def _stamp(self, spec: Spec, location: str | None) -> Hashable:
        return tuple(self._stores[place].stamp(place) for place in (location, *spec.watches) if place)


def _failure(raised: Exception, recipe: Recipe, version: int, previous: Failure | None) -> Failure:
    # A fresh error, since the raised one's traceback holds on to whatever was half loaded.
    error = type(raised)(*raised.args) if isinstance(raised, Error) else Internal(repr(raised))
    attempts = previous.attempts + 1 if previous and previous.recipe == recipe else 1
    if not previous or str(previous.error) != str(error):
        unexpected = None if isinstance(raised, Error) else raised
        log.error(
            "model %r version %d failed to load: %s", recipe.spec.name, version, error, exc_info=unexpected
        )
    passing = isinstance(raised, Unavailable | OSError | MemoryError)
    delay = min(2 ** min(attempts - 1, 16), MAX_BACKOFF_S) if passing else math.inf
    if retries := recipe.spec.retries:
        delay = retries.interval_s if attempts <= retries.count else math.inf
    return Failure(recipe, error, attempts, time.monotonic() + delay)
