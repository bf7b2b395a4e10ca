"""`tensorgate pull`: fetch a model, convert it if it needs that, and print where it lies."""

import argparse
from pathlib import Path
from typing import get_args

from tensorgate.backends.huggingface import MODEL_FILES
from tensorgate.cli.flags import add_remote_code_flag
from tensorgate.cli.output import add_log_flags, start_logging
from tensorgate.config.generative import Task
from tensorgate.repository.pulling import PullOptions, pull
from tensorgate.repository.pulling.selection import WEIGHT_FORMATS


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate pull", description="Download a model, convert it if needed, and print its path."
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="hf://org/name[@revision][/file], or a folder with a PyTorch model")
    add("--to", type=Path, metavar="FOLDER", help="default: the cache, where `serve hf://...` finds it")
    add(
        "--task",
        type=lambda task: task.lower().replace("-", "_"),
        choices=get_args(Task),
        metavar="TASK",
        help=f"{', '.join(MODEL_FILES)} (default: recognised from the model's files)",
    )
    add(
        "--weight-format",
        type=str.lower,
        choices=WEIGHT_FORMATS,
        help="convert to this (default: convert only if needed; int8 for text generation, else fp32)",
    )
    add("--overwrite", action="store_true", help="replace what an earlier pull left")
    add_remote_code_flag(add)
    add_log_flags(parser)
    return parser


def main(arguments: list[str]) -> int:
    flags = make_parser().parse_args(arguments)
    start_logging(flags.log_level, flags.log_format)
    options = PullOptions(flags.task, flags.weight_format, allow_remote_code=flags.allow_remote_code)
    print(pull(flags.source, options, flags.to, flags.overwrite).path)
    return 0
