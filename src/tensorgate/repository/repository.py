"""Asks the sources which names to serve, now and at every poll, and gives each name's reconciler its turn."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for_all
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Protocol, TypeVar

from tensorgate.config.graphs import GraphSpec
from tensorgate.config.rollouts import Command
from tensorgate.config.specs import Source, Spec
from tensorgate.core.footprint import returned
from tensorgate.core.scheduling.threads import in_background
from tensorgate.errors import ConfigError, Error, InvalidArgument, NotFound, Unavailable, brief
from tensorgate.repository.near_names import NearNames
from tensorgate.repository.reconciler import Reconciler
from tensorgate.repository.sources import FileSource, Override
from tensorgate.repository.stores import Stores
from tensorgate.repository.versions import Copy, Replicas, Routing, TrialReport

log = logging.getLogger(__name__)

S = TypeVar("S")

SLOW_LOAD_S = 2.0
MAX_SLOW_LOADS = 8
STUCK_LOAD_S = 60.0
"""A load that has lasted this long no longer counts against that limit."""
TEND_EVERY_S = 1.0
FORGET_AFTER_S = 60.0
"""How long a name that no source offers keeps its status, and its metrics for a last scrape."""


class Controller(Protocol):
    """What decides which versions serve: a `Repository`, or in a worker its parent's. Every method blocks."""

    def start(self) -> None:
        """Load everything and begin polling. Raises if a source cannot be read; a bad model only logs."""

    def sync(self, retry: bool = False, sources: Sequence[Source] | None = None) -> list[Error]:
        """Apply every change now, and return all that is wrong. `sources` replace those in use for good."""

    def only_source(self, kind: type[S]) -> S | None:
        """Its source, if it has just one and that is of this class."""

    def load(self, name: str, config: str | None = None) -> None:
        """Undo `unload`, or pick up a servable's changes now. The name must come from a source.

        `config` is Triton's ModelConfig in JSON. If the model loads with it, it stands in for the model's
        own until that changes or the name is unloaded.
        """

    def unload(self, name: str, dependents: bool = False) -> None:
        """Stop serving a name until `load` or a restart, and with `dependents`, all that it uses too."""

    def unasked(self) -> Sequence[str]:
        """The names that could be loaded, but are not offered until someone asks."""
        return ()

    def command(self, name: str, command: Command) -> dict[str, Any]:
        """Carry out a rollout command, and return the name's state once it is in force."""

    def rollouts(self, name: str | None = None) -> list[dict[str, Any]]:
        """The state of one name's rollout, or of all."""

    def problems(self, name: str | None = None) -> list[Error]: ...

    def count(self, report: TrialReport) -> None:
        """Judge a trial or a watch on more of its calls."""

    def withdraw(self, copy: Copy) -> None:
        """Replace a copy that can no longer answer."""

    def close(self, wait_s: float) -> bool:
        """Retire everything, waiting up to `wait_s` for calls to end. False if a load outlasts that."""


@dataclass(eq=False)
class _SourceState:
    """A source, and its last answer."""

    source: Source
    specs: Sequence[Spec] = ()
    problem: Error | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def read(self, wait: bool = True) -> None:
        if not self.lock.acquire(blocking=wait):
            return
        try:
            self.specs, self.problem = self.source.specs(), None
        except Error as error:
            self.problem = error
        finally:
            self.lock.release()


