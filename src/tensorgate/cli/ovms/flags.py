"""OVMS's command line, and the rules about which flags go together."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from tensorgate import __version__
from tensorgate.backends.registry import runtime_names
from tensorgate.cli.flags import (
    SWITCH,
    add_isolation_flag,
    add_limit_flags,
    add_security_flags,
    add_stand_in_limit_flags,
    add_watch_flag,
    between,
    channel_arguments,
    optional_path,
)
from tensorgate.cli.output import FORMATS
from tensorgate.cli.ovms import generative
from tensorgate.config.server import ServerSettings
from tensorgate.errors import ConfigError, suggestion

UNSUPPORTED_FLAGS = (
    "model_type",
    "vocoder",
    "verbose_response",
)
"""Refused by name."""

NO_EFFECT_FLAGS = (
    "grpc_workers",
    "grpc_max_threads",
    "grpc_memory_quota",
    "rest_workers",
    "custom_node_resources_cleaner_interval_seconds",
)
"""They size thread pools and caches that this server does not have."""


MODEL_FLAGS: dict[str, dict[str, Any]] = {
    "batch_size": {"help": "a number, -1, MIN:MAX or auto"},
    "shape": {"help": "such as (1,3,-1,100:500), auto, or a JSON object by input"},
    "layout": {"help": "such as NHWC:NCHW (request:model), or a JSON object by tensor"},
    "mean": {"help": "subtracted from the input: a number, or [a,b,c]"},
    "scale": {"help": "divides the input: a number, or [a,b,c]"},
    "color_format": {"help": "such as RGB:BGR (model:request)"},
    "precision": {"help": "such as uint8:fp32 (request:model)"},
    "model_version_policy": {"metavar": "JSON", "help": "default: the latest version"},
    "nireq": {"type": between(0, 100_000), "help": "runs at the same time"},
    "target_device": {"help": "default: CPU"},
    "plugin_config": {"metavar": "JSON", "help": "OpenVINO's compile properties"},
    "stateful": SWITCH,
    "low_latency_transformation": SWITCH,
    "idle_sequence_cleanup": SWITCH,
    "max_sequence_number": {"type": between(0, 2**32 - 1), "help": "default: 500"},
}
"""Each is the key of the same name in config.json."""

_REFUSED_WITH_CONFIG = (
    "batch_size",
    "shape",
    "nireq",
    "model_version_policy",
    "target_device",
    "plugin_config",
)
"""OVMS ignores the other model flags there."""


class UsageError(ConfigError):
    """The flags are malformed, or do not go together."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(arguments: list[str], needs_port: bool = True) -> argparse.Namespace:
    parser = make_parser()
    known = re.findall(r"--[\w-]+", parser.format_help())
    flags, unknown = parser.parse_known_args([_respelled(each, known) for each in arguments or ["--help"]])
    names = [argument.partition("=")[0] for argument in unknown]
    if refused := [name for name in names if name.removeprefix("--") in UNSUPPORTED_FLAGS]:
        raise UsageError(f"not supported: {', '.join(refused)}")
    if names:
        raise UsageError(f"unknown argument {names[0]!r}{suggestion(names[0], known)}")
    if complaint := generative.settle_flags(flags):
        raise UsageError(complaint)
    actions = (flags.list_models, flags.add_to_config, flags.remove_from_config, flags.pull, flags.configure)
    commands = sum(map(bool, actions))
    if commands > 1:
        raise UsageError(
            "give only one of --list_models, --add_to_config, --remove_from_config, --pull, --configure"
        )
    if flags.model_name and flags.model_repository_path and not flags.model_path:
        flags.model_path = str(Path(flags.model_repository_path).resolve() / flags.model_name)
    if not commands:
        _check_serving(flags, needs_port)
    return flags


def without_effect(flags: argparse.Namespace) -> list[str]:
    names = (*NO_EFFECT_FLAGS, *(MODEL_FLAGS if flags.config_path else ()))
    return [f"--{name}" for name in names if getattr(flags, name) is not None]


def _respelled(argument: str, known: list[str]) -> str:
    """OVMS joins words with `_` and our shared flags with `-`. Either works for both."""
    name, equals, value = argument.partition("=")
    if not name.startswith("--"):
        return argument
    spellings = (name, name.replace("_", "-"), f"--{name[2:].replace('-', '_')}")
    return next((each for each in spellings if each in known), name) + equals + value


