"""Checked rollouts. `decisions` and `comparison` decide, `checks` and `trial` gather the evidence, and
`rollout` holds the state of one name. This module has the operator's commands, and links processes.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tensorgate.errors import FailedPrecondition, InvalidArgument, NotFound, brief
from tensorgate.repository.gate import HeldBack
from tensorgate.repository.repository import Repository
from tensorgate.repository.rollouts.checks import Rehearse
from tensorgate.repository.rollouts.decisions import Bar, Decision, Tally, Traffic, rollback_target
from tensorgate.repository.rollouts.rollout import Rollout, Shared
from tensorgate.repository.rollouts.samples import Sample, Samples
from tensorgate.repository.versions import Entry, Recipe

log = logging.getLogger(__name__)

State = dict[str, Any]

MAX_LABELS = 64
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_UNDECIDED = Decision({}, None, None, {}, {})


class Evidence(NamedTuple):
    """What a follower has seen of one name since it last reported."""

    name: str
    samples: list[Sample]
    candidate: Recipe | None
    tally: Tally


class Rollouts:
    """Safe to use from any thread. The commands block until they are in force, and return the new state."""

    def __init__(self, repository: Repository, rehearse: Rehearse) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called, on any thread, when `decisions` may have changed."""
        self._repository = repository
        self._catalog = catalog = repository.catalog
        self._samples = Samples()
        self._shared = Shared(catalog, self._samples, rehearse, self._revisit_soon, lambda: self.on_change())
        self._lock = threading.Lock()
        self._by_name: dict[str, Rollout] = {}
        self._follows = False
        self._told: Mapping[str, Decision] = {}
        self._reported: dict[str, Sample] = {}
        """By name, the last sample that `evidence` gave."""
        catalog.gate_for = self._rollout

    def states(self) -> list[State]:
        return [self.status(name) for name in sorted(self._catalog.entries)]

    def status(self, name: str) -> State:
        rollout = self._named(name)
        with rollout.lock:
            trial = rollout.trial
            return {
                "name": name,
                "default": rollout.default,
                "serving": sorted(rollout.entry.serving),
                "settling": sorted(rollout.settling),
                "labels": rollout.entry.labels,
                "samples": len(self._samples.of(name)),
                "trial": trial
                and {
                    "version": trial.candidate.stats.version,
                    "baseline": trial.baseline.stats.version,
                    "percent": trial.traffic.percent,
                    "shadow": trial.traffic.shadow and trial.replays,
                    "promote_after": trial.settings.promote_after,
                    **trial.tally._asdict(),
                },
                "held": [
                    {"version": version, "cause": bar.cause, "reason": bar.reason}
                    for version, bar in sorted(rollout.barred.items())
                    if bar.cause != "load"
                ],
            }

    def promote(self, name: str, version: int | None = None) -> State:
        """Make a version that is on trial, settling, held back or rolled back the default, unchecked."""
        rollout = self._named(name)
        with rollout.lock:
            default = rollout.default
            tried = [rollout.trial.candidate.stats.version] if rollout.trial else []
            waiting = {
                n for n in (*tried, *rollout.barred, *rollout.settling) if n >= max(tried or [default or 0])
            }
            if version is None:
                version = max(tried or waiting, default=None)
            elif version == default and not tried and version not in waiting:
                return self.status(name)
            if version is None or version not in waiting:
                which = "no version" if version is None else f"no version {version}"
                raise FailedPrecondition(
                    f"model {name!r} has {which} to promote; its default is {default}, "
                    f"and those that wait are {sorted(waiting)}"
                )
            undo = rollout.barred.copy()
            rollout.promote(version, "by the operator")
        return self._switch(rollout, version, undo)

    def rollback(self, name: str, to: int | None = None) -> State:
        """Bar every version above `to`, which by default is a trial's baseline or the version before."""
        rollout = self._named(name)
        with rollout.lock:
            default, specific = rollout.default, rollout.entry.spec.policy.specific
            if default is None:
                raise FailedPrecondition(f"model {name!r} serves no version, so there is none to roll back")
            known = {*rollout.offered, *rollout.entry.serving}
            allowed = {n for n in known if n < default and (specific is None or n in specific)}
            if to is None:
                to = rollback_target(
                    default, bool(rollout.trial), allowed - rollout.barred.keys(), rollout.proven
                )
            if to is None or to not in (default, *allowed):
                which = "no earlier version" if to is None else f"no version {to}"
                raise FailedPrecondition(
                    f"model {name!r} has {which} to roll back to; its default is {default}, "
                    f"and the earlier ones that its folder and policy offer are {sorted(allowed)}"
                )
            undo = rollout.barred.copy()
            if to not in rollout.entry.serving:
                rollout.barred.pop(to, None)
                rollout.vouched = to
            bar = Bar("operator", f"rolled back: the operator went back to version {to}", None)
            for version in sorted(known):
                if version > to and (version not in undo or version in rollout.entry.serving):
                    rollout.roll_back(version, bar)
        return self._switch(rollout, to, undo)

    def steer(self, name: str, percent: float | None = None, shadow: bool | None = None) -> State:
        """Change what the version on trial is given."""
        if percent is not None and not 0 <= percent <= 100:
            raise InvalidArgument(f"percent is {percent}; expected 0 to 100")
        rollout = self._named(name)
        with rollout.lock:
            if (trial := rollout.trial) is None or trial.verdict:
                raise FailedPrecondition(
                    f"model {name!r} has no version on trial; set canary_percent or shadow before adding one"
                )
            if shadow and not trial.replays:
                raise FailedPrecondition(
                    f"model {name!r} may have side effects; if it has none, set replay to 'always'"
                )
            now = trial.traffic
            trial.traffic = Traffic(
                now.percent if percent is None else percent, now.shadow if shadow is None else shadow
            )
            log.info("model %r: the trial now has %g%% of the calls, and shadow is %s", name, *trial.traffic)
        rollout.show()
        return self.status(name)

    def label(self, name: str, label: str, version: int | None) -> State:
        """Point a label at a serving version, which then stays loaded. None removes the label."""
        if not _LABEL.fullmatch(label):
            raise InvalidArgument(
                f"label {brief(label)} must be a letter and up to 63 more letters, digits, '_', '.' or '-'"
            )
        rollout = self._named(name)
        with rollout.lock:
            labels = {other: number for other, number in rollout.labels.items() if other != label}
            if version is None and label not in rollout.labels:
                raise NotFound(f"model {name!r} has no label {label!r} that was set at run time")
            if version is not None:
                if version not in (serving := rollout.entry.serving):
                    raise FailedPrecondition(
                        f"model {name!r} does not serve version {version}; it serves {sorted(serving)}"
                    )
                if len(labels) >= MAX_LABELS:
                    raise FailedPrecondition(f"model {name!r} has {MAX_LABELS} labels already; remove one")
                labels[label] = version
            rollout.labels, rollout.stale = labels, True
        log.info("model %r: label %r now stands for version %s", name, label, version)
        self._repository.revisit(name)
        return self.status(name)

    # Among several processes, one leads and the others follow.

    def decisions(self) -> dict[str, Decision]:
        return {name: rollout.decision() for name, rollout in self._by_name.copy().items()}

    def absorb(self, evidence: Iterable[Evidence]) -> None:
        for name, samples, candidate, tally in evidence:
            if (rollout := self._by_name.get(name)) is None or (settings := rollout.settings) is None:
                continue
            for sample in samples:
                self._samples.add(name, sample, settings)
            if (trial := rollout.trial) and trial.candidate.recipe == candidate:
                trial.add(tally)

    def follow(self, decisions: Mapping[str, Decision]) -> None:
        """Serve what the leader does, and decide nothing. Call it before the start, and on each change."""
        with self._lock:
            self._follows, self._told, rollouts = True, decisions, self._by_name.copy()
        for name, rollout in rollouts.items():
            if (decision := decisions.get(name, _UNDECIDED)) != rollout.told:
                rollout.obey(decision)
                self._repository.revisit(name)

    def lead(self) -> None:
        """Stop following, and go on from what was last decided."""
        with self._lock:
            self._follows, rollouts = False, self._by_name.copy()
        for rollout in rollouts.values():
            rollout.lead()
            rollout.show()

    def evidence(self) -> list[Evidence]:
        """What is new since the last call, for the leader to `absorb`."""
        found = []
        for name, rollout in self._by_name.copy().items():
            samples, trial = self._unreported(name), rollout.trial
            tally = trial.drain() if trial else Tally()
            if samples or any(tally):
                found.append(Evidence(name, samples, trial.candidate.recipe if trial else None, tally))
        return found

    def _unreported(self, name: str) -> list[Sample]:
        """They stay here too, since a follower with room for samples would copy every call."""
        kept, last = self._samples.of(name), self._reported.pop(name, None)
        if kept:
            self._reported[name] = kept[-1]
        return kept[next((place for place, sample in enumerate(kept, 1) if sample is last), 0) :]

    def _switch(self, rollout: Rollout, version: int, bars_before: dict[int, Bar]) -> State:
        """Put a command in force, and take it back if its version does not load."""
        self._repository.revisit(rollout.name)
        entry = rollout.entry
        failure = entry.failures.get(version)
        done = rollout.default == version and (not failure or isinstance(failure.error, HeldBack))
        if done or rollout.stale:  # a slow load has the name, and acts on this when it ends
            return self.status(rollout.name)
        why = failure.error if failure else entry.problem or "its version policy prefers another"
        with rollout.lock:
            rollout.barred, rollout.vouched, rollout.stale = bars_before, None, True
        self._repository.revisit(rollout.name)
        log.warning("model %r stays on version %s", rollout.name, rollout.default)
        raise FailedPrecondition(f"model {rollout.name!r} cannot switch to version {version}: {why}")

    def _named(self, name: str) -> Rollout:
        return self._rollout(self._catalog.entry(name))

    def _rollout(self, entry: Entry) -> Rollout:
        with self._lock:
            name = entry.spec.name
            if (rollout := self._by_name.get(name)) is None:
                rollout = self._by_name[name] = Rollout(entry, self._shared)
                if self._follows or name in self._told:
                    rollout.obey(self._told.get(name, _UNDECIDED))
                    if not self._follows:
                        rollout.lead()
            return rollout

    def _revisit_soon(self, name: str) -> None:
        """For a verdict, which is reached on a request's thread."""
        revisit = self._repository.revisit
        threading.Thread(target=revisit, args=(name,), name="tensorgate-rollout", daemon=True).start()
