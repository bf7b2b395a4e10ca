"""Prints a run as Markdown tables."""

from collections.abc import Iterable, Sequence

from soak.ledger import Outcome
from soak.run import Record
from soak.verdicts import Verdict


def report(record: Record, verdicts: Sequence[Verdict]) -> str:
    ledger = record.ledger
    routes = sorted({route for route, _ in ledger.counts})
    disk = (
        "a small tmpfs, filled up"
        if record.small_disk
        else "the real one, offered a version too large for it"
    )
    problems = [*record.mishaps]
    for outcome in (Outcome.WRONG, Outcome.FAILED, Outcome.SILENT):
        problems += [f"{outcome.value}: {example}" for example in ledger.examples[outcome]]
    parts = [
        _table(
            ["Route", *(outcome.value.capitalize() for outcome in Outcome)],
            ([route, *(f"{ledger.counts[route, outcome]:,}" for outcome in Outcome)] for route in routes),
        ),
        _table(["Fault", "Times"], ([name, str(count)] for name, count in record.faults.items())),
        f"The cache disk was {disk}.",
        f"The mixed load lasted {record.mixed_s:.0f} s.",
        _table(
            ["Promise", "Found", "Verdict"],
            ([promise, found, "kept" if kept else "BROKEN"] for promise, found, kept in verdicts),
        ),
        *problems,
    ]
    return "\n\n".join(parts)


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
