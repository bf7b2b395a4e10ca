"""`tensorgate tune`: measure a model's settings on this machine, and write the best as a config.json."""

import argparse
import logging
import math
import os
import shlex
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorgate.cli.flags import between
from tensorgate.cli.measuring.command import (
    BAD_RESULT,
    ResultFiles,
    add_input_flags,
    print_table,
    progress_bar,
    read_input_options,
)
from tensorgate.cli.measuring.sweep import figure
from tensorgate.cli.measuring.tuning import TuningResult, tune
from tensorgate.cli.measuring.tuning.accuracy import MEASURES, Bound, Measure
from tensorgate.cli.measuring.tuning.candidates import Candidate, Candidates
from tensorgate.cli.measuring.tuning.measurement import Goal, typical
from tensorgate.cli.measuring.tuning.quantization import quantize, versions
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Overrides, TunedModel, find_subject
from tensorgate.cli.output import start_logging
from tensorgate.core.scheduling.threads import core_budget
from tensorgate.errors import ConfigError
from tensorgate.server.tuning import tune_process


def main(arguments: list[str]) -> int:
    parser = make_parser()
    flags = parser.parse_args(arguments)
    input_options = read_input_options(parser, flags)
    if flags.lower_precision and not flags.inputs:
        parser.error("--lower-precision needs --inputs, since made-up ones say nothing about accuracy")
    if (flags.measure or flags.to) and not flags.lower_precision:
        parser.error("--measure and --to need --lower-precision")
    bound = Bound(flags.lower_precision, dict(flags.measure or ())) if flags.lower_precision else None
    subject = find_subject(flags.source, flags.model)
    output = _output(subject, flags.output)
    results = ResultFiles([output, flags.json], flags.overwrite)
    destination = _destination(subject, output, flags.to)
    if bound:
        versions.check_destination(destination)
    goal, cores = Goal(flags.concurrency, flags.p99_ms), flags.threads or core_budget()
    start_logging("ERROR")
    logging.getLogger("tensorgate.repository.reconciler").disabled = True  # its errors are printed below

    with (
        TemporaryDirectory() as scratch,
        Candidates(subject, input_options, goal, cores, bound) as candidates,
    ):
        print(f"{subject.name!r} on {cores} cores\nRequests: {candidates.workload.summary}", flush=True)
        tune_process()
        with progress_bar() as progress:
            task = progress.add_task("", total=flags.seconds)
            quantized, not_made = (
                quantize(
                    candidates,
                    destination,
                    Path(scratch),
                    lambda step: progress.update(task, description=step),
                )
                if bound
                else ([], [])
            )
            began = time.monotonic()

            def report(step: str) -> None:
                done_s = min(time.monotonic() - began, 0.95 * flags.seconds)
                progress.update(task, completed=done_s, description=step)

            choice = tune(candidates, flags.seconds, report, quantized)

        tried = list(candidates.tried.values())
        _print_candidates(tried)
        for reason in not_made:
            print(f"Did not try {reason}")
        _print_accuracy(candidates)
        print(_verdict(choice))
        met = _print_latency(candidates.tried[choice.settings], goal)
        chosen = _publish(choice.settings, candidates, destination)

    config = subject.config(chosen)
    try:
        results.write(output, config)
    except ConfigError:
        print(config)
        raise
    figures = {
        "chosen": subject.changes(chosen),
        "version": str(chosen.int8.folder) if chosen.int8 else None,
        "confirmation": choice.confirmation and choice.confirmation._asdict(),
        "tried": [_figures(each) | {"chosen": each.settings == choice.settings} for each in tried],
    }
    results.write_json(flags.json, figures)
    budget = ["--threads", str(flags.threads)] if flags.threads else []
    print(f"Serve it with: {shlex.join(['tensorgate', 'serve', str(output), *budget])}")
    return 0 if met else BAD_RESULT


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate tune", description="Find a model's fastest settings on this machine, and write them."
    )
    parser.add_argument("source", metavar="[NAME=]SOURCE", help="whatever `tensorgate serve` takes")
    parser.add_argument("--model", metavar="NAME", help="which one, if the source has several")
    add_input_flags(parser, "a .json, .npy or .npz file, or texts or pictures for a task; repeatable")
    add = parser.add_argument_group("goal", "It is the highest rate, within these limits.").add_argument
    add("--p99-ms", type=between(0.001), default=math.inf, metavar="X", help="default: no limit")
    add("--concurrency", type=between(1, 1024), default=32, metavar="N", help="calls in flight (default: 32)")
    add("--threads", type=between(1, 4096), metavar="N", help="cores to use (default: the usable ones)")
    add(
        "--lower-precision",
        type=between(0.001, 1.0),
        metavar="ERROR",
        help="also try INT8 and BF16, and allow this error on --inputs, such as 0.02",
    )
    add(
        "--measure",
        type=_measure,
        action="append",
        metavar="[OUTPUT=]KIND",
        help=f"of that error: {', '.join(MEASURES)}; repeatable (default: by the task, or relative)",
    )
    add(
        "--seconds", type=between(0.1, 3600), default=60.0, metavar="S", help="to aim at in all (default: 60)"
    )
    add = parser.add_argument_group("results").add_argument
    add(
        "--output", type=Path, metavar="F", help="default: config.json, or NAME.tuned.json beside a NAME.json"
    )
    add("--to", type=Path, metavar="DIR", help="gets an INT8 version (default: a new NAME.int8 by --output)")
    add("--json", type=Path, metavar="F", help="write all the figures")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    return parser


