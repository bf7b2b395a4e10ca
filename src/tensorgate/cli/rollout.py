"""`tensorgate rollout`: watch and steer the rollouts of a running server."""

import argparse
import json
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from tensorgate.cli.flags import between, client_tls, read_key
from tensorgate.errors import ConfigError, Error, Unavailable

TIMEOUT_S = 600
"""A command waits for the load that it causes."""


def main(arguments: list[str]) -> int:
    flags = (parser := _parser()).parse_args(arguments)
    if flags.tls_key and not flags.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    path = f"/v2/rollouts/{quote(flags.name or '', safe='', errors='replace')}"
    if flags.action == "status":
        document = _call(flags, path, None)
    else:
        body = {key: getattr(flags, key) for key in flags.keys}
        document = _call(flags, f"{path}/{flags.route}", json.dumps(body).encode())
    if flags.json:
        print(json.dumps(document, indent=2))
    else:
        for state in document.get("rollouts", [document]):
            print("\n  ".join(_lines(state)))
    return 0


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument_group("server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add(
        "--key-file", type=Path, metavar="F", help="its first line is the admin key, or for status either key"
    )
    add("--tls-ca", type=Path, metavar="F", help="trust this CA")
    add("--tls-cert", type=Path, metavar="F", help="a client certificate")
    add("--tls-key", type=Path, metavar="F", help="its private key")
    add("--json", action="store_true", help="print the server's reply as it is")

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


def _call(flags: argparse.Namespace, path: str, body: bytes | None) -> dict[str, Any]:
    url = (flags.url if "://" in flags.url else f"http://{flags.url}").rstrip("/")
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigError(f"--url is {flags.url!r}; expected http://HOST:PORT or https://HOST:PORT")
    opener = build_opener(
        ProxyHandler({}), HTTPSHandler(context=client_tls(flags.tls_ca, flags.tls_cert, flags.tls_key))
    )
    try:
        request = Request(url + path, body, {"Content-Type": "application/json"})
        if key := read_key(flags.key_file):
            request.add_unredirected_header("Authorization", f"Bearer {key}".encode().decode("latin-1"))
        with opener.open(request, timeout=TIMEOUT_S) as reply:
            document = _document(reply.read())
    except HTTPError as error:
        with error:
            raise Error(_document(error.read()).get("error") or f"{url} answered {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise Unavailable(f"cannot reach {url}: {getattr(error, 'reason', error)}; check --url") from None
    if not document.keys() & {"rollouts", "held"}:
        raise Error(f"{url} does not answer as a Tensorgate server does; check --url")
    return document


def _document(content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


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
