"""Decides where a servable runs, and what Ray Serve is asked for. Nothing here touches Ray."""

import hashlib
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tensorgate import __version__
from tensorgate.config.cluster import Placement
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.engine.assembly import choose_backend
from tensorgate.errors import ConfigError
from tensorgate.repository.disk import Disk

PREFIX = "tensorgate:"
"""Of the Serve applications that the deployer deploys, and deletes when no front wants them."""
DRAIN_S = 120.0
"""How long a replica that is being removed may go on with its calls and streams."""
LOOK_BACK_S = 30.0
"""The longest time over which autoscaling averages the load."""
USUAL_RETRIES = 2
LOAD = "calls"
"""The name under which a replica tells Serve of its load."""
MAX_INVITATIONS = 1024
"""That a replica takes at once. They are its only calls through Serve."""

USUAL = Placement(
    replicas=1, target_ongoing=8, upscale_seconds=10, downscale_seconds=300, max_ongoing=256, cpus=0, gpus=0
)


class ReplicaSpec(NamedTuple):
    """All that a replica needs to build one version."""

    spec: Spec
    version: int
    location: str | None
    """A bucket's URL, or a path that each node must have."""
    digest: str
    """Of the files as the front saw them."""
    threads: int | None
    max_ongoing: int


class ApplicationStatus(NamedTuple):
    running: int = 0
    """Replicas."""
    complete: bool = False
    """As many are running as should be."""
    failed: bool = False
    message: str = ""


def is_stateful(spec: Spec) -> bool:
    return isinstance(spec, ModelSpec) and spec.sequence_limits is not None


def placement_for(spec: Spec, flags: Placement) -> Placement | None:
    """The spec's own keys over the flags and the defaults. None for a servable that stays in the front."""
    own = spec.ray
    if own.in_front and is_stateful(spec):
        raise ConfigError("a stateful model cannot run in_front, since each front would have its own state")
    # Only the front knows which version of a model a call should reach, so a pipeline's replicas hold just
    # its code. That must then be on every node, so a pipeline has none unless it asks.
    asks = own not in (Placement(), Placement(in_front=True))
    only_calls = (isinstance(spec, PipelineSpec) and not spec.code) or (
        isinstance(spec, GraphSpec) and b"servable_name" in spec.text
    )
    if only_calls and asks:
        kind = "a graph that calls models" if isinstance(spec, GraphSpec) else "a pipeline of models alone"
        raise ConfigError(f'{kind} runs in the front; put the "ray" key on those models')
    if only_calls or own.in_front or (isinstance(spec, PipelineSpec) and not asks):
        return None
    placement = own.over(flags.over(USUAL))
    fewest, most = placement.replicas or 0, placement.max_replicas
    if is_stateful(spec):
        if own.max_replicas or own.retries or own.max_per_node or own.replicas == 0:
            raise ConfigError(
                "a stateful model needs a fixed number of replicas, 1 or more, "
                "and takes no max_replicas, max_per_node or retries"
            )
        return replace(placement, replicas=fewest or 1, max_replicas=None, retries=0)
    if own.max_replicas and own.replicas is None:
        fewest = min(fewest, own.max_replicas)
    elif most and not own.max_replicas:
        most = max(most, fewest)
    if most is None and not fewest:
        raise ConfigError("0 replicas needs max_replicas, so that a call can start one")
    if most is not None and most < fewest:
        raise ConfigError(f"max_replicas is {most}, which is less than replicas, {fewest}")
    return replace(placement, replicas=fewest, max_replicas=most)


def replica_spec(
    spec: Spec, version: int, path: Path | None, origin: str | None, placement: Placement
) -> ReplicaSpec:
    """`path` is the front's copy of the files at `origin`."""
    location = origin if origin and "://" in origin else str(path) if path else None
    threads = math.ceil(placement.cpus) if placement.cpus else None
    inner = replace(spec.for_loading(), ray=Placement())
    return ReplicaSpec(inner, version, location, digest(spec, path), threads, placement.max_ongoing or 1)


