"""`tensorgate serve`, and its flags."""

import argparse
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, get_args

from msgspec.structs import replace

from tensorgate.cli.flags import (
    add_limit_flags,
    add_memory_flags,
    add_model_flags,
    add_request_log_flags,
    add_security_flags,
    add_watch_flag,
    allowed_media,
    between,
    model_defaults,
    read_key,
    read_tls,
    request_log_settings,
    suggest_hub,
)
from tensorgate.cli.output import add_log_flags, start_logging
from tensorgate.cli.report import announce
from tensorgate.config.cluster import MAX_REPLICAS, MAX_RETRIES, Placement
from tensorgate.config.files import prefixed
from tensorgate.config.rollouts import MAX_SAMPLE_BYTES, MAX_SAMPLES, Replay, RolloutSettings, state_folder
from tensorgate.config.server import (
    Cors,
    Keys,
    Listener,
    MetricsSettings,
    ServerSettings,
    address,
    is_loopback,
)
from tensorgate.config.specs import Source
from tensorgate.engine import ServerCore
from tensorgate.engine.loading import Elsewhere
from tensorgate.errors import ConfigError
from tensorgate.repository.sources import open_source
from tensorgate.repository.stores import Stores
from tensorgate.server.lifecycle import Bound, serve

_NOT_ON_RAY = {
    "workers": "start several fronts instead, which share the replicas",
    "memory_budget": "use --replicas 0 --max-replicas N, which frees idle models",
    "threads": "use --replica-cpus, which sets a replica's threads",
}


