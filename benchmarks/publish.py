"""Rewrites the table and the chart of docs/performance.md from result files. A later file's case wins.

A suite that is in none of the files keeps its rows.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks import CACHE, suites
from benchmarks.cases import Case
from benchmarks.chart import chart, figure
from benchmarks.report import table
from benchmarks.rounds import Result

PAGE = Path(__file__).parents[1] / "docs/performance.md"
HEADINGS = ("Suite", "Case", "Ours", "Against", "Its figure", "Ratio", "Target")
TABLE = re.compile(r"\| Suite \|.*(\n\|.*)*")
MAX_ROWS = 8
CHARTED = ("overhead", "minilm", "resnet")


def rows(suite: str, case: dict[str, Any]) -> Iterator[list[str]]:
    title, ratios = case["title"], case["ratios"]
    if not ratios:
        metric = next(iter(next(iter(case["medians"].values()))))
        name, sample = max(case["medians"].items(), key=lambda item: item[1][metric])
        yield [
            f"`{suite}`",
            f"{title} (the highest)",
            f"{name}: {figure(sample[metric])} {metric}",
            *[""] * 4,
        ]
    if len(ratios) > MAX_ROWS:
        highest = {ratio["metric"]: ratio for ratio in sorted(ratios, key=itemgetter("value"))}
        title += f" (the highest of {len(ratios) // len(highest)} kinds, and any miss)"
        ratios = [ratio for ratio in ratios if ratio in highest.values() or ratio["verdict"] != "met"]
    for place, ratio in enumerate(ratios):
        subject, rival, metric = ratio["subject"], ratio["rival"], ratio["metric"]
        ours, theirs = (figure(case["medians"][name][metric]) for name in (subject, rival))
        yield [
            *(("", "") if place else (f"`{suite}`", title)),
            f"{'' if subject == 'tensorgate' else f'{subject}: '}{ours} {metric}",
            rival,
            theirs,
            f"{ratio['value']:.2f}x",
            ratio["goal"] + ("" if ratio["verdict"] in ("met", "") else f", **{ratio['verdict']}**"),
        ]


def published_rows(page: str) -> dict[str, list[list[str]]]:
    """By suite."""
    found, suite = defaultdict(list), ""
    for line in TABLE.search(page)[0].splitlines()[2:]:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        suite = cells[0].strip("`") or suite
        found[suite].append(cells)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[CACHE / "results/results.json"])
    cases: dict[str, dict[str, Any]] = {}
    for file in parser.parse_args().files:
        cases |= json.loads(file.read_text())["cases"]

    names = [*CHARTED, *(name for name in suites.names() if name not in CHARTED)]
    ordered = [
        (suite, case) for suite in names for name, case in cases.items() if name.startswith(f"{suite}/")
    ]
    if failed := [name for name, case in cases.items() if case["failures"]]:
        parser.error(f"a contender failed in {', '.join(failed)}; run those cases again")

    page, measured = PAGE.read_text(), defaultdict(list)
    for suite, case in ordered:
        measured[suite] += rows(suite, case)
    by_suite = published_rows(page) | measured
    if missing := set(names) - by_suite.keys():
        parser.error(f"there are no results for {', '.join(sorted(missing))}; run those suites too")
    text = table(HEADINGS, [row for suite in names for row in by_suite[suite]])
    PAGE.write_text(TABLE.sub(lambda _: text, page, count=1))
    if measured.keys() >= set(CHARTED):
        charted = [
            Result(Case("", case["title"], ()), case["rounds"]) for suite, case in ordered if suite in CHARTED
        ]
        PAGE.with_suffix(".svg").write_text(chart(charted))


if __name__ == "__main__":
    main()
