"""The decisions about one name's versions: holds, the trial, the watch after it, and commands."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Set
from time import monotonic
from typing import Any

from msgspec import structs

from tensorgate.config.rollouts import Command, Label, Promote, Replay, RolloutSettings, Steer
from tensorgate.core.metrics.lifecycle import count_rollout, set_rollout_levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.errors import FailedPrecondition, InvalidArgument, NotFound, brief
from tensorgate.repository.plan import Decisions, Hold, Plan
from tensorgate.repository.rollouts.state_file import Changes, Entry, Held, OnTrial, Promoted, Record
from tensorgate.repository.rollouts.verdicts import Watch, judge
from tensorgate.repository.versions import (
    Copy,
    HeldBack,
    Identity,
    LoadFailure,
    LoadReport,
    Recipe,
    Routing,
    Tally,
    Trial,
    TrialReport,
)

log = logging.getLogger(__name__)

RECHECK_S = 30.0
"""After a check that could not be completed."""
MAX_LABELS = 64
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_FAULTS = ("errors", "nan", "trial", "watch")
"""A version that is held for one of these does not serve even where there is no other."""


class Rollout:
    """Makes the `Decisions` of one name, from the reports of checks and trials and from commands.

    It loads and routes nothing: its reconciler plans anew after each call. That one holds a lock around every
    method, and stores the `record`. The `now` of a method is the routing in force.
    """

    def __init__(self, name: str, stats_for: Callable[[int], Stats]) -> None:
        self.decided = Decisions()
        self.watch: Watch | None = None
        self._name = name
        self._stats_for = stats_for
        self._settings: RolloutSettings | None = None
        self._known: Set[int] = frozenset()
        """The versions that are on offer or serve. A stored decision may be about one that is yet to come."""
        self._terms: dict[int, OnTrial] = {}
        """Of the one trial that is decided on, even while its copies are not loaded."""
        self._promoted: dict[int, Promoted] = {}
        self._waived: dict[int, Hold] = {}
        """Set aside for want of any other version, and in force again once a lower one comes."""
        self._vouched_for: set[int] = set()
        """Promoted by the operator through another server, so their next load here is not checked."""
        self._to_watch: tuple[Copy, Copy] | None = None
        """A copy that may be watched once it takes over, and the one that it was checked against."""
        self._trial: Trial | None = None
        self._tally = Tally()
        self._replays: Set[Replay] = frozenset()
        self._proven: set[int] = set()
        """The versions on offer that have been the default."""
        self._levels: dict[int, dict[str, float]] = {}

    def configure(self, settings: RolloutSettings | None, offered: Set[int], now: Routing) -> None:
        """Take the settings and the versions that a pass has found."""
        if settings != self._settings:
            self._change_settings(settings, now.default)
        if not offered:  # an empty folder may be a mount that has gone for a moment
            return
        known, lowest = {*offered, *now.copies}, min({*offered, *now.copies})
        for version in self._known - known:  # one that was never seen may be on its way into an empty folder
            self.decided.holds.pop(version, None)
            self._waived.pop(version, None)
        tables: tuple[dict[int, Any], ...] = self._terms, self._promoted
        for table in tables:
            for version in [n for n in table if n not in known and (n in self._known or n < lowest)]:
                del table[version]
        for version in [n for n in self._waived if any(new < n for new in known - self._known)]:
            self.decided.holds.setdefault(version, self._waived.pop(version))
        self._known = known
        self._proven &= offered
        if self.watch and self.watch.old.version not in offered:
            self.watch = None

    def forget(self) -> None:
        """Drop every decision, as when the name gets another source."""
        self.decided, self._waived = Decisions(), {}
        self._terms, self._promoted, self._vouched_for, self._known = {}, {}, set(), frozenset()

    def record(self) -> Record:
        """All that should outlast a restart."""
        holds = self.decided.holds.items()
        held = {n: Held(hold.cause, str(hold.reason), hold.identity) for n, hold in holds if hold.stored}
        tables: tuple[Mapping[Any, Entry], ...] = self._promoted, self._terms, held, self.decided.labels
        return {key: entry for table in tables for key, entry in table.items()}

    def adopt(self, news: Changes) -> None:
        """Take up what was decided before a restart, or by another server."""
        for key, entry in news.items():
            if isinstance(key, int):
                self._adopt(key, entry)
            elif isinstance(entry, int):
                self.decided.labels[key] = entry
            else:
                self.decided.labels.pop(key, None)

    def waive(self, versions: list[int]) -> bool:
        """If all of these are held, let the lowest serve that is not held for a fault. True if one is."""
        holds = self.decided.holds
        harmless = [n for n in versions if n in holds and holds[n].cause not in _FAULTS]
        if not (harmless and holds.keys() >= set(versions)):
            return False
        version = min(harmless)
        self._waived[version] = hold = holds.pop(version)
        log.warning(
            "model %r has no other version, so %d serves though it was %s", self._name, version, hold.reason
        )
        return True

    def needs_identity(self, version: int, recipe: Recipe) -> bool:
        """Whether it is held, and it is not known if for these files."""
        if (hold := self.decided.holds.get(version)) is None or not hold.stored:
            return False
        return not (hold.identity and hold.recipe and hold.recipe.files == recipe.files)

    def identify(self, version: int, recipe: Recipe, identity: Identity) -> None:
        """A hold goes with the content of the files, through any copy or `touch`, and ends with it.

        The operator's also passes to new files in the same folder.
        """
        if (hold := self.decided.holds.pop(version, None)) is None:
            return
        by_operator = hold.cause == "operator"
        if was := hold.identity:
            stands = was.content == identity.content or (by_operator and was.folder == identity.folder)
        else:
            stands = by_operator or hold.recipe is None or hold.recipe.files == recipe.files
        if stands:
            about = (hold.recipe or recipe)._replace(files=recipe.files)
            self.decided.holds[version] = hold._replace(recipe=about, identity=identity)

    def holds(self, version: int, recipe: Recipe, retry: bool) -> bool:
        """Whether these files stay held, with no new check. A hold on other files or settings is lifted."""
        if (hold := self.decided.holds.get(version)) is None:
            return False
        if hold.recipe and not hold.covers(recipe):
            del self.decided.holds[version]
            return False
        return monotonic() < hold.recheck_at and not (retry and hold.cause == "unchecked")

    def admit(self, copy: Copy, report: LoadReport, now: Routing, serving: Mapping[int, Copy]) -> bool:
        """Whether a copy that has been checked may serve. A higher version may go on trial."""
        version, decided, settings = copy.version, self.decided, self._settings
        vouched_for = version in self._vouched_for
        self._vouched_for.discard(version)
        hold = decided.holds.get(version)
        if hold and (hold.cause == "operator" or hold.recipe is None):  # given while it loaded
            return False
        if (finding := report.finding) and not vouched_for:
            recheck_at = monotonic() + (RECHECK_S if finding.cause == "unchecked" else math.inf)
            new_files = version not in serving or serving[version].recipe.files != copy.recipe.files
            reason = HeldBack(f"held back: {finding.text}")
            decided.holds[version] = Hold(finding.cause, reason, copy.recipe, recheck_at, stored=new_files)
            self._promoted.pop(version, None)
            self._note(version, "held_back", f"held back: {finding.in_full()}", logging.ERROR)
            return False
        decided.holds.pop(version, None)
        if now.default is None or version < now.default:
            return True
        if version > now.default:
            tries = report.splits and settings and (settings.tries or self._terms)
            decided.baseline = now.default if tries and version not in self._promoted else None
            self._replays = report.replays
        old = serving[now.default]
        comparable = report.splits and settings and settings.replay in report.replays and not vouched_for
        self._to_watch = (copy, old) if comparable and old.recipe.spec == copy.recipe.spec else None
        return True

    def follow(self, plan: Plan, serving: Mapping[int, Copy], leaving: Iterable[Copy]) -> Trial | None:
        """Begin or end the trial and the watch as a new plan says, and return the trial."""
        default = None if plan.default is None else serving[plan.default]
        if default:
            self._proven.add(default.version)
        if plan.candidate is not None and default and self._settings:
            serials = serving[plan.candidate].serial, default.serial
            if not self._trial or self._trial.serials != serials:
                self._begin_trial(serials, plan.candidate, default.version, self._settings)
        else:
            self._trial = None
            if default and not plan.load:  # else the trial may be one that waits for its copies
                holds = self.decided.holds
                self._terms = {n: t for n, t in self._terms.items() if n > default.version and n not in holds}
                self.decided.baseline = self.decided.baseline if self._terms else None
        self._follow_watch(default, [*serving.values(), *leaving])
        return self._trial

    def count(self, report: TrialReport, serving: Mapping[int, Copy]) -> bool:
        """Add to the tally of the trial or the watch, and say whether that has ended it."""
        if (
            (watch := self.watch)
            and self._settings
            and report.serials == (watch.new.serial, watch.old.serial)
        ):
            if not watch.condemns(report.tally, self._settings.max_error_rate):
                return False
            before = (
                "the copy before it"
                if watch.old.version == watch.new.version
                else f"version {watch.old.version}"
            )
            reason = f"rolled back: after its promotion it failed {watch.failed} calls that {before} answered"
            self._hold(watch.new.version, Hold("watch", HeldBack(reason), watch.new.recipe))
            return True
        if not (self._trial and self._settings) or self._trial.serials != report.serials:
            return False
        self._tally = tally = self._tally.plus(report.tally)
        version = self._trial.version
        verdict = judge(tally, self._settings.max_error_rate, self._settings.promote_after)
        if verdict == "roll back":
            reason = f"it failed {tally.failed + tally.doubtful} of {tally.calls} calls on trial"
            self._hold(version, Hold("trial", HeldBack(f"rolled back: {reason}"), serving[version].recipe))
        elif verdict == "promote" and not report.stuck:
            self._make_default(version, f"after {tally.calls} calls on trial", by_operator=False)
        else:
            return False
        return True

    def promote(self, version: int | None, now: Routing, settling: Set[int]) -> int | None:
        """Promote the copy on trial, whatever is on the disk by now. Any other is returned, to be loaded."""
        tried = [now.trial.version] if now.trial else []
        specific, lowest = now.spec.policy.specific, max(tried or [now.default or 0])
        waiting = {n for n in (*tried, *self._holds(), *settling) if n >= lowest}
        waiting = waiting if specific is None else waiting & set(specific)
        if version is None:
            version = max(tried or waiting, default=None)
        elif version == now.default and not tried and version not in waiting:
            return None
        if version is None or version not in waiting:
            which = "no version" if version is None else f"no version {version}"
            raise FailedPrecondition(
                f"model {self._name!r} has {which} to promote; its default is {now.default}, "
                f"and those that wait are {sorted(waiting)}"
            )
        if version not in tried:
            return version
        self._make_default(version, "by the operator")
        return None

    def rollback_target(self, now: Routing, offered: Set[int]) -> int | None:
        """Where a rollback that names no version goes, if anywhere.

        It is a trial's baseline, or else the highest earlier version that has been the default. Where none is
        known to have been, as after a start, it is the highest earlier one that no promotion passed over.
        """
        if now.trial:
            return now.default
        fit = _earlier(now, offered) - self.decided.holds.keys()
        spans = [(each.baseline, n) for n, each in self._promoted.items() if each.baseline is not None]
        possible = {n for n in fit if not any(low < n < high for low, high in spans)}
        return max(fit & self._proven or possible, default=None)

    def roll_back(self, to: int | None, now: Routing, offered: Set[int]) -> int | None:
        """Go back to a version that serves. Any other is returned, to be loaded."""
        if (default := now.default) is None:
            raise FailedPrecondition(f"model {self._name!r} serves no version, so there is none to roll back")
        earlier = _earlier(now, offered)
        if to is None:
            to = self.rollback_target(now, offered)
        if to is None or to not in (default, *earlier):
            which = "no earlier version" if to is None else f"no version {to}"
            raise FailedPrecondition(
                f"model {self._name!r} has {which} to roll back to; its default is {default}, "
                f"and the earlier ones that its folder and policy offer are {sorted(earlier)}"
            )
        if to not in now.copies:
            return to
        self._bar_above(to, now, offered)
        return None

    def switch(self, command: Command, version: int, now: Routing, offered: Set[int]) -> None:
        """Finish a promotion or a rollback, now that the version which it returned has loaded."""
        self.decided.holds.pop(version, None)
        if isinstance(command, Promote):
            self._make_default(version, "by the operator")
        else:
            self._bar_above(version, now, offered)

    def steer(self, command: Steer) -> None:
        if (trial := self._trial) is None:
            raise FailedPrecondition(
                f"model {self._name!r} has no version on trial; "
                "set canary_percent or shadow before adding one"
            )
        if command.shadow and not self._can_replay():
            raise FailedPrecondition(
                f"model {self._name!r} may have side effects; if it has none, set replay to 'always'"
            )
        percent = trial.percent if command.percent is None else command.percent
        shadow = trial.shadow if command.shadow is None else command.shadow
        self._set_terms(trial.version, OnTrial(self.decided.baseline or 0, percent, shadow, steered=True))
        log.info(
            "model %r: the trial now has %g%% of the calls, and shadow is %s", self._name, percent, shadow
        )

    def label(self, command: Label, serving: Set[int]) -> None:
        name, labels, label, version = self._name, self.decided.labels, command.label, command.version
        if not _LABEL.fullmatch(label):
            raise InvalidArgument(
                f"label {brief(label)} must be a letter and up to 63 more letters, digits, '_', '.' or '-'"
            )
        if version is None:
            if labels.pop(label, None) is None:
                raise NotFound(f"model {name!r} has no label {label!r} that was set at run time")
        elif version not in serving:
            raise FailedPrecondition(
                f"model {name!r} does not serve version {version}; it serves {sorted(serving)}"
            )
        elif len(labels.keys() - {label}) >= MAX_LABELS:
            raise FailedPrecondition(f"model {name!r} has {MAX_LABELS} labels already; remove one")
        else:
            labels[label] = version
        log.info("model %r: label %r now stands for version %s", name, label, version)

    def end_excuse(self, version: int) -> None:
        """A promotion that needed no load, or whose load failed, excuses no later files."""
        self._vouched_for.discard(version)

    def held(self, versions: Iterable[int]) -> dict[int, LoadFailure]:
        holds = self.decided.holds
        return {n: LoadFailure(holds[n].reason, holds[n].recheck_at) for n in versions if n in holds}

    def reasons(self, versions: Set[int]) -> dict[int, HeldBack]:
        return {n: hold.reason for n, hold in self.decided.holds.items() if n in versions}

    def status(self, now: Routing, settling: list[int], samples: int) -> dict[str, Any]:
        """As `GET /v2/rollouts/NAME` shows it."""
        trial = None
        if now.trial and self._settings:
            trial = {
                "version": now.trial.version,
                "baseline": now.default,
                "percent": now.trial.percent,
                "shadow": now.trial.shadow and self._can_replay(),
                "promote_after": self._settings.promote_after,
                **self._tally._asdict(),
            }
        watch = self.watch and {
            "version": self.watch.new.version,
            "previous": self.watch.old.version,
            "failed": self.watch.failed,
            "seconds_left": max(0, math.ceil(self.watch.until - monotonic())),
        }
        return {
            "name": self._name,
            "default": now.default,
            "serving": list(now.copies),
            "settling": settling,
            "labels": now.labels,
            "samples": samples,
            "trial": trial,
            "watch": watch,
            "held": [
                {"version": version, "cause": hold.cause, "reason": str(hold.reason)}
                for version, hold in sorted(self._holds().items())
            ],
        }

    def show_levels(self, default: int | None, durable: bool) -> None:
        levels = {version: {f"held {hold.cause}": 1.0} for version, hold in self._holds().items()}
        if trial := self._trial:
            levels.setdefault(trial.version, {}).update(on_trial=1, canary_percent=trial.percent)
        if default is not None and not durable:
            levels.setdefault(default, {}).update(not_durable=1)
        for version in levels.keys() | self._levels.keys():
            if levels.get(version) != self._levels.get(version):
                set_rollout_levels(self._stats_for(version), levels.get(version, {}))
        self._levels = levels

    def _holds(self) -> dict[int, Hold]:
        return {version: hold for version, hold in self.decided.holds.items() if version in self._known}

    def _adopt(self, version: int, entry: Entry | None) -> None:
        decided = self.decided
        decided.holds.pop(version, None)
        self._waived.pop(version, None)
        self._promoted.pop(version, None)
        self._vouched_for.discard(version)
        match entry:
            case Held(cause, reason, identity):
                recheck_at = monotonic() + (RECHECK_S if cause == "unchecked" else math.inf)
                decided.holds[version] = Hold(cause, HeldBack(reason), None, recheck_at, identity)
            case OnTrial() if self._settings:
                self._set_terms(version, entry)
            case Promoted():
                self._promoted[version] = entry
                if self._terms.pop(version, None):
                    decided.baseline = None
                elif entry.by_operator:
                    self._vouched_for.add(version)

    def _change_settings(self, settings: RolloutSettings | None, default: int | None) -> None:
        """New limits get a new check. A fault gets none, since it could pass once its sample is gone."""
        self._settings, holds = settings, self.decided.holds
        causes = ["signature", "drift", "latency", *([] if settings else ["errors", "nan", "unchecked"])]
        for version, hold in holds.items():
            if hold.cause in causes and default is not None and version >= default:
                holds[version] = hold._replace(recheck_at=0.0)
        if not (settings and settings.watch_seconds and settings.replay != "never"):
            self.watch = None
        for version, terms in list(self._terms.items()):
            if settings and settings.tries:
                self._set_terms(version, OnTrial(terms.baseline, settings.canary_percent, settings.shadow))
            elif default is not None:
                self._make_default(version, "since the settings ask for no trial", by_operator=False)

    def _set_terms(self, version: int, terms: OnTrial) -> None:
        self._terms, self.decided.baseline = {version: terms}, terms.baseline
        if self._trial and self._trial.version == version:
            self._trial = self._trial._replace(percent=terms.percent, shadow=terms.shadow)

    def _begin_trial(
        self, serials: tuple[int, int], version: int, baseline: int, settings: RolloutSettings
    ) -> None:
        """One that is taken up again keeps its share, if the operator set it or the settings give none."""
        terms = OnTrial(baseline, settings.canary_percent, settings.shadow)
        earlier = self._terms.get(version) or next(iter(self._terms.values()), None)
        if earlier and ((earlier.steered and version in self._terms) or not settings.tries):
            terms = structs.replace(earlier, baseline=baseline)
        self._terms = {version: terms}
        self._trial, self._tally = Trial(serials, version, terms.percent, terms.shadow), Tally()
        copies = ", and copies of the rest"
        if not self._can_replay():
            copies = "; it is not shadowed unless replay is 'always'"
        log.info(
            "model %r version %d is on trial beside version %d, with %g%% of the calls%s",
            *(self._name, version, baseline, terms.percent, copies * terms.shadow),
        )

    def _follow_watch(self, default: Copy | None, still_open: list[Copy]) -> None:
        if self._to_watch and self._to_watch[0] is default and self._settings:
            (new, old), self._to_watch, seconds = self._to_watch, None, self._settings.watch_seconds
            self.watch = (
                Watch(new, old, monotonic() + seconds) if seconds and old.version in self._known else None
            )
        if watch := self.watch:
            old, barred = watch.old, self.decided.bars(watch.old.version, watch.old.recipe)
            if watch.new is not default or self._trial or barred or old not in still_open:
                self.watch = None

    def _can_replay(self) -> bool:
        return self._settings is not None and self._settings.replay in self._replays

    def _make_default(self, version: int, why: str, by_operator: bool = True) -> None:
        self._promoted[version] = Promoted(by_operator, self.decided.baseline)
        self.decided.baseline, self._terms = None, {}
        self._note(version, "promoted", f"promoted {why}", logging.INFO)

    def _bar_above(self, to: int, now: Routing, offered: Set[int]) -> None:
        hold = Hold("operator", HeldBack(f"rolled back: the operator went back to version {to}"))
        for version in sorted({*offered, *now.copies}):
            held = self.decided.holds.get(version)
            stays_held = held and held.recheck_at == math.inf and version not in now.copies
            if version > to and not stays_held:
                self._hold(version, hold)

    def _hold(self, version: int, hold: Hold) -> None:
        self.decided.holds[version] = hold
        self._promoted.pop(version, None)
        self._note(version, "rolled_back", str(hold.reason), logging.WARNING)

    def _note(self, version: int, decision: str, text: str, level: int) -> None:
        log.log(level, "model %r version %d is %s", self._name, version, text)
        count_rollout(self._stats_for(version), "decisions", decision)


def _earlier(now: Routing, offered: Set[int]) -> set[int]:
    """The versions below the default that the folder and the policy offer."""
    default, specific = now.default or 0, now.spec.policy.specific
    return {n for n in (*offered, *now.copies) if n < default and (specific is None or n in specific)}
