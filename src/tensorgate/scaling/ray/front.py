"""A front's dealings with its cluster: what it has deployed there, and how that is doing."""

import asyncio
import json
import logging
import os
import pickle
import secrets
import socket
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, cast

import ray
import uvloop
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tensorgate.config.cluster import Placement
from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.errors import Unavailable
from tensorgate.isolation.remote import FIRST, RemoteServable, RemoteState, Report, ServableHost
from tensorgate.scaling.ray import deployer, placement
from tensorgate.scaling.ray.channel import RayChannel
from tensorgate.scaling.ray.deployer import Application
from tensorgate.scaling.ray.link import Invitation, Listener
from tensorgate.scaling.ray.placement import ApplicationStatus
from tensorgate.scaling.ray.replica import Replica, load_failure
from tensorgate.scaling.ray.router import Router

log = logging.getLogger(__name__)

T = TypeVar("T")

HEARTBEAT_S = 1.0
LOADING_HEARTBEAT_S = 0.2
DEPLOYER_PATIENCE_S = 120.0
LEAVING_S = 10.0
INVITATION_S = 5.0
"""How long the replicas' answers are waited for. One that is cut off must not hold up the next invitation."""
STRAGGLERS_S = 30.0
"""Once one replica of a new version runs, how long the rest are waited for before it serves without them."""
START_LIMIT_S = 900.0
"""For the first replica, which may need a new node."""


@dataclass(eq=False)
class _Deployment:
    """The applications of one version, by name, and what the deployer last said of them."""

    applications: dict[str, Application]
    health: Sequence[ApplicationStatus] = (ApplicationStatus(),)
    channel: RayChannel | None = None


class Front:
    """Builds servables on a Ray cluster, and keeps them deployed there until they close.

    Give `build` to a `Builder` as its `elsewhere`. The state here belongs to the loop of one thread, which
    tells the deployer every second what this front wants, and hears how that is doing. That loop also
    carries the frames of all the links.
    """

    def __init__(self, flags: Placement, port: int) -> None:
        """`port` is for the replicas, on this node's address in the cluster."""
        self._listener = Listener(ray.util.get_node_ip_address(), port)  # type: ignore[no-untyped-call]
        self._flags = flags
        self._name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
        self._environment = _inherited_environment()
        self._deployments: set[_Deployment] = set()
        self._loads: set[asyncio.Task[Any] | None] = set()
        self._deployer: Any = None
        self._closed = False
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="tensorgate-cluster", daemon=True).start()
        self._listening = asyncio.run_coroutine_threadsafe(self._listener.run(), self._loop)
        self._beating = asyncio.run_coroutine_threadsafe(self._heartbeat(), self._loop)

    def build(self, spec: Spec, path: Path | None, stats: Stats) -> Servable | None:
        """Blocks until the servable's replicas answer."""
        if (chosen := placement.placement_for(spec, self._flags)) is None:
            return None
        chosen = replace(chosen, retries=placement.retries_for(spec, path, chosen))
        replica = placement.replica_spec(spec, stats.version, path, stats.location, chosen)
        shards, each = 1, chosen
        if placement.is_stateful(spec):
            shards, each = chosen.replicas or 1, replace(chosen, replicas=1)
        options = placement.serve_options(each, self._environment)
        application = Application(options, pickle.dumps(replica))
        # With the count in their names, no two fronts can divide the ids differently among the same replicas.
        names = [placement.application_name(replica, options, (shard, shards)) for shard in range(shards)]
        try:
            return self._run(
                self._deploy(spec, chosen, _Deployment(dict.fromkeys(names, application)), stats)
            )
        except CancelledError:
            raise Unavailable("the server is stopping") from None

    def close(self) -> None:
        """Release all that this front holds. What other fronts share keeps running."""
        self.fall_silent()
        self._run(self._leave())

    def fall_silent(self) -> None:
        """Leave it to the deployer to notice, which keeps the replicas for a while."""
        self._beating.cancel()
        self._listening.cancel()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _deploy(self, spec: Spec, chosen: Placement, deployment: _Deployment, stats: Stats) -> Servable:
        if self._closed:
            raise asyncio.CancelledError
        with ExitStack() as loading, ExitStack() as held:
            self._loads.add(task := asyncio.current_task())
            loading.callback(self._loads.discard, task)
            self._deployments.add(deployment)
            held.callback(self._deployments.remove, deployment)
            await _started(spec.name, deployment)
            routers = []
            for name in deployment.applications:
                handle = await asyncio.to_thread(_handle, name)
                held.callback(handle.shutdown)
                routers.append(
                    Router(
                        f"model {spec.name!r}",
                        chosen.max_ongoing or 1,
                        self._listener,
                        partial(_invite, handle),
                    )
                )
                held.callback(routers[-1].close)
            deployment.channel = channel = RayChannel(spec, routers, stats)
            held.callback(channel.close)
            channel.observe(deployment.health)
            state = RemoteState(stats, {"placement": placement.describe(chosen)})
            state.update(await _first_report(channel, routers[0]))
            channel.retries = chosen.retries or 0
            channel.observe(deployment.health)
            held.callback(asyncio.create_task(_keep_measuring(channel, state)).cancel)
            kept = held.pop_all()

        async def release() -> None:
            kept.close()

        return RemoteServable(lambda: channel, FIRST, state, lambda: self._run(release()))

    async def _heartbeat(self) -> None:
        in_touch = True
        while True:
            told = self._deployments.copy()
            wanted = {name: each for deployment in told for name, each in deployment.applications.items()}
            try:
                health = await self._tell_deployer(wanted, DEPLOYER_PATIENCE_S)
            except Exception as error:
                if in_touch:
                    log.error("the deployer does not answer; replicas that run keep serving: %r", error)
                in_touch = False
            else:
                in_touch = True
                for deployment in told & self._deployments:
                    deployment.health = [health[name] for name in deployment.applications]
                    if deployment.channel:
                        deployment.channel.observe(deployment.health)
            await asyncio.sleep(LOADING_HEARTBEAT_S)
            if not self._loads:
                await asyncio.sleep(HEARTBEAT_S - LOADING_HEARTBEAT_S)

    async def _tell_deployer(
        self, wanted: dict[str, Application], patience_s: float
    ) -> dict[str, ApplicationStatus]:
        try:
            async with asyncio.timeout(patience_s):
                self._deployer = self._deployer or await asyncio.to_thread(deployer.find)
                return cast(
                    dict[str, ApplicationStatus], await self._deployer.want.remote(self._name, wanted)
                )
        except RayError:
            self._deployer = None
            raise

    async def _leave(self) -> None:
        self._closed = True
        for task in filter(None, self._loads):
            task.cancel()
        with suppress(RayError, TimeoutError):  # it will notice the silence instead
            await self._tell_deployer({}, LEAVING_S)


