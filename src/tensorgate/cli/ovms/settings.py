"""From OVMS's flags to a source of models and the server's settings."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tensorgate.cli.flags import allowed_media, queue_limits, read_key, read_tls, request_log_settings
from tensorgate.cli.ovms.flags import MODEL_FLAGS, UsageError
from tensorgate.config.files import BadValue
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.ovms import ConfigFile, SingleModel
from tensorgate.config.ovms.document import Document
from tensorgate.config.ovms.entries import ModelEntry, chosen_metrics
from tensorgate.config.rollouts import WatchOnly
from tensorgate.config.server import (
    Cors,
    Dialect,
    Keys,
    Listener,
    MetricsSettings,
    ServerSettings,
    address,
    is_loopback,
)
from tensorgate.config.specs import FixedSource, ModelSpec, Source
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.errors import ConfigError
from tensorgate.repository.sources import recognised_on_disk

USUAL_CACHE = "/opt/cache"
"""OVMS caches compiled models there if the folder exists."""


def source_of(flags: Namespace, graph: GraphSpec | None = None) -> Source:
    """`graph` is the one that the flags of a task describe, if no file holds it."""
    cache = flags.cache_dir or (USUAL_CACHE if Path(USUAL_CACHE).is_dir() else None)
    defaults = ModelSpec(
        name="",
        ovms=True,
        runtime=None if flags.runtime == "auto" else flags.runtime,
        batching=flags.batching,
        isolation=flags.isolation,
        hang_s=flags.hang_seconds,
        rollout=WatchOnly(watch_seconds=flags.watch_seconds),
        queue=queue_limits(flags),
        full_precision=bool(flags.full_precision),
        sequences=SequenceLimits(idle_s=flags.sequence_cleaner_poll_wait_minutes * 60 or None),
        openvino=OpenVINOOptions(cache_dir=cache, cpu_extension=flags.cpu_extension or None),
    )
    if graph:
        return FixedSource(graph.following(defaults))
    if flags.config_path:
        return ConfigFile(Path(flags.config_path), defaults, recognise=recognised_on_disk)
    with naming_flags():
        return SingleModel(model_entry(flags, flags.model_path)[1], defaults, recognised_on_disk)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Blames the flag for a bad value in the entry that was made from it."""
    try:
        yield
    except BadValue as error:
        flag = "model_path" if error.key == "base_path" else error.key
        raise ConfigError(f"--{flag}: {error}") from None


def model_entry(flags: Namespace, base_path: str) -> tuple[dict[str, Any], ModelEntry]:
    """The entry of config.json that says what the flags say, as JSON and as a type."""
    entry: dict[str, Any] = {"name": flags.model_name, "base_path": base_path}
    for key in MODEL_FLAGS:
        value = getattr(flags, key)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = Document(value, f"--{key}").value
        if value not in (None, ""):
            entry[key] = value
    try:
        return entry, msgspec.convert(entry, ModelEntry)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`--").replace(" | null", "")) from None


def server_settings(flags: Namespace, file_metrics: tuple[str, ...] | None) -> ServerSettings:
    tls = read_tls(flags)

    def listener(hosts: list[str], port: int) -> Listener | None:
        return Listener(tuple(address(host, port) for host in hosts), tls) if port else None

    return ServerSettings(
        http=listener(flags.rest_bind_address, flags.rest_port),
        grpc=listener(flags.grpc_bind_address, flags.port),
        grpc_options=flags.grpc_channel_arguments,
        dialect=Dialect.OVMS,
        request_log=request_log_settings(flags),
        keys=_keys(flags),
        cors=Cors(
            tuple(flags.allowed_origins),
            flags.allowed_methods,
            flags.allowed_headers,
            bool(flags.allow_credentials),
        ),
        media=allowed_media(flags),
        metrics=_metrics(flags, file_metrics),
        max_request_bytes=flags.max_request_bytes,
        shared_memory=flags.shared_memory,
        drain_s=flags.drain_seconds,
        unready_s=flags.unready_seconds,
    )


def _keys(flags: Namespace) -> Keys:
    api = read_key(flags.api_key_file) or os.environ.get("API_KEY", "").strip() or None
    if flags.api_key_scope == "everything" and not api:
        raise UsageError("--api_key_scope=everything needs --api_key_file, or the variable API_KEY")
    hosts = [
        *(flags.rest_bind_address if flags.rest_port else ()),
        *(flags.grpc_bind_address if flags.port else ()),
    ]
    scope: Any = flags.api_key_scope or "everything"
    return Keys(api, read_key(flags.admin_key_file), scope, open_admin=all(map(is_loopback, hosts)))


def _metrics(flags: Namespace, from_file: tuple[str, ...] | None) -> MetricsSettings:
    names = from_file
    if flags.metrics_enable:
        if from_file is not None:
            raise ConfigError("both --metrics_enable and the config file set the metrics; keep one")
        names = chosen_metrics(flags.metrics_list.split(",") if flags.metrics_list else None)
    if names and not flags.rest_port:
        raise ConfigError("the config file turns metrics on, which needs --rest_port")
    own = bool(flags.tensorgate_metrics)
    return MetricsSettings(own=own, ovms=names or ()) if names or own else MetricsSettings(path=None)
