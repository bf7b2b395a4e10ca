"""A front's dealings with its cluster: what it has deployed there, and how that is doing."""

import asyncio
import json
import logging
import os
import pickle
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, cast

import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from tensorgate.config.cluster import Placement
from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call, Servable
from tensorgate.errors import Unavailable
from tensorgate.scaling.ray import keeper, plans, relay
from tensorgate.scaling.ray.keeper import Health, Order
from tensorgate.scaling.ray.remote import USUAL_RETRIES, Deployed, Remote, RemoteSequences
from tensorgate.scaling.ray.replica import Facts, load_failure
from tensorgate.scaling.ray.route import Route

log = logging.getLogger(__name__)

T = TypeVar("T")

PULSE_S = 1.0
LOADING_PULSE_S = 0.2
KEEPER_PATIENCE_S = 120.0
LEAVING_S = 10.0
STRAGGLERS_S = 30.0
"""Once one replica of a new version runs, how long the rest are waited for before it serves without them."""
START_LIMIT_S = 900.0
"""For the first replica, which may need a new node."""


class Front:
    """Give `build` to a `Builder` as its `elsewhere`. The state here belongs to one thread's event loop."""

    def __init__(self, flags: Placement) -> None:
        self._flags = flags
        self._name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
        self._environment = _inherited_environment()
        self._orders: dict[str, Order] = {}
        self._users: Counter[str] = Counter()
        self._health: dict[str, Health] = {}
        self._remotes: dict[Remote, asyncio.Task[None]] = {}
        """Each with the task that fetches its measurements."""
        self._loads: set[asyncio.Task[Any] | None] = set()
        self._relay: Any = None
        self._keeper: Any = None
        self._closed = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="tensorgate-cluster", daemon=True).start()
        self._pulsing = asyncio.run_coroutine_threadsafe(self._pulse(), self._loop)

    def build(self, spec: Spec, path: Path | None, stats: Stats) -> Servable | None:
        """Blocks until the servable's replicas answer."""
        if (placement := plans.placement_for(spec, self._flags)) is None:
            return None
        plan = plans.plan_for(spec, stats.version, path, stats.location, placement)
        shards, each = 1, placement
        if plans.is_stateful(spec):
            shards, each = placement.replicas or 1, replace(placement, replicas=1)
        options = plans.serve_options(each, self._environment)
        order = Order(options, pickle.dumps(plan))
        # With the count in their names, no two fronts can divide the ids differently among the same replicas.
        names = [plans.application_name(plan, options, (shard, shards)) for shard in range(shards)]
        try:
            return self._run(self._deploy(spec, placement, dict.fromkeys(names, order), stats))
        except CancelledError:
            raise Unavailable("the server is stopping") from None

    def close(self) -> None:
        """Release all that this front holds. What other fronts share keeps running."""
        self.fall_silent()
        self._run(self._leave())

    def fall_silent(self) -> None:
        """Leave it to the keeper to notice, which keeps the replicas for a while."""
        self._pulsing.cancel()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _deploy(
        self, spec: Spec, placement: Placement, orders: dict[str, Order], stats: Stats
    ) -> Remote:
        if self._closed:
            raise asyncio.CancelledError
        with ExitStack() as loading, ExitStack() as held:
            self._loads.add(task := asyncio.current_task())
            loading.callback(self._loads.discard, task)
            self._orders |= orders
            self._users.update(orders.keys())
            held.callback(self._let_go, list(orders))
            await self._started(spec.name, list(orders))
            routes = []
            for name in orders:  # making one blocks for a moment
                routes.append(await asyncio.to_thread(Route, name, spec.name, partial(_count_retry, stats)))
                held.callback(routes[-1].close)
            facts = await self._facts(routes[0])
            streams = facts.description.streams or facts.description.sessions
            if streams and self._relay is None:
                self._relay = relay.start()
            queue = getattr(spec, "queue", QueueLimits())
            kept = held.pop_all()

        async def release() -> None:
            self._remotes.pop(remote).cancel()
            kept.close()
            remote.count_replicas()

        deployed = Deployed(
            routes, facts, placement, queue, self._relay if streams else None, lambda: self._run(release())
        )
        remote = _stand_in(spec)(deployed, stats)
        self._remotes[remote] = asyncio.create_task(_keep_measuring(remote))
        self._observe(remote)
        return remote

    async def _started(self, model: str, names: list[str]) -> None:
        began, told = monotonic(), ""
        usable_at = None
        while True:
            await asyncio.sleep(LOADING_PULSE_S)
            states = [self._health.get(name, Health()) for name in names]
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

    async def _facts(self, route: Route) -> Facts:
        try:
            async with asyncio.timeout(START_LIMIT_S):  # a shared deployment may have scaled to zero
                return cast(Facts, await route.call("describe", Call(), retries=USUAL_RETRIES))
        except TimeoutError:
            raise Unavailable(f"no replica answered in {START_LIMIT_S:g} s") from None

    def _let_go(self, names: list[str]) -> None:
        self._users -= Counter(names)
        for name in names:
            if name not in self._users:
                del self._orders[name]
                self._health.pop(name, None)

    async def _pulse(self) -> None:
        in_touch = True
        while True:
            try:
                health = await self._tell_keeper(dict(self._orders), KEEPER_PATIENCE_S)
            except Exception as error:
                if in_touch:
                    log.error(
                        "the cluster's keeper does not answer; replicas that run keep serving: %r", error
                    )
                in_touch = False
            else:
                in_touch = True
                self._health = {name: state for name, state in health.items() if name in self._orders}
            for remote in self._remotes:
                try:
                    self._observe(remote)
                except Exception:  # if the pulse ended, the keeper would delete every model
                    log.exception("noting the health of replicas failed")
            await asyncio.sleep(LOADING_PULSE_S)
            if not self._loads:
                await asyncio.sleep(PULSE_S - LOADING_PULSE_S)

    def _observe(self, remote: Remote) -> None:
        for route in remote.routes:
            was_down = route.outage()
            route.observe(self._health.get(route.application, route.health))
            if (outage := route.outage()) and not was_down:
                log.error("%s; Ray Serve says: %s", outage, route.health.message or "nothing")
        remote.count_replicas()

    async def _tell_keeper(self, orders: dict[str, Order], patience_s: float) -> dict[str, Health]:
        try:
            async with asyncio.timeout(patience_s):
                self._keeper = self._keeper or await asyncio.to_thread(keeper.find)
                return cast(dict[str, Health], await self._keeper.want.remote(self._name, orders))
        except RayError:
            self._keeper = None
            raise

    async def _leave(self) -> None:
        self._closed = True
        for task in filter(None, self._loads):
            task.cancel()
        with suppress(RayError, TimeoutError):  # it will notice the silence instead
            await self._tell_keeper({}, LEAVING_S)


def _stand_in(spec: Spec) -> type[Remote]:
    return RemoteSequences if plans.is_stateful(spec) else Remote


async def _keep_measuring(remote: Remote) -> None:
    while True:
        try:
            await remote.measure()
        except Exception:
            log.exception("fetching measurements from replicas failed")
        await asyncio.sleep(PULSE_S)


def _count_retry(stats: Stats) -> None:
    with stats.lock:
        stats.counts["replica_retries", None] += 1


def _inherited_environment() -> dict[str, Any]:
    """The front's runtime environment, less what Serve adds when the front is itself a replica."""
    context: Any = ray.get_runtime_context()
    environment: dict[str, Any] = json.loads(context.get_runtime_env_string())
    variables = environment.pop("env_vars", {})
    kept = {name: value for name, value in variables.items() if not name.startswith("RAY_SERVE_INTERNAL_")}
    return environment | {"env_vars": kept} if kept else environment
