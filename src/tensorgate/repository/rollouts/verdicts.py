"""Whether the counts of a trial, or of the watch after a promotion, speak for a version or against it."""

import math
from dataclasses import dataclass
from typing import Literal

from tensorgate.repository.versions import Copy, Tally

MIN_FAULTS = 5
"""Fewer are not yet a pattern, whatever their share."""
_Z = 4.0
"""Standard errors of margin. A trial is judged after every call, so chance has many tries."""


@dataclass
class Watch:
    """A version that has just taken over, and the copy before it, which stands by."""

    new: Copy
    old: Copy
    until: float
    failed: int = 0
    """Calls that it failed and the old one answered."""
    _excess: float = 0.0

    def condemns(self, more: Tally, max_error_rate: float) -> bool:
        """Add to the counts. Answers make up for earlier failures, and earn no credit for later ones."""
        self.failed += more.failed
        self._excess = max(0.0, self._excess + more.failed - max_error_rate * more.calls)
        return self._excess > (MIN_FAULTS - 1 if max_error_rate else 0)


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
