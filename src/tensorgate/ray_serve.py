"""`tensorgate.ray_serve:build`, the application builder for `serve deploy`, `serve run` and KubeRay."""

import argparse
import asyncio
import logging
import shlex
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NoReturn

from ray import serve

from tensorgate.cli import serve as command
from tensorgate.cli.output import start_logging
from tensorgate.core.metrics import tracing
from tensorgate.core.scheduling.threads import in_background
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError
from tensorgate.scaling.ray.connection import confine_replica
from tensorgate.scaling.ray.front import Front
from tensorgate.scaling.ray.store import ClusterStore
from tensorgate.server.app import App
from tensorgate.server.lifecycle import CLOSE_WAIT_S

log = logging.getLogger(__name__)

MAX_ONGOING = 4096
"""The REST requests that one front takes at once, unless the config gives `max_ongoing_requests`."""

_NOT_HERE = {
    "ray": "it is on a cluster already",
    "port": "REST arrives through Ray's proxy, whose port is in http_options",
    "shared_memory": "Ray chooses the host of a front",
    "unready_seconds": "Ray stops sending requests to a front before it stops it",
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args["arguments"]` is what would follow `tensorgate serve`, as a list or as one string."""
    if args.keys() != {"arguments"}:
        raise ConfigError(f'args must have the one key "arguments", and it has {sorted(args)}')
    given = args["arguments"]
    arguments = shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
    options: dict[str, Any] = {
        "name": "front",
        "max_ongoing_requests": MAX_ONGOING,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
    }
    flags = _parse(arguments)
    if flags.grpc_port or flags.ray_port:
        options["max_replicas_per_node"] = 1
    deployment: Any = serve.deployment(
        serve.ingress()(Ingress), graceful_shutdown_timeout_s=2 * flags.drain_seconds, **options
    )
    application: serve.Application = deployment.bind(arguments)
    return application


class Ingress:
    """A front inside a replica. Ray's proxy brings it REST, and gRPC comes to a port of its own."""

    _failure: asyncio.Future[None] | None = None

    async def __init__(self, arguments: list[str]) -> None:  # type: ignore[misc]
        self._resources = resources = AsyncExitStack()
        confine_replica()
        flags = _parse(arguments)
        start_logging(flags.log_level, flags.log_format)
        sources = command.open_sources(flags, stores := command.open_stores(flags))
        settings = command.make_settings(flags, sources)
        # Nothing here says who can reach the proxy.
        settings = replace(settings, http=None, keys=replace(settings.keys, open_admin=False))
        front = Front(command.placement(flags, on_ray=True), flags.ray_port)
        engine = ServerCore(*sources, stores=stores, elsewhere=front.build, **command.core_options(flags))
        engine.responses = ClusterStore()
        resources.push_async_callback(asyncio.to_thread, engine.close, CLOSE_WAIT_S)
        resources.callback(front.fall_silent)  # so that the front that replaces it finds the models running
        engine.observer = resources.enter_context(tracing.from_environment())
        await asyncio.wrap_future(in_background(engine.start, "tensorgate-start"))
        engine.check_usable()
        self._app = App(engine, settings)
        if port := self._app.ports()[1]:
            self._failure = port.failure
            port.start()
            resources.push_async_callback(port.stop, settings.drain_s)
            log.info("serving gRPC on %s", ", ".join(port.addresses))
        resources.callback(engine.turn_unready)

    def __serve_build_asgi_app__(self) -> App:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a front whose port has died."""
        if self._failure and self._failure.done():
            self._failure.result()

    async def __del__(self) -> None:
        await self._resources.aclose()


def _parse(arguments: list[str]) -> argparse.Namespace:
    def refuse(message: str) -> NoReturn:
        raise ConfigError(f"arguments: {message}")

    parser = command.make_parser()
    parser.error = refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(arguments)
    for name, reason in _NOT_HERE.items():
        if getattr(flags, name) != parser.get_default(name):
            refuse(f"--{name.replace('_', '-')} cannot be used here: {reason}")
    if flags.tls_cert and flags.grpc_port is None:
        refuse("--tls-cert secures only --grpc-port here; give Ray's proxy its own in http_options")
    command.placement(flags, on_ray=True)
    return flags
