"""KServe's gRPC methods."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf import json_format

from tensorgate.config.server import Api
from tensorgate.core.servable import Call, Via
from tensorgate.core.tensors import Buffer
from tensorgate.engine import ServerCore
from tensorgate.errors import InvalidArgument, NotFound, Unimplemented, brief
from tensorgate.protocols.endpoints import Access, Method, Parts, StreamMethod, UnaryMethod, parse_message
from tensorgate.protocols.kserve.grpc_codec import pb
from tensorgate.protocols.kserve.grpc_inference import InferenceApi
from tensorgate.protocols.kserve.management import Document, Management
from tensorgate.protocols.kserve.regions import NO_CUDA, Regions
from tensorgate.protocols.kserve.settings import Settings

SERVICE = "/inference.GRPCInferenceService"

METADATA = Via("KServe", "gRPC", "ModelMetadata", infers=False)
READY = Via("KServe", "gRPC", "ModelReady", infers=False)


class KServeGrpc:
    """The handlers of GRPCInferenceService. All but the two for inference answer with a plain document."""

    def __init__(
        self, engine: ServerCore, management: Management, regions: Regions, settings: Settings
    ) -> None:
        self._engine = engine
        self._management = management
        self._regions = regions
        self._settings = settings

    def methods(self) -> list[Method]:
        inference = InferenceApi(self._engine, self._regions)
        until_error = b"triton_grpc_error", partial(inference.stream, survives_errors=False)
        return [
            UnaryMethod(f"{SERVICE}/ModelInfer", inference.unary, api="inference"),
            StreamMethod(
                f"{SERVICE}/ModelStreamInfer", inference.stream, api="inference", variants=[until_error]
            ),
            _method("ServerLive", self.live, "health", Access.OPEN),
            _method("ServerReady", self.ready, "health", Access.OPEN),
            _method("ServerMetadata", self.server_metadata, "metadata"),
            _method("ModelReady", self.model_ready, "health", Access.OPEN),
            _method("ModelMetadata", self.metadata, "metadata"),
            _method("ModelConfig", self.config, "model-config"),
            _method("ModelStatistics", self.statistics, "statistics"),
            _method("RepositoryIndex", self.index, "model-repository"),
            _method("RepositoryModelLoad", self.load, "model-repository", Access.ADMIN),
            _method("RepositoryModelUnload", self.unload, "model-repository", Access.ADMIN),
            _method("SystemSharedMemoryStatus", self.region_status, "shared-memory"),
            _method("SystemSharedMemoryRegister", self.register, "shared-memory"),
            _method("SystemSharedMemoryUnregister", self.unregister, "shared-memory"),
            _method("CudaSharedMemoryStatus", self.cuda_status, "shared-memory"),
            _method("CudaSharedMemoryRegister", self.cuda_register, "shared-memory"),
            _method("CudaSharedMemoryUnregister", self.cuda_unregister, "shared-memory"),
            _method("LogSettings", self.log_settings, "logging"),
            _method("TraceSetting", self.trace_settings, "trace"),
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
        return {"models": await self._management.index(request.ready)}

    async def load(self, request: Any, call: Call) -> Document:
        name = _model_name(request)
        await self._management.load(name, _values(request.parameters))
        return {"model_name": name, "done": True}

    async def unload(self, request: Any, call: Call) -> Document:
        name = _model_name(request)
        await self._management.unload(name, _values(request.parameters))
        return {"model_name": name, "done": True}

    async def region_status(self, request: Any, call: Call) -> Document:
        return {"regions": {region["name"]: region for region in self._regions.status(request.name)}}

    async def register(self, request: Any, call: Call) -> Document:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def unregister(self, request: Any, call: Call) -> Document:
        self._regions.unregister(request.name)
        return {}

    async def cuda_status(self, request: Any, call: Call) -> Document:
        if request.name:
            raise NotFound(NO_CUDA)
        return {}

    async def cuda_register(self, request: Any, call: Call) -> Document:
        raise Unimplemented(NO_CUDA)

    async def cuda_unregister(self, request: Any, call: Call) -> Document:
        return {}

    async def log_settings(self, request: Any, call: Call) -> Document:
        fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
        now = self._settings.logging(_values(request.settings), call)
        return {"settings": {key: {fields[type(value)]: value} for key, value in now.items()}}

    async def trace_settings(self, request: Any, call: Call) -> Document:
        """Here every value is a list, and an empty one undoes a change."""
        changes = {
            key: each.value[0] if len(each.value) == 1 and key != "trace_level" else list(each.value) or None
            for key, each in request.settings.items()
        }
        now = self._settings.tracing(request.model_name, changes, call)
        return {
            "settings": {
                key: {"value": [each] if isinstance(each, str) else each} for key, each in now.items()
            }
        }


def _values(parameters: Any) -> Document:
    """Of a map whose messages each hold one value of some type, or none."""
    return {key: next((value for _, value in each.ListFields()), None) for key, each in parameters.items()}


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
    name: str, answer: Callable[[Any, Call], Awaitable[Document]], api: Api, access: Access = Access.USE
) -> Method:
    async def handler(message: Buffer, call: Call) -> Parts:
        fields = await answer(parse_message(getattr(pb, f"{name}Request"), message), call)
        return [getattr(pb, f"{name}Response")(**fields).SerializeToString()]

    return UnaryMethod(f"{SERVICE}/{name}", handler, access, api)
