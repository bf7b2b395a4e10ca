"""Chooses a model's settings by measuring: a runtime and a division of the cores, then a batch limit."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorgate.measuring.tuning.candidates import Candidates
from tensorgate.measuring.tuning.search import (
    MOST_CONFIRMING_ROUNDS,
    Confirmation,
    Race,
    confirm,
    measurements,
)
from tensorgate.measuring.tuning.space import DEFAULT, Settings

FINALISTS = 2
CONTENDS = 0.8
"""A runner-up has its batch limits tried only if it came this near to the leader."""
_LIMITS_EACH = 3
_LOADING_SHARE = 0.3
"""Of the time, which is set aside for loading and checking."""


class Choice(NamedTuple):
    settings: Settings
    challenger: Settings
    """The winner of the search."""
    confirmation: Confirmation | None
    """None if that was the default."""


def tune(candidates: Candidates, seconds: float, report: Callable[[str], object] = lambda _: None) -> Choice:
    """`report` is told of each step."""
    layouts = candidates.layouts()
    runs = measurements(len(layouts), FINALISTS) + measurements(FINALISTS * (1 + _LIMITS_EACH), 1)
    run_s = (1 - _LOADING_SHARE) * seconds / (runs + 2 * MOST_CONFIRMING_ROUNDS)

    def admitted(wanted: list[Settings]) -> list[Settings]:
        passed = []
        for settings in wanted:
            report(f"checking {settings}")
            if candidates.admit(settings):
                passed.append(settings)
        return passed

    def measure(verb: str, settings: Settings) -> float:
        report(f"{verb} {settings}")
        return candidates.score(settings, run_s)

    entrants = [DEFAULT, *admitted([each for each in layouts if each != DEFAULT])]
    first = Race(entrants, partial(measure, "measuring"))
    leader, *others = first.narrow(FINALISTS, candidates.drop)
    for settings in entrants:
        candidates.tried[settings].against_default = first.ratio(settings, DEFAULT)

    finalists = [leader, *(each for each in others if first.ratio(each, leader) >= CONTENDS)]
    limits = admitted([limit for layout in finalists for limit in candidates.batch_limits(layout)])
    second = Race([*finalists, *limits], partial(measure, "measuring"))
    [challenger] = second.narrow(1, candidates.drop)
    yardstick = DEFAULT if DEFAULT in finalists else leader  # it ran in both races
    for settings in [*finalists, *limits]:
        ratio = second.ratio(settings, yardstick) * first.ratio(yardstick, DEFAULT)
        candidates.tried[settings].against_default = ratio

    if challenger == DEFAULT:
        return Choice(DEFAULT, DEFAULT, None)
    confirmation = confirm(challenger, DEFAULT, partial(measure, "confirming"))
    winner = candidates.tried[challenger]
    winner.against_default = confirmation.gain
    return Choice(
        challenger if confirmation.beyond_noise and not winner.refusal else DEFAULT, challenger, confirmation
    )
