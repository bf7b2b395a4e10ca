"""The flags of `tritonserver`."""

import argparse
import re
from typing import Any, NoReturn, get_args

from tensorgate import __version__
from tensorgate.cli.flags import (
    add_isolation_flag,
    add_origins_flag,
    add_remote_code_flag,
    add_stand_in_limit_flags,
    between,
    optional_path,
)
from tensorgate.config.server import Api
from tensorgate.errors import ConfigError, brief
from tensorgate.repository.triton import Mode

IGNORED = (
    "backend-directory",
    "buffer-manager-thread-count",
    "cache-directory",
    "cuda-memory-pool-byte-size",
    "cuda-virtual-address-size",
    "enable-peer-access",
    "grpc-http2-max-ping-strikes",
    "grpc-http2-max-pings-without-data",
    "grpc-http2-min-recv-ping-interval-without-data",
    "grpc-infer-allocation-pool-size",
    "grpc-infer-response-compression-level",
    "grpc-infer-thread-count",
    "grpc-keepalive-permit-without-calls",
    "grpc-max-response-pool-size",
    "host-policy",
    "http-thread-count",
    "metrics-interval-ms",
    "min-supported-compute-capability",
    "model-load-gpu-limit",
    "model-load-thread-count",
    "pinned-memory-pool-byte-size",
    "rate-limit",
    "rate-limit-resource",
    "repoagent-directory",
    "sagemaker-address",
    "sagemaker-port",
    "sagemaker-safe-port-range",
    "sagemaker-thread-count",
    "vertex-ai-default-model",
    "vertex-ai-port",
    "vertex-ai-thread-count",
)
IGNORED_IF_ON = ("allow-gpu-metrics",)
REFUSED_IF_ON = {
    "allow-sagemaker": "have clients call the KServe routes on --http-port",
    "allow-vertex-ai": "give Vertex AI /v2/models/NAME/infer as its predict route, and set --http-port",
    "model-namespacing": "all repositories share one set of names, so rename the models that clash",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `tensorgate triton --help`")


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {brief(text)}")
    return text.lower() in ("true", "on", "1")


def _setting(text: str) -> tuple[str, str, str]:
    """`[OWNER,]KEY=VALUE`. The value may hold a secret, so no message repeats it."""
    name, equals, value = text.partition("=")
    owner, _, key = name.rpartition(",")
    if not (key and equals):
        raise argparse.ArgumentTypeError("expected [NAME,]SETTING=VALUE")
    return owner, key, value


def _restriction(text: str) -> list[tuple[str, tuple[str, str]]]:
    groups, _, secret = text.partition(":")
    header, _, value = secret.partition("=")
    if not (header and value and set(names := groups.split(",")) <= set(get_args(Api))):
        raise argparse.ArgumentTypeError(f"expected API,...:HEADER=VALUE, with APIs from {get_args(Api)}")
    return [(name, (header.lower(), value)) for name in names]


def _pattern(text: str) -> re.Pattern[str] | None:
    try:
        return re.compile(text, re.IGNORECASE) if text else None
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{brief(text)} is not a regular expression: {error}") from None


def make_parser() -> argparse.ArgumentParser:
    """Like Triton's, it takes any abbreviation that stands for one flag."""
    result = _Parser(
        prog="tensorgate triton",
        usage="%(prog)s --model-repository=PATH [--FLAG=VALUE ...]",
        description="Serve models with the flags and repositories of tritonserver.",
    )
    result.add_argument("--version", action="version", version=f"Tensorgate {__version__}")
    off: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL", "default": False}
    on: dict[str, Any] = off | {"default": True, "help": "default: true"}
    file: dict[str, Any] = {"type": optional_path, "metavar": "F"}
    count: dict[str, Any] = {"type": between(0), "metavar": "N"}
    port: dict[str, Any] = {"type": between(0, 65535), "metavar": "PORT", "help": "default: %(default)s"}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    settings: dict[str, Any] = repeated | {"type": _setting, "metavar": "[NAME,]SETTING=VALUE"}
    restriction: dict[str, Any] = {"type": _restriction, "action": "extend", "default": []}

    add = result.add_argument_group("models").add_argument
    add(
        "--model-repository",
        "--model-store",
        metavar="PATH",
        help="a folder or a bucket; may be repeated",
        **repeated,
    )
    add("--model-control-mode", type=str.lower, choices=get_args(Mode), default="none", help="default: none")
    add("--repository-poll-secs", type=between(0.0, 1e6), default=15, metavar="S", help="default: 15")
    add("--load-model", metavar="NAME", help="under explicit; * is all; may be repeated", **repeated)
    add("--exit-on-error", **on)
    add("--strict-readiness", **on)
    add("--disable-auto-complete-config", action="store_true")
    add("--strict-model-config", help="the same", **off)
    add("--model-config-name", default="", metavar="NAME", help="prefer each model's configs/NAME.pbtxt")
    add("--model-load-retry-count", type=between(0, 1000), default=0, metavar="N")
    add("--backend-config", help="default-max-batch-size", **settings)
    add("--cache-config", help="local,size=BYTES turns the response cache on", **settings)
    add("--response-cache-byte-size", help="the same", **count)

    add = result.add_argument_group("ports").add_argument
    add("--id", default="triton", help="the name in the server's metadata (default: triton)")
    add("--exit-timeout-secs", type=between(0.0, 1e6), default=30, metavar="S", help="default: 30")
    for kind, number, restricted in (("http", 8000, "api"), ("grpc", 8001, "protocol")):
        add(f"--allow-{kind}", **on)
        add(f"--{kind}-address", default="0.0.0.0", metavar="HOST", help="default: %(default)s")
        add(f"--{kind}-port", default=number, **port)
        add(f"--reuse-{kind}-port", **off)
        add(f"--{kind}-header-forward-pattern", type=_pattern, metavar="REGEX")
        add(f"--{kind}-restricted-{restricted}", metavar="API,...:HEADER=VALUE", **restriction)
    add("--http-max-input-size", type=between(1), metavar="BYTES", help="default: 1 GiB")
    add("--grpc-use-ssl", **off)
    add("--grpc-use-ssl-mutual", **off)
    for name in ("server-cert", "server-key", "root-cert"):
        add(f"--grpc-{name}", **file)
    for name in ("keepalive-time", "keepalive-timeout", "max-connection-age", "max-connection-age-grace"):
        add(f"--grpc-{name}", type=between(0, 2**31 - 1), metavar="MS")

    add = result.add_argument_group("metrics, logs and traces").add_argument
    add("--allow-metrics", **on)
    add("--allow-cpu-metrics", **on)
    add("--metrics-address", metavar="HOST", help="default: that of --http-address")
    add("--metrics-port", default=8002, **port)
    add("--metrics-config", help="counter_latencies, summary_latencies, summary_quantiles", **settings)
    add("--log-verbose", type=between(0, 2**31), nargs="?", const=1, default=0, metavar="N")
    for level in ("info", "warning", "error"):
        add(f"--log-{level}", **on)
    add("--log-format", choices=("default", "ISO8601", "json"), default="default")
    add("--log-file", **file)
    add("--trace-config", help="level, rate, count, mode; triton,file; opentelemetry,url", **settings)
    for name in ("file", "level", "rate", "count", "log-frequency"):
        add(f"--trace-{name}", metavar="VALUE", help="as in --trace-config", **repeated)

    add = result.add_argument_group("Tensorgate's own").add_argument
    add("--api-key-file", help="its first line is the key that clients must send", **file)
    add("--admin-key-file", help="likewise, for load, unload and changes of settings", **file)
    add("--open-admin", help="with no admin key, let every client make those calls, as Triton does", **off)
    add_origins_flag(add, "--allowed-origins")
    add("--shared-memory", "--allow-client-shm", help="let clients pass tensors in shared memory", **off)
    add_remote_code_flag(add)
    add("--device", type=str.upper, default="CPU", help="CPU, CUDA[:N], GPU[.N], NPU, AUTO (default: CPU)")
    add("--threads", type=between(1, 4096), metavar="N", help="for all models (default: the usable cores)")
    add_isolation_flag(add)
    add_stand_in_limit_flags(add, "-")

    for name in IGNORED:
        result.add_argument(f"--{name}", help=argparse.SUPPRESS)
    for name in (*IGNORED_IF_ON, *REFUSED_IF_ON):
        result.add_argument(f"--{name}", help=argparse.SUPPRESS, **off)
    return result


def check(flags: argparse.Namespace) -> None:
    for name, advice in REFUSED_IF_ON.items():
        if _value(flags, name):
            raise ConfigError(f"--{name} is not supported: {advice}")
    if not flags.model_repository or not all(flags.model_repository):
        raise ConfigError("there is nothing to serve; give --model-repository")
    if not (flags.allow_http or flags.allow_grpc):
        raise ConfigError("--allow-http and --allow-grpc are both false, so no client could call")
    if flags.load_model and flags.model_control_mode != "explicit":
        raise ConfigError("--load-model needs --model-control-mode=explicit")
    if "*" in flags.load_model and set(flags.load_model) != {"*"}:
        raise ConfigError("--load-model=* loads every model, so it must be the only --load-model")
    if re.search(r"[\s/\\]", flags.model_config_name):
        raise ConfigError("--model-config-name must be a name with no space or slash")


def without_effect(flags: argparse.Namespace) -> list[str]:
    return [f"--{name}" for name in (*IGNORED, *IGNORED_IF_ON) if _value(flags, name)]


def _value(flags: argparse.Namespace, name: str) -> Any:
    return getattr(flags, name.replace("-", "_"))