def _measure(text: str) -> tuple[str | None, Measure]:
    output, _, kind = text.rpartition("=")
    for measure in MEASURES:
        if kind.strip().lower().replace("_", "-") == measure:
            return output or None, measure
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(MEASURES)}, not {kind!r}")


def _destination(subject: TunedModel, output: Path, given: Path | None) -> Path:
    """The model's own folder is never the default, since a server may be watching it."""
    folder = (given or versions.new_folder(output, subject.name)).expanduser()
    if folder.resolve() == Path(subject.location).resolve():
        return Path(subject.location)
    return Path(os.path.abspath(folder))  # noqa: PTH100 - links must stay unresolved


def _publish(settings: Overrides, candidates: Candidates, destination: Path) -> Overrides:
    """The same settings, with their INT8 version in its place."""
    if not settings.int8:
        return settings
    folder = versions.publish(settings.int8.folder, destination, candidates.version)
    print(f"Wrote {str(folder)!r}")
    return replace(settings, int8=replace(settings.int8, folder=folder))


def _figures(candidate: Candidate) -> dict[str, Any]:
    int8 = candidate.settings.int8
    return {
        "settings": candidate.settings.keys(),
        "int8": int8 and {"method": int8.method, "layers": int8.layers, "kept": int8.kept},
        "readings": [reading._asdict() for reading in candidate.readings],
    } | {
        key: getattr(candidate, key)
        for key in ("against_default", "alone_ms", "error", "by_measure", "refusal")
    }


def _output(subject: TunedModel, given: Path | None) -> Path:
    source = subject.config_file
    output = given or (source.with_suffix(".tuned.json") if source else Path("config.json"))
    if output.suffix.lower() != ".json":
        raise ConfigError(f"--output {str(output)!r} must end in .json, or `serve` would not take it")
    if source and output.parent.resolve() != source.parent.resolve():
        raise ConfigError(f"--output must be beside {str(source)!r}, whose relative paths start there")
    return output


def _print_candidates(tried: list[Candidate]) -> None:
    measured = [each for each in tried if each.readings and not each.refusal]
    rows = []
    for each in sorted(measured, key=lambda each: -(each.against_default or 0)):
        reading = typical(each.readings)
        figures = map(figure, (reading.rate, reading.p50_ms, reading.p99_ms, each.alone_ms or 0))
        ratio = f"{each.against_default:.2f}x"
        rows.append([str(each.settings), ratio, str(reading.in_flight), *figures, f"{each.error:.2g}"])
    headings = ["Runs x threads", "Gain", "In flight", "Rate/s", "p50 ms", "p99 ms", "Alone ms", "Error"]
    print_table(headings, rows)
    print("Gain compares neighbouring runs. The other figures are from different moments, so they drift.")
    for each in tried:
        if each.refusal:
            print(f"Left out {each.settings}: {each.refusal}")


def _print_accuracy(candidates: Candidates) -> None:
    """One row for each way of lowering precision, whatever its layouts."""
    rows = {
        str(each.settings.int8 or "smaller floats"): [
            f"{each.by_measure[measure]:.2g}" for measure in MEASURES
        ]
        for each in candidates.tried.values()
        if each.by_measure
    }
    if not rows:
        return
    print_table(["Error by measure", *MEASURES], ([name, *row] for name, row in rows.items()))
    print(
        "Judged " + ", ".join(f"{name!r} by {measure}" for name, measure in candidates.measures.items()) + "."
    )
    if any(settings.int8 for settings in candidates.tried):
        counts = len(candidates.calibration), len(candidates.held_out)
        print("INT8 was calibrated on {} requests, and judged on {} others.".format(*counts))


def _verdict(choice: TuningResult) -> str:
    if not (found := choice.confirmation):
        return "Kept the default: it won the search."
    evidence = (
        f"{found.gain:.2f}x the default over {found.rounds} alternating rounds "
        f"({found.lowest:.2f}x to {found.highest:.2f}x)"
    )
    if choice.settings == DEFAULT:
        return (
            f"Kept the default: the best rival ({choice.challenger}) gave {evidence}, which is no clear gain."
        )
    return f"Chose {choice.settings}: {evidence}."


def _print_latency(chosen: Candidate, goal: Goal) -> bool:
    """Returns whether the limit on p99, if there is one, was kept."""
    if goal.p99_ms == math.inf:
        return True
    within = [reading for reading in chosen.readings if reading.p99_ms <= goal.p99_ms]
    met = 2 * len(within) >= len(chosen.readings)
    reading = typical(within if met else chosen.readings)
    load = f"{reading.in_flight} in flight and {figure(reading.rate)} calls a second"
    print(
        f"It {'kept within' if met else 'MISSED'} a p99 of {goal.p99_ms:g} ms: {figure(reading.p99_ms)} ms "
        f"at {load}. The network adds to that."
    )
    return met
