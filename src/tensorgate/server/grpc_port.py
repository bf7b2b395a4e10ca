"""gRPC on a port of its own, through grpcio, which takes any number of cancelled calls."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from time import monotonic
from typing import Any

import grpc

from tensorgate.config.server import Listener, ServerSettings
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError
from tensorgate.protocols.endpoints import Method, StreamMethod, UnaryMethod
from tensorgate.protocols.failures import disclose
from tensorgate.server.framing import status_text
from tensorgate.server.guard import Guard

_CODES = {code.value[0]: code for code in grpc.StatusCode}


def _is_news(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback for every reply whose client has just left."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


class GrpcPort:
    def __init__(
        self,
        listener: Listener,
        methods: Mapping[str, Method],
        guard: Guard,
        settings: ServerSettings,
        shared: bool = False,
    ) -> None:
        self._listener = listener
        self._guard = guard
        options = {
            "grpc.max_receive_message_length": min(settings.max_request_bytes, 2**31 - 1),
            "grpc.max_send_message_length": -1,
            # Its default is on, and a second server on this port would then silently take half the calls.
            "grpc.so_reuseport": int(shared),
            # grpcio cancels calls beyond these before we see them; our own queues do the refusing.
            "grpc.server.max_pending_requests": 2**16,
            "grpc.server.max_pending_requests_hard_limit": 2**16,
        } | dict(settings.grpc_options)
        services: dict[str, dict[str, Any]] = {}
        for path, method in methods.items():
            _, service, name = path.split("/")
            handler = self._unary(method) if isinstance(method, UnaryMethod) else self._stream(method)
            services.setdefault(service, {})[name] = handler
        handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))
        self.addresses: list[str] = []

    async def start(self) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        for address in self._listener.addresses:
            try:
                port = self._bind(address)
            except RuntimeError:
                raise ConfigError(
                    f"cannot listen for gRPC on {address}; is it in use, or the TLS key bad?"
                ) from None
            self.addresses.append(
                address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"
            )
        await self._server.start()

    async def stop(self, drain_s: float) -> None:
        await self._server.stop(drain_s)

    def _bind(self, address: str) -> int:
        if (tls := self._listener.tls) is None:
            return int(self._server.add_insecure_port(address))
        pairs = [(tls.key, tls.certificate)]
        credentials = grpc.ssl_server_credentials(pairs, tls.client_ca, tls.client_ca is not None)
        return int(self._server.add_secure_port(address, credentials))

    def _unary(self, method: UnaryMethod) -> Any:
        async def handle(message: bytes, context: Any) -> bytes:
            try:
                return b"".join(await method.handler(message, self._admit(method, context)))
            except Exception as error:
                _fail(context, error)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, method: StreamMethod) -> Any:
        async def handle(messages: AsyncIterator[bytes], context: Any) -> None:
            try:
                async with aclosing(method.handler(messages, self._admit(method, context))) as replies:
                    async for reply in replies:
                        await context.write(b"".join(reply))
            except grpc.aio.BaseError:
                pass  # the client left while we wrote
            except Exception as error:
                _fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _admit(self, method: Method, context: Any) -> Call:
        metadata = dict(context.invocation_metadata())
        call = Call()
        if trace := metadata.get("traceparent"):
            call.trace = (trace, metadata.get("tracestate", ""))
        if self._guard.needed:
            call.admin = self._guard.check(method.access, metadata.get("authorization", "").encode())
        if (seconds := context.time_remaining()) is not None:
            call.deadline = monotonic() + seconds
        return call


def _fail(context: Any, raised: Exception) -> None:
    error = disclose(raised)
    context.set_code(_CODES[error.code])
    context.set_details(status_text(str(error)))
