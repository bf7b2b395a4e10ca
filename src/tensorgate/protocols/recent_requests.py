"""The list of slow and failed calls, which the console draws."""

import asyncio

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Endpoints, Request, Response, Route, json_response


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def recent(request: Request) -> Response:
        records = await asyncio.to_thread(engine.requests.recent, request.params.get("name"))
        reply = json_response({"slow_s": settings.request_log.slow_s, "requests": records})
        return reply._replace(headers=(*reply.headers, (b"cache-control", b"no-store")))

    return Endpoints([Route("GET", "/ui/api/requests(?:/(?P<name>.+))?", recent)] if settings.console else [])
