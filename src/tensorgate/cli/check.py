"""`tensorgate check`: load everything as `serve` would, and report."""

import argparse
import logging

from tensorgate.cli.flags import add_model_flags, model_defaults
from tensorgate.cli.logs import start_logging
from tensorgate.cli.report import print_servables
from tensorgate.engine import Engine


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tensorgate check", description="Load models and report on them.")
    add_model_flags(parser)
    flags = parser.parse_intermixed_args(arguments)
    start_logging("WARNING")
    logging.getLogger("tensorgate.repository.reconciler").disabled = True  # its errors are printed below

    with Engine(
        *flags.sources, poll_seconds=0, threads=flags.threads, defaults=model_defaults(flags)
    ) as engine:
        print_servables(engine, complete=True)
        problems = [str(problem) for problem in engine.repository.problems()]
        for name, entry in engine.catalog.entries.items():
            if not (entry.serving or entry.problem or entry.failures):
                problems.append(f"model {name!r}: no version found in {entry.spec.location!r}")
        if not engine.catalog.entries:
            problems.append("no model found")
    for problem in problems:
        print(f"problem: {problem}")
    return 1 if problems else 0
