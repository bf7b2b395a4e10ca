"""The life of one name's versions: look at the files, load what the plan wants, and publish the result."""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.config.rollouts import Command, Label, Promote, Rollback, Steer
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.core import footprint
from tensorgate.core.scheduling.threads import promise
from tensorgate.errors import ConfigError, Error, FailedPrecondition, Internal, Unavailable
from tensorgate.repository.plan import Plan, plan
from tensorgate.repository.rollouts.rollout import Rollout
from tensorgate.repository.rollouts.state_file import StateFile
from tensorgate.repository.stores import Stores, find_versions
from tensorgate.repository.unfinished import check_finished
from tensorgate.repository.versions import (
    Copy,
    Identity,
    LoadFailure,
    LoadReport,
    Recipe,
    Replicas,
    Routing,
    TrialReport,
    Unfinished,
)

log = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
DRAIN_S = 3600.0
"""How long a copy that has been replaced is kept for its open sequences, at most."""
MAX_DRAINING = 4
"""For one name. One more ends the sequences of the oldest."""
START_GRACE_S = 1.0
"""A start that was on its way to a copy as it was replaced has this long to arrive."""
SPARE_MEMORY = 0.2
"""No copy stands by while less than this share of the memory is free."""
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
        """The copies that do not serve. Each is unloaded, unless it stands by or is draining."""
        self._draining: dict[int, tuple[Copy, float]] = {}
        """By serial, the stateful copies that have been replaced, and when. The oldest comes first."""
        self._state: StateFile | None = None
        self._state_for: str | None = None
        """The location that led to that file, before any links were resolved."""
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
                    waiting = {*self._settling, *(self._unfinished() & {command.version})}
                    missing = rollout.promote(command.version, self.routing, waiting)
                case Rollback():
                    missing = rollout.roll_back(command.to, self.routing, self._offered.keys())
        if missing is not None:
            try:
                self._switch(command, missing)
            except Exception as error:
                log.warning("model %r stays on version %s", self.name, self.routing.default)
                raise FailedPrecondition(
                    f"model {self.name!r} cannot switch to version {missing}: {error}"
                ) from None
        self._complete()

    def count(self, report: TrialReport) -> bool:
        """Add to the tally of a trial or watch. True if that has ended it, so that a pass should follow."""
        with self._lock:
            watch = self._rollout.watch
            if ended := self._rollout.count(report, self._serving):
                if watch and watch.old in self._leaving:
                    self._serve(watch.old)
                self._publish()
        return ended

    def withdraw(self, copy: Copy) -> None:
        """Stop serving a copy that can no longer answer. The next pass loads what can."""
        with self._changing():
            if copy.serial == self.routing.standby:
                self._rollout.watch = None
            if (current := self._serving.get(copy.version)) and current.serial == copy.serial:
                self._leaving.append(self._serving.pop(copy.version))

    def status(self, samples: int) -> dict[str, Any]:
        """Every decision that it shows has been stored, unless it gives the reason why not."""
        with self._lock:
            state = self._state
            status = self._rollout.status(self.routing, sorted(self._settling), samples) | {
                "rollback_to": self._rollout.rollback_target(self.routing, self._offered.keys()),
                "draining": [copy.version for copy, _ in self._draining.values()],
            }
        if state and not (state.durable or state.problem):  # the thread that decided has yet to store it
            state.exchange()
        problem = state.problem if state and not state.durable else None
        return status | {"durable": not problem, "storage_error": problem}

    @property
    def needs_tending(self) -> bool:
        return bool(self._draining or self._rollout.watch or (self._state and not self._state.durable))

    def tend(self) -> None:
        """Do what only time brings about: let old copies go, and try again to store decisions."""
        with self._lock:
            old = [(copy, monotonic() - since) for copy, since in self._draining.values()]
        old = [(copy, age) for copy, age in old if age > START_GRACE_S]
        busy = [copy for copy, _ in old if self._replicas.has_sequences(copy)]
        spared = [copy for copy, age in old if copy in busy and age < DRAIN_S][-MAX_DRAINING:]
        with self._changing():
            for copy, _ in old:
                if copy not in spared:
                    self._draining.pop(copy.serial, None)
                    if copy in busy:
                        log.warning("model %r version %d ends with sequences open", self.name, copy.version)
            if (watch := self._rollout.watch) and monotonic() > watch.until:
                self._rollout.watch = None
        self._complete()

    def _switch(self, command: Command, version: int) -> None:
        """Bring in the version that a command needs. One that stands by needs no load."""
        recipe = self._recipe(version, self._spec)
        with self._changing():
            watch = self._rollout.watch
            if watch and watch.old.recipe == recipe and watch.old in self._leaving:
                self._serve(watch.old)
                self._rollout.switch(command, version, self.routing, self._offered.keys())
                return
        self._check_finished(recipe, forced=isinstance(command, Promote))
        with self._loading(version, recipe, check=False) as (copy, _):
            self._serve(copy)
            self._failed.pop(version, None)
            self._rollout.switch(command, version, self.routing, self._offered.keys())

    def _pass(self, spec: Spec, retry: bool) -> None:
        seen, self._last_seen = self._look(spec), None
        if self._scan(spec):
            self._examine_all(spec, retry)
            with self._changing():
                if waived := not self._serving and self._rollout.waive(self._plan.examine):
                    self._note_decisions(news=False)  # other servers may have a version to serve
            if waived:
                self._examine_all(spec, retry)
            self._tried |= bool(self._plan.examine)
        self._follow_dependencies()
        self._complete()
        self._last_seen = seen

    def _examine_all(self, spec: Spec, retry: bool) -> None:
        examined: set[int] = set()
        while left := [version for version in self._plan.examine if version not in examined]:
            examined.add(left[0])
            self._examine(left[0], spec, retry)

    def _is_settled(self) -> bool:
        """Whether only a change to the spec or the files can give a pass something to do."""
        now = self.routing
        retries = now.failures and any(failure.retry_at < math.inf for failure in now.failures.values())
        return bool(now.copies) and now is self._flushed and not (retries or now.problem or now.loading)

    def _look(self, spec: Spec) -> object:
        """A value that stays equal while the spec, files and state file do, if that is cheap to know."""
        if not spec.location or "://" in spec.location or spec.watches or spec.uses:
            return object()
        return spec, self._stores.disk.changes.mark(spec.location), self._state and self._state.mark()

    def _scan(self, spec: Spec) -> bool:
        """Find the versions on offer. If that fails, the last spec and versions stand, and go on serving."""
        try:
            if isinstance(spec, Invalid):
                raise ConfigError(spec.reason)
            offered = (
                find_versions(
                    self._stores[spec.location], spec.location, leading_zeros=not spec.triton.strict
                )
                if spec.location
                else {1: None}
            )
        except Exception as error:
            with self._changing():
                self._scanned, self._settling = True, {}
                if self.offer and str(problem := _plain(error)) != str(self._problem):
                    self._problem = problem
                    log.error("model %r: %s", self.name, problem, exc_info=not isinstance(error, Error))
            return False
        state = self._state_file(spec)
        with self._changing():
            if not self.offer:  # withdrawn during a slow listing
                return False
            if self._state not in (None, state) and spec.location != self._state_for:
                self._rollout.forget()
            self._state, self._state_for = state, spec.location
            self._spec, self._offered, self._problem, self._scanned = spec, offered, None, True
            self._rollout.configure(spec.rollout, offered.keys(), self.routing)
            self._adopt_news()
        return True

    def _state_file(self, spec: Spec) -> StateFile:
        """That of the spec's source, which has been read. Decisions follow a link that is swapped."""
        source = (spec.location or f"name:{spec.name}").rstrip("/")
        if spec.location and "://" not in source:
            source = os.path.realpath(source)
        if isinstance(spec, ModelSpec) and spec.file:
            source += f"#{spec.file}"
        if self._state and self._state.source == source:
            return self._state
        state = StateFile(self._stores.state, source, self.name)
        state.exchange()
        return state

    def _adopt_news(self) -> None:
        """With the lock held."""
        self._note_decisions()
        if self._state and (news := self._state.take_news()):
            self._rollout.adopt(news)
            self._note_decisions(news=False)

    def _note_decisions(self, news: bool = True) -> None:
        if self._state:
            self._state.note(self._rollout.record(), news)

    def _examine(self, version: int, spec: Spec, retry: bool) -> None:
        """Load and check one version, if it is due."""
        recipe = Recipe(spec.for_loading(), None, {}, ())
        try:
            recipe = self._recipe(version, spec)
            self._identify(version, recipe)
            with self._changing():
                if not self._is_due(version, recipe, retry):
                    return
            self._check_finished(recipe)
            with self._loading(version, recipe, check=True) as (copy, report):
                self._failed.pop(version, None)
                if self._serves(version, recipe):  # a command has loaded the same files meanwhile
                    return
                if self._rollout.admit(copy, report, self.routing, self._serving):
                    self._serve(copy)
            self._identify(version, recipe)
        except Exception as error:
            with self._changing():
                self._rollout.end_excuse(version)
                self._failed[version] = _failed(error, recipe, version, self._failed.get(version))

    def _identify(self, version: int, recipe: Recipe) -> None:
        """If the version is held, find out whether these are the files that the hold is about."""
        if not self._rollout.needs_identity(version, recipe):
            return
        self._check_finished(recipe, forced=True)  # or a long copy would be read at every poll
        parts = [self._stores[place].identify(place) for place in recipe.files]
        identity = Identity("+".join(part.content for part in parts), parts[0].folder if parts else "")
        self._check_unchanged(recipe)
        with self._changing():
            self._rollout.identify(version, recipe, identity)

    def _check_finished(self, recipe: Recipe, forced: bool = False) -> None:
        """An object appears in a bucket whole or not at all."""
        for place in recipe.files:
            if "://" not in place:
                can_wait = self._tried and self._has_fit_copy()
                check_finished(place, self._stores.disk.files(place), can_wait, forced)
        self._check_unchanged(recipe)  # a writer may have finished since they were stamped

    def _check_unchanged(self, recipe: Recipe) -> None:
        if any(self._stamp(place) != stamp for place, stamp in recipe.files.items()):
            raise Unfinished("its files changed while they were being read")

    def _unfinished(self) -> set[int]:
        return {n for n, each in self._failed.items() if isinstance(each.failure.error, Unfinished)}

    def _has_fit_copy(self) -> bool:
        return any(not self._rollout.decided.bars(n, copy.recipe) for n, copy in self._serving.copy().items())

    def _is_due(self, version: int, recipe: Recipe, retry: bool) -> bool:
        """Not if these very files are held, serve, or have failed, nor while they are still changing."""
        failed, settling = self._failed.get(version), self._settling.pop(version, None)
        records = self._serving.get(version), failed, self._rollout.decided.holds.get(version)
        seen_before = any(each and each.recipe and each.recipe.files == recipe.files for each in records)
        if self._rollout.holds(version, recipe, retry) or self._serves(version, recipe):
            self._failed.pop(version, None)
            self._rollout.end_excuse(version)
            return False
        if failed and failed.recipe == recipe:
            return retry or monotonic() >= failed.failure.retry_at
        if retry or seen_before or not (self._tried and self._has_fit_copy()):
            return True
        if (wait_s := self._settle_seconds(version, recipe)) == 0:
            return True
        if not settling or settling[0] != recipe.files:
            settling = recipe.files, monotonic()
        elif monotonic() - settling[1] >= (wait_s or 0):
            return True
        self._settling[version] = settling
        return False

    def _settle_seconds(self, version: int, recipe: Recipe) -> float | None:
        """What the settings ask for, or longer if files that serve seem half replaced. None is one poll."""
        wanted = self._spec.rollout.settle_seconds if self._spec.rollout else 0
        old, place = self._serving.get(version), recipe.location
        if old and place and place == old.recipe.location:
            needed = self._stores[place].settle_seconds(old.recipe.files[place], recipe.files[place])
            return max(needed, wanted or 0) or wanted
        return wanted

    @contextmanager
    def _loading(self, version: int, recipe: Recipe, check: bool) -> Iterator[tuple[Copy, LoadReport]]:
        """Load a copy, and run the block as a change. The copy is unloaded unless the block serves it."""
        if (watch := self._rollout.watch) and watch.old in self._leaving:  # room for two copies must do
            with self._changing():
                self._rollout.watch = None
            self._complete()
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
        labels = spec.labels | rollout.decided.labels
        trial = rollout.follow(now, self._serving, self._leaving)
        self._limit_watch()
        self._follow_sequences(now.default, labels)
        self._note_decisions()
        routing = Routing(
            spec,
            copies,
            now.default,
            trial,
            labels=labels,
            loading=frozenset() if self._problem else now.load.union(self._settling),
            failures=rollout.held(now.examine) | {n: each.failure for n, each in self._failed.items()},
            passed_over=rollout.reasons(offered - {*now.examine, *copies}),
            problem=self._problem,
            scanned=self._scanned or not self.offer,
            standby=rollout.watch.old.serial if rollout.watch else None,
            draining=tuple(reversed(self._draining)),
        )
        rollout.show_levels(now.default, not self._state or self._state.durable or not self._state.problem)
        if routing != self.routing:
            self._replicas.publish({self.name: routing})
            self.routing = routing

    def _limit_watch(self) -> None:
        """Keep no copy standing by that the policy rules out, or that there is no memory for."""
        if (watch := self._rollout.watch) is None:
            return
        if (specific := self._spec.policy.specific) is not None and watch.old.version not in specific:
            self._rollout.watch = None
        elif (
            watch.old in self._leaving
            and footprint.available_bytes() < SPARE_MEMORY * footprint.total_bytes()
        ):
            log.warning(
                "model %r version %d is not watched, as memory is short", self.name, watch.new.version
            )
            self._rollout.watch = None

    def _follow_sequences(self, default: int | None, labels: Mapping[str, int]) -> None:
        """A stateful copy drains from when it retires, or the default or a label moves away from it.

        That holds with no default too, since a version's folder may go just before the next one comes.
        """
        current = None if default is None else self._serving[default]
        if not self.offer or (current and not current.stateful):
            self._draining = {}
            return
        before = self.routing
        left = {n for label, n in before.labels.items() if labels.get(label) != n} | {before.default}
        for copy in (*self._leaving, *(copy for n, copy in self._serving.items() if n in left)):
            if copy.stateful and before.copies.get(copy.version) == copy.serial and copy is not current:
                self._draining.pop(copy.serial, None)
                self._draining[copy.serial] = copy, monotonic()

    def _complete(self) -> None:
        """The part of a change that blocks: see it in force, store the decisions, and unload what left."""
        with self._lock:
            routing = self.routing
            kept = {routing.standby, *routing.draining}
            leaving = [copy for copy in self._leaving if copy.serial not in kept]
            self._leaving = [copy for copy in self._leaving if copy.serial in kept]
        if self._flushed is not routing:
            self._replicas.flush()
            self._flushed = routing
        for copy in leaving:
            self._track(self._replicas.unload(copy, self._downloads.pop(copy.serial).close))
        if state := self._state:
            problem = state.problem
            if state.exchange() or state.problem != problem:
                with self._changing():
                    self._adopt_news()

    def _track(self, work: Future[None]) -> Future[None]:
        self.work.add(work)
        work.add_done_callback(self.work.discard)
        return work


