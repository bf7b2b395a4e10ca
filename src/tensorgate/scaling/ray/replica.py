"""One version of one servable, as Ray Serve runs it."""

import json
import pickle
import socket
from contextlib import ExitStack
from pathlib import Path

from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool, core_budget
from tensorgate.core.servable import Call, Leased, Servable
from tensorgate.engine.loading import Builder
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.isolation.remote import ServableHost
from tensorgate.isolation.watched_pools import WatchedPool
from tensorgate.repository.stores import Stores
from tensorgate.scaling.ray.connection import confine_replica
from tensorgate.scaling.ray.fronts import Fronts, Gate
from tensorgate.scaling.ray.link import Invitation
from tensorgate.scaling.ray.placement import LOAD, ReplicaSpec, digest

_CANNOT_LOAD = "tensorgate cannot load: "


class Replica:
    """A `ServableHost` with one servable, as a Serve deployment. Calls reach it over links to the fronts."""

    def __init__(self, packed_spec: bytes) -> None:
        self._resources = ExitStack()
        self._host = ServableHost()
        self._fronts = Fronts(self._host)
        confine_replica()
        wanted: ReplicaSpec = pickle.loads(packed_spec)
        stats = Stats(wanted.spec.name, wanted.version, wanted.spec.kind)
        try:
            self._gate = Gate(self._load(wanted, stats), wanted.max_ongoing)
        except Exception as error:  # only its text reaches the front, inside Serve's status
            self._resources.close()
            passing = isinstance(error, Unavailable | OSError | MemoryError)
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise RuntimeError(_CANNOT_LOAD + json.dumps([passing, reason])) from error
        self._host.add(self._gate, stats)
        self._hang_s = wanted.spec.hang_s

    async def join(self, invitation: Invitation) -> str | None:
        return await self._fronts.join(invitation)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._gate.load() + self._fronts.waiting}

    async def check_health(self) -> None:
        if self._host.busy_s() > self._hang_s:
            raise RuntimeError(f"it has spent over {self._hang_s:g} s on one run")

    async def __del__(self) -> None:
        """Serve calls this when it removes the replica, and kills one that takes too long over it."""
        await self._fronts.leave()
        self._resources.close()

    def _load(self, wanted: ReplicaSpec, stats: Stats) -> Servable:
        spec, location, path, node = wanted.spec, wanted.location, None, f"node {socket.gethostname()!r}"

        def check_files(path: Path | None) -> None:
            if digest(spec, path) != wanted.digest:
                raise Unavailable(f"its files on {node} are missing, or differ from those that the front has")

        if location:
            path = self._resources.enter_context(Stores()[location].fetch(location))
            if not path.exists():
                raise Unavailable(f"{node} has no {location!r}; put it on every node, or in a bucket")
        check_files(path)
        servable = self._build(spec, path, stats, WatchedPool(wanted.threads or core_budget()))
        self._resources.callback(servable.close)
        check_files(path)  # they may have changed while they were being read
        return servable

    def _build(self, spec: Spec, path: Path | None, stats: Stats, pool: ThreadPool) -> Servable:
        """Contained as in a server. Of a pipeline it holds only the code, and is itself its runner."""
        if isinstance(spec, PipelineSpec):
            from tensorgate.pipelines.code import PipelineCode

            return PipelineCode(spec, pool)
        builder = Builder(pool, _no_lease)
        self._resources.callback(builder.close)
        return builder(spec, path, stats)


def load_failure(status: str) -> Error:
    """The reason in Serve's account of replicas that did not start."""
    _, found, reason = status.rpartition(f"RuntimeError: {_CANNOT_LOAD}")
    if not found:
        return Unavailable(f"its replicas did not start: {status}")
    (passing, message), _ = json.JSONDecoder().raw_decode(reason)
    return Unavailable(message) if passing else ConfigError(message)


def _no_lease(name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
    raise ConfigError(f'a replica cannot call model {name!r}; give this graph "ray": {{"in_front": true}}')
