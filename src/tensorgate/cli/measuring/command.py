"""What `bench` and `tune` share: the flags for inputs, a progress bar, tables and result files."""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import orjson
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tensorgate.cli.measuring.samples import InputOptions, Shape
from tensorgate.cli.output import format_table
from tensorgate.config.files import prefixed
from tensorgate.core.tensors import MAX_RANK
from tensorgate.errors import ConfigError

BAD_RESULT = 3
"""The exit code when the measuring worked, and what it found is bad."""


def add_input_flags(
    parser: argparse.ArgumentParser, files: str = "a .json, .npy or .npz file; repeatable"
) -> None:
    add = parser.add_argument_group(
        "inputs", "Without files, they are made up to suit the model."
    ).add_argument
    add("--inputs", type=Path, action="append", metavar="F", help=files)
    add("--split", action="store_true", help="send each row of those files as a request of its own")
    add("--shape", type=_shape, action="append", metavar="[NAME=]1,128", help="of made-up inputs; repeatable")


def read_input_options(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> InputOptions:
    if flags.inputs and flags.shape:
        parser.error("--shape is for made-up inputs, so it does not go with --inputs")
    if flags.split and not flags.inputs:
        parser.error("--split needs --inputs")
    return InputOptions(flags.inputs or (), flags.split, dict(flags.shape or ()))


def _shape(text: str) -> tuple[str | None, Shape]:
    name, _, dims = text.rpartition("=")
    sizes = re.split(r"\s*[,x]\s*", dims.strip(" []()"))
    if len(sizes) > MAX_RANK or not all(re.fullmatch(r"[0-9]{1,9}", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 1,128 or NAME=1,128, not {text!r}")
    return name or None, tuple(map(int, sizes))


def progress_bar() -> Progress:
    """Shown only on a terminal. It redraws seldom, because it takes its time from what is measured."""
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 0) -> None:
    """The first column and the last `words` hold text, and the others figures."""
    print(f"\n{format_table(headings, rows, range(1, len(headings) - words))}\n")


class ResultFiles:
    """The files that a command will write. They are checked first, so that no measuring is wasted."""

    def __init__(self, files: Iterable[Path | None], overwrite: bool) -> None:
        self._overwrite = overwrite
        wanted = [file for file in files if file]
        if len({file.resolve() for file in wanted}) < len(wanted):
            raise ConfigError("two results would go to the same file")
        for file in wanted:
            if file.is_dir() or not os.access(file.absolute().parent, os.W_OK):
                raise ConfigError(
                    f"cannot write {str(file)!r}; name a file in a folder that you may write to"
                )
            if file.exists() and not overwrite:
                raise ConfigError(f"{str(file)!r} exists; name another file, or pass --overwrite")

    def write(self, file: Path, text: str) -> None:
        mode = "w" if self._overwrite else "x"
        with prefixed(f"cannot write {str(file)!r}", OSError), file.open(mode, encoding="utf-8") as opened:
            opened.write(text)
        print(f"Wrote {str(file)!r}")

    def write_json(self, file: Path | None, value: object) -> None:
        if file:
            self.write(file, orjson.dumps(value, option=orjson.OPT_INDENT_2).decode() + "\n")
