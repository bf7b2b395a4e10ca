"""`tensorgate completion`: a shell's script, which shtab writes from the commands' own parsers."""

import argparse
from importlib import import_module
from pathlib import Path

import shtab

from tensorgate.cli import COMMANDS

_FLAGS_APART = {"ovms": "ovms.flags", "tfserving": "tfserving_flags", "triton": "triton.flags"}
_PATHS = ("sources", "source")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate completion", description="Print the script that completes the commands in a shell."
    )
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)
    return parser


def main(arguments: list[str]) -> int:
    shell = make_parser().parse_args(arguments).shell
    whole = argparse.ArgumentParser(prog="tensorgate")
    whole.add_argument("--version", action="store_true", help="print the version")
    commands = whole.add_subparsers()
    for name, summary in COMMANDS.items():
        parser = import_module(f"tensorgate.cli.{_FLAGS_APART.get(name, name)}").make_parser()
        for action in parser._actions:
            if (
                action.type is Path
                or action.dest in _PATHS
                or action.dest.endswith(("_path", "_file", "repository"))
            ):
                action.complete = shtab.FILE
        commands.add_parser(name, help=summary, parents=[parser], add_help=False)
    print(shtab.complete(whole, shell))
    return 0
