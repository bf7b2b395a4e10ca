"""The `tensorgate` command. Each subcommand is a module with a `main(arguments) -> exit code`."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from tensorgate import __version__
from tensorgate.cli import output
from tensorgate.errors import Error

COMMANDS = {
    "serve": "serve models over REST and gRPC",
    "ovms": "the same, with the flags and files of OpenVINO Model Server",
    "tfserving": "the same, with the flags and files of tensorflow_model_server",
    "triton": "the same, with the flags and repositories of tritonserver",
    "pull": "download a model from the Hugging Face Hub, and convert it if needed",
    "check": "load models, and print their signatures and problems",
    "bench": "measure a model on any KServe server, or compare the answers of two",
    "tune": "find a model's fastest settings on this machine, and write a config.json",
    "list": "list the models of a running server",
    "rollout": "watch, promote or roll back the versions of a running server",
    "capi": "build the C library and header that stand in for OVMS's",
    "completion": "print the script that completes these commands in a shell",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tensorgate",
        usage="tensorgate COMMAND [ARGUMENTS]",
        description="An inference server. `tensorgate COMMAND --help` describes a command.",
        epilog="commands:\n" + "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tensorgate {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    arguments = sys.argv[1:] if arguments is None else arguments
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    # NumPy only moves data here, so its BLAS need not start a thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return int(import_module(f"{__name__}.{command}").main([*arguments[1:]]))
    except Error as error:
        output.tell(f"tensorgate: {error}", logging.ERROR)
        return 1
    except KeyboardInterrupt:
        return 130
