"""Flags that several commands share."""

import argparse
import math
import re
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from tensorgate.backends.registry import runtime_names
from tensorgate.config.files import plain_copy, read_text
from tensorgate.config.rollouts import RolloutSettings
from tensorgate.config.server import Media, ServerSettings, Tls, parse_domains, parse_origins
from tensorgate.config.sizes import parse_size
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.request_log import RequestLogSettings
from tensorgate.core.scheduling.settings import HANG_S, Batching, QueueLimits
from tensorgate.errors import ConfigError, brief

N = TypeVar("N", int, float)

STAND_IN_HANG_S = 600.0
"""The servers that we replace never give up on a run, so their users may have some that take minutes."""

SOURCE_HELP = (
    "a model file; a folder holding a model, its numbered versions, or such folders; "
    "a config.json; hf://org/name[/file]; or s3://, gs:// or az://"
)


_HUB_LIKE = re.compile(
    r"(?P<name>[^=/]+=)?(?:https://huggingface\.co/)?"
    r"(?P<model>(?P<owner>\w[\w.-]*)/(?![\w.-]*\.[a-z]+$)\w[\w.-]*(?:@[\w.-]+)?)"
)


def between(low: N, high: float = 2**53) -> Callable[[str], N]:
    """An argument type for numbers of the same kind as `low`."""

    def number(text: str) -> N:
        value = type(low)(text)
        if not (low <= value <= high and math.isfinite(value)):
            limits = f"{low} or more" if high == 2**53 else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text} is out of range; expected {limits}")
        return value

    return number


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {brief(text)}")
    return text.lower() in ("true", "t", "1")


SWITCH: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
"""A flag as OVMS and TensorFlow Serving have them, which may stand alone or take a truth value."""


def optional_path(text: str) -> Path | None:
    """Deployment templates often leave a flag in place with an empty value."""
    return Path(text) if text else None


def channel_arguments(text: str) -> tuple[tuple[str, int | str], ...]:
    pairs = []
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {brief(pair)}")
        is_number = value.removeprefix("-").isdecimal() and abs(int(value)) < 2**31
        pairs.append((key, int(value) if is_number else value))
    return tuple(pairs)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="[NAME=]SOURCE", help=SOURCE_HELP)
    group = parser.add_argument_group("models", "A model's own configuration overrides these.")
    add = group.add_argument
    add("--runtime", type=str.lower, choices=runtime_names(), help="default: chosen by the model's format")
    add("--device", type=str.upper, default="CPU", help="CPU, CUDA[:N], GPU[.N], NPU, AUTO (default: CPU)")
    add("--batching", type=_batching, default="auto", metavar="auto|off|ROWS", help="default: auto")
    add(
        "--threads",
        type=between(1, 4096),
        metavar="N",
        help="for all models together (default: the usable cores)",
    )
    add_isolation_flag(add)
    add(
        "--hang-seconds",
        type=between(0.1, 1e6),
        default=HANG_S,
        metavar="S",
        help="a run this long is stuck: its model turns unready, or its child is killed (default: 60)",
    )
    _add_queue_flags(add, "--max-queue", "--max-queue-bytes")
    add_remote_code_flag(add)


def suggest_hub(sources: Iterable[str]) -> None:
    """Raise for a source that is no path here, and looks like the name or the page of a model on the Hub."""
    for source in sources:
        if (found := _HUB_LIKE.fullmatch(source)) and not (
            Path(found["owner"]).exists() or Path(source).exists()
        ):
            meant = f"{found['name'] or ''}hf://{found['model']}"
            raise ConfigError(
                f"{source!r} does not exist here; for the model on the Hugging Face Hub, write {meant}"
            )


def add_remote_code_flag(add: Callable[..., object]) -> None:
    add(
        "--allow-remote-code",
        action="store_true",
        help="take pickles and Python models from a hub or a bucket; loading one runs its author's code",
    )


def add_stand_in_limit_flags(add: Callable[..., object], joint: str = "_") -> None:
    """For the commands that stand in for other servers, whose flags join their words with `joint`."""
    add(
        f"--hang{joint}seconds",
        type=between(0.1, 1e6),
        default=STAND_IN_HANG_S,
        metavar="S",
        help="a run this long is stuck (default: %(default)g)",
    )
    _add_queue_flags(add, f"--max{joint}queue", f"--max{joint}queue{joint}bytes")
    add_request_log_flags(add, joint)


def add_request_log_flags(add: Callable[..., object], joint: str) -> None:
    add(
        f"--access{joint}log",
        action="store_true",
        help="log every call, and not only the slow and the failed",
    )
    add(
        f"--slow{joint}seconds",
        type=between(0.0, 1e6),
        metavar="S",
        help="a call is slow if its answer, or a stream's first, takes longer (default: 5 times the usual)",
    )


def request_log_settings(flags: argparse.Namespace) -> RequestLogSettings:
    return RequestLogSettings(flags.access_log, flags.slow_seconds)


def add_watch_flag(add: Callable[..., object], joint: str = "_") -> None:
    add(
        f"--watch{joint}seconds",
        type=between(0.0, 1e6),
        default=RolloutSettings().watch_seconds,
        metavar="S",
        help="after a new version takes over, roll back on failures for this long (default: %(default)g)",
    )


def _add_queue_flags(add: Callable[..., object], requests: str, size: str) -> None:
    usual = QueueLimits()
    add(requests, type=between(1), default=usual.requests, metavar="N", help="default: %(default)s a model")
    add(size, type=between(1), default=usual.bytes, metavar="N", help="default: 1 GiB a model")


def queue_limits(flags: argparse.Namespace) -> QueueLimits:
    return QueueLimits(requests=flags.max_queue, bytes=flags.max_queue_bytes)


