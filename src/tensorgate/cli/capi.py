"""`tensorgate capi build`."""

import argparse
from pathlib import Path

from tensorgate.capi.build import build


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate capi",
        description="Build the C API: ovms.h, libovms_shared.so and a pkg-config file. "
        "The library runs this installation of Tensorgate. The build obeys CXX and CXXFLAGS.",
    )
    parser.add_argument("action", choices=["build"])
    parser.add_argument("prefix", type=Path, metavar="DIR", help="gets include/ and lib/")
    return parser


def main(arguments: list[str]) -> int:
    print(*build(make_parser().parse_args(arguments).prefix), sep="\n")
    return 0
