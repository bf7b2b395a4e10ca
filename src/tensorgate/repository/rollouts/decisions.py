"""What has been decided about a servable's versions, as plain data, and the pure functions that decide."""

import math
from collections.abc import Set
from typing import Literal, NamedTuple

from tensorgate.repository.versions import Recipe

Cause = Literal["errors", "nan", "signature", "drift", "latency", "unchecked", "trial", "operator", "load"]
Verdict = Literal["promote", "roll back"]

MIN_FAULTS = 5
"""Fewer are not yet a pattern, whatever their share."""
_Z = 4.0
"""Standard errors of margin. A trial is judged after every call, so chance has many tries."""


class Bar(NamedTuple):
    """Why a version may not serve."""

    cause: Cause
    reason: str
    recipe: Recipe | None
    """The copy that is barred, so that other files or settings get a new chance. None bars any."""

    def covers(self, recipe: Recipe) -> bool:
        return self.recipe is None or self.recipe == recipe


class Traffic(NamedTuple):
    """What a version on trial is given."""

    percent: float
    shadow: bool


class Decision(NamedTuple):
    """All that another process needs in order to serve one name as this one does."""

    serving: dict[int, Recipe]
    default: int | None
    traffic: Traffic | None
    """During a trial, which is of the highest version against the default."""
    labels: dict[str, int]
    bars: dict[int, Bar]


class Tally(NamedTuple):
    """The calls of one trial. Those that were the client's own mistake are in none of these."""

    answered: int = 0
    failed: int = 0
    """Known to be the new version's fault, since the old one did better with the same request."""
    doubtful: int = 0
    """Faults and missed deadlines that the old version might have had too."""
    baseline_answered: int = 0
    baseline_doubtful: int = 0

    @property
    def calls(self) -> int:
        return self.answered + self.failed + self.doubtful

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def judge(tally: Tally, max_error_rate: float, promote_after: int) -> Verdict | None:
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


def default_version(serving: Set[int], barred: Set[int], baseline: int | None) -> int | None:
    """The version for calls that name none. A barred one answers only while there is no other."""
    fit = serving - barred or serving
    return baseline if baseline in fit else max(fit, default=None)


def to_keep(
    serving: Set[int], leaving: Set[int], barred: Set[int], baseline: int | None, labelled: Set[int]
) -> set[int]:
    """Amends the policy's choice: barred versions go, while a trial's baseline and labelled versions stay."""
    if not (kept := set(serving - leaving)):
        return kept
    fit = serving - barred
    kept = kept - barred or set(fit) or kept
    top = max(kept)
    return kept | {version for version in fit if version < top and version in (baseline, *labelled)}


def rollback_target(default: int, on_trial: bool, allowed: Set[int], proven: Set[int]) -> int | None:
    """A trial's baseline, else the highest earlier version, by preference one that has been the default."""
    if on_trial:
        return default
    earlier = {version for version in allowed if version < default}
    return max(earlier & proven or earlier, default=None)
