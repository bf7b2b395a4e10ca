"""KServe's REST routes."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from tensorgate.config.server import Api
from tensorgate.core.servable import NOTHING, Call, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import InvalidArgument, NotFound, Unimplemented
from tensorgate.protocols.bodies import read_json
from tensorgate.protocols.endpoints import (
    LARGE_BYTES,
    MODEL_NAME,
    Access,
    Request,
    Response,
    Route,
    json_response,
    sized,
)
from tensorgate.protocols.json_tensors import mostly_native
from tensorgate.protocols.kserve import json_codec
from tensorgate.protocols.kserve.management import NO_UPLOADS, Management
from tensorgate.protocols.kserve.parameters import (
    Parameters,
    parse_version,
    present,
    reply_parameters,
    reply_size,
)
from tensorgate.protocols.kserve.regions import NO_CUDA, Regions
from tensorgate.protocols.kserve.rest_layouts import find_layout
from tensorgate.protocols.kserve.settings import Settings
from tensorgate.protocols.server_events import event, event_response

T = TypeVar("T")

INFER = Via("KServe", "REST", "ModelInfer")
STREAM = Via("KServe", "REST", "ModelInferStream")
METADATA = Via("KServe", "REST", "ModelMetadata", infers=False)
READY = Via("KServe", "REST", "ModelReady", infers=False)


class IndexBody(msgspec.Struct):
    ready: bool = False


class LoadBody(msgspec.Struct):
    parameters: dict[str, Any] = {}


class RegisterBody(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


class KServeRest:
    """The handlers of the routes under /v2. The two generators give server-sent events."""

    def __init__(
        self, engine: ServerCore, management: Management, regions: Regions, settings: Settings
    ) -> None:
        self._engine = engine
        self._management = management
        self._regions = regions
        self._settings = settings

    def routes(self) -> list[Route]:
        model = rf"/v2/models/{MODEL_NAME}(?:/versions/(?P<version>[^/]+))?"
        region = r"/v2/systemsharedmemory(?:/region/(?P<region>[^/]+))?"
        cuda, control = region.replace("system", "cuda"), f"/v2/repository/models/{MODEL_NAME}"
        groups: dict[Api, list[Route]] = {
            "inference": [
                Route("POST", f"{model}/infer", self.infer),
                Route("POST", f"{model}/infer_stream", lambda each: event_response(self.infer_stream(each))),
                Route("POST", f"{model}/generate", self.generate_once),
                Route("POST", f"{model}/generate_stream", lambda each: event_response(self.generate(each))),
            ],
            "health": [
                Route("GET", "/v2/health/live", self.live, Access.OPEN),
                Route("GET", "/v2/health/ready", self.ready, Access.OPEN),
                Route("GET", f"{model}/ready", self.model_ready, Access.OPEN),
            ],
            "model-config": [Route("GET", f"{model}/config", self.config)],
            "statistics": [
                Route("GET", "/v2/models/stats", self.statistics),
                Route("GET", f"{model}/stats", self.statistics),
            ],
            "trace": [
                Route(method, f"/v2(?:/models/{MODEL_NAME})?/trace/setting", self.trace_settings)
                for method in ("GET", "POST")
            ],
            "logging": [Route(method, "/v2/logging", self.log_settings) for method in ("GET", "POST")],
            "model-repository": [
                Route("GET", "/v2/models/?", self.models),
                Route("POST", "/v2/repository/index", self.index),
                Route("POST", f"{control}/load", self.load, Access.ADMIN),
                Route("POST", f"{control}/unload", self.unload, Access.ADMIN),
            ],
            "shared-memory": [
                Route("GET", f"{region}/status", self.region_status),
                Route("POST", f"{region}/register", self.register),
                Route("POST", f"{region}/unregister", self.unregister),
                Route("GET", f"{cuda}/status", self.cuda_status),
                Route("POST", f"{cuda}/register", self.cuda_register),
                Route("POST", f"{cuda}/unregister", self.cuda_unregister),
            ],
            "metadata": [  # last, since a name may hold a slash
                Route("GET", "/v2/?", self.server_metadata),
                Route("GET", f"{model}/?", self.metadata),
            ],
        }
        return [replace(route, api=api) for api, routes in groups.items() for route in routes]

    async def infer(self, request: Request) -> Response:
        params, headers, body, call = request
        name = params["name"]
        call.via = INFER
        version = parse_version(params["version"]) if "version" in params else None
        with await self._engine.lease_when_loaded(name, version, call) as model:
            header_length = headers.get(json_codec.HEADER_LENGTH)
            description = model.description
            if header_length and not description.sessions and (layout := find_layout(body, header_length)):
                outputs = await model.infer(layout.read(body, call))
                size, parsed = reply_size(outputs), layout.request
                is_plain = size <= LARGE_BYTES and not call.reply
                if is_plain and (reply := json_codec.binary_response(name, model.version, outputs)):
                    return reply
                return await sized(size, self._reply, name, model, parsed, parsed.apply(call), outputs, call)
            parts = (body, header_length, self._regions, not description.sessions, description.takes_table)
            if header_length == b"0":
                parsed, inputs = await sized(len(body), json_codec.decode_bare, body, description)
            elif len(body) <= LARGE_BYTES:
                parsed, inputs = json_codec.decode_request(*parts)
            else:
                place = mostly_native if header_length is None else sized
                parsed, inputs = await place(len(body), json_codec.decode_request, *parts)
            wanted = parsed.apply(call) if parsed.parameters or parsed.outputs or parsed.id else NOTHING
            outputs = await model.infer(inputs)
            size = reply_size(outputs)
            if parsed.id is None and not (parsed.parameters or parsed.outputs or call.reply):
                plain = (name, model.version, outputs)
                if size <= LARGE_BYTES:
                    reply = json_codec.plain_response(*plain)
                else:
                    reply = await mostly_native(size, json_codec.plain_response, *plain)
                if reply:
                    return reply
            return await sized(size, self._reply, name, model, parsed, wanted, outputs, call)

    async def infer_stream(self, request: Request) -> AsyncGenerator[bytes]:
        """The body and each event are those of `infer`."""
        params, headers, body, call = request
        with await self._lease_stream(request) as model:
            parts = (
                body,
                headers.get(json_codec.HEADER_LENGTH),
                self._regions,
                not model.description.sessions,
                model.description.takes_table,
            )
            parsed, inputs = await sized(len(body), json_codec.decode_request, *parts)
            wanted = parsed.apply(call)
            if (parsed.parameters or NOTHING).get("binary_data_output") or any(
                each.get("binary_data") for each in wanted.values()
            ):
                raise InvalidArgument("an event can hold no binary data; ask for JSON, or use a gRPC stream")
            plain = json_codec.InferRequest([], id=parsed.id)

            def encode(outputs: Tensors) -> bytes:
                shown = present(outputs, wanted, model.description)
                if outputs and not shown:
                    return b""
                reply = json_codec.encode_response(
                    params["name"], model.version, plain, shown, wanted, self._regions, reply_parameters(call)
                )
                assert isinstance(reply.body, bytes)
                return event(reply.body)

            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                async for outputs in answers:
                    if text := await sized(reply_size(outputs), encode, outputs):
                        yield text

    async def generate(self, request: Request) -> AsyncGenerator[bytes]:
        params, _, body, call = request
        with await self._lease_stream(request) as model:
            inputs = await sized(len(body), json_codec.decode_generate, body, model.description, call)
            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                async for outputs in answers:
                    parts = (params["name"], model.version, model.description, outputs, call)
                    yield event(await sized(reply_size(outputs), json_codec.generated, *parts))

    async def generate_once(self, request: Request) -> Response:
        (name, version), call = _model(request), request.call
        call.via = INFER
        with await self._engine.lease_when_loaded(name, parse_version(version), call) as model:
            body = request.body
            inputs = await sized(len(body), json_codec.decode_generate, body, model.description, call)
            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                filled = (outputs async for outputs in answers if outputs)
                async with aclosing(filled):
                    outputs, reply = await anext(filled, None), call.reply
                    more, call.reply = await anext(filled, None), reply
            if outputs is None or more:
                raise InvalidArgument(
                    f"generate expects the model to give exactly 1 response, and {name!r} gave "
                    f"{'more' if more else 'none'}; call generate_stream"
                )
            parts = (name, model.version, model.description, outputs, call)
            return Response(await sized(reply_size(outputs), json_codec.generated, *parts))

    async def _lease_stream(self, request: Request) -> Lease:
        (name, version), request.call.via = _model(request), STREAM
        return await self._engine.lease_when_loaded(name, parse_version(version), request.call)

    def _reply(
        self,
        name: str,
        model: Lease,
        parsed: json_codec.InferRequest,
        wanted: Mapping[str, Parameters],
        outputs: Tensors,
        call: Call,
    ) -> Response:
        shown = present(outputs, wanted, model.description)
        return json_codec.encode_response(
            name, model.version, parsed, shown, wanted, self._regions, reply_parameters(call)
        )

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        return self._readiness({}, self._engine.can_answer())

    async def server_metadata(self, request: Request) -> Response:
        return json_response(self._management.server_metadata())

    async def model_ready(self, request: Request) -> Response:
        request.call.via = READY
        name, version = _model(request)
        return self._readiness({"name": name}, self._management.is_ready(name, version, request.call))

    def _readiness(self, document: dict[str, Any], ready: bool) -> Response:
        return json_response(
            document | {"ready": ready}, 200 if ready else 400 if self._management.as_triton else 503
        )

    async def metadata(self, request: Request) -> Response:
        request.call.via = METADATA
        return json_response(await self._management.metadata(*_model(request), request.call))

    async def config(self, request: Request) -> Response:
        return json_response(await self._management.config(*_model(request)))

    async def statistics(self, request: Request) -> Response:
        return json_response(await self._management.statistics(*_model(request)))

    async def models(self, request: Request) -> Response:
        return json_response(await asyncio.to_thread(self._management.models))

    async def index(self, request: Request) -> Response:
        return json_response(await self._management.index((await _body(request, IndexBody)).ready))

    async def load(self, request: Request) -> Response:
        name = request.params["name"]
        await self._management.load(name, (await _body(request, LoadBody)).parameters)
        return json_response({"name": name, "load": True})

    async def unload(self, request: Request) -> Response:
        name = request.params["name"]
        await self._management.unload(name, (await _body(request, LoadBody)).parameters)
        return json_response({"name": name, "unload": True})

    async def region_status(self, request: Request) -> Response:
        return json_response(self._regions.status(request.params.get("region", "")))

    async def register(self, request: Request) -> Response:
        body = await _body(request, RegisterBody)
        self._regions.register(request.params.get("region", ""), body.key, body.offset, body.byte_size)
        return json_response({})

    async def unregister(self, request: Request) -> Response:
        self._regions.unregister(request.params.get("region", ""))
        return json_response({})

    async def cuda_status(self, request: Request) -> Response:
        if "region" in request.params:
            raise NotFound(NO_CUDA)
        return json_response([])

    async def cuda_register(self, request: Request) -> Response:
        raise Unimplemented(NO_CUDA)

    async def cuda_unregister(self, request: Request) -> Response:
        return json_response({})

    async def log_settings(self, request: Request) -> Response:
        return json_response(self._settings.logging(await _body(request, dict[str, Any]), request.call))

    async def trace_settings(self, request: Request) -> Response:
        changes = await _body(request, dict[str, Any])
        return json_response(self._settings.tracing(request.params.get("name", ""), changes, request.call))


def _model(request: Request) -> tuple[str, str]:
    return request.params.get("name", ""), request.params.get("version", "")


async def _body(request: Request, kind: type[T]) -> T:
    if len(request.body) > LARGE_BYTES:
        raise InvalidArgument(
            f"the body has {len(request.body)} bytes, and the limit is {LARGE_BYTES}; {NO_UPLOADS}"
        )
    return await read_json(
        request.body, kind, lambda error: InvalidArgument(f"the body is not valid: {error}")
    )