class Repository(Controller):
    """The one controller of a server. It decides what serves, and has its replicas carry that out.

    Any thread may call any method. Its one lock is never held while a source is read or a version loads, so
    work on one name does not wait for another, unless it is a pipeline and the other is one of its models.
    """

    def __init__(self, sources: Sequence[Source], stores: Stores, replicas: Replicas, poll_s: float) -> None:
        self._sources = [_SourceState(source) for source in sources]
        self._stores = stores
        self._replicas = replicas
        self._poll_s = poll_s
        self._closing = threading.Event()
        self._threads: set[Future[None]] = set()
        self._lock = threading.Lock()
        self._names: dict[str, Reconciler] = {}
        self._unloaded: set[str] = set()
        self._removed: dict[str, float] = {}
        """When each name was first missing from every source."""
        self._queued: set[Reconciler] = set()
        self._conflicts: list[Error] = []
        self._logged: set[str] = set()

    def start(self) -> None:
        _finish(self._in_turn(_SourceState.read, self._sources))
        self._update_names()
        if problems := self._source_problems():
            raise problems[0]
        self._spawn(self._watch)
        _finish(self._reconcile(self._names.values(), retry=False, wait=True))

    def poll(self) -> list[Future[None]]:
        """Look for changes, and return the threads that still work on them."""
        self._stores.disk.changes.next_poll()
        self._in_turn(partial(_SourceState.read, wait=False), self._sources)
        self._update_names()
        self._log_source_problems()
        free = (r for r in self._names.values() if (not r.offer if r.busy_since else r not in self._queued))
        return self._reconcile(free, retry=False, wait=False)

    def sync(self, retry: bool = False, sources: Sequence[Source] | None = None) -> list[Error]:
        if retry:
            self._stores.refresh()
        self._stores.disk.changes.forget()
        known = {state.source: state for state in self._sources}
        states = (
            self._sources if sources is None else [known.get(each) or _SourceState(each) for each in sources]
        )
        reading = self._in_turn(_SourceState.read, states)
        if sources is not None:
            _finish(reading)
            self._sources = states
        slow_source = not all(thread.done() for thread in reading)
        self._update_names()
        working = self._reconcile(self._names.values(), retry, wait=True)
        _finish(reading)
        if slow_source:  # the other sources' changes have not waited for it
            self._update_names()
            working += self._reconcile(self._names.values(), retry, wait=True)
        _finish(working)
        return self._log_source_problems() + self.problems()

    def only_source(self, kind: type[S]) -> S | None:
        states = self._sources
        return source if len(states) == 1 and isinstance(source := states[0].source, kind) else None

    def load(self, name: str, config: str | None = None) -> None:
        with self._overriding(name, config):
            self._load(name)

    @contextmanager
    def _overriding(self, name: str, config: str | None) -> Iterator[None]:
        """If the block fails, the name goes back to the config that it had."""
        if config is None:
            yield
            return
        from tensorgate.config.triton import from_json

        override = Override(from_json(name, config))
        self._stores.refresh()
        if (
            source := next((each for each in self._file_sources(name) if each.has_folder(name)), None)
        ) is None:
            raise InvalidArgument(
                f"no repository has a folder named {brief(name)}, so it cannot be loaded with a config"
            )
        before, source.overrides[name] = source.overrides.get(name), override
        try:
            yield
        except Error:
            if source.overrides.get(name) is override:
                del source.overrides[name]
                source.overrides.update({name: before} if before else {})
                self._restore(name)
            raise

    def _file_sources(self, name: str) -> list[FileSource]:
        return [state.source for state in self._sources if isinstance(state.source, FileSource)]

    def _restore(self, name: str) -> None:
        with suppress(Error):
            self._load(name)

    def _load(self, name: str) -> None:
        self._unloaded.discard(name)
        self._stores.refresh()
        self._stores.disk.changes.forget()
        own = [state for state in self._sources if any(spec.name == name for spec in state.specs)]
        reading = self._in_turn(_SourceState.read, own or self._sources)
        changed = self._update_names()
        if own or name not in self._names:
            _finish(reading)
            changed += self._update_names()
        reconciler = self._names.get(name)
        spec, others = reconciler and reconciler.offer, [each for each in changed if each is not reconciler]
        # A graph does not say beforehand which models it calls, but those that come with it have changed too.
        needed = others if isinstance(spec, GraphSpec) else self._named_by(self._beneath(name))
        self._spawn(partial(self._reconcile, [r for r in others if r not in needed], False, False))
        if not (reconciler and spec):
            near = NearNames(each for each in list(self._names) if each != name).suggestion(name)
            raise NotFound(f"no source offers a model named {brief(name)}{near}")
        _finish(self._reconcile(needed, retry=True, wait=True))
        self._revisit(reconciler, retry=True, wait=True)
        if problems := reconciler.routing.problems():
            raise problems[0]
        if not reconciler.routing.copies:
            raise NotFound(f"model {name!r} has no version to load")

    def unload(self, name: str, dependents: bool = False) -> None:
        for reconciler in [
            self._reconciler(name),
            *self._named_by(self._beneath(name) if dependents else ()),
        ]:
            with self._lock:
                reconciler.offer = None
                self._unloaded.add(reconciler.name)
            for source in self._file_sources(reconciler.name):
                source.overrides.pop(reconciler.name, None)
            self._revisit(reconciler)

    def command(self, name: str, command: Command) -> dict[str, Any]:
        reconciler = self._reconciler(name)
        reconciler.command(command)
        self._revisit(reconciler)
        return reconciler.status(self._replicas.observe().get(name, 0))

    def rollouts(self, name: str | None = None) -> list[dict[str, Any]]:
        chosen = self._names if name is None else {name: self._reconciler(name)}
        samples = self._replicas.observe()
        return [chosen[each].status(samples.get(each, 0)) for each in sorted(chosen)]

    def problems(self, name: str | None = None) -> list[Error]:
        chosen = self._names.values() if name is None else self._named_by([name])
        return [problem for reconciler in chosen for problem in reconciler.routing.problems()]

    def count(self, report: TrialReport) -> None:
        """This one does not block, since a request's thread calls it."""
        if (reconciler := self._names.get(report.name)) and reconciler.count(report):
            self._spawn(partial(self._revisit, reconciler))

    def withdraw(self, copy: Copy) -> None:
        reconciler = self._reconciler(copy.name)
        reconciler.withdraw(copy)
        self._revisit(reconciler, wait=True)

    def close(self, wait_s: float) -> bool:
        give_up = monotonic() + wait_s
        with self._lock:
            self._closing.set()
        with returned():
            for reconciler in self._names.values():
                reconciler.offer = None
                reconciler.reconcile()
        while work := [each for each in self._work() if not each.done()]:
            if wait_for_all(work, give_up - monotonic()).not_done:
                return not any(each.running() for each in work)
        return True

    def _work(self) -> set[Future[None]]:
        return self._threads.union(*(reconciler.work for reconciler in self._names.values()))

    def _watch(self) -> None:
        due = monotonic() + (self._poll_s or math.inf)
        tend_at, tending = 0.0, None
        while not self._closing.wait(min(due - monotonic(), TEND_EVERY_S)):
            try:
                if monotonic() >= due:
                    due = math.inf
                    self.poll()
                self._forget_removed()
                if monotonic() >= tend_at and (tending is None or tending.done()):
                    tend_at = monotonic() + TEND_EVERY_S / 2
                    if needy := [each for each in self._names.values() if each.needs_tending]:
                        tending = self._spawn(partial(self._tend, needy))
            except Exception:
                if not self._closing.is_set():
                    log.exception("looking for changed models failed")
            due = min(due, monotonic() + (self._poll_s or math.inf))

    def _tend(self, reconcilers: Iterable[Reconciler]) -> None:
        for reconciler in reconcilers:
            try:
                reconciler.tend()
            except Exception:
                if not self._closing.is_set():
                    log.exception("model %r: letting go of old copies failed", reconciler.name)

    def _update_names(self) -> list[Reconciler]:
        """Give each reconciler what the sources last said, and return those for which that is news."""
        with self._lock:
            if self._closing.is_set():
                raise Unavailable("the engine is closed")
            specs, self._conflicts = _by_name(spec for state in self._sources for spec in state.specs)
            new = {
                name: Reconciler(spec, self._replicas, self._stores, self._routing_of)
                for name, spec in specs.items()
                if name not in self._names
            }
            if new or not self._names:  # even an empty list tells requests that the sources have been read
                self._replicas.publish({name: reconciler.routing for name, reconciler in new.items()})
            changed = list(new.values())
            for name, reconciler in self._names.items():
                if (offer := None if name in self._unloaded else specs.get(name)) != reconciler.offer:
                    reconciler.offer = offer
                    changed.append(reconciler)
            self._removed = {
                name: self._removed.get(name, monotonic()) for name in self._names.keys() - specs
            }
            self._names = self._names | new
            return changed

    def _forget_removed(self) -> None:
        with self._lock:
            old = {name for name, since in self._removed.items() if monotonic() - since > FORGET_AFTER_S}
            if gone := {name for name in old if not self._names[name].routing.copies}:
                self._names = {name: each for name, each in self._names.items() if name not in gone}
                self._removed = {name: since for name, since in self._removed.items() if name not in gone}
                self._unloaded -= gone
                self._replicas.publish(dict.fromkeys(gone))

    def _revisit(self, reconciler: Reconciler, retry: bool = False, wait: bool = False) -> None:
        """Reconcile one name on this thread, and then the pipelines that use it."""
        reconciler.reconcile(retry, wait_s=None if wait else 0)
        name = reconciler.name
        users = (r for r in self._names.values() if r.offer and name in self._beneath(r.name))
        _finish(self._reconcile(users, retry, wait=True))

    def _beneath(self, name: str) -> list[str]:
        """All that a pipeline uses or is about to use, also through the ensembles among them."""
        names = [name]
        for each in names:  # grows as they are found
            if reconciler := self._names.get(each):
                uses = (*(reconciler.offer.uses if reconciler.offer else ()), *reconciler.routing.spec.uses)
                names += [used for used in dict.fromkeys(uses) if used not in names]
        return names[1:]

    def _reconcile(self, chosen: Iterable[Reconciler], retry: bool, wait: bool) -> list[Future[None]]:
        """Give each a turn: models, then removed names, then pipelines, which must fit what remains.

        With `wait`, a turn waits for any pass of that name, but not for a slow one that began earlier.
        """
        queue = list(chosen)
        needs = {each: spec.uses for each in queue if (spec := each.offer) and spec.uses}
        # An ensemble has more beneath it than any that it uses, unless they form a circle.
        queue.sort(
            key=lambda each: 2 + len(self._beneath(each.name)) if each in needs else each.offer is None
        )
        places = {each.name: place for place, each in enumerate(queue)}
        used = {name for names in needs.values() for name in names}
        done = {each.name: threading.Event() for each in queue if each.name in used}
        for pipeline, names in list(needs.items()):  # a model that it drops serves until the new ones do
            for dropped in self._named_by(set(pipeline.routing.spec.uses) - used):
                if not dropped.offer:
                    needs[dropped] = needs.get(dropped, ()) + names
        slow_at = {each: since + SLOW_LOAD_S for each in queue if (since := each.busy_since)}
        self._queued.update(queue)

        def turn(reconciler: Reconciler) -> None:
            for name in needs.get(reconciler, ()):
                if name in done and places[name] < places[reconciler.name]:
                    done[name].wait()
            patience = slow_at[reconciler] - monotonic() if reconciler in slow_at else None
            try:
                reconciler.reconcile(retry, patience if wait else 0)
            except Exception:
                log.exception("model %r: looking for changes failed", reconciler.name)
            self._queued.discard(reconciler)
            if reconciler.name in done:
                done[reconciler.name].set()

        return self._in_turn(turn, queue)

    def _in_turn(self, job: Callable[[S], None], items: Iterable[S]) -> list[Future[None]]:
        """Do a job for one item at a time, but leave a slow one to itself while a new thread does the rest.

        It returns the threads once the last item has begun.
        """
        pending: SimpleQueue[S] = SimpleQueue()
        for item in items:
            pending.put(item)
        threads: list[Future[None]] = []
        began: dict[int, float] = {}

        def work(number: int) -> None:
            with suppress(Empty):
                while True:
                    item, began[number] = pending.get_nowait(), monotonic()
                    job(item)

        while not pending.empty():
            recent = (n for n, since in began.copy().items() if monotonic() - since < STUCK_LOAD_S)
            if sum(not threads[number].done() for number in recent) < MAX_SLOW_LOADS:
                threads.append(self._spawn(partial(work, len(threads))))
            if wait_for_all(threads[-1:], SLOW_LOAD_S).done:
                threads[-1].result()
        return threads

    def _spawn(self, work: Callable[[], Any]) -> Future[None]:
        self._threads.add(thread := in_background(work, "tensorgate-repository"))
        thread.add_done_callback(self._threads.discard)
        return thread

    def _source_problems(self) -> list[Error]:
        return [state.problem for state in self._sources if state.problem] + self._conflicts

    def _log_source_problems(self) -> list[Error]:
        problems = self._source_problems()
        logged, self._logged = self._logged, set(map(str, problems))
        for text in self._logged - logged:
            log.error("%s", text)
        return problems

    def _reconciler(self, name: str) -> Reconciler:
        if reconciler := self._names.get(name):
            return reconciler
        raise NotFound(
            f"there is no model named {brief(name)}{NearNames(list(self._names)).suggestion(name)}"
        )

    def _named_by(self, names: Iterable[str]) -> list[Reconciler]:
        return list(filter(None, map(self._names.get, names)))

    def _routing_of(self, name: str) -> Routing | None:
        return reconciler.routing if (reconciler := self._names.get(name)) else None


def _by_name(specs: Iterable[Spec]) -> tuple[dict[str, Spec], list[Error]]:
    """Of two specs with one name the first wins, and the second is a problem."""
    found: dict[str, Spec] = {}
    conflicts: list[Error] = []
    for spec in specs:
        if (first := found.setdefault(spec.name, spec)) is not spec:
            both = f"{first.location!r} and {spec.location!r} are both named {spec.name!r}"
            conflicts.append(ConfigError(f"{both}; rename one, or serve it as NAME=SOURCE"))
    return found, conflicts


def _finish(threads: Iterable[Future[None]]) -> None:
    for thread in threads:
        thread.result()
