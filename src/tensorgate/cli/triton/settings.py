"""The settings that Triton's flags stand for. Each function adds those that mean nothing here to `idle`."""

import argparse
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from tensorgate.cli.flags import between, load_tls, queue_limits, read_key, request_log_settings
from tensorgate.cli.triton.flags import boolean
from tensorgate.config.server import (
    ConnectionLimits,
    Cors,
    Dialect,
    HeaderRules,
    Keys,
    Listener,
    MetricsSettings,
    ServerSettings,
    Tls,
    TritonMetrics,
    address,
    is_loopback,
)
from tensorgate.config.specs import ModelSpec, TritonOptions
from tensorgate.core.logs import LogSettings
from tensorgate.core.metrics.sampling import Sampling, Traces
from tensorgate.errors import ConfigError, brief

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUANTILES: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
_CHANNEL_ARGUMENTS = {
    "grpc_keepalive_time": "grpc.keepalive_time_ms",
    "grpc_keepalive_timeout": "grpc.keepalive_timeout_ms",
    "grpc_max_connection_age": "grpc.max_connection_age_ms",
    "grpc_max_connection_age_grace": "grpc.max_connection_age_grace_ms",
}
_OTEL_VARIABLES = {
    "url": "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "bsp_max_queue_size": "OTEL_BSP_MAX_QUEUE_SIZE",
    "bsp_schedule_delay": "OTEL_BSP_SCHEDULE_DELAY",
    "bsp_max_export_batch_size": "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
}


class _Settings:
    """The values of one repeated `--FLAG [OWNER,]KEY=VALUE`, from which those that take effect are taken."""

    def __init__(self, flag: str, given: Sequence[tuple[str, str, str]]) -> None:
        self._flag = flag
        self._left = list(given)

    def every(self, owner: str, key: str, parse: Callable[[str], T]) -> list[T]:
        texts = [value for *name, value in self._left if name == [owner, key]]
        self._left = [each for each in self._left if each[:2] != (owner, key)]
        try:
            return list(map(parse, texts))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ConfigError(f"{self._name(owner, key)} is not valid: {error}") from None

    def last(self, owner: str, key: str, parse: Callable[[str], T], default: T) -> T:
        return [default, *self.every(owner, key, parse)][-1]

    def left(self) -> list[str]:
        return list(dict.fromkeys(self._name(owner, key) for owner, key, _ in self._left))

    def _name(self, owner: str, key: str) -> str:
        return f"{self._flag} {owner}{',' * bool(owner)}{key}"


def log_settings(flags: argparse.Namespace) -> LogSettings:
    times: Any = flags.log_format.replace("json", "default")
    return LogSettings(flags.log_info, flags.log_warning, flags.log_error, flags.log_verbose, times)


def model_defaults(flags: argparse.Namespace, idle: list[str]) -> ModelSpec:
    backends, caches = (
        _Settings("--backend-config", flags.backend_config),
        _Settings("--cache-config", flags.cache_config),
    )
    key = "default-max-batch-size"
    sizes = {
        owner: backends.last(owner, key, between(0, 2**31 - 1), 0)
        for owner in {owner for owner, name, _ in flags.backend_config if name == key}
    }
    usual_bytes = flags.response_cache_byte_size or (TritonOptions().cache_bytes if flags.cache_config else 0)
    options = TritonOptions(
        strict=True,
        config_name=flags.model_config_name,
        auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
        default_max_batch_sizes=sizes,
        cache_bytes=caches.last("local", "size", between(0), usual_bytes),
    )
    idle += backends.left() + caches.left()
    return ModelSpec(
        name="",
        device=flags.device,
        allow_remote_code=flags.allow_remote_code,
        queue=queue_limits(flags),
        hang_s=flags.hang_seconds,
        isolation=flags.isolation,
        triton=options,
    )


def server_settings(flags: argparse.Namespace, idle: list[str]) -> ServerSettings:
    usual = ServerSettings(None)
    options = [
        (key, getattr(flags, name)) for name, key in _CHANNEL_ARGUMENTS.items() if getattr(flags, name)
    ]
    options += [
        ("grpc.so_reuseport", int(flags.reuse_grpc_port)),
        ("grpc.max_receive_message_length", usual.max_request_bytes),
    ]
    http = Listener((address(flags.http_address, flags.http_port),))
    grpc = Listener((address(flags.grpc_address, flags.grpc_port),), _tls(flags, idle))
    return ServerSettings(
        http=http if flags.allow_http else None,
        grpc=grpc if flags.allow_grpc else None,
        grpc_on_http=False,
        grpc_options=tuple(options),
        limits=ConnectionLimits(reuse_port=flags.reuse_http_port),
        dialect=Dialect.TRITON,
        request_log=request_log_settings(flags),
        name=flags.id,
        keys=_keys(flags),
        rest_headers=_header_rules(flags.http_restricted_api, flags.http_header_forward_pattern, ""),
        grpc_headers=_header_rules(
            flags.grpc_restricted_protocol, flags.grpc_header_forward_pattern, "triton-grpc-protocol-"
        ),
        cors=Cors(tuple(flags.allowed_origins)),
        metrics=_metrics(flags, idle),
        traces=_traces(flags, idle),
        max_request_bytes=flags.http_max_input_size or usual.max_request_bytes,
        shared_memory=flags.shared_memory,
        drain_s=flags.exit_timeout_secs,
        listen_before_ready=False,
    )