def add_isolation_flag(add: Callable[..., object]) -> None:
    add(
        "--isolation",
        choices=("auto", "process", "none"),
        default="auto",
        help="auto: models that could crash or hang the server run in shared processes (default); "
        "process: each in one of its own; none: all in the server",
    )


def model_defaults(flags: argparse.Namespace) -> ModelSpec:
    return ModelSpec(
        name="",
        runtime=flags.runtime,
        allow_remote_code=flags.allow_remote_code,
        device=flags.device,
        batching=flags.batching,
        queue=queue_limits(flags),
        isolation=flags.isolation,
        hang_s=flags.hang_seconds,
    )


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory").add_argument
    add(
        "--memory-budget",
        type=_size,
        metavar="SIZE",
        help="such as 4GiB, for the whole server: models load on first use, and idle ones are evicted",
    )
    add("--pin", action="append", default=[], metavar="NAME", help="never evict this model; may be repeated")


def add_limit_flags(add: Callable[..., object], usual: ServerSettings) -> None:
    add(
        "--max-request-bytes",
        type=between(1),
        default=usual.max_request_bytes,
        metavar="N",
        help="default: 1 GiB",
    )
    add(
        "--unready-seconds",
        type=between(0.0, 1e6),
        default=usual.unready_s,
        metavar="S",
        help="after SIGTERM, keep accepting requests this long while reporting unready (default: 0)",
    )
    add(
        "--drain-seconds",
        type=between(0.1, 1e6),
        default=usual.drain_s,
        metavar="S",
        help="then give accepted requests this long to finish (default: %(default)g)",
    )


def add_security_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("security").add_argument
    add("--api-key-file", type=Path, metavar="F", help="its first line is the key that clients must send")
    add("--admin-key-file", type=Path, metavar="F", help="likewise, for calls that change what is served")
    add_origins_flag(add, "--allowed-origins")
    _add_media_flags(add)
    add("--tls-cert", type=Path, metavar="F", help="a PEM certificate chain")
    add("--tls-key", type=Path, metavar="F", help="its PEM private key")
    add("--tls-client-ca", type=Path, metavar="F", help="require client certificates signed by this CA")
    add("--shared-memory", action="store_true", help="let clients on this host pass tensors in shared memory")


def _add_media_flags(add: Callable[..., object]) -> None:
    def domains(text: str) -> tuple[str, ...]:
        try:
            return parse_domains(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    add(
        "--allowed-media-domains",
        type=domains,
        action="extend",
        default=[],
        metavar="HOST,...",
        help="hosts from which a chat's pictures may be downloaded, or all for every public one",
    )
    add("--allowed-local-media-path", metavar="DIR", help="a folder from which a chat's pictures may be read")


def allowed_media(flags: argparse.Namespace) -> Media:
    folder = flags.allowed_local_media_path
    return Media(tuple(flags.allowed_media_domains), Path(folder).absolute() if folder else None)


def add_origins_flag(add: Callable[..., object], *names: str) -> None:
    def origins(text: str) -> tuple[str, ...]:
        try:
            return parse_origins(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    add(
        *names,
        type=origins,
        action="extend",
        default=[],
        metavar="ORIGIN,...",
        help="web pages that may call the server, such as https://app.example, or * (default: only its own)",
    )


def read_key(file: Path | None) -> str | None:
    if file is None:
        return None
    key = read_text(file).partition("\n")[0].strip()
    if not key:
        raise ConfigError(f"the first line of {str(file)!r} is empty; put the key there")
    return key


def read_tls(flags: argparse.Namespace) -> Tls | None:
    if not (flags.tls_cert or flags.tls_key or flags.tls_client_ca):
        return None
    if not (flags.tls_cert and flags.tls_key):
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    return load_tls(flags.tls_cert, flags.tls_key, flags.tls_client_ca)


def load_tls(chain: Path, secret: Path, client_ca: Path | None) -> Tls:
    certificate, key = _pem(chain, "CERTIFICATE"), _pem(secret, "PRIVATE KEY")
    if b"ENCRYPTED" in key:
        raise ConfigError(f"{str(secret)!r} has a passphrase; remove it with `openssl pkey`")
    try:
        _load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), chain, secret)
    except ssl.SSLError as error:
        raise ConfigError(f"{str(secret)!r} is not the key of {str(chain)!r} ({error.reason})") from None
    return Tls(certificate, key, _pem(client_ca, "CERTIFICATE") if client_ca else None)


def client_tls(ca: Path | None, certificate: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    """For a command that calls a server. It trusts only `ca`, or without one, what the system trusts."""
    file = ca
    try:
        trusted = _pem(ca, "CERTIFICATE").decode("ascii", "ignore") if ca else None
        context = ssl.create_default_context(cadata=trusted)
        if file := certificate:
            _load_identity(context, file, key)
    except ssl.SSLError as error:
        raise ConfigError(f"cannot use {str(file)!r} for TLS: {error.strerror}") from None
    return context


def _load_identity(context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
    with plain_copy(certificate) as chain, plain_copy(key or certificate) as secret:
        context.load_cert_chain(chain, secret)


def _pem(file: Path, label: str) -> bytes:
    content = read_text(file, errors="ignore").encode()  # a block is ASCII, unlike the notes around it
    if f"{label}-----".encode() not in content:
        raise ConfigError(f"{str(file)!r} holds no {label.lower()} in PEM form")
    return content


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _batching(text: str) -> str | Batching:
    if text.lower() in ("auto", "off"):
        return text.lower()
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected auto, off or a number of rows, not {text!r}")
    return Batching(max_size=int(text))
