"""`tensorgate rollout`: watch and steer the rollouts of a running server."""

import argparse
import json
from typing import Any
from urllib.parse import quote

from tensorgate.cli import remote
from tensorgate.cli.flags import between

TIMEOUT_S = 600
"""A command waits for the load that it causes."""


def main(arguments: list[str]) -> int:
    flags = remote.parse(make_parser(), arguments)
    path = f"/v2/rollouts/{quote(flags.name or '', safe='', errors='replace')}"
    body = None
    if flags.action != "status":
        path += f"/{flags.route}"
        body = json.dumps({key: getattr(flags, key) for key in flags.keys}).encode()
    document = remote.call(flags, path, body, {"rollouts", "held"}, TIMEOUT_S)
    if flags.json:
        print(json.dumps(document, indent=2))
    else:
        for state in document.get("rollouts", [document]):
            print("\n  ".join(_lines(state)))
    return 0


def make_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    remote.add_server_flags(common, "its first line is the admin key, or for status either key")

    parser = argparse.ArgumentParser(prog="tensorgate rollout", description="Watch and steer rollouts.")
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str, route: str = "", *keys: str) -> Any:
        sub = actions.add_parser(name, help=summary, description=summary, parents=[common])
        sub.add_argument("name", metavar="MODEL", nargs=None if route else "?")
        sub.set_defaults(route=route, keys=keys)
        return sub.add_argument

    version = {"type": between(0, 2**63 - 1), "metavar": "VERSION"}
    action("status", "show what serves, is on trial or is held back")
    add = action("promote", "make a version that is on trial or held back the default", "promote", "version")
    add("version", nargs="?", help="default: the one on trial, else the highest that waits", **version)
    add = action("rollback", "end a trial, or go back to the version before", "rollback", "to")
    add("--to", help="go back to this one", **version)
    add = action("canary", "set the share of calls that the version on trial answers", "traffic", "percent")
    add("percent", type=between(0.0, 100), metavar="PERCENT")
    add = action("shadow", "give the version on trial copies of the other calls", "traffic", "shadow")
    add("--off", dest="shadow", action="store_false", help="stop that")
    add = action("label", "point a label at a serving version", "label", "label", "version")
    add("label", metavar="LABEL")
    add(
        "version",
        type=lambda text: None if text.lower() == "none" else _version(text),
        metavar="VERSION|none",
    )
    return parser


def _version(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a version number or none, not {text!r}")
    return int(text)


def _lines(state: dict[str, Any]) -> list[str]:
    default = (
        "no version serves" if state["default"] is None else f"version {state['default']} is the default"
    )
    samples = f"{state['samples']} sample{'s' * (state['samples'] != 1)}"
    lines = [f"{state['name']}: {default}; serving {state['serving']}; {samples}"]
    lines += [f"version {version} is settling" for version in state["settling"]]
    if trial := state["trial"]:
        faults = trial["failed"] + trial["doubtful"]
        end = (
            f"promoted after {trial['promote_after']} calls" if trial["promote_after"] else "promoted by hand"
        )
        lines.append(
            f"version {trial['version']} is on trial with {trial['percent']:g}% of the calls"
            f"{' and copies of the rest' if trial['shadow'] else ''}: "
            f"{trial['answered']} answered, {faults} failed; it is {end}"
        )
        if not (trial["percent"] or trial["shadow"]):
            lines.append("it gets no calls, so it waits for `rollout canary`, `promote` or `rollback`")
    if watch := state["watch"]:
        lines.append(
            f"version {watch['version']} is watched for {watch['seconds_left']} s more, "
            f"with version {watch['previous']} standing by: {watch['failed']} failed"
        )
    lines += [f"an old copy of version {version} is finishing its sequences" for version in state["draining"]]
    lines += [f"version {held['version']} is {held['reason']}" for held in state["held"]]
    lines += [f"label {label} is version {version}" for label, version in sorted(state["labels"].items())]
    if not state["durable"]:
        why = state["storage_error"] or "it is being stored"
        lines.append(f"this is in force but not yet durable, so a restart would forget it: {why}")
    return lines