def _plain(error: Exception) -> Error:
    """A fresh error, since a raised one's traceback holds on to whatever was half loaded."""
    return type(error)(*error.args) if isinstance(error, Error) else Internal(repr(error))


def _failed(raised: Exception, recipe: Recipe, version: int, previous: _Failed | None) -> _Failed:
    error, name = _plain(raised), recipe.spec.name
    if isinstance(error, Unfinished):  # it is looked at again at every poll, and is no attempt
        if previous and str(previous.failure.error) == str(error):
            return previous._replace(recipe=recipe)
        log.warning("model %r version %d is not loaded yet: %s", name, version, error)
        return _Failed(LoadFailure(error, retry_at=0.0), recipe, attempts=0)
    attempts = previous.attempts + 1 if previous and previous.recipe == recipe else 1
    if not previous or str(previous.failure.error) != str(error):
        unexpected = not isinstance(raised, Error)
        log.error("model %r version %d failed to load: %s", name, version, error, exc_info=unexpected)
    passing = isinstance(raised, Unavailable | OSError | MemoryError)
    delay = min(2 ** min(attempts - 1, 16), MAX_BACKOFF_S) if passing else math.inf
    if retries := recipe.spec.retries:
        delay = retries.interval_s if attempts <= retries.count else math.inf
    return _Failed(LoadFailure(error, monotonic() + delay), recipe, attempts)