def _keys(flags: argparse.Namespace) -> Keys:
    """It warns an operator whose clients' load calls are going to be refused."""
    ports = [
        (host, dict(restricted))
        for allowed, host, restricted in (
            (flags.allow_http, flags.http_address, flags.http_restricted_api),
            (flags.allow_grpc, flags.grpc_address, flags.grpc_restricted_protocol),
        )
        if allowed
    ]
    is_open = flags.open_admin or all(is_loopback(host) for host, _ in ports)
    keys = Keys(read_key(flags.api_key_file), read_key(flags.admin_key_file), open_admin=is_open)
    has_secret = keys.admin or any("model-repository" in restricted for _, restricted in ports)
    if flags.model_control_mode == "explicit" and not (is_open or has_secret):
        log.warning(
            "other hosts can reach this server, so load and unload calls will be refused. Give "
            "--admin-key-file, or restrict model-repository with --http-restricted-api or "
            "--grpc-restricted-protocol, or set --http-address and --grpc-address to 127.0.0.1. "
            "--open-admin lets every client make them, as Triton does"
        )
    return keys


def _header_rules(
    restricted: Sequence[tuple[Any, tuple[str, str]]], forwarded: Any, prefix: str
) -> HeaderRules:
    if len(dict(restricted)) < len(restricted):
        raise ConfigError("an API is restricted twice; name each in only one group")
    return HeaderRules({api: (prefix + header, value) for api, (header, value) in restricted}, forwarded)


def _tls(flags: argparse.Namespace, idle: list[str]) -> Tls | None:
    if not (flags.grpc_use_ssl or flags.grpc_use_ssl_mutual):
        idle += ["--grpc-server-cert (without --grpc-use-ssl)"] * bool(flags.grpc_server_cert)
        return None
    if not (flags.grpc_server_cert and flags.grpc_server_key):
        raise ConfigError("TLS needs both --grpc-server-cert and --grpc-server-key")
    if flags.grpc_use_ssl_mutual and not flags.grpc_root_cert:
        raise ConfigError(
            "--grpc-use-ssl-mutual needs --grpc-root-cert, which signs the clients' certificates"
        )
    client_ca = flags.grpc_root_cert if flags.grpc_use_ssl_mutual else None
    return load_tls(flags.grpc_server_cert, flags.grpc_server_key, client_ca)


def _metrics(flags: argparse.Namespace, idle: list[str]) -> MetricsSettings:
    def quantiles(text: str) -> tuple[float, ...]:
        return tuple(between(0.0, 1)(pair.partition(":")[0]) for pair in text.split(","))

    given = _Settings("--metrics-config", flags.metrics_config)
    shares = given.last("", "summary_quantiles", quantiles, _QUANTILES)
    shown = TritonMetrics(
        counters=given.last("", "counter_latencies", boolean, True),
        quantiles=shares if given.last("", "summary_latencies", boolean, False) else (),
        host=flags.allow_cpu_metrics,
    )
    idle += given.left()
    if not flags.allow_metrics:
        return MetricsSettings(path=None)
    listener = Listener((address(flags.metrics_address or flags.http_address, flags.metrics_port),))
    return MetricsSettings(triton=shown, listener=listener)


def _traces(flags: argparse.Namespace, idle: list[str]) -> Traces | None:
    """OpenTelemetry's settings go into its standard variables. With no flags, those alone decide."""

    def one_of(*words: str) -> Callable[[str], str]:
        def word(text: str) -> str:
            if text.upper() not in words:
                raise ValueError(f"expected one of {', '.join(words)}, not {brief(text)}")
            return text.upper()

        return word

    older = [
        (owner, key, value)
        for owner, key in (
            ("", "level"),
            ("", "rate"),
            ("", "count"),
            ("triton", "file"),
            ("triton", "log-frequency"),
        )
        for value in getattr(flags, f"trace_{key.replace('-', '_')}")
    ]
    if not (older or flags.trace_config):
        return None
    given = _Settings("--trace-config", older + flags.trace_config)
    levels = set(given.every("", "level", one_of("OFF", "TIMESTAMPS", "TENSORS", "MIN", "MAX")))
    idle += ["--trace-config level=TENSORS"] * ("TENSORS" in levels)
    sampling = Sampling(
        on=bool(levels - {"OFF"}),
        rate=given.last("", "rate", between(1, 2**32 - 1), Sampling().rate),
        left=given.last("", "count", between(-1, 2**31 - 1), -1),
        per_file=given.last("triton", "log-frequency", between(0, 2**32 - 1), 0),
    )
    file = None
    if given.last("", "mode", one_of("TRITON", "OPENTELEMETRY"), "TRITON") == "TRITON":
        file = given.last("triton", "file", str, "")
        if sampling.on and not file:
            idle.append("--trace-config level (without triton,file)")
    else:
        os.environ["OTEL_TRACES_EXPORTER"] = "otlp"
        for key, variable in _OTEL_VARIABLES.items():
            for value in given.every("opentelemetry", key, str):
                os.environ[variable] = f"http://{value}" if key == "url" and "://" not in value else value
        if pairs := given.every("opentelemetry", "resource", lambda pair: quote(pair, safe="=")):
            earlier = os.environ.get("OTEL_RESOURCE_ATTRIBUTES")
            os.environ["OTEL_RESOURCE_ATTRIBUTES"] = ",".join([earlier, *pairs] if earlier else pairs)
    idle += given.left()
    return Traces(sampling, Path(file) if file else None)
