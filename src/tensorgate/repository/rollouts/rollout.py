"""The decisions about one name's versions: holds, the trial and its verdict, and the operator's commands."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Set
from time import monotonic
from typing import Any, Literal

from tensorgate.config.rollouts import Command, Label, Promote, Replay, RolloutSettings, Steer
from tensorgate.core.metrics.lifecycle import count_rollout, set_rollout_levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.errors import FailedPrecondition, InvalidArgument, NotFound, brief
from tensorgate.repository.plan import Decisions, Hold, Plan
from tensorgate.repository.rollouts.state_file import StateFile
from tensorgate.repository.versions import (
    Copy,
    HeldBack,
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
MIN_FAULTS = 5
"""Fewer are not yet a pattern, whatever their share."""
MAX_LABELS = 64
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_Z = 4.0
"""Standard errors of margin. A trial is judged after every call, so chance has many tries."""


class Rollout:
    """Makes the `Decisions` of one name, from the reports of checks and trials and from commands.

    It loads and routes nothing: its reconciler plans anew after each call. That one holds a lock around every
    method but `store`. The `now` of a method is the routing in force.
    """

    def __init__(self, name: str, stats_for: Callable[[int], Stats]) -> None:
        self.decided = Decisions()
        self._name = name
        self._stats_for = stats_for
        self._settings: RolloutSettings | None = None
        self._file: StateFile | None = None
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
        holds = self.decided.holds
        if settings and settings.rollout_state and not self._file:
            self._file = StateFile(settings.rollout_state, self._name)
            for version, hold in self._file.read().items():
                if version > min(offered):  # nothing could serve in place of the lowest
                    recheck_s = RECHECK_S if hold.cause == "unchecked" else math.inf
                    holds.setdefault(version, hold._replace(recheck_at=monotonic() + recheck_s))
        self._proven &= offered
        self.decided.holds = {n: hold for n, hold in holds.items() if n in offered or n in now.copies}

    def holds(self, version: int, recipe: Recipe, retry: bool) -> bool:
        """Whether these files stay held, with no new check. A hold on other files is lifted."""
        holds = self.decided.holds
        if (hold := holds.get(version)) is None:
            return False
        if hold.recipe is None and hold.cause != "operator":  # from the state file, so about these files
            hold = holds[version] = hold._replace(recipe=recipe)
        if not hold.covers(recipe):
            del holds[version]
            return False
        return monotonic() < hold.recheck_at and not (retry and hold.cause == "unchecked")

    def admit(self, copy: Copy, report: LoadReport, now: Routing) -> bool:
        """Whether a copy that has been checked may serve. A higher version may go on trial."""
        version, decided = copy.version, self.decided
        if (hold := decided.holds.get(version)) and hold.cause == "operator":  # given while it loaded
            return False
        if finding := report.finding:
            recheck_at = monotonic() + (RECHECK_S if finding.cause == "unchecked" else math.inf)
            reason = HeldBack(f"held back: {finding.text}")
            decided.holds[version] = Hold(finding.cause, reason, copy.recipe, recheck_at)
            self._note(version, "held_back", f"held back: {finding.in_full()}", logging.ERROR)
            return False
        decided.holds.pop(version, None)
        if now.default is not None and version > now.default:
            tries = report.splits and self._settings and self._settings.tries
            decided.baseline, self._replays = now.default if tries else None, report.replays
        return True

    def follow(self, plan: Plan, copies: Mapping[int, int]) -> Trial | None:
        """Begin or end the trial as a new plan says, and return it."""
        if plan.default is not None:
            self._proven.add(plan.default)
        if plan.candidate is None or plan.default is None or self._settings is None:
            self._trial = self.decided.baseline = None
        else:
            serials = copies[plan.candidate], copies[plan.default]
            if not self._trial or self._trial.serials != serials:
                self._begin_trial(serials, plan.candidate, self._settings)
        self._show_levels()
        if self._file and copies:  # files that were overwritten in place are all that a restart has
            self._file.set({n: hold for n, hold in self.decided.holds.items() if n not in copies})
        return self._trial

    def count(self, report: TrialReport, serving: Mapping[int, Copy]) -> bool:
        """Add to the trial's tally, and say whether that has ended it."""
        if not (self._trial and self._settings) or self._trial.serials != report.serials:
            return False
        self._tally = tally = self._tally.plus(report.tally)
        version = self._trial.version
        verdict = judge(tally, self._settings.max_error_rate, self._settings.promote_after)
        if verdict == "roll back":
            reason = f"it failed {tally.failed + tally.doubtful} of {tally.calls} calls on trial"
            self._hold(version, Hold("trial", HeldBack(f"rolled back: {reason}"), serving[version].recipe))
        elif verdict == "promote" and not report.stuck:
            self._make_default(version, f"after {tally.calls} calls on trial")
        else:
            return False
        return True

    def promote(self, version: int | None, now: Routing, settling: Set[int]) -> int | None:
        """Promote the copy on trial, whatever is on the disk by now. Any other is returned, to be loaded."""
        tried = [now.trial.version] if now.trial else []
        specific, lowest = now.spec.policy.specific, max(tried or [now.default or 0])
        waiting = {n for n in (*tried, *self.decided.holds, *settling) if n >= lowest}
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

    def roll_back(self, to: int | None, now: Routing, offered: Set[int]) -> int | None:
        """Go back to a version that serves. Any other is returned, to be loaded.

        By default it is a trial's baseline, or else the highest earlier one that has been the default.
        """
        default, specific = now.default, now.spec.policy.specific
        if default is None:
            raise FailedPrecondition(f"model {self._name!r} serves no version, so there is none to roll back")
        earlier = {n for n in (*offered, *now.copies) if n < default and (specific is None or n in specific)}
        if to is None:
            fit = earlier - self.decided.holds.keys()
            to = default if now.trial else max(fit & self._proven or fit, default=None)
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
        self._trial = trial._replace(percent=percent, shadow=shadow)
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

    def held(self, versions: Iterable[int]) -> dict[int, LoadFailure]:
        holds = self.decided.holds
        return {n: LoadFailure(holds[n].reason, holds[n].recheck_at) for n in versions if n in holds}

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
        return {
            "name": self._name,
            "default": now.default,
            "serving": list(now.copies),
            "settling": settling,
            "labels": now.labels,
            "samples": samples,
            "trial": trial,
            "held": [
                {"version": version, "cause": hold.cause, "reason": str(hold.reason)}
                for version, hold in sorted(self.decided.holds.items())
            ],
        }

    def store(self) -> None:
        """Write the decisions to the state file, if there is one. It blocks."""
        if self._file:
            self._file.store()

    def _change_settings(self, settings: RolloutSettings | None, default: int | None) -> None:
        """New limits get a new check. A fault gets none, since it could pass once its sample is gone."""
        self._settings, holds = settings, self.decided.holds
        causes = ["signature", "drift", "latency", *([] if settings else ["errors", "nan", "unchecked"])]
        for version, hold in holds.items():
            if hold.cause in causes and default is not None and version >= default:
                holds[version] = hold._replace(recheck_at=0.0)
        if not (settings and settings.tries):
            self.decided.baseline = None
        elif self._trial:
            self._trial = self._trial._replace(percent=settings.canary_percent, shadow=settings.shadow)

    def _begin_trial(self, serials: tuple[int, int], version: int, settings: RolloutSettings) -> None:
        self._trial, self._tally = Trial(serials, version, settings.canary_percent, settings.shadow), Tally()
        copies = ", and copies of the rest"
        if not self._can_replay():
            copies = "; it is not shadowed unless replay is 'always'"
        log.info(
            "model %r version %d is on trial beside version %d, with %g%% of the calls%s",
            *(self._name, version, self.decided.baseline, settings.canary_percent, copies * settings.shadow),
        )

    def _can_replay(self) -> bool:
        return self._settings is not None and self._settings.replay in self._replays

    def _make_default(self, version: int, why: str) -> None:
        self.decided.baseline = None
        self._note(version, "promoted", f"promoted {why}", logging.INFO)

    def _bar_above(self, to: int, now: Routing, offered: Set[int]) -> None:
        hold = Hold("operator", HeldBack(f"rolled back: the operator went back to version {to}"))
        for version in sorted({*offered, *now.copies}):
            if version > to and (version not in self.decided.holds or version in now.copies):
                self._hold(version, hold)

    def _hold(self, version: int, hold: Hold) -> None:
        self.decided.holds[version] = hold
        self._note(version, "rolled_back", str(hold.reason), logging.WARNING)

    def _note(self, version: int, decision: str, text: str, level: int) -> None:
        log.log(level, "model %r version %d is %s", self._name, version, text)
        count_rollout(self._stats_for(version), "decisions", decision)

    def _show_levels(self) -> None:
        levels = {version: {f"held {hold.cause}": 1.0} for version, hold in self.decided.holds.items()}
        if trial := self._trial:
            levels.setdefault(trial.version, {}).update(on_trial=1, canary_percent=trial.percent)
        for version in levels.keys() | self._levels.keys():
            if levels.get(version) != self._levels.get(version):
                set_rollout_levels(self._stats_for(version), levels.get(version, {}))
        self._levels = levels


