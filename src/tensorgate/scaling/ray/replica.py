"""One version of one servable, as Ray Serve runs it."""

import json
import pickle
import socket
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.core.scheduling.threads import core_budget
from tensorgate.core.servable import Call, Description, Leased
from tensorgate.core.tensors import Tensors
from tensorgate.engine.loading import Builder
from tensorgate.errors import Aborted, ConfigError, Error, NotFound, Unavailable
from tensorgate.isolation.tenant import Report, Tenant
from tensorgate.repository.stores import Stores
from tensorgate.scaling.ray import plans
from tensorgate.scaling.ray.connection import confine_replica
from tensorgate.scaling.ray.relay import Line
from tensorgate.scaling.ray.wire import Packed, pack, pack_reply, unpack_request

REMEMBERED_STEPS = 65_536
_CANNOT_LOAD = "tensorgate cannot load: "


class Facts(NamedTuple):
    description: Description
    notes: Mapping[str, str]
    slots: int
    streams: int


class Replica:
    """Errors are returned, and not raised, so that Ray's own always mean that the replica was lost."""

    def __init__(self, packed_plan: bytes) -> None:
        self._resources = ExitStack()
        confine_replica()
        plan: plans.Plan = pickle.loads(packed_plan)
        try:
            self._tenant = self._load(plan)
        except Exception as error:  # only its text reaches the front, inside Serve's status
            passing = isinstance(error, Unavailable | OSError | MemoryError)
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise RuntimeError(_CANNOT_LOAD + json.dumps([passing, reason])) from error
        self._servable: Any = self._tenant.servable
        self._hang_s = plan.spec.hang_s
        self._began = monotonic()
        self._steps: set[bytes] = set()
        self._steps_by_age: deque[bytes] = deque()

    async def call(self, request: Packed) -> Packed:
        try:
            method, call, arguments = unpack_request(request)
            return pack_reply(await getattr(self, f"_{method}")(call, *arguments), call)
        except (Exception, SystemExit) as error:
            return pack(error)

    async def stream(self, request: Packed, *line: Line) -> AsyncGenerator[Packed]:
        try:
            method, call, arguments = unpack_request(request)
            async with aclosing(getattr(self, f"_{method}")(call, *arguments, *line)) as items:
                async for item in items:
                    yield pack_reply(item, call)
        except (Exception, SystemExit) as error:
            yield pack(error)

    async def report(self) -> Packed:
        measured: tuple[Report, dict[str, float]] = self._tenant.report(), self._tenant.stats.gauges
        return pack(measured)

    async def check_health(self) -> None:
        if self._tenant.busy_s() > self._hang_s:
            raise RuntimeError(f"it has spent over {self._hang_s:g} s on one run")

    def __del__(self) -> None:
        """Serve calls this once the replica has drained."""
        self._resources.close()

    def _load(self, plan: plans.Plan) -> Tenant:
        path, node = None, f"node {socket.gethostname()!r}"
        if plan.location:
            path = self._resources.enter_context(Stores()[plan.location].fetch(plan.location))
            if not path.exists():
                raise Unavailable(f"{node} has no {plan.location!r}; put it on every node, or in a bucket")
        self._check_files(plan, path, node)
        tenant = Tenant(Builder, plan.spec, path, plan.version, plan.threads or core_budget(), _no_lease)
        self._resources.callback(tenant.close)
        self._check_files(plan, path, node)  # they may have changed while they were being read
        return tenant

    @staticmethod
    def _check_files(plan: plans.Plan, path: Path | None, node: str) -> None:
        if plans.digest(plan.spec, path) != plan.digest:
            raise Unavailable(f"its files on {node} are missing, or differ from those that the front has")

    async def _describe(self, call: Call) -> Facts:
        servable, stats = self._servable, self._tenant.stats
        return Facts(servable.description, servable.notes(), stats.slots, stats.streams)

    async def _infer(self, call: Call, inputs: Tensors) -> Tensors:
        return (await self._tenant.infer(inputs, call))[0]

    async def _step(self, call: Call, inputs: Tensors, token: bytes) -> Tensors:
        if token in self._steps:  # Serve sends a call again if the connection breaks before it is confirmed
            raise Aborted("the connection to the sequence's replica broke in mid-step; start a new sequence")
        self._steps.add(token)
        self._steps_by_age.append(token)
        if len(self._steps) > REMEMBERED_STEPS:
            self._steps.remove(self._steps_by_age.popleft())
        try:
            return await self._infer(call, inputs)
        except NotFound as error:
            age_s = monotonic() - self._began
            raise NotFound(
                f"{error}; if it began over {age_s:.0f} s ago, it was lost with the replica that held it"
            ) from None

    async def _answers(self, call: Call, inputs: Tensors, line: Line) -> AsyncGenerator[Tensors]:
        async with aclosing(line.paced(self._tenant.stream(inputs, call))) as answers:
            async for answer in answers:
                yield answer[0]

    def _session(self, call: Call, line: Line) -> AsyncGenerator[Any]:
        return line.paced(self._tenant.session(line.messages(), call))

    def _results(self, call: Call, request: Any) -> Any:
        return self._servable.stream(request, call)


def load_failure(status: str) -> Error:
    """The reason in Serve's account of replicas that did not start."""
    _, found, reason = status.rpartition(f"RuntimeError: {_CANNOT_LOAD}")
    if not found:
        return Unavailable(f"its replicas did not start: {status}")
    (passing, message), _ = json.JSONDecoder().raw_decode(reason)
    return Unavailable(message) if passing else ConfigError(message)


def _no_lease(name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
    raise ConfigError(f'a replica cannot call model {name!r}; give this graph "ray": {{"in_front": true}}')
