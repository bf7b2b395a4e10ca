"""Runs a case in alternating rounds, so that a machine's drift falls on all contenders alike."""

import sys
from dataclasses import dataclass, field
from statistics import median

from benchmarks.cases import Case, Contender, Sample, Target

WARM_UP_SECONDS = 0.4


@dataclass(frozen=True)
class Ratio:
    subject: str
    rival: str
    metric: str
    value: float
    goal: str
    verdict: str


@dataclass
class Result:
    case: Case
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, Sample]:
        return {
            name: {
                metric: value if isinstance(value, str) else median(float(run[metric]) for run in runs)
                for metric, value in runs[-1].items()
            }
            for name, runs in self.samples.items()
        }

    @property
    def ratios(self) -> list[Ratio]:
        medians = self.medians
        return [ratio for target in self.case.targets if (ratio := judge(target, medians))]


def judge(target: Target, medians: dict[str, Sample]) -> Ratio | None:
    rivals = {name: float(medians[name][target.metric]) for name in target.rivals if name in medians}
    if target.subject not in medians or not rivals:
        return None
    best = (max if target.at_most is None else min)(rivals, key=rivals.__getitem__)
    value = float(medians[target.subject][target.metric]) / rivals[best]
    if target.at_least is not None:
        goal, met = f"at least {target.at_least:g}x", value >= target.at_least
    elif target.at_most is not None:
        goal, met = f"at most {target.at_most:g}x", value <= target.at_most
    else:
        return Ratio(target.subject, best, target.metric, value, "", "")
    verdict = "met" if met else "missed"
    if met and len(rivals) < len(target.rivals):
        verdict = "undecided: a rival did not run"
    return Ratio(target.subject, best, target.metric, value, goal, verdict)


def run(case: Case, rounds: int, seconds: float) -> Result:
    result = Result(case, {contender.name: [] for contender in case.contenders})

    def attempt(contender: Contender, duration: float) -> list[Sample]:
        if contender.name in result.failures:
            return []
        try:
            return [contender.measure(duration)]
        except Exception as error:  # One broken contender must not cost the others' minutes of results.
            result.failures[contender.name] = f"{type(error).__name__}: {error}"
            print(f"  {contender.name} failed: {result.failures[contender.name]}", file=sys.stderr)
            return []

    print(f"{case.name}: warming up", file=sys.stderr)
    for contender in case.contenders:
        attempt(contender, WARM_UP_SECONDS)
    for number in range(rounds):
        print(f"{case.name}: round {number + 1} of {rounds}", file=sys.stderr)
        for contender in reversed(case.contenders) if number % 2 else case.contenders:
            result.samples[contender.name] += attempt(contender, seconds)
    for name in result.failures:
        del result.samples[name]
    return result
