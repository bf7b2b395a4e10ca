"""Graphs over plain HTTP: any POST under /v3/ or /v1/ that no other protocol claims."""

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Access, Endpoints, Request, Response, Route


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def post(request: Request) -> Response:
        return await execute(engine, request, request.params["path"])

    return Endpoints(
        [Route("POST", r"(?P<path>/v3/.*|/v1/(?!(?:models|config)(?:/|$)).*)", post, Access.GENERATE)]
    )


async def execute(engine: ServerCore, request: Request, path: str) -> Response:
    """Answer with the graph that the request names, which is one whose `Description.sessions` is true."""
    from tensorgate.protocols.graphs import executor  # a server with no graphs never loads them

    return await executor.execute(engine, request, path)
