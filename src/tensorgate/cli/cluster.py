"""The flags of `tensorgate serve` that put its models on a Ray cluster."""

import argparse
from contextlib import ExitStack, closing

from tensorgate.cli.flags import between
from tensorgate.config.cluster import MAX_REPLICAS, MAX_RETRIES, Placement
from tensorgate.engine.loading import Elsewhere
from tensorgate.errors import ConfigError

_NOT_ON_RAY = {
    "workers": "start several fronts instead, which share the replicas",
    "memory_budget": "use --replicas 0 --max-replicas N, which frees idle models",
    "threads": "use --replica-cpus, which sets a replica's threads",
}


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
        help="of a call whose replica dies (default: 2, but 0 for Python models and graphs)",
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
        if usual != Placement():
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


def on_cluster(address: str, usual: Placement, until: ExitStack) -> Elsewhere:
    """Connect to a cluster, and return what builds servables there."""
    from tensorgate.scaling.ray.connection import connected

    until.enter_context(connected(address))
    from tensorgate.scaling.ray.front import Front

    return until.enter_context(closing(Front(usual))).build
