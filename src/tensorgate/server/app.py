"""The ASGI app: every protocol, over REST and gRPC."""

from functools import lru_cache

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols import (
    admin,
    console,
    graphs,
    introspection,
    kserve,
    monitoring,
    openai,
    ovms,
    tasks,
    tfserving,
)
from tensorgate.server.asgi import ClientLeft, Receive, Scope, Send
from tensorgate.server.bodies import Bodies
from tensorgate.server.grpc_asgi import GrpcBinding
from tensorgate.server.guard import Guard
from tensorgate.server.hang_ups import HangUps
from tensorgate.server.rest import RestBinding

PROTOCOLS = (
    tasks.endpoints,
    kserve.endpoints,
    monitoring.endpoints,
    ovms.endpoints,
    admin.endpoints,
    tfserving.endpoints,
    openai.endpoints,
    graphs.endpoints,
    console.endpoints,
)
"""Earlier routes win."""


class App:
    def __init__(self, engine: ServerCore, settings: ServerSettings, hang_ups: HangUps | None = None) -> None:
        offered = [endpoints(engine, settings) for endpoints in PROTOCOLS]
        offered.append(introspection.endpoints(engine.can_answer, list(offered)))
        self.guard = Guard(settings.keys)
        self.methods = {method.path: method for each in offered for method in each.methods}
        bodies = Bodies(settings.max_request_bytes)
        self._grpc = GrpcBinding(
            self.methods if settings.grpc_on_http else {}, self.guard, bodies, settings.max_request_bytes
        )
        self._rest = RestBinding(
            [route for each in offered for route in each.routes], self.guard, bodies, settings, hang_ups
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            return
        headers = dict(scope["headers"])
        is_grpc = scope["http_version"] == "2" and _names_grpc(headers.get(b"content-type", b""))
        binding = self._grpc if is_grpc else self._rest
        try:  # noqa: SIM105 - `suppress` would cost every request an object and two calls
            await binding(scope, headers, receive, send)
        except (ClientLeft, OSError):  # ASGI's `send` raises the second once the client has gone
            pass


@lru_cache(64)
def _names_grpc(content_type: bytes) -> bool:
    return content_type.partition(b"+")[0].partition(b";")[0] == b"application/grpc"
