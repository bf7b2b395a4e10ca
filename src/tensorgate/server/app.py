"""Every protocol's routes and methods, to serve on ports or to mount in another server."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import aclosing, suppress
from typing import Any

from tensorgate.config.server import ConnectionLimits, HeaderRules, Listener, ServerSettings
from tensorgate.core import footprint
from tensorgate.core.metrics.request_ids import HEADER
from tensorgate.engine import ServerCore
from tensorgate.protocols import (
    admin,
    console,
    graphs,
    introspection,
    kserve,
    mlflow,
    openai,
    openapi,
    recent_requests,
    tasks,
    tei,
    tfserving,
)
from tensorgate.server.connection import Service
from tensorgate.server.grpc import GrpcBinding
from tensorgate.server.guard import Guard
from tensorgate.server.inbox import Budget, Inbox
from tensorgate.server.origins import OriginPolicy
from tensorgate.server.port import Port
from tensorgate.server.rest import RestBinding

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

PROTOCOLS = (
    tasks.endpoints,
    mlflow.endpoints,
    tei.endpoints,
    kserve.endpoints,
    admin.endpoints,
    tfserving.endpoints,
    openai.endpoints,
    graphs.endpoints,
    recent_requests.endpoints,
    console.endpoints,
    openapi.endpoints,
)
"""Earlier routes win."""


class App:
    """All that one engine offers. `ports` serves it, and the object itself is an ASGI app for REST."""

    def __init__(self, engine: ServerCore, settings: ServerSettings) -> None:
        offered = [endpoints(engine, settings) for endpoints in PROTOCOLS]
        offered.append(introspection.endpoints(engine.can_answer, list(offered)))
        self.methods = {method.path: method for each in offered for method in each.methods}
        self._settings = settings
        self._requests = engine.requests
        self._requests.configure(settings.request_log)
        self._origins = OriginPolicy(settings.cors, settings.http or settings.grpc)
        self._received = Budget(max(2 * settings.max_request_bytes, 2**31))
        self._unread = Budget(min(settings.limits.unread_bytes, footprint.total_bytes() // 4))
        self._metrics = admin.metrics_routes(engine, settings)
        routes = [route for each in offered for route in each.routes]
        self.routes = routes = routes if settings.metrics.listener else self._metrics + routes
        self._rest = RestBinding(
            routes,
            self._guard(settings.rest_headers),
            self._unread,
            settings,
            engine.requests,
            lambda name: name in engine.catalog.entries,
        )

    def ports(self, shared: bool = False) -> tuple[Port | None, Port | None, Port | None]:
        """For HTTP, for gRPC alone and for metrics alone. With `shared`, other processes listen there too."""
        settings, together = self._settings, list[Port]()

        def port(
            listener: Listener | None, limits: ConnectionLimits, rest: RestBinding, only_grpc: bool = False
        ) -> Port | None:
            if listener is None:
                return None
            methods = self.methods if only_grpc or (settings.grpc_on_http and rest is self._rest) else {}
            guard = self._guard(settings.grpc_headers)
            grpc = GrpcBinding(
                methods, guard, self._unread, settings.max_request_bytes, limits, self._requests
            )
            service = Service(rest, grpc, limits, self._received, self._unread, only_grpc)
            return Port(listener, service, together, shared or limits.reuse_port)

        own_limits = settings.limits.with_arguments(settings.grpc_options)
        page = RestBinding(self._metrics, self._guard(), self._unread, settings, self._requests)
        return (
            port(settings.http, settings.limits, self._rest),
            port(settings.grpc, own_limits, self._rest, only_grpc=True),
            port(settings.metrics.listener, settings.limits, page),
        )

    def _guard(self, rules: HeaderRules | None = None) -> Guard:
        return Guard(self._settings.keys, self._origins, rules)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            return
        headers: dict[bytes, bytes] = {}
        for name, value in scope["headers"]:
            headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value
        if scope.get("scheme") == "https":  # to us, the server that we are mounted in is a proxy
            headers.setdefault(b"x-forwarded-proto", b"https")
        path = scope["raw_path"].partition(b"?")[0].removeprefix(scope.get("root_path", "").encode())
        path += b"?" + scope.get("query_string", b"")
        length, wanted = headers.get(b"content-length", b""), asyncio.Event()
        inbox = Inbox(self._received, wanted.set, int(length) if length.isdigit() else None)
        answering = asyncio.create_task(self._answer(scope["method"], path, headers, inbox, send))
        listening = asyncio.create_task(_listen(receive, inbox, wanted))
        listening.add_done_callback(lambda _: answering.cancel())  # as ASGI itself does not
        try:
            await asyncio.wait([answering])
        finally:
            listening.cancel()
            answering.add_done_callback(lambda _: inbox.close())
        if not answering.cancelled():
            answering.result()

    async def _answer(
        self, method: str, path: bytes, headers: dict[bytes, bytes], inbox: Inbox, send: Send
    ) -> None:
        (body, status, fields), request_id = await self._rest.respond(method, path, headers, inbox)
        start = {"type": "http.response.start", "status": status, "headers": [*fields, (HEADER, request_id)]}
        with suppress(OSError):  # the client has gone
            if isinstance(body, bytes):
                await send(start)
                await send({"type": "http.response.body", "body": body})
                return
            async with aclosing(body):
                await send(start)
                async for piece in body:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


async def _listen(receive: Receive, inbox: Inbox, wanted: asyncio.Event) -> None:
    """Once the request is admitted, read its body, and then return when the client leaves."""
    await wanted.wait()
    while (event := await receive())["type"] != "http.disconnect":
        inbox.feed(event.get("body", b""))
        if not event.get("more_body"):
            inbox.end()
        await asyncio.sleep(0)  # `receive` need not wait, and the reader may have a refusal to send
