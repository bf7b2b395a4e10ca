"""The standard gRPC services with which a server describes itself: health and reflection."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tensorgate.core.protos import schema
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Error, InvalidArgument, NotFound, brief
from tensorgate.protocols.endpoints import (
    Access,
    Endpoints,
    Parts,
    StreamMethod,
    UnaryMethod,
    parse_message,
)

T = TypeVar("T")

WATCH_INTERVAL_S = 0.1

_HEALTH = "grpc.health.v1.Health"
_REFLECTION = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
_SCHEMAS = ("health", "reflection", "reflection_v1alpha")


def endpoints(ready: Callable[[], bool], offered: Sequence[Endpoints]) -> Endpoints:
    """Health and reflection for the methods in `offered`. No schema is loaded until a client asks."""
    services = {method.path.split("/")[1] for part in offered for method in part.methods}
    health = HealthService(ready, {*services, _HEALTH})
    reflection = ReflectionService(
        {*services, _HEALTH, *_REFLECTION}, [*(name for part in offered for name in part.schemas), *_SCHEMAS]
    )
    return Endpoints(
        methods=[
            UnaryMethod(f"/{_HEALTH}/Check", health.check, Access.OPEN),
            UnaryMethod(f"/{_HEALTH}/List", health.list, Access.OPEN),
            StreamMethod(f"/{_HEALTH}/Watch", health.watch, Access.OPEN),
            *(StreamMethod(f"/{service}/ServerReflectionInfo", reflection.info) for service in _REFLECTION),
        ],
        schemas=_SCHEMAS,
    )


class HealthService:
    """gRPC's health protocol. Each service is as healthy as the server, whose own name is empty."""

    def __init__(self, ready: Callable[[], bool], services: set[str]) -> None:
        self._ready = ready
        self._listed = ["", *sorted(services)]
        # Probes written for TensorFlow Serving leave out the package.
        self._known = {*self._listed, *(service.rpartition(".")[2] for service in services)}

    async def check(self, data: Buffer, call: Call) -> Parts:
        service = parse_message(schema("health").HealthCheckRequest, data).service
        if service not in self._known:
            raise NotFound(f"there is no service {brief(service)}; expected one of {self._listed}")
        return [self._status(service, self._ready()).SerializeToString()]

    async def list(self, data: Buffer, call: Call) -> Parts:
        ready = self._ready()
        statuses = {service: self._status(service, ready) for service in self._listed}
        return [schema("health").HealthListResponse(statuses=statuses).SerializeToString()]

    async def watch(self, requests: AsyncIterator[Buffer], call: Call) -> AsyncGenerator[Parts]:
        """Ends once the server stops being ready, so that a watcher cannot hold up the shutdown."""
        data = await anext(requests, None)
        if data is None:
            raise InvalidArgument("the call has no request message; expected a HealthCheckRequest")
        service = parse_message(schema("health").HealthCheckRequest, data).service
        ready = self._ready()
        yield [self._status(service, ready).SerializeToString()]
        for awaited in (False,) if ready else (True, False):
            while self._ready() != awaited:
                await asyncio.sleep(WATCH_INTERVAL_S)
            if service in self._known:
                yield [self._status(service, awaited).SerializeToString()]

    def _status(self, service: str, ready: bool) -> Any:
        status = "SERVING" if ready else "NOT_SERVING"
        return schema("health").HealthCheckResponse(
            status=status if service in self._known else "SERVICE_UNKNOWN"
        )


class ReflectionService:
    """gRPC's reflection protocol, which lets a client such as grpcurl fetch the schemas."""

    def __init__(self, services: set[str], schemas: Sequence[str]) -> None:
        self._services = sorted(services)
        self._schemas = schemas

    async def info(self, requests: AsyncIterator[Buffer], call: Call) -> AsyncGenerator[Parts]:
        messages = schema("reflection")
        async for data in requests:
            request = parse_message(messages.ServerReflectionRequest, data)
            try:
                answer = self._answer(request)
            except Error as error:  # clients probe for names, and go on with the same stream
                answer = {"error_response": {"error_code": error.code, "error_message": str(error)}}
            response = messages.ServerReflectionResponse(
                valid_host=request.host, original_request=request, **answer
            )
            yield [response.SerializeToString()]

    def _answer(self, request: Any) -> dict[str, Any]:
        match request.WhichOneof("message_request"):
            case "list_services":
                return {"list_services_response": {"service": [{"name": name} for name in self._services]}}
            case "file_by_filename":
                name = request.file_by_filename
                return _with_imports(self._find("file", name, lambda pool: pool.FindFileByName(name)))
            case "file_containing_symbol":
                name = request.file_containing_symbol
                return _with_imports(self._find("symbol", name, lambda pool: _file_of(pool, name)))
            case "file_containing_extension":
                wanted = request.file_containing_extension
                for extension in self._extensions(wanted.containing_type):
                    if extension.number == wanted.extension_number:
                        return _with_imports(extension.file)
                raise NotFound(f"{brief(wanted.containing_type)} has no extension {wanted.extension_number}")
            case "all_extension_numbers_of_type":
                name = request.all_extension_numbers_of_type
                numbers = sorted(extension.number for extension in self._extensions(name))
                return {
                    "all_extension_numbers_response": {"base_type_name": name, "extension_number": numbers}
                }
        raise InvalidArgument("the request asks for nothing; set one field of message_request")

    def _extensions(self, name: str) -> Iterable[Any]:
        message = self._find("message", name, lambda pool: pool.FindMessageTypeByName(name))
        extensions: Iterable[Any] = message.file.pool.FindAllExtensions(message)
        return extensions

    def _find(self, kind: str, name: str, look_up: Callable[[Any], T]) -> T:
        for schema_name in self._schemas:
            with suppress(KeyError):
                return look_up(schema(schema_name).pool)
        raise NotFound(f"there is no {kind} {brief(name)}")


def _file_of(pool: Any, symbol: str) -> Any:
    with suppress(KeyError):  # the pool's own search leaves out methods
        return pool.FindMethodByName(symbol).containing_service.file
    return pool.FindFileContainingSymbol(symbol)


def _with_imports(file: Any) -> dict[str, Any]:
    """The file first, then all that it needs, which saves the client a round trip for each."""
    files = [file]
    for known in files:  # grows as imports are found
        files += [needed for needed in known.dependencies if needed not in files]
    return {"file_descriptor_response": {"file_descriptor_proto": [each.serialized_pb for each in files]}}