async def _started(model: str, deployment: _Deployment) -> None:
    began, told, usable_at = monotonic(), "", None
    while True:
        await asyncio.sleep(LOADING_HEARTBEAT_S)
        states = deployment.health
        if failed := next((state for state in states if state.failed), None):
            raise load_failure(failed.message)
        if all(state.complete for state in states):
            return
        message = next(state.message for state in states if not state.complete)
        if message and message != told and monotonic() - began > STRAGGLERS_S:
            log.warning("model %r is waiting for replicas: %s", model, told := message)
        if all(state.running for state in states):
            usable_at = usable_at or monotonic()
            if monotonic() - usable_at > STRAGGLERS_S:
                return
        elif monotonic() - began > START_LIMIT_S:
            raise Unavailable(f"no replica started in {START_LIMIT_S:g} s: {message}")


def _handle(application: str) -> Any:
    """It blocks. Serve keeps the handles that it makes itself for ever, and versions come and go."""
    return DeploymentHandle(deployer.DEPLOYMENT, application).options(method_name=Replica.join.__name__)


async def _invite(handle: Any, invitation: Invitation, waking: bool) -> str | None:
    """Only a call that waits in Serve's own queue starts a replica of an application that has none."""
    with suppress(RayError, RayServeException, TimeoutError):
        if waking:
            response = handle.remote(invitation)
            try:
                return cast(str | None, await asyncio.wait_for(response, INVITATION_S))
            finally:
                response.cancel()
        answers = await handle.broadcast(Replica.join.__name__, invitation).results_async(
            timeout_s=INVITATION_S, return_exceptions=True
        )
        return next((answer for answer in answers if isinstance(answer, str)), None)
    return None


async def _first_report(channel: RayChannel, router: Router) -> Report:
    """It may take a while, since a shared deployment may have scaled to zero."""
    asking = asyncio.create_task(channel.call(ServableHost.status, FIRST, True))
    began = monotonic()
    try:
        while not (await asyncio.wait([asking], timeout=HEARTBEAT_S))[0]:
            if monotonic() - began > (STRAGGLERS_S if router.trouble else START_LIMIT_S):
                raise Unavailable(router.trouble or f"no replica answered in {START_LIMIT_S:g} s")
        return asking.result()
    finally:
        asking.cancel()


async def _keep_measuring(channel: RayChannel, state: RemoteState) -> None:
    while True:
        try:
            state.copies = channel.running
            state.update(*await channel.reports(even_if_idle=state.outage is not None))
        except Exception:
            log.exception("fetching measurements from replicas failed")
        await asyncio.sleep(HEARTBEAT_S)


def _inherited_environment() -> dict[str, Any]:
    """The front's runtime environment, less what Serve adds when the front is itself a replica."""
    context: Any = ray.get_runtime_context()
    environment: dict[str, Any] = json.loads(context.get_runtime_env_string())
    variables = environment.pop("env_vars", {})
    kept = {name: value for name, value in variables.items() if not name.startswith("RAY_SERVE_INTERNAL_")}
    return environment | {"env_vars": kept} if kept else environment
