"""For the commands that ask a running server: their flags, and the call."""

import argparse
import json
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from tensorgate.cli.flags import client_tls, read_key
from tensorgate.errors import ConfigError, Error, Unavailable


def add_server_flags(parser: argparse.ArgumentParser, key_help: str) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--key-file", type=Path, metavar="F", help=key_help)
    add("--tls-ca", type=Path, metavar="F", help="trust this CA")
    add("--tls-cert", type=Path, metavar="F", help="a client certificate")
    add("--tls-key", type=Path, metavar="F", help="its private key")
    add("--json", action="store_true", help="print the server's reply as it is")


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    flags = parser.parse_args(arguments)
    if flags.tls_key and not flags.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    return flags


def call(
    flags: argparse.Namespace, path: str, body: bytes | None, expected: set[str], timeout_s: float
) -> dict[str, Any]:
    """The server's reply, which must have one of the `expected` keys."""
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
        with opener.open(request, timeout=timeout_s) as reply:
            document = _document(reply.read())
    except HTTPError as error:
        with error:
            raise Error(_document(error.read()).get("error") or f"{url} answered {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise Unavailable(f"cannot reach {url}: {getattr(error, 'reason', error)}; check --url") from None
    if not document.keys() & expected:
        raise Error(f"{url} does not answer as a Tensorgate server does; check --url")
    return document


def _document(content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
