"""`tensorgate check`: load everything as `serve` would, and report."""

import argparse
import logging
import sys

from tensorgate.cli.flags import add_model_flags, model_defaults
from tensorgate.cli.logs import start_logging
from tensorgate.cli.report import print_servables
from tensorgate.engine import Engine
from tensorgate.pipelines.drawing import as_mermaid, as_text
from tensorgate.pipelines.pipeline import Pipeline


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tensorgate check", description="Load models and report on them.")
    add_model_flags(parser)
    parser.add_argument("--mermaid", action="store_true", help="print only the pipelines, as Mermaid charts")
    flags = parser.parse_intermixed_args(arguments)
    start_logging("WARNING")
    logging.getLogger("tensorgate.repository.reconciler").disabled = True  # its errors are printed below

    with Engine(
        *flags.sources, poll_seconds=0, threads=flags.threads, defaults=model_defaults(flags)
    ) as engine:
        servables = [entry.latest.servable for entry in engine.catalog.entries.values() if entry.latest]
        pipelines = [servable for servable in servables if isinstance(servable, Pipeline)]
        if flags.mermaid:
            print(*map(as_mermaid, pipelines), sep="\n\n")
        else:
            print_servables(engine, complete=True)
            for pipeline in pipelines:
                print(f"\n{as_text(pipeline)}")
        problems = [str(problem) for problem in engine.repository.problems()]
        for name, entry in engine.catalog.entries.items():
            if not (entry.serving or entry.problem or entry.failures):
                problems.append(f"model {name!r}: no version found in {entry.spec.location!r}")
        if not engine.catalog.entries:
            problems.append("no model found")
        elif flags.mermaid and not (pipelines or problems):
            problems.append("there is no pipeline to draw")
    for problem in problems:
        print(f"problem: {problem}", file=sys.stderr if flags.mermaid else sys.stdout)
    return 1 if problems else 0
