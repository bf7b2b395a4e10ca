"""`tensorgate serve`."""

import argparse
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from tensorgate.cli.cluster import add_cluster_flags, on_cluster, placement
from tensorgate.cli.flags import (
    add_memory_flags,
    add_model_flags,
    add_security_flags,
    between,
    model_defaults,
    read_key,
    read_tls,
)
from tensorgate.cli.logs import add_log_flags, start_logging
from tensorgate.cli.report import announce
from tensorgate.cli.rollout_flags import add_rollout_flags, read_rollout
from tensorgate.config.server import Keys, Listener, MetricsSettings, ServerSettings, address, is_loopback
from tensorgate.config.specs import Source
from tensorgate.engine import ServerCore
from tensorgate.engine.loading import open_source
from tensorgate.repository.stores import Stores
from tensorgate.server.lifecycle import Bound, serve


def main(arguments: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(arguments)
    start_logging(flags.log_level, flags.log_format)
    replicas = placement(flags, on_ray=flags.ray is not None)
    stores = Stores()
    sources = open_sources(flags, stores)
    settings = make_settings(flags, sources)
    on_ready = partial(_on_ready, settings)
    if flags.workers > 1:
        from tensorgate.scaling import workers as fleet

        engine = ServerCore(*sources, stores=stores, **core_options(flags))
        fleet.serve(
            engine, fleet.Plan(flags.workers, settings, on_ready, flags.hang_seconds, core_options(flags))
        )
        return 0
    with ExitStack() as cluster:
        elsewhere = None if flags.ray is None else on_cluster(flags.ray, replicas, cluster)
        engine = ServerCore(*sources, stores=stores, elsewhere=elsewhere, **core_options(flags))
        serve(engine, settings, partial(on_ready, engine), within=cluster)
    return 0


def open_sources(flags: argparse.Namespace, stores: Stores) -> list[Source]:
    defaults = replace(model_defaults(flags), rollout=read_rollout(flags))
    return [open_source(source, stores, defaults) for source in flags.sources]


def core_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords of the engine, and of each worker's."""
    return {
        "poll_seconds": flags.poll_seconds,
        "threads": flags.threads,
        "memory_budget": flags.memory_budget,
        "pinned": flags.pin,
    }


def _on_ready(settings: ServerSettings, engine: ServerCore, bound: Bound) -> None:
    engine.check_usable()
    announce(engine, settings, bound)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorgate serve", description="Serve models over REST and gRPC.")
    add_model_flags(parser)
    defaults = ServerSettings(None)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=between(0, 65535), default=8000, help="for REST and gRPC; 0 picks one (default: 8000)")
    add("--grpc-port", type=between(0, 65535), metavar="PORT", help="also serve gRPC on a port of its own")
    add("--workers", type=between(1, 256), default=1, metavar="N", help="processes that serve (default: 1)")
    add("--poll-seconds", type=between(0.0, 1e6), default=1.0, metavar="S", help="0 never looks (default: 1)")
    add(
        "--max-request-bytes",
        type=between(1),
        default=defaults.max_request_bytes,
        metavar="N",
        help="default: 1 GiB",
    )
    add(
        "--unready-seconds",
        type=between(0.0, 1e6),
        default=defaults.unready_s,
        metavar="S",
        help="after SIGTERM, keep accepting requests this long while reporting unready (default: 0)",
    )
    add(
        "--drain-seconds",
        type=between(0.1, 1e6),
        default=defaults.drain_s,
        metavar="S",
        help="then give accepted requests this long to finish (default: 30)",
    )
    add("--no-console", action="store_true", help="do not serve the pages at /ui")
    add_cluster_flags(parser)
    add_rollout_flags(parser)
    add_memory_flags(parser)
    add_security_flags(parser)
    add_log_flags(parser)
    return parser


def make_settings(flags: argparse.Namespace, sources: list[Source]) -> ServerSettings:
    config_files = [source for source in sources if hasattr(source, "metrics")]
    ovms_metrics = dict.fromkeys(name for file in config_files for name in file.metrics() or ())
    tls = read_tls(flags)
    return ServerSettings(
        http=Listener((address(flags.host, flags.port),), tls),
        grpc=None if flags.grpc_port is None else Listener((address(flags.host, flags.grpc_port),), tls),
        keys=Keys(
            read_key(flags.api_key_file), read_key(flags.admin_key_file), open_admin=is_loopback(flags.host)
        ),
        metrics=MetricsSettings(ovms=tuple(ovms_metrics)),
        max_request_bytes=flags.max_request_bytes,
        shared_memory=flags.shared_memory,
        console=not flags.no_console,
        unready_s=flags.unready_seconds,
        drain_s=flags.drain_seconds,
    )