def _check_serving(flags: argparse.Namespace, needs_port: bool) -> None:
    given = [f"--{name}" for name in _REFUSED_WITH_CONFIG if getattr(flags, name) is not None]
    single = (flags.model_name, flags.model_path)
    rules = {
        "give --config_path, or --model_name with --model_path": not (flags.config_path or all(single)),
        "--config_path excludes --model_name and --model_path": flags.config_path and any(single),
        f"with --config_path, set {', '.join(given)} in that file instead": flags.config_path and given,
        "give --port for gRPC, --rest_port for REST, or both": needs_port
        and not (flags.port or flags.rest_port),
        "--port and --rest_port must differ": flags.port and flags.port == flags.rest_port,
        "--rest_workers needs --rest_port": flags.rest_workers and not flags.rest_port,
        "--metrics_enable needs --rest_port": flags.metrics_enable and not flags.rest_port,
        "--metrics_list needs --metrics_enable": flags.metrics_list and not flags.metrics_enable,
        f"the --cpu_extension {flags.cpu_extension!r} does not exist": (
            flags.cpu_extension and not Path(flags.cpu_extension).is_file()
        ),
    }
    for message, broken in rules.items():
        if broken:
            raise UsageError(message)


def _hosts(text: str) -> list[str]:
    hosts = [host.strip() for host in text.split(",")]
    for host in hosts:
        if not re.fullmatch(r"[\w.-]+|\[?[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,7}(%\w+)?\]?", host):
            raise argparse.ArgumentTypeError(f"{host!r} is not an IP address or a host name")
    return list(dict.fromkeys(hosts))


def _header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise argparse.ArgumentTypeError(f"{text!r} cannot stand in an HTTP header")
    return text.strip()


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tensorgate ovms",
        usage="tensorgate ovms (--config_path FILE | --model_name NAME --model_path PATH) --port N ...",
        description="Serve with the flags and files of OpenVINO Model Server.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tensorgate {__version__}")

    add = parser.add_argument_group("server").add_argument
    add("--port", type=between(0, 65535), default=0, metavar="N", help="for gRPC (default: off)")
    add("--rest_port", type=between(0, 65535), default=0, metavar="N", help="for REST (default: off)")
    for name in ("--grpc_bind_address", "--rest_bind_address"):
        add(name, type=_hosts, default="0.0.0.0", metavar="HOST,...", help="default: %(default)s")
    add("--grpc_channel_arguments", type=channel_arguments, default=(), metavar="KEY=VALUE,...")
    for name in ("--allowed_methods", "--allowed_headers"):
        add(name, type=_header_value, default="*", metavar="LIST", help="for CORS (default: *)")
    add("--allow_credentials", **SWITCH, help="for CORS")
    add("--metrics_enable", **SWITCH, help="serve /metrics")
    add("--metrics_list", metavar="NAME,...", help="replaces the default ovms_* metrics")
    levels = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR")
    add("--log_level", type=str.upper, default="INFO", choices=levels)
    add("--log_path", type=optional_path, metavar="F", help="also log to this file")
    for name in NO_EFFECT_FLAGS:
        add(f"--{name}", type=between(0, 2**64), metavar="N", help="accepted, and has no effect")

    add = parser.add_argument_group("models").add_argument
    add("--config_path", metavar="F", help="a config.json")
    add("--model_name", metavar="NAME")
    add("--model_path", metavar="PATH", help="a folder of versions, a model file or a bucket URL")
    period = between(0.0, 2**32)
    add("--file_system_poll_wait_seconds", type=period, default=1, metavar="S", help="0 is off (default: 1)")
    add("--sequence_cleaner_poll_wait_minutes", type=period, default=5, metavar="M", help="default: 5")
    add("--cache_dir", metavar="DIR", help="for compiled models (default: /opt/cache if it exists)")
    add("--cpu_extension", metavar="F", help="an OpenVINO extension library")

    add = parser.add_argument_group("the model given by --model_name").add_argument
    for name, options in MODEL_FLAGS.items():
        add(f"--{name}", **{"metavar": "VALUE", **options})

    add = parser.add_argument_group("commands that exit without serving").add_argument
    add("--list_models", **SWITCH, help="list what --model_repository_path holds")
    add("--add_to_config", nargs="?", const=True, metavar="F", help="add --model_name to --config_path")
    add("--remove_from_config", nargs="?", const=True, metavar="F", help="remove it from there")
    add("--model_repository_path", default=os.environ.get("OVMS_MODEL_REPOSITORY_PATH"), metavar="DIR")

    generative.add_flags(parser)
    add_security_flags(parser)
    _add_our_flags(parser)
    return parser


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("beyond OVMS").add_argument
    add(
        "--api_key_scope",
        choices=("generation", "everything"),
        help="what the API key guards: everything (the default), or generation, as in OVMS",
    )
    add(
        "--runtime",
        type=str.lower,
        choices=("auto", *runtime_names()),
        default="openvino",
        help="default: openvino",
    )
    add("--batching", type=str.lower, choices=("auto", "off"), default="off", help="default: off")
    add("--full_precision", **SWITCH, help="do not let a device compute in a smaller type")
    add("--threads", type=between(1, 4096), metavar="N", help="for all models (default: the usable cores)")
    add_stand_in_limit_flags(add)
    add_watch_flag(add)
    add_isolation_flag(add)
    add_limit_flags(add, ServerSettings(None, drain_s=5.0))
    add("--log_format", type=str.lower, choices=FORMATS, default="text")
    add("--tensorgate_metrics", **SWITCH, help="add the tensorgate_* metrics to /metrics")
