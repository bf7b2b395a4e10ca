"""`tensorgate list`: what a running server serves."""

import argparse
import json

from tensorgate.cli import remote
from tensorgate.cli.output import format_table, printable

TIMEOUT_S = 30


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate list", description="List the models of a running server."
    )
    remote.add_server_flags(parser, "its first line is the API key")
    return parser


def main(arguments: list[str]) -> int:
    flags = remote.parse(make_parser(), arguments)
    document = remote.call(flags, "/v2/models", None, {"models"}, TIMEOUT_S)
    if flags.json:
        print(json.dumps(document, indent=2))
        return 0
    rows = [
        (
            model["name"],
            ", ".join(model["versions"]),
            model["state"],
            model["platform"],
            model["reason"] or " ".join(model["routes"]),
        )
        for model in document["models"]
    ]
    headings = ("Model", "Versions", "State", "Runtime", "Routes or reason")
    print(format_table(headings, ([*map(printable, row)] for row in rows)) if rows else "no models")
    return 0
