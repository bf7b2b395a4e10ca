"""Finds the fastest of some candidates on a machine whose speed drifts. Nothing here knows what they are.

A score is only ever compared with scores of the same rounds. The order reverses from one round to the next,
so over two rounds a steady drift falls on everyone alike.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean, stdev
from typing import Generic, NamedTuple, TypeVar

C = TypeVar("C", bound=Hashable)

WORTH_A_CHANGE = 1.03
_LOOKS = {4: 4.541, 8: 1.895}
"""Student's t to pass after so many rounds: a one-sided 1% to stop early, and 5% at the end."""
MOST_CONFIRMING_ROUNDS = max(_LOOKS)


class SuccessiveHalving(Generic[C]):
    """Successive halving, by thirds: after every two rounds, only the best third goes on."""

    def __init__(self, candidates: Sequence[C], measure: Callable[[C], float]) -> None:
        self._measure = measure
        self._logs: dict[C, list[float]] = {candidate: [] for candidate in candidates}
        self.leaders = list(candidates)
        """Best first, once they have run."""

    def narrow(self, to: int, dropped: Callable[[C], object] = lambda _: None) -> list[C]:
        while len(self.leaders) > 1:
            for candidate in [*self.leaders, *reversed(self.leaders)]:
                self._logs[candidate].append(_log(self._measure(candidate)))
            ranked = sorted(self.leaders, key=lambda candidate: -sum(self._logs[candidate]))
            self.leaders = ranked[: _survivors(len(ranked), to)]
            for candidate in ranked[len(self.leaders) :]:
                dropped(candidate)
            if len(self.leaders) <= to:
                break
        return self.leaders

    def ratio(self, candidate: C, other: C) -> float:
        """Over the rounds that both ran in."""
        gaps = [ours - theirs for ours, theirs in zip(self._logs[candidate], self._logs[other], strict=False)]
        return math.exp(fmean(gaps)) if gaps else 1.0


def measurements(candidates: int, to: int) -> int:
    """How many a race takes."""
    if candidates <= 1:
        return 0
    left = _survivors(candidates, to)
    return 2 * candidates + (measurements(left, to) if left > to else 0)


def _survivors(count: int, to: int) -> int:
    return max(to, math.ceil(count / 3))


class Confirmation(NamedTuple):
    gain: float
    """The challenger's score over the incumbent's: the geometric mean of the rounds."""
    lowest: float
    highest: float
    rounds: int
    beyond_noise: bool


def confirm(challenger: C, incumbent: C, measure: Callable[[C], float]) -> Confirmation:
    """By new measurements alone, since the winner of a race owes some of its lead to luck."""
    gaps: list[float] = []
    for rounds, critical in _LOOKS.items():
        while len(gaps) < rounds:
            order = (incumbent, challenger) if len(gaps) % 2 else (challenger, incumbent)
            logs = {candidate: _log(measure(candidate)) for candidate in order}
            gaps.append(logs[challenger] - logs[incumbent])
        mean = fmean(gaps)
        sure = mean >= math.log(WORTH_A_CHANGE) and mean > critical * stdev(gaps) / math.sqrt(rounds)
        if sure or mean <= 0:
            break
    return Confirmation(math.exp(mean), math.exp(min(gaps)), math.exp(max(gaps)), len(gaps), sure)


def _log(score: float) -> float:
    return math.log(max(score, 1e-9))
