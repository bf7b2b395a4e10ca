"""The operator's routes, for rollouts, configuration and metrics, and the threads that admin calls run on."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Hashable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from tensorgate.config.rollouts import Command, Label, Promote, Rollback, Steer
from tensorgate.config.server import Dialect, ServerSettings
from tensorgate.core.scheduling.threads import on_own_thread
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, Error, InvalidArgument
from tensorgate.protocols.bodies import check_size, read_json
from tensorgate.protocols.endpoints import (
    MODEL_NAME,
    Access,
    Endpoints,
    Request,
    Response,
    Route,
    json_response,
)
from tensorgate.repository.catalog import State, Status

if TYPE_CHECKING:
    from tensorgate.core.metrics.prometheus import Families

T = TypeVar("T")

MAX_BODY_BYTES = 4096
MAX_CALLS_ALIKE = 4
"""Of one kind and about one name, at once. More wait in line, where they hold no thread."""
COMMANDS: dict[str, type[Command]] = {
    "promote": Promote,
    "rollback": Rollback,
    "traffic": Steer,
    "label": Label,
}


class AdminCalls:
    """Runs calls that may last as long as a load, so that they hold up neither requests nor other names."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, name: str | None, work: Callable[..., T], *arguments: Any) -> T:
        """`name` is the model that the call is about, if any. The work outlives a caller that gives up."""
        line = self._lines.setdefault((work, name), asyncio.Semaphore(MAX_CALLS_ALIKE))
        await line.acquire()
        done = on_own_thread(work, *arguments)
        done.add_done_callback(lambda _: line.release())
        return await asyncio.shield(done)


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    calls = AdminCalls()
    return Endpoints([*_config(engine, calls, settings), *_rollouts(engine, calls)])


def _rollouts(engine: ServerCore, calls: AdminCalls) -> list[Route]:
    async def states(request: Request) -> Response:
        return json_response({"rollouts": await asyncio.to_thread(engine.repository.rollouts)})

    async def state(request: Request) -> Response:
        [found] = await asyncio.to_thread(engine.repository.rollouts, request.params["name"])
        return json_response(found)

    def command(kind: type[Command]) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        def refusal(error: Exception) -> Error:
            return InvalidArgument(f"expected a JSON object with {list(kind.__struct_fields__)}: {error}")

        async def handle(request: Request) -> Response:
            check_size(request.body, MAX_BODY_BYTES)
            name, body = request.params["name"], request.body if bytes(request.body).strip() else b""
            parsed = await read_json(body, kind, refusal)
            return json_response(await calls.run(name, engine.repository.command, name, parsed))

        return handle

    model = f"/v2/rollouts/{MODEL_NAME}"
    return [
        Route("GET", "/v2/rollouts/?", states),
        *(Route("POST", f"{model}/{end}", command(kind), Access.ADMIN) for end, kind in COMMANDS.items()),
        Route("GET", model, state),  # last, since a name may hold a slash
    ]


def _config(engine: ServerCore, calls: AdminCalls, settings: ServerSettings) -> list[Route]:
    """OVMS's configuration API: the state of every servable, and a reload on request."""

    async def config(request: Request) -> Response:
        return json_response(
            {
                name: {"model_version_status": _versions(engine, name)}
                for name in sorted(engine.catalog.entries)
            }
        )

    async def reload(request: Request) -> Response:
        if problems := await calls.run(None, engine.reload):
            more = f" (and {len(problems) - 1} more; see the log)" if problems[1:] else ""
            raise ConfigError(f"{problems[0]}{more}")
        return await config(request)

    access = Access.RELOAD if settings.dialect is Dialect.OVMS else Access.ADMIN
    return [Route("GET", "/v1/config", config), Route("POST", "/v1/config/reload", reload, access)]


def _versions(engine: ServerCore, name: str) -> list[dict[str, Any]]:
    composed = engine.catalog.entry(name).spec.location is None
    return [_version(status, composed) for status in engine.health.statuses(name)]


def _version(status: Status, composed: bool) -> dict[str, Any]:
    code = "OK"
    if status.error and status.state is not State.AVAILABLE:
        code = "FAILED_PRECONDITION" if composed else "UNKNOWN"
    return {
        "version": str(status.version),
        "state": status.state.name,
        "status": {"error_code": code, "error_message": code},
    }


def metrics_routes(engine: ServerCore, settings: ServerSettings) -> list[Route]:
    async def no_metrics(request: Request) -> Response:
        raise InvalidArgument("metrics are off; start with --metrics_enable, or enable them in config.json")

    wanted = settings.metrics
    if wanted.path is None:
        return [Route("GET", "/metrics", no_metrics)] if settings.dialect is Dialect.OVMS else []

    @cache
    def chosen() -> "list[Families]":
        from tensorgate.core.metrics import prometheus

        spellings: list[Families] = []
        if shown := wanted.triton:
            from tensorgate.core.metrics import triton

            spellings.append(triton.Exporter(shown.counters, shown.quantiles, shown.host).families)
        if wanted.own:
            spellings += [prometheus.own_families, lambda _: engine.process_metrics()]
        if wanted.ovms:
            from tensorgate.core.metrics import ovms

            spellings.append(partial(ovms.families, names=wanted.ovms))
        if wanted.tfserving:
            from tensorgate.core.metrics import tfserving

            spellings.append(tfserving.families)
        return spellings

    def render() -> Response:
        from tensorgate.core.metrics import prometheus

        page = prometheus.render(engine.stats(), chosen())
        return Response(page, 200, ((b"content-type", prometheus.CONTENT_TYPE),))

    return [Route("GET", re.escape(wanted.path), lambda request: asyncio.to_thread(render))]
