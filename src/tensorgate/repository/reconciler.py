"""The life of one name's versions: look at the files, load what the plan wants, and publish the result."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.config.rollouts import Command, Label, Promote, Rollback, Steer
from tensorgate.config.specs import Invalid, Spec
from tensorgate.core.scheduling.threads import promise
from tensorgate.errors import ConfigError, Error, FailedPrecondition, Internal, Unavailable
from tensorgate.repository.plan import Plan, plan
from tensorgate.repository.rollouts.rollout import Rollout
from tensorgate.repository.stores import Stores, find_versions
from tensorgate.repository.versions import (
    Copy,
    LoadFailure,
    LoadReport,
    Recipe,
    Replicas,
    Routing,
    TrialReport,
)

log = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
_serials = itertools.count()


class _Failed(NamedTuple):
    failure: LoadFailure
    recipe: Recipe
    attempts: int


class Reconciler:
    """Keeps the versions of one name in line with its spec, its files and its rollout.

    A new copy always loads beside the old one. Every change of state happens in a `_changing` block, which
    ends by publishing a new plan and never blocks, so a command or a verdict takes effect at once, even while
    a version of this name is loading. Any thread may call any method.
    """

    def __init__(
        self, spec: Spec, replicas: Replicas, stores: Stores, routing_of: Callable[[str], Routing | None]
    ) -> None:
        self.name = spec.name
        self.offer: Spec | None = spec
        """What the repository wants served, or None for nothing. The next `reconcile` acts on it."""
        self.routing = self._flushed = Routing(spec)
        self.busy_since: float | None = None
        """When the pass in progress began."""
        self.work: set[Future[None]] = set()
        """Its loads in progress, and its copies that have yet to close."""
        self._replicas = replicas
        self._stores = stores
        self._routing_of = routing_of
        self._rollout = Rollout(spec.name, partial(replicas.stats_for, spec.name))
        self._passing = threading.Lock()
        self._asked_again: set[bool] = set()
        """The `retry` of each call that found a pass in progress."""
        self._tried = self._scanned = False
        self._last_seen: object = None

        self._lock = threading.Lock()  # guards the rollout, and all below
        self._spec = spec
        self._problem: Error | None = None
        self._offered: Mapping[int, str | Error | None] = {}
        self._serving: dict[int, Copy] = {}
        self._failed: dict[int, _Failed] = {}
        self._settling: dict[int, tuple[Mapping[str, Hashable], float]] = {}
        """Each version's files, and since when they have been as they are."""
        self._downloads: dict[int, ExitStack] = {}
        self._leaving: list[Copy] = []
        self._plan = Plan([], frozenset(), frozenset(), None, None)

    def reconcile(self, retry: bool = False, wait_s: float | None = 0) -> None:
        """Make one pass. With `retry`, files need not settle, and what has failed is tried again.

        A pass in progress that outlasts `wait_s` is asked to go round again instead. None waits for it.
        """
        if (offer := self.offer) is None:
            with self._changing():
                self._problem = None
        elif not retry and self._is_settled() and self._last_seen == self._look(offer):
            return
        self._complete()
        if self.offer is None:
            return
        if not self._passing.acquire(timeout=-1 if wait_s is None else max(0, wait_s)):
            self._asked_again.add(retry)
            if not self._passing.acquire(blocking=False):  # else that pass ended before it was asked
                return
        while True:
            self.busy_since = monotonic()
            try:
                while self._asked_again:
                    retry |= self._asked_again.pop()
                if spec := self.offer:
                    self._pass(spec, retry)
            finally:
                self.busy_since = None
                self._passing.release()
            if not (self._asked_again and self._passing.acquire(blocking=False)):
                return
            retry = False

    def command(self, command: Command) -> None:
        """Carry out an operator's command. If it needs a version that then fails to load, nothing changes."""
        rollout, missing = self._rollout, None
        with self._changing():
            match command:
                case Steer():
                    rollout.steer(command)
                case Label():
                    rollout.label(command, self._serving.keys())
                case Promote():
                    missing = rollout.promote(command.version, self.routing, self._settling.keys())
                case Rollback():
                    missing = rollout.roll_back(command.to, self.routing, self._offered.keys())
        if missing is not None:
            try:
                with self._loading(missing, self._recipe(missing, self._spec), check=False) as (copy, _):
                    self._serve(copy)
                    rollout.switch(command, missing, self.routing, self._offered.keys())
            except Exception as error:
                log.warning("model %r stays on version %s", self.name, self.routing.default)
                raise FailedPrecondition(
                    f"model {self.name!r} cannot switch to version {missing}: {error}"
                ) from None
        self._complete()

    def count(self, report: TrialReport) -> bool:
        """Add to the trial's tally. True if that has ended the trial, so that a pass should follow."""
        with self._lock:
            if ended := self._rollout.count(report, self._serving):
                self._publish()
        return ended

    def withdraw(self, copy: Copy) -> None:
        """Stop serving a copy that can no longer answer. The next pass loads what can."""
        with self._changing():
            if (current := self._serving.get(copy.version)) and current.serial == copy.serial:
                self._leaving.append(self._serving.pop(copy.version))

    def status(self, samples: int) -> dict[str, Any]:
        with self._lock:
            return self._rollout.status(self.routing, sorted(self._settling), samples)

    def _pass(self, spec: Spec, retry: bool) -> None:
        seen, self._last_seen = self._look(spec), None
        if self._scan(spec):
            examined: set[int] = set()
            while left := [version for version in self._plan.examine if version not in examined]:
                examined.add(left[0])
                self._examine(left[0], spec, retry)
            self._tried |= bool(examined)
        self._follow_dependencies()
        self._complete()
        self._last_seen = seen

    def _is_settled(self) -> bool:
        """Whether only a change to the spec or the files can give a pass something to do."""
        now = self.routing
        retries = now.failures and any(failure.retry_at < math.inf for failure in now.failures.values())
        return bool(now.copies) and now is self._flushed and not (retries or now.problem or now.loading)

    def _look(self, spec: Spec) -> object:
        """A value that stays equal for as long as the spec and its files do, if that is cheap to know."""
        if not spec.location or "://" in spec.location or spec.watches:
            return object()
        return spec, self._stores.disk.changes.mark(spec.location)

    def _scan(self, spec: Spec) -> bool:
        """Find the versions on offer. If that fails, the last spec and versions stand, and go on serving."""
        try:
            if isinstance(spec, Invalid):
                raise ConfigError(spec.reason)
            offered = (
                find_versions(self._stores[spec.location], spec.location) if spec.location else {1: None}
            )
        except Exception as error:
            with self._changing():
                self._scanned, self._settling = True, {}
                if self.offer and str(problem := _plain(error)) != str(self._problem):
                    self._problem = problem
                    log.error("model %r: %s", self.name, problem, exc_info=not isinstance(error, Error))
            return False
        with self._changing():
            if not self.offer:  # withdrawn during a slow listing
                return False
            self._spec, self._offered, self._problem, self._scanned = spec, offered, None, True
            self._rollout.configure(spec.rollout, offered.keys(), self.routing)
        return True

    def _examine(self, version: int, spec: Spec, retry: bool) -> None:
        """Load and check one version, if it is due."""
        recipe = Recipe(spec.for_loading(), None, {}, ())
        try:
            recipe = self._recipe(version, spec)
            with self._changing():
                if not self._is_due(version, recipe, retry):
                    return
            with self._loading(version, recipe, check=True) as (copy, report):
                self._failed.pop(version, None)
                # A command may have loaded the same files meanwhile.
                if not self._serves(version, recipe) and self._rollout.admit(copy, report, self.routing):
                    self._serve(copy)
        except Exception as error:
            with self._changing():
                self._failed[version] = _failed(error, recipe, version, self._failed.get(version))

    def _is_due(self, version: int, recipe: Recipe, retry: bool) -> bool:
        """Not if these very files are held, serve, or have failed, nor while they are still changing."""
        failed, settling = self._failed.get(version), self._settling.pop(version, None)
        records = self._serving.get(version), failed, self._rollout.decided.holds.get(version)
        seen_before = any(each and each.recipe and each.recipe.files == recipe.files for each in records)
        if self._rollout.holds(version, recipe, retry) or self._serves(version, recipe):
            self._failed.pop(version, None)
            return False
        if failed and failed.recipe == recipe:
            return retry or monotonic() >= failed.failure.retry_at
        settings = self._spec.rollout
        if retry or seen_before or not (settings and self._serving) or settings.settle_seconds == 0:
            return True
        if not settling or settling[0] != recipe.files:
            settling = recipe.files, monotonic()
        elif monotonic() - settling[1] >= (settings.settle_seconds or 0):
            return True
        self._settling[version] = settling
        return False

    @contextmanager
    def _loading(self, version: int, recipe: Recipe, check: bool) -> Iterator[tuple[Copy, LoadReport]]:
        """Load a copy, and run the block as a change. The copy is unloaded unless the block serves it."""
        began, location = monotonic(), recipe.location
        stats = self._replicas.stats_for(self.name, version)
        stats.location = location
        with ExitStack() as finally_, ExitStack() as download:
            finally_.callback(self._track(promise()).set_result, None)
            try:
                path = download.enter_context(self._stores[location].fetch(location)) if location else None
                if location and "://" in location and self._stamp(location) != recipe.files[location]:
                    raise Unavailable("its files changed while they were being read")
                copy = Copy(next(_serials), version, recipe, path, lazy=not self._tried)
                report = self._replicas.load(copy, check)
            except Exception:
                stats.failed_loads += 1
                raise
            finally_.callback(self._complete)
            with self._changing():
                self._downloads[copy.serial] = download.pop_all()
                self._leaving.append(copy)
                yield copy, report
        if self._serving.get(version) is not copy:
            return
        if report.notes is None:
            log.debug("model %r version %d will load on first use", self.name, version)
        else:
            notes = "".join(f"; {topic} is {note}" for topic, note in report.notes.items())
            log.info("model %r version %d loaded in %.2f s%s", self.name, version, monotonic() - began, notes)

    def _serve(self, copy: Copy) -> None:
        self._leaving.remove(copy)
        if old := self._serving.get(copy.version):
            self._leaving.append(old)
        self._serving[copy.version] = copy
        self._settling.pop(copy.version, None)

    def _serves(self, version: int, recipe: Recipe) -> bool:
        return version in self._serving and self._serving[version].recipe == recipe

    def _follow_dependencies(self) -> None:
        """An old definition that outlives a bad edit must still fit the servables that it uses, or go."""
        for old in list(self._serving.values()):
            if (uses := self._dependencies(old.recipe.spec)) != old.recipe.uses:
                try:
                    with self._loading(old.version, old.recipe._replace(uses=uses), check=False) as (copy, _):
                        self._serve(copy)
                except Exception:
                    self.withdraw(old)

    def _recipe(self, version: int, spec: Spec) -> Recipe:
        location = self._offered.get(version, Unavailable("its folder has gone"))
        if isinstance(location, Error):
            raise _plain(location)
        files = {place: self._stamp(place) for place in (location, *spec.watches) if place}
        return Recipe(spec.for_loading(), location, files, self._dependencies(spec))

    def _stamp(self, place: str) -> Hashable:
        return self._stores[place].stamp(place)

    def _dependencies(self, spec: Spec) -> tuple[int, ...]:
        used = [each for each in map(self._routing_of, spec.uses) if each and each.default is not None]
        return tuple(each.copies[version or 0] for each in used for version in (each.default, *each.copies))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._publish()

    def _publish(self) -> None:
        """With the lock held: make a new plan, and route calls by it."""
        spec, rollout = self._spec, self._rollout
        offered = self._offered.keys() if self.offer else frozenset[int]()
        recipes = {version: copy.recipe for version, copy in self._serving.items()}
        self._plan = now = plan(
            spec.policy, offered, recipes, {*self._failed, *self._settling}, rollout.decided
        )

        for version in sorted(self._serving.keys() - now.keep):
            self._leaving.append(self._serving.pop(version))
            log.info("model %r version %d is retired", self.name, version)
        self._failed = {version: each for version, each in self._failed.items() if version in now.examine}
        self._settling = {version: each for version, each in self._settling.items() if version in now.examine}

        copies = {version: copy.serial for version, copy in sorted(self._serving.items())}
        routing = Routing(
            spec,
            copies,
            now.default,
            rollout.follow(now, copies),
            labels=spec.labels | rollout.decided.labels,
            loading=frozenset() if self._problem else now.load.union(self._settling),
            failures=rollout.held(now.examine) | {n: each.failure for n, each in self._failed.items()},
            problem=self._problem,
            scanned=self._scanned or not self.offer,
        )
        if routing != self.routing:
            self._replicas.publish({self.name: routing})
            self.routing = routing

    def _complete(self) -> None:
        """The part of a change that blocks: see it in force, store the decisions, and unload what left."""
        with self._lock:
            routing, leaving, self._leaving = self.routing, self._leaving, []
        if self._flushed is not routing:
            self._replicas.flush()
            self._flushed = routing
        self._rollout.store()
        for copy in leaving:
            self._track(self._replicas.unload(copy, self._downloads.pop(copy.serial).close))

    def _track(self, work: Future[None]) -> Future[None]:
        self.work.add(work)
        work.add_done_callback(self.work.discard)
        return work


def _plain(error: Exception) -> Error:
    """A fresh error, since a raised one's traceback holds on to whatever was half loaded."""
    return type(error)(*error.args) if isinstance(error, Error) else Internal(repr(error))


def _failed(raised: Exception, recipe: Recipe, version: int, previous: _Failed | None) -> _Failed:
    error, name = _plain(raised), recipe.spec.name
    attempts = previous.attempts + 1 if previous and previous.recipe == recipe else 1
    if not previous or str(previous.failure.error) != str(error):
        unexpected = not isinstance(raised, Error)
        log.error("model %r version %d failed to load: %s", name, version, error, exc_info=unexpected)
    passing = isinstance(raised, Unavailable | OSError | MemoryError)
    delay = min(2 ** min(attempts - 1, 16), MAX_BACKOFF_S) if passing else math.inf
    if retries := recipe.spec.retries:
        delay = retries.interval_s if attempts <= retries.count else math.inf
    return _Failed(LoadFailure(error, monotonic() + delay), recipe, attempts)
