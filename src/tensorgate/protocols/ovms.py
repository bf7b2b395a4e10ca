"""OVMS's configuration API: the state of every servable, and a reload on request."""

from typing import Any

from tensorgate.config.server import Dialect, ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.protocols.admin import AdminCalls
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route, json_response
from tensorgate.repository.catalog import State, Status


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def config(request: Request) -> Response:
        catalog = engine.catalog
        return json_response(
            {name: {"model_version_status": _versions(engine, name)} for name in sorted(catalog.entries)}
        )

    async def reload(request: Request) -> Response:
        if problems := await calls.run(None, engine.reload):
            more = f" (and {len(problems) - 1} more; see the log)" if problems[1:] else ""
            raise ConfigError(f"{problems[0]}{more}")
        return await config(request)

    async def no_metrics(request: Request) -> Response:
        raise InvalidArgument("metrics are off; start with --metrics_enable, or enable them in config.json")

    calls = AdminCalls()
    routes = [Route("GET", "/v1/config", config), Route("POST", "/v1/config/reload", reload, Access.ADMIN)]
    if settings.dialect is Dialect.OVMS and settings.metrics.path is None:
        routes.append(Route("GET", "/metrics", no_metrics))
    return Endpoints(routes)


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
