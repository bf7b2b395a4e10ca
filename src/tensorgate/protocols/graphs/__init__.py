"""Graphs over plain HTTP: any POST under /v3/ or /v1/ that no other protocol claims."""

from tensorgate.config.graphs import GraphSpec
from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route, no_route


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def post(request: Request) -> Response:
        path, entries = request.params["path"], engine.catalog.entries.values()
        if engine.ready and not any(isinstance(entry.spec, GraphSpec) for entry in entries):
            raise no_route("POST", path)
        return await execute(engine, request, path)

    return Endpoints(
        [
            Route(
                "POST",
                r"(?P<path>/v3/.*|/v1/(?!(?:models|config)(?:/|$)).*)",
                post,
                Access.GENERATE,
                catch_all=True,
            )
        ]
    )


async def execute(engine: ServerCore, request: Request, path: str) -> Response:
    """Answer with the graph that the request names, which is one whose `Description.sessions` is true."""
    from tensorgate.protocols.graphs import executor  # a server with no graphs never loads them

    return await executor.execute(engine, request, path)