def retries_for(spec: Spec, path: Path | None, placement: Placement) -> int:
    """Calls that may have side effects are sent again only when the operator says so."""
    if placement.retries is not None:
        return placement.retries
    if (chosen := choose_backend(spec, path)) is None:
        return 0
    # Generative models are not marked pure, but they change nothing outside their own process.
    generative = chosen.backend.own_process and not chosen.backend.runs_code
    return USUAL_RETRIES if chosen.backend.pure or generative else 0


def describe(placement: Placement) -> str:
    fewest, most = placement.replicas, placement.max_replicas
    return f"{fewest} to {most} replicas on Ray" if most else f"{fewest} replica{'s' * (fewest != 1)} on Ray"


def serve_options(placement: Placement, environment: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `serve.deployment`."""
    actor = {
        "num_cpus": placement.cpus,
        "num_gpus": placement.gpus,
        "memory": placement.memory_bytes,
        "resources": placement.resources,
        "runtime_env": environment,
    }
    options: dict[str, Any] = {
        "ray_actor_options": {key: value for key, value in actor.items() if value is not None},
        "max_ongoing_requests": MAX_INVITATIONS,
        "max_constructor_retry_count": 1,  # the repository decides when to try a failed load again
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": DRAIN_S,
        "logging_config": {"enable_access_log": False},
    }
    if placement.max_per_node:
        options["max_replicas_per_node"] = placement.max_per_node
    if placement.max_replicas is None:
        return options | {"num_replicas": placement.replicas}
    look_back_s = min(LOOK_BACK_S, max(2.0, placement.upscale_seconds or 0))
    options["autoscaling_config"] = {
        "min_replicas": placement.replicas,
        "initial_replicas": placement.replicas or 1,  # a version serves only once it has loaded somewhere
        "max_replicas": placement.max_replicas,
        "target_ongoing_requests": placement.target_ongoing,
        "upscale_delay_s": placement.upscale_seconds,
        "downscale_delay_s": placement.downscale_seconds,
        "look_back_period_s": look_back_s,
        "metrics_interval_s": look_back_s / 3,
        "policy": {"policy_function": f"{__name__}:{replicas_for_load.__name__}"},
    }
    return options


def replicas_for_load(context: Any) -> tuple[float, dict[str, Any]]:
    """Serve's autoscaling policy, to which it adds the bounds and delays. Its own sees only invitations."""
    loads = (context.aggregated_metrics or {}).get(LOAD, {})
    wanted = (sum(loads.values()) + context.total_num_requests) / context.config.target_ongoing_requests
    if not 0 < context.current_num_replicas <= len(loads):  # some have yet to say
        wanted = max(wanted, context.target_num_replicas)
    return wanted, {}


def application_name(replica: ReplicaSpec, options: dict[str, Any], shard: tuple[int, int]) -> str:
    """Fronts that want the same thing arrive at the same name, and so share its replicas. No others do."""
    spec = (
        replace(replica.spec, code=()) if isinstance(replica.spec, GraphSpec) else replica.spec
    )  # it has file times
    identity = msgspec.json.encode((__version__, replica._replace(spec=spec), options, shard), order="sorted")
    readable = re.sub(r"[^\w.-]", "_", spec.name, flags=re.ASCII)[:64]
    return f"{PREFIX}{readable}:{replica.version}:{hashlib.sha256(identity).hexdigest()[:16]}"


def digest(spec: Spec, path: Path | None) -> str:
    """Of the contents of the files that a servable is built from, wherever they lie."""
    if isinstance(spec, GraphSpec):
        files = {name: Path(name) for name, _, _ in spec.code}
    elif isinstance(spec, PipelineSpec):
        files = {name: Path(name) for name in spec.code.values()}
    elif path is None or not path.exists():
        files = {}
    else:
        folder = path if path.is_dir() else path.parent
        files = {os.path.relpath(name, folder): Path(name) for name in Disk().files(str(path))}
    whole = hashlib.sha256()
    for name, file in sorted(files.items()):
        if file.is_file():
            with file.open("rb") as opened:
                whole.update(ascii(name).encode() + hashlib.file_digest(opened, "sha256").digest())
    return whole.hexdigest()
