"""One version of one servable, as Ray Serve runs it."""

import json
import pickle
import socket
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from time import monotonic

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import core_budget
from tensorgate.core.servable import Call, Leased
from tensorgate.engine.loading import build_here
from tensorgate.errors import Aborted, ConfigError, Error, NotFound, Unavailable
from tensorgate.isolation.channel import Dispatcher
from tensorgate.isolation.remote import FIRST, ServableHost
from tensorgate.repository.stores import Stores
from tensorgate.scaling.ray.connection import confine_replica
from tensorgate.scaling.ray.placement import ReplicaSpec, digest
from tensorgate.scaling.ray.relay import Packed, RelayedStream, pack, unpack

REMEMBERED_STEPS = 65_536
_CANNOT_LOAD = "tensorgate cannot load: "


class Replica(Dispatcher):
    """The serving end of a `RayChannel`: a `ServableHost` with one servable, as a Serve deployment.

    Errors are returned, and not raised, so that Ray's own always mean that the replica was lost.
    """

    def __init__(self, packed_spec: bytes) -> None:
        super().__init__()
        self._resources = ExitStack()
        confine_replica()
        wanted: ReplicaSpec = pickle.loads(packed_spec)
        try:
            self._host = self._load(wanted)
        except Exception as error:  # only its text reaches the front, inside Serve's status
            passing = isinstance(error, Unavailable | OSError | MemoryError)
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise RuntimeError(_CANNOT_LOAD + json.dumps([passing, reason])) from error
        self.serve(self._host)
        self._hang_s = wanted.spec.hang_s
        self._began = monotonic()
        self._steps: OrderedDict[bytes, None] = OrderedDict()

    async def call(self, request: Packed, step: bytes | None) -> Packed:
        """`step` identifies a step of a sequence, which must not run twice."""
        try:
            if step:
                self._note_step(step)
            return pack(await self.dispatch(*unpack(request)))
        except (Exception, SystemExit) as error:
            if step and isinstance(error, NotFound):
                age_s = monotonic() - self._began
                hint = f"if it began over {age_s:.0f} s ago, it was lost with the replica that held it"
                return pack(NotFound(f"{error}; {hint}"))
            return pack(error)

    async def stream(self, request: Packed, relayed: RelayedStream, fed: bool) -> AsyncGenerator[Packed]:
        made = 0
        try:
            method, arguments = unpack(request)
            items = self.dispatch(method, (*arguments, relayed.receive()) if fed else arguments)
            async with aclosing(items):
                async for item in items:
                    yield pack([item])
                    await relayed.wait_for_credit(made := made + 1)
        except (Exception, SystemExit) as error:
            yield pack(error)

    async def report(self) -> Packed:
        return pack(self._host.report()[FIRST])

    async def check_health(self) -> None:
        if self._host.busy_s() > self._hang_s:
            raise RuntimeError(f"it has spent over {self._hang_s:g} s on one run")

    def __del__(self) -> None:
        """Serve calls this once the replica has drained."""
        self._resources.close()

    def _load(self, wanted: ReplicaSpec) -> ServableHost:
        spec, location, path, node = wanted.spec, wanted.location, None, f"node {socket.gethostname()!r}"

        def check_files(path: Path | None) -> None:
            if digest(spec, path) != wanted.digest:
                raise Unavailable(f"its files on {node} are missing, or differ from those that the front has")

        if location:
            path = self._resources.enter_context(Stores()[location].fetch(location))
            if not path.exists():
                raise Unavailable(f"{node} has no {location!r}; put it on every node, or in a bucket")
        check_files(path)
        stats = Stats(spec.name, wanted.version, spec.kind)
        host = ServableHost.of(
            partial(build_here, spec, path), stats, wanted.threads or core_budget(), _no_lease
        )
        self._resources.callback(host.close)
        check_files(path)  # they may have changed while they were being read
        return host

    def _note_step(self, step: bytes) -> None:
        if step in self._steps:  # Serve sends a call again if the connection breaks before it is confirmed
            raise Aborted("the connection to the sequence's replica broke in mid-step; start a new sequence")
        self._steps[step] = None
        if len(self._steps) > REMEMBERED_STEPS:
            self._steps.popitem(last=False)


def load_failure(status: str) -> Error:
    """The reason in Serve's account of replicas that did not start."""
    _, found, reason = status.rpartition(f"RuntimeError: {_CANNOT_LOAD}")
    if not found:
        return Unavailable(f"its replicas did not start: {status}")
    (passing, message), _ = json.JSONDecoder().raw_decode(reason)
    return Unavailable(message) if passing else ConfigError(message)


def _no_lease(name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
    raise ConfigError(f'a replica cannot call model {name!r}; give this graph "ray": {{"in_front": true}}')
