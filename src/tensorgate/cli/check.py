"""`tensorgate check`: load everything as `serve` would, and report."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from tensorgate.cli.flags import add_model_flags, model_defaults, suggest_hub
from tensorgate.cli.output import start_logging
from tensorgate.cli.report import print_servables
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.engine import ServerCore
from tensorgate.engine.triton.layers import Layer
from tensorgate.pipelines.drawing import as_mermaid, as_text
from tensorgate.pipelines.pipeline import Pipeline


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorgate check", description="Load models and report on them.")
    add_model_flags(parser)
    parser.add_argument("--mermaid", action="store_true", help="print only the pipelines, as Mermaid charts")
    return parser


def main(arguments: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(arguments)
    suggest_hub(flags.sources)
    start_logging("WARNING")
    logging.getLogger("tensorgate.repository.reconciler").disabled = True  # its errors are printed below

    with ServerCore(
        *flags.sources, poll_seconds=0, threads=flags.threads, defaults=model_defaults(flags)
    ) as engine:
        draw = as_mermaid if flags.mermaid else as_text
        drawings = [draw(each.spec.name, each.topology, each.nodes) for each in _pipelines(engine)]
        if not flags.mermaid:
            print_servables(engine, complete=True)
        for number, drawing in enumerate(drawings):
            print(drawing if flags.mermaid and not number else f"\n{drawing}")
        problems = [str(problem) for problem in engine.repository.problems()]
        for name, entry in engine.catalog.entries.items():
            if not (entry.serving or entry.problem or entry.failures):
                problems.append(f"model {name!r}: no version found in {entry.spec.location!r}")
        if not engine.catalog.entries:
            problems.append("no model found")
        elif flags.mermaid and not (drawings or problems):
            problems.append("there is no pipeline to draw")
    for problem in problems:
        print(f"problem: {problem}", file=sys.stderr if flags.mermaid else sys.stdout)
    return 1 if problems else 0


def _pipelines(engine: ServerCore) -> Iterator[Pipeline]:
    for loaded in filter(None, (entry.latest for entry in engine.catalog.entries.values())):
        if isinstance(loaded.servable, Pipeline):
            yield loaded.servable
        elif isinstance(spec := loaded.copy.recipe.spec, PipelineSpec):  # in a layer, or another process
            with closing(engine.builder(replace(spec, isolation="none"), None, loaded.stats)) as built:
                twin = built.innermost if isinstance(built, Layer) else built
                assert isinstance(twin, Pipeline)
                yield twin
