"""`tensorgate tune`: measure a model's settings on this machine, and write the best as a config.json."""

import argparse
import logging
import math
import shlex
import time
from pathlib import Path

from tensorgate.cli.flags import between
from tensorgate.cli.measuring.command import (
    BAD_RESULT,
    ResultFiles,
    add_input_flags,
    print_table,
    progress_bar,
    read_input_options,
)
from tensorgate.cli.measuring.samples import describe
from tensorgate.cli.measuring.sweep import figure
from tensorgate.cli.measuring.tuning import TuningResult, tune
from tensorgate.cli.measuring.tuning.candidates import Candidate, Candidates
from tensorgate.cli.measuring.tuning.measurement import Goal, typical
from tensorgate.cli.measuring.tuning.subject import DEFAULT, TunedModel, find_subject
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
    subject = find_subject(flags.source, flags.model)
    output = _output(subject, flags.output)
    results = ResultFiles([output, flags.json], flags.overwrite)
    goal, cores = Goal(flags.concurrency, flags.p99_ms), flags.threads or core_budget()
    start_logging("ERROR")
    logging.getLogger("tensorgate.repository.reconciler").disabled = True  # its errors are printed below

    with Candidates(subject, input_options, goal, cores, flags.lower_precision) as candidates:
        print(f"{subject.name!r} on {cores} cores\nRequests: {describe(candidates.samples)}", flush=True)
        tune_process()
        with progress_bar() as progress:
            task, began = progress.add_task("", total=flags.seconds), time.monotonic()

            def report(step: str) -> None:
                done_s = min(time.monotonic() - began, 0.95 * flags.seconds)
                progress.update(task, completed=done_s, description=step)

            choice = tune(candidates, flags.seconds, report)

    tried = list(candidates.tried.values())
    _print_candidates(tried)
    print(_verdict(choice))
    met = _print_latency(candidates.tried[choice.settings], goal)
    config = subject.config(choice.settings)
    try:
        results.write(output, config)
    except ConfigError:
        print(config)
        raise
    rows = [
        {"settings": each.settings.keys(), "readings": [reading._asdict() for reading in each.readings]}
        | {key: getattr(each, key) for key in ("against_default", "alone_ms", "error", "refusal")}
        for each in tried
    ]
    confirmation = choice.confirmation and choice.confirmation._asdict()
    results.write_json(
        flags.json, {"chosen": choice.settings.keys(), "confirmation": confirmation, "tried": rows}
    )
    budget = ["--threads", str(flags.threads)] if flags.threads else []
    print(f"Serve it with: {shlex.join(['tensorgate', 'serve', str(output), *budget])}")
    return 0 if met else BAD_RESULT


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate tune", description="Find a model's fastest settings on this machine, and write them."
    )
    parser.add_argument("source", metavar="[NAME=]SOURCE", help="whatever `tensorgate serve` takes")
    parser.add_argument("--model", metavar="NAME", help="which one, if the source has several")
    add_input_flags(parser)
    add = parser.add_argument_group("goal", "It is the highest rate, within these limits.").add_argument
    add("--p99-ms", type=between(0.001), default=math.inf, metavar="X", help="default: no limit")
    add("--concurrency", type=between(1, 1024), default=32, metavar="N", help="calls in flight (default: 32)")
    add("--threads", type=between(1, 4096), metavar="N", help="cores to use (default: the usable ones)")
    add(
        "--lower-precision",
        type=between(0.001, 1.0),
        metavar="ERROR",
        help="also try it, and allow this relative error on --inputs, such as 0.05",
    )
    add(
        "--seconds", type=between(0.1, 3600), default=60.0, metavar="S", help="to aim at in all (default: 60)"
    )
    add = parser.add_argument_group("results").add_argument
    add(
        "--output", type=Path, metavar="F", help="default: config.json, or NAME.tuned.json beside a NAME.json"
    )
    add("--json", type=Path, metavar="F", help="write all the figures")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    return parser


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
        rows.append([str(each.settings), ratio, str(reading.in_flight), *figures, f"{each.error:.1g}"])
    headings = ["Runs x threads", "Gain", "In flight", "Rate/s", "p50 ms", "p99 ms", "Alone ms", "Error"]
    print_table(headings, rows)
    print("Gain compares neighbouring runs. The other figures are from different moments, so they drift.")
    for each in tried:
        if each.refusal:
            print(f"Left out {each.settings}: {each.refusal}")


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
