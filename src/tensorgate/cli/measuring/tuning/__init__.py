"""Chooses a model's settings by measuring: a runtime and a division of the cores, then a batch limit."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from tensorgate.cli.measuring.tuning.candidates import Candidates
from tensorgate.cli.measuring.tuning.search import (
    MOST_CONFIRMING_ROUNDS,
    Confirmation,
    SuccessiveHalving,
    confirm,
    measurements,
)
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Overrides

FINALISTS = 2
CONTENDS = 0.8
"""A runner-up has its batch limits tried only if it came this near to the leader."""
_MOST_LIMITS = 3 * FINALISTS
_CONFIRMING_RUNS = 2 * MOST_CONFIRMING_ROUNDS
_SHORTEST_RUN = 0.005
"""As a share of the whole time, however much of it the loading took."""


class TuningResult(NamedTuple):
    settings: Overrides
    challenger: Overrides
    """The winner of the search."""
    confirmation: Confirmation | None
    """None if that was the default."""


def tune(
    candidates: Candidates,
    seconds: float,
    report: Callable[[str], object] = lambda _: None,
    quantized: Sequence[Overrides] = (),
) -> TuningResult:
    """`report` is told of each step. `quantized` are settings with INT8 versions, admitted already."""
    began = monotonic()

    def admitted(wanted: list[Overrides]) -> list[Overrides]:
        passed = []
        for settings in wanted:
            report(f"checking {settings}")
            if candidates.admit(settings):
                passed.append(settings)
        return passed

    def measurer(verb: str, runs_left: int, loading_s: float = 0.0) -> Callable[[Overrides], float]:
        run_s = max(_SHORTEST_RUN * seconds, (began + seconds - monotonic() - loading_s) / runs_left)
        return partial(measure, verb, run_s)

    def measure(verb: str, run_s: float, settings: Overrides) -> float:
        report(f"{verb} {settings}")
        return candidates.score(settings, run_s)

    layouts = [each for each in candidates.layouts(quantized) if each not in (DEFAULT, *quantized)]
    entrants = [DEFAULT, *quantized, *admitted(layouts)]
    loading_s = (monotonic() - began) / len(layouts) * _MOST_LIMITS
    runs = measurements(len(entrants), FINALISTS) + measurements(FINALISTS + _MOST_LIMITS, 1)
    first = SuccessiveHalving(entrants, measurer("measuring", runs + _CONFIRMING_RUNS, loading_s))
    leader, *others = first.narrow(FINALISTS, candidates.drop)
    for settings in entrants:
        candidates.tried[settings].against_default = first.ratio(settings, DEFAULT)

    finalists = [leader, *(each for each in others if first.ratio(each, leader) >= CONTENDS)]
    limits = admitted([limit for layout in finalists for limit in candidates.batch_limits(layout)])
    entrants = [*finalists, *limits]
    second = SuccessiveHalving(
        entrants, measurer("measuring", measurements(len(entrants), 1) + _CONFIRMING_RUNS)
    )
    [challenger] = second.narrow(1, candidates.drop)
    reference = DEFAULT if DEFAULT in finalists else leader  # it ran in both races
    for settings in entrants:
        ratio = second.ratio(settings, reference) * first.ratio(reference, DEFAULT)
        candidates.tried[settings].against_default = ratio

    if not candidates.tried[DEFAULT].readings:  # it had no rival, and its figures are still wanted
        measurer("measuring", _CONFIRMING_RUNS)(DEFAULT)
    if challenger == DEFAULT:
        return TuningResult(DEFAULT, DEFAULT, None)
    confirmation = confirm(challenger, DEFAULT, measurer("confirming", _CONFIRMING_RUNS))
    winner = candidates.tried[challenger]
    winner.against_default = confirmation.gain
    proved = confirmation.beyond_noise and not winner.refusal
    return TuningResult(challenger if proved else DEFAULT, challenger, confirmation)