def judge(tally: Tally, max_error_rate: float, promote_after: int) -> Literal["promote", "roll back"] | None:
    """None while the trial should go on. Doubtful calls count only where the baseline has clearly fewer."""
    calls, usual_calls = tally.calls, tally.baseline_answered + tally.baseline_doubtful
    pattern = MIN_FAULTS if max_error_rate else 1  # no number of later answers could make up for it
    if tally.failed >= pattern and tally.failed > max_error_rate * calls:
        return "roll back"
    if tally.doubtful >= MIN_FAULTS:
        at_least, _ = _rate_bounds(tally.doubtful, calls)
        _, at_most = _rate_bounds(tally.baseline_doubtful, usual_calls)
        if at_least > at_most + max_error_rate:
            return "roll back"
    if not promote_after or calls < promote_after:
        return None
    usual = tally.baseline_doubtful / usual_calls if usual_calls else 0.0
    excess = tally.failed + max(0.0, tally.doubtful - usual * calls)
    return "promote" if excess <= max_error_rate * calls else None


def _rate_bounds(hits: int, tries: int) -> tuple[float, float]:
    """Wilson's score interval."""
    if not tries:
        return 0.0, 1.0
    middle = hits + _Z**2 / 2
    margin = _Z * math.sqrt(hits * (tries - hits) / tries + _Z**2 / 4)
    return (middle - margin) / (tries + _Z**2), (middle + margin) / (tries + _Z**2)