def main(arguments: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(arguments)
    start_logging(flags.log_level, flags.log_format)
    replicas = placement(flags, on_ray=flags.ray is not None)
    stores = open_stores(flags)
    sources = open_sources(flags, stores)
    settings = make_settings(flags, sources)
    on_ready = partial(_on_ready, settings)
    if flags.workers > 1:
        from tensorgate.scaling import workers

        shared = workers.WorkerSettings(
            flags.workers, settings, on_ready, flags.hang_seconds, **core_options(flags)
        )
        workers.serve(sources, stores, shared)
        return 0
    with ExitStack() as cluster:
        elsewhere = None if flags.ray is None else on_cluster(flags.ray, flags.ray_port, replicas, cluster)
        engine = ServerCore(*sources, stores=stores, elsewhere=elsewhere, **core_options(flags))
        if elsewhere:
            from tensorgate.scaling.ray.store import ClusterStore

            engine.responses = ClusterStore()
        serve(engine, settings, partial(on_ready, engine), within=cluster)
    return 0


def open_stores(flags: argparse.Namespace) -> Stores:
    """A state folder that was asked for must work. The usual one need not, until something is decided."""
    if (folder := flags.rollout_state) is None:
        return Stores(state_folder())
    with prefixed(f"--rollout-state {folder!r} must be a writable folder", OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    return Stores(Path(folder).absolute())


def open_sources(flags: argparse.Namespace, stores: Stores) -> list[Source]:
    suggest_hub(flags.sources)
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
    engine.check_usable(patient=True)
    announce(engine, settings, bound)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorgate serve", description="Serve models over REST and gRPC.")
    add_model_flags(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=between(0, 65535), default=8000, help="for REST and gRPC; 0 picks one (default: 8000)")
    add("--grpc-port", type=between(0, 65535), metavar="PORT", help="also serve gRPC on a port of its own")
    add("--workers", type=between(1, 256), default=1, metavar="N", help="processes that serve (default: 1)")
    add("--poll-seconds", type=between(0.0, 1e6), default=1.0, metavar="S", help="0 never looks (default: 1)")
    add_limit_flags(add, ServerSettings(None))
    add("--no-console", action="store_true", help="do not serve the pages at /ui and /docs")
    add_cluster_flags(parser)
    add_rollout_flags(parser)
    add_memory_flags(parser)
    add_security_flags(parser)
    add_request_log_flags(add_log_flags(parser), "-")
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
        cors=Cors(tuple(flags.allowed_origins)),
        media=allowed_media(flags),
        metrics=MetricsSettings(ovms=tuple(ovms_metrics)),
        request_log=request_log_settings(flags),
        max_request_bytes=flags.max_request_bytes,
        shared_memory=flags.shared_memory,
        console=not flags.no_console,
        unready_s=flags.unready_seconds,
        drain_s=flags.drain_seconds,
    )


def add_rollout_flags(parser: argparse.ArgumentParser) -> None:
    usual = RolloutSettings()
    group = parser.add_argument_group("rollouts", 'A model\'s "rollout" in config.json overrides these.')
    add = group.add_argument
    add("--no-rollout-checks", action="store_true", help="let any version that loads take over at once")
    add(
        "--settle-seconds",
        type=between(0.0, 1e6),
        metavar="S",
        help="how long new files must stay unchanged (default: from one poll to the next)",
    )
    add(
        "--samples",
        type=between(0, MAX_SAMPLES),
        metavar="N",
        help=f"recent requests kept in memory to check new versions; 0 keeps none (default: {usual.samples})",
    )
    add("--sample-bytes", type=between(1, MAX_SAMPLE_BYTES), metavar="N", help="default: 8 MiB a model")
    add(
        "--replay",
        type=str.lower,
        choices=get_args(Replay),
        help="whether a request may be run twice (default: auto, which is yes for stateless runtimes)",
    )
    add("--allow-signature-change", action="store_true", help="accept versions that old clients cannot call")
    add("--max-drift", type=between(0.0), metavar="X", help="hold back outputs that differ by more")
    add("--max-slowdown", type=between(1.0), metavar="X", help="hold back a version over X times as slow")
    add("--canary-percent", type=between(0.0, 100), metavar="P", help="try a new version on P%% of calls")
    add("--shadow", action="store_true", help="try a new version on copies of calls")
    add(
        "--promote-after",
        type=between(0),
        metavar="N",
        help=f"calls that end a trial; 0 waits for `tensorgate rollout` (default: {usual.promote_after})",
    )
    add(
        "--max-error-rate",
        type=between(0.0, 1),
        metavar="R",
        help=f"roll back a trial that fails more than this share of calls (default: {usual.max_error_rate})",
    )
    add_watch_flag(add, "-")
    add(
        "--rollout-state",
        metavar="DIR",
        help="where decisions outlast a restart (default: $XDG_STATE_HOME/tensorgate/rollouts)",
    )
    parser.set_defaults(**{name: getattr(usual, name) for name in usual.__struct_fields__})


def read_rollout(flags: argparse.Namespace) -> RolloutSettings | None:
    settings = RolloutSettings(**{name: getattr(flags, name) for name in RolloutSettings.__struct_fields__})
    if flags.no_rollout_checks and settings != RolloutSettings():
        raise ConfigError("--no-rollout-checks turns off what the other rollout flags set; give only one")
    return None if flags.no_rollout_checks else settings


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Ray", 'A model\'s own "ray" key overrides these.').add_argument
    add("--ray", metavar="ADDRESS", help="run the models on Ray Serve: auto, HOST:PORT, or local to start it")
    add("--replicas", type=between(0, MAX_REPLICAS), metavar="N", help="of each model (default: 1)")
    add("--max-replicas", type=between(1, MAX_REPLICAS), metavar="N", help="autoscale up to this many")
    add("--replica-cpus", type=between(0.0, 4096), metavar="N", help="reserved for each (default: 0)")
    add("--replica-gpus", type=between(0.0, 4096), metavar="N", help="likewise (default: 0)")
    add(
        "--replica-retries",
        type=between(0, MAX_RETRIES),
        metavar="N",
        help="of a call whose replica dies (default: 2, but 0 if it may have side effects)",
    )
    add(
        "--ray-port",
        type=between(0, 65535),
        default=0,
        metavar="PORT",
        help="that replicas connect to, on this node's address in the cluster (default: any free one)",
    )


def placement(flags: argparse.Namespace, on_ray: bool) -> Placement:
    """Raises if the flags cannot be right together."""
    usual = Placement(
        replicas=flags.replicas,
        max_replicas=flags.max_replicas,
        cpus=flags.replica_cpus,
        gpus=flags.replica_gpus,
        retries=flags.replica_retries,
    )
    if not on_ray:
        if usual != Placement() or flags.ray_port:
            raise ConfigError("replicas need a cluster; add --ray local, or --ray ADDRESS")
        return usual
    for name, advice in _NOT_ON_RAY.items():
        if (value := getattr(flags, name, None)) and (name, value) != ("workers", 1):
            raise ConfigError(f"--{name.replace('_', '-')} cannot be used on Ray: {advice}")
    if flags.replicas == 0 and not flags.max_replicas:
        raise ConfigError("--replicas 0 needs --max-replicas, so that a call can start one")
    if flags.max_replicas and flags.max_replicas < (flags.replicas or 0):
        raise ConfigError(f"--max-replicas {flags.max_replicas} is less than --replicas {flags.replicas}")
    return usual


def on_cluster(address: str, port: int, usual: Placement, until: ExitStack) -> Elsewhere:
    """Connect to a cluster, and return what builds servables there."""
    from tensorgate.scaling.ray.connection import connected

    until.enter_context(connected(address))
    from tensorgate.scaling.ray.front import Front

    return until.enter_context(closing(Front(usual, port))).build
