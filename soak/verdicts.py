"""What a run has to show."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from soak import overload
from soak.ledger import Outcome
from soak.run import Plan, Record
from soak.server import Usage

MAX_GROWTH = Usage(memory_mib=16, descriptors=8, threads=4)
"""From the median of the second quarter of the mixed load to that of the last. The first is warm-up."""
MIN_IN_TIME = 0.8
MIN_NEIGHBOURS_IN_TIME = 0.99


class Verdict(NamedTuple):
    promise: str
    found: str
    kept: bool


def judge(plan: Plan, record: Record) -> list[Verdict]:
    verdicts = list(_correctness(plan, record))
    if plan.measures:
        verdicts += [*_flatness(record.usage), *_under_overload(record.overload)]
    return verdicts


def _correctness(plan: Plan, record: Record) -> Iterator[Verdict]:
    ledger = record.ledger
    right = ledger.total(Outcome.RIGHT)
    yield Verdict(f"At least {plan.requests:,} right answers", f"{right:,}", right >= plan.requests)
    idle = {route for route, _ in ledger.counts if not ledger.counts[route, Outcome.RIGHT]}
    yield Verdict("Every route answered", f"not {sorted(idle)}" if idle else "all", not idle)
    for promise, outcome in {
        "No wrong or misrouted answer": Outcome.WRONG,
        "No request without a reply": Outcome.SILENT,
        "No failure but for a deadly request or a flood": Outcome.FAILED,
    }.items():
        yield Verdict(promise, f"{ledger.total(outcome):,}", not ledger.total(outcome))
    seen = sum(map(bool, record.faults.values()))
    found = f"{seen} of {len(record.faults)} kinds, {record.faults.total()} times"
    yield Verdict(
        "Every fault happened, and passed", found, seen == len(record.faults) and not record.mishaps
    )
    tracebacks = sum("Traceback (most recent call last)" in line for line in record.log)
    yield Verdict("No traceback in the log", str(tracebacks), not tracebacks)
    yield Verdict("A clean exit on SIGTERM", f"code {record.exit_code}", record.exit_code == 0)


def _flatness(samples: list[Usage | None]) -> Iterator[Verdict]:
    quarter = len(samples) // 4
    second, last = (list(filter(None, part)) for part in (samples[quarter : 2 * quarter], samples[-quarter:]))
    if not (second and last):
        yield Verdict("Flat resources", "too few samples without a quarantine", False)
        return
    labels = ("memory (MiB)", "descriptors", "threads")
    for place, (label, limit) in enumerate(zip(labels, MAX_GROWTH, strict=True)):
        early, late = (median(usage[place] for usage in part) for part in (second, last))
        yield Verdict(
            f"Flat {label}: up by at most {limit}", f"{early:.0f} to {late:.0f}", late - early <= limit
        )


def _under_overload(result: overload.Overload | None) -> Iterator[Verdict]:
    if not (result and result.peak):
        yield Verdict("A peak rate to compare with", "none", False)
        return
    factor, share = result.offered / result.peak, 2 * result.in_time / (result.peak + result.peak_after)
    yield Verdict(
        f"Load reached {overload.FACTOR}x the peak",
        f"{factor:.1f}x of {result.peak:.0f}/s",
        round(factor, 1) >= overload.FACTOR,
    )
    yield Verdict(
        f"Then {MIN_IN_TIME:.0%} of the peak is answered within {overload.DEADLINE_S:g} s",
        f"{share:.0%}",
        share >= MIN_IN_TIME,
    )
    waits = sorted(result.neighbour_waits_s)
    wait = waits[int(len(waits) * MIN_NEIGHBOURS_IN_TIME)]
    yield Verdict(
        f"And {MIN_NEIGHBOURS_IN_TIME:.0%} of calls to others within {overload.NEIGHBOUR_DEADLINE_S:g} s",
        f"{wait * 1000:.0f} ms",
        wait <= overload.NEIGHBOUR_DEADLINE_S,
    )
