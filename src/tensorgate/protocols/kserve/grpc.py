"""KServe's gRPC methods."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf import json_format

from tensorgate.core.servable import Call, Via
from tensorgate.core.tensors import Buffer
from tensorgate.engine import ServerCore
from tensorgate.errors import InvalidArgument, brief
from tensorgate.protocols.endpoints import Access, Method, Parts, StreamMethod, UnaryMethod, parse_message
from tensorgate.protocols.kserve.grpc_codec import decode_parameters, pb
from tensorgate.protocols.kserve.grpc_inference import InferenceApi
from tensorgate.protocols.kserve.management import Document, Management
from tensorgate.protocols.kserve.regions import Regions

SERVICE = "/inference.GRPCInferenceService"

METADATA = Via("KServe", "gRPC", "ModelMetadata", infers=False)
READY = Via("KServe", "gRPC", "ModelReady", infers=False)


class KServeGrpc:
    """The handlers of GRPCInferenceService. All but the two for inference answer with a plain document."""

    def __init__(self, engine: ServerCore, management: Management, regions: Regions) -> None:
        self._engine = engine
        self._management = management
        self._regions = regions

    def methods(self) -> list[Method]:
        inference = InferenceApi(self._engine, self._regions)
        return [
            UnaryMethod(f"{SERVICE}/ModelInfer", inference.unary),
            StreamMethod(f"{SERVICE}/ModelStreamInfer", inference.stream),
            _method("ServerLive", self.live, Access.OPEN),
            _method("ServerReady", self.ready, Access.OPEN),
            _method("ServerMetadata", self.server_metadata),
            _method("ModelReady", self.model_ready, Access.OPEN),
            _method("ModelMetadata", self.metadata),
            _method("ModelConfig", self.config),
            _method("ModelStatistics", self.statistics),
            _method("RepositoryIndex", self.index),
            _method("RepositoryModelLoad", self.load, Access.ADMIN),
            _method("RepositoryModelUnload", self.unload, Access.ADMIN),
            _method("SystemSharedMemoryStatus", self.region_status),
            _method("SystemSharedMemoryRegister", self.register),
            _method("SystemSharedMemoryUnregister", self.unregister),
        ]

    async def live(self, request: Any, call: Call) -> Document:
        return {"live": True}

    async def ready(self, request: Any, call: Call) -> Document:
        return {"ready": self._engine.can_answer()}

    async def server_metadata(self, request: Any, call: Call) -> Document:
        return self._management.server_metadata()

    async def model_ready(self, request: Any, call: Call) -> Document:
        call.via = READY
        return {"ready": self._management.is_ready(request.name, request.version, call)}

    async def metadata(self, request: Any, call: Call) -> Document:
        call.via = METADATA
        document = await self._management.metadata(request.name, request.version, call)
        document.pop("rt_info", None)  # the message has no field for it
        return document

    async def config(self, request: Any, call: Call) -> Document:
        document = await self._management.config(request.name, request.version)
        return {"config": json_format.ParseDict(document, pb.ModelConfig())}

    async def statistics(self, request: Any, call: Call) -> Document:
        return await self._management.statistics(request.name, request.version)

    async def index(self, request: Any, call: Call) -> Document:
        _check_no_repository(request)
        return {"models": self._management.index(request.ready)}

    async def load(self, request: Any, call: Call) -> Document:
        name = _model_name(request)
        await self._management.load(name, request.parameters)
        return {"model_name": name, "done": True}

    async def unload(self, request: Any, call: Call) -> Document:
        name = _model_name(request)
        await self._management.unload(name, decode_parameters(request.parameters))
        return {"model_name": name, "done": True}

    async def region_status(self, request: Any, call: Call) -> Document:
        return {"regions": {region["name"]: region for region in self._regions.status(request.name)}}

    async def register(self, request: Any, call: Call) -> Document:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def unregister(self, request: Any, call: Call) -> Document:
        self._regions.unregister(request.name)
        return {}


def _model_name(request: Any) -> str:
    """KServe's own schema has the model's name in the field where Triton's has the repository's."""
    if request.model_name:
        _check_no_repository(request)
    return str(request.model_name or request.repository_name)


def _check_no_repository(request: Any) -> None:
    if request.repository_name:
        raise InvalidArgument(
            f"repository_name is {brief(request.repository_name)}; there is only one, so leave it empty"
        )


def _method(
    name: str, answer: Callable[[Any, Call], Awaitable[Document]], access: Access = Access.USE
) -> Method:
    async def handler(message: Buffer, call: Call) -> Parts:
        fields = await answer(parse_message(getattr(pb, f"{name}Request"), message), call)
        return [getattr(pb, f"{name}Response")(**fields).SerializeToString()]

    return UnaryMethod(f"{SERVICE}/{name}", handler, access)
