"""The flags of `tensorflow_model_server`, and the settings that they stand for."""

import argparse
import logging
from typing import Any, NoReturn

from tensorgate import __version__
from tensorgate.cli.flags import (
    SWITCH,
    add_isolation_flag,
    add_origins_flag,
    add_stand_in_limit_flags,
    add_watch_flag,
    between,
    channel_arguments,
    optional_path,
    queue_limits,
    read_key,
    request_log_settings,
)
from tensorgate.cli.output import add_log_flags
from tensorgate.config import pbtxt
from tensorgate.config.files import read_bytes
from tensorgate.config.rollouts import WatchOnly
from tensorgate.config.server import (
    Cors,
    Dialect,
    Keys,
    Listener,
    MetricsSettings,
    ServerSettings,
    TFServingSettings,
    address,
)
from tensorgate.config.specs import ModelSpec, Retries, TensorFlowOptions
from tensorgate.config.tfserving import read_monitoring, read_ssl, with_batching
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

IGNORED = (
    "rest_api_num_threads",
    "grpc_max_threads",
    "num_load_threads",
    "num_unload_threads",
    "num_tflite_interpreters_per_pool",
    "thread_pool_factory_config_file",
    "flush_filesystem_caches",
    "remove_unused_fields_from_bundle_metagraph",
    "enable_profiler",
    "xla_cpu_compilation_enabled",
    "xla_gpu_compilation_enabled",
    "skip_initialize_tpu",
)
REFUSED = {
    "use_alts_credentials": "ALTS is not available; use --ssl_config_file",
    "mixed_precision": "set the rewrite options in --tensorflow_session_config_file instead",
    "platform_config_file": "use --saved_model_tags, --enable_batching and --tensorflow_session_config_file",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `tensorgate tfserving --help`")


def make_parser() -> argparse.ArgumentParser:
    result = _Parser(
        prog="tensorgate tfserving",
        usage="%(prog)s (--model_base_path=PATH | --model_config_file=F) [--FLAG=VALUE ...]",
        description="Serve models with the flags and files of tensorflow_model_server.",
        allow_abbrev=False,
    )
    result.add_argument("--version", action="version", version=f"Tensorgate {__version__}")
    file: dict[str, Any] = {"type": optional_path, "metavar": "F"}
    count: dict[str, Any] = {"type": between(0), "metavar": "N"}
    threads: dict[str, Any] = {"type": between(0, 4096), "metavar": "N", "default": 0}
    seconds: dict[str, Any] = {"type": between(-1.0, 1e6), "metavar": "S"}
    port: dict[str, Any] = {"type": between(0, 65535), "metavar": "PORT"}

    add = result.add_argument_group("server").add_argument
    add("--host", default="0.0.0.0", help="for both ports (default: %(default)s)")
    add("--port", default=8500, help="gRPC; 0 is off (default: %(default)s)", **port)
    add("--grpc_socket_path", metavar="PATH", help="gRPC on a UNIX socket as well")
    add("--grpc_channel_arguments", type=channel_arguments, default=(), metavar="KEY=VALUE,...")
    add("--enable_grpc_healthcheck_service", help="it is always on", **SWITCH)
    add("--rest_api_port", default=0, help="0 is off (default: 0)", **port)
    add("--rest_api_timeout_in_ms", default=30_000, help="default: %(default)s", **count)
    add("--rest_api_enable_cors_support", help="let every web page call the server", **SWITCH)
    add_origins_flag(add, "--allowed_origins", "--allowed-origins")
    add("--enable_signature_method_name_check", **SWITCH)
    add("--enable_serialization_as_tensor_content", **SWITCH)
    add("--monitoring_config_file", **file)
    add("--ssl_config_file", help="TLS for the gRPC port", **file)
    add("--api_key_file", help="its first line is the key that clients must send", **file)
    add("--admin_key_file", "--admin-key-file", help="likewise, for the reload call", **file)

    add = result.add_argument_group("models").add_argument
    add("--model_name", default="default", metavar="NAME", help="default: %(default)s")
    add("--model_base_path", metavar="PATH", help="a folder of numbered versions")
    add("--model_config_file", help="several models; it overrides the two flags above", **file)
    add("--model_config_file_poll_wait_seconds", default=0, help="0 reads it once (default: 0)", **seconds)
    add("--file_system_poll_wait_seconds", default=1, help="0 looks once (default: 1)", **seconds)
    add(
        "--model_root", action="append", default=[], metavar="PATH", help="where a reload call may name paths"
    )
    add("--max_num_load_retries", default=5, help="default: %(default)s", **count)
    add("--load_retry_interval_micros", default=60_000_000, help="default: a minute", **count)
    add("--allow_version_labels_for_unavailable_models", **SWITCH)
    add("--enable_batching", **SWITCH)
    add("--batching_parameters_file", **file)
    add("--enable_per_model_batching_parameters", **SWITCH)
    add("--enable_model_warmup", default=True, help="default: true", **SWITCH)
    add("--num_request_iterations_for_warmup", default=0, **count)
    add_stand_in_limit_flags(add)
    add_watch_flag(add)
    add_isolation_flag(add)

    add = result.add_argument_group("runtimes").add_argument
    add("--saved_model_tags", default="serve", metavar="TAG,...", help="default: %(default)s")
    add("--tensorflow_session_parallelism", help="sets the next two", **threads)
    add("--tensorflow_intra_op_parallelism", **threads)
    add("--tensorflow_inter_op_parallelism", **threads)
    add("--tensorflow_session_config_file", help="a ConfigProto", **file)
    add("--per_process_gpu_memory_fraction", type=between(0.0, 100.0), default=0.0, metavar="X")
    add("--prefer_tflite_model", **SWITCH)
    add("--num_tflite_pools", **threads)

    for name in (*IGNORED, *REFUSED):
        result.add_argument(f"--{name}", nargs="?", const="true", help=argparse.SUPPRESS)
    add_log_flags(result)
    return result


def check(flags: argparse.Namespace, unknown: list[str]) -> None:
    for name, advice in REFUSED.items():
        if (getattr(flags, name) or "false").lower() not in ("false", "0"):
            raise ConfigError(f"--{name} is not supported: {advice}")
    for argument in unknown:
        log.warning("ignoring the unknown argument %r", argument)
    for name in IGNORED:
        if getattr(flags, name) is not None:
            log.warning("--%s has no effect here", name)
    if not (flags.model_config_file or flags.model_base_path):
        raise ConfigError("there is nothing to serve; give --model_base_path or --model_config_file")


def server_settings(flags: argparse.Namespace) -> ServerSettings:
    addresses = [address(flags.host, flags.port)] if flags.port else []
    if flags.grpc_socket_path:
        addresses.append(f"unix:{flags.grpc_socket_path}")
    if not addresses:
        raise ConfigError("--port is 0, so gRPC needs --grpc_socket_path")
    rest_port = flags.rest_api_port
    if rest_port and rest_port == flags.port:
        log.warning("REST is off, since --rest_api_port is the same as --port")
        rest_port = 0
    tls = read_ssl(flags.ssl_config_file) if flags.ssl_config_file else None
    monitoring = flags.monitoring_config_file
    return ServerSettings(
        http=Listener((address(flags.host, rest_port),)) if rest_port else None,
        grpc=Listener(tuple(addresses), tls),
        grpc_on_http=tls is None,
        grpc_options=flags.grpc_channel_arguments,
        dialect=Dialect.TFSERVING,
        request_log=request_log_settings(flags),
        keys=Keys(read_key(flags.api_key_file), read_key(flags.admin_key_file)),
        cors=_cors(flags),
        metrics=read_monitoring(monitoring) if monitoring else MetricsSettings(path=None),
        tfserving=TFServingSettings(
            check_method_names=bool(flags.enable_signature_method_name_check),
            reply_with_tensor_content=bool(flags.enable_serialization_as_tensor_content),
            rest_timeout_s=flags.rest_api_timeout_in_ms / 1000,
        ),
        max_request_bytes=2**31 - 1,
        listen_before_ready=False,
    )


def _cors(flags: argparse.Namespace) -> Cors:
    if flags.rest_api_enable_cors_support and not flags.allowed_origins:
        return Cors(("*",), "POST, GET", "Content-Type")
    return Cors(tuple(flags.allowed_origins))


def model_defaults(flags: argparse.Namespace) -> ModelSpec:
    both = flags.tensorflow_session_parallelism
    intra, inter = flags.tensorflow_intra_op_parallelism, flags.tensorflow_inter_op_parallelism
    if both and intra and inter:
        raise ConfigError("set --tensorflow_session_parallelism or the two flags that it stands for, not all")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise ConfigError("--batching_parameters_file needs --enable_batching")
    session = flags.tensorflow_session_config_file
    options = TensorFlowOptions(
        tags=tuple(tag.strip() for tag in flags.saved_model_tags.split(",")),
        intra_op_threads=intra or both,
        inter_op_threads=inter or both,
        any_gpu=True,
        gpu_memory_fraction=flags.per_process_gpu_memory_fraction,
        session_config=pbtxt.decode(read_bytes(session), str(session)) if session else "",
        prefer_tflite=bool(flags.prefer_tflite_model),
        interpreters=flags.num_tflite_pools,
        batching_per_version=bool(flags.enable_batching and flags.enable_per_model_batching_parameters),
    )
    retries = Retries(count=flags.max_num_load_retries, interval_s=flags.load_retry_interval_micros / 1e6)
    spec = ModelSpec(
        name="",
        batching="off",
        queue=queue_limits(flags),
        hang_s=flags.hang_seconds,
        rollout=WatchOnly(watch_seconds=flags.watch_seconds),
        isolation=flags.isolation,
        retries=retries,
        tensorflow=options,
    )
    return with_batching(spec, flags.batching_parameters_file) if flags.enable_batching else spec
