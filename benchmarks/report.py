"""Writes results as Markdown, JSON and a chart."""

import json
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks import CORES
from benchmarks.chart import chart, figure
from benchmarks.rounds import Result


def conditions(rounds: int, seconds: float) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Medians of {rounds} alternating rounds of {seconds:g} s, on {date.today()}. "
        f"{CORES} cores ({processor[1] if processor else platform.machine()}), "
        f"shared with the load generator. Python {platform.python_version()}, "
        f"Tensorgate {version('tensorgate')}, ONNX Runtime {version('onnxruntime')}."
    )


def write(folder: Path, results: Sequence[Result], preamble: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cases = {
        result.case.name: {
            "title": result.case.title,
            "medians": result.medians,
            "ratios": [asdict(ratio) for ratio in result.ratios],
            "rounds": result.samples,
            "failures": result.failures,
        }
        for result in results
    }
    (folder / "results.json").write_text(json.dumps({"conditions": preamble, "cases": cases}, indent=1))
    (folder / "results.md").write_text(markdown(results, preamble), encoding="utf-8")
    (folder / "results.svg").write_text(chart(results), encoding="utf-8")


def markdown(results: Sequence[Result], preamble: str) -> str:
    ratios = [
        (result.case.title, f"{r.subject} / {r.rival}", r.metric, f"{r.value:.2f}x", r.goal, r.verdict)
        for result in results
        for r in result.ratios
    ]
    blocks = ["# Benchmark results", preamble]
    if ratios:
        blocks += ["## Targets", table(("Case", "Compared", "By", "Ratio", "Target", "Result"), ratios)]
    for result in results:
        blocks.append(f"## {result.case.title}")
        if result.samples:
            blocks.append(_figures(result))
        blocks += [f"{name} failed:\n\n```text\n{why}\n```" for name, why in result.failures.items()]
    return "\n\n".join(blocks) + "\n"


def _figures(result: Result) -> str:
    medians = result.medians
    lead, *others = dict.fromkeys(metric for sample in medians.values() for metric in sample)
    rows = []
    for name, sample in medians.items():
        runs = [run.get(lead, "") for run in result.samples[name]]
        spread = f"{figure(min(runs))} to {figure(max(runs))}"
        rows.append(
            [name, figure(sample.get(lead, "")), spread, *(figure(sample.get(m, "")) for m in others)]
        )
    return table(["", lead, "range", *others], rows)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])
