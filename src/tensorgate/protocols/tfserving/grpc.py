"""PredictionService and ModelService."""

import asyncio
from functools import partial
from typing import Any

from tensorgate.config.server import ServerSettings
from tensorgate.core.protos import schema
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Via
from tensorgate.core.tensors import Array, Buffer, Tensors, size_in_bytes
from tensorgate.engine import Lease
from tensorgate.errors import (
    FailedPrecondition,
    InvalidArgument,
    Overloaded,
    TooLarge,
    Unavailable,
    Unimplemented,
    brief,
)
from tensorgate.protocols.endpoints import LARGE_BYTES, Parts, UnaryMethod, claiming, parse_message, sized
from tensorgate.protocols.tfserving import examples, grpc_codec
from tensorgate.protocols.tfserving.models import (
    API,
    CLASSIFY,
    PREDICT,
    REGRESS,
    Models,
    check_method,
    version_of,
)
from tensorgate.protocols.tfserving.reload import Reloader

pb = schema("tfserving")

_PREDICT = Via(API, "gRPC", "Predict")
_BY_METHOD = {CLASSIFY: Via(API, "gRPC", "Classify"), REGRESS: Via(API, "gRPC", "Regress")}
_MULTI_INFERENCE = Via(API, "gRPC", "MultiInference")
_METADATA = Via(API, "gRPC", "GetModelMetadata", infers=False)
_STATUS = Via(API, "gRPC", "GetModelStatus", infers=False)

_RESULT_FIELDS = {CLASSIFY: "classification_result", REGRESS: "regression_result"}
_OBJECT_COST = 64
"""Building a message for each value takes about as long as handling this many times its bytes."""


class TfServingGrpc:
    """The handlers of both services. Large messages are decoded and encoded off the event loop."""

    def __init__(self, models: Models, reloader: Reloader, settings: ServerSettings) -> None:
        self._models = models
        self._reloader = reloader
        self._limit = settings.max_request_bytes
        self._check_methods = settings.tfserving.check_method_names
        self._strings_as_content = settings.tfserving.reply_with_tensor_content
        self._numbers_as_content = self._strings_as_content or models.as_ovms

    def methods(self) -> list[UnaryMethod]:
        prediction, model = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService"
        return [
            UnaryMethod(f"{prediction}/Predict", self.predict),
            UnaryMethod(f"{prediction}/Classify", partial(self.one_task, CLASSIFY)),
            UnaryMethod(f"{prediction}/Regress", partial(self.one_task, REGRESS)),
            UnaryMethod(f"{prediction}/MultiInference", self.multi_inference),
            UnaryMethod(f"{prediction}/GetModelMetadata", self.metadata),
            UnaryMethod(f"{model}/GetModelStatus", self.status),
            UnaryMethod(f"{model}/HandleReloadConfigRequest", self._reloader.reload, self._reloader.access),
        ]

    async def predict(self, message: Buffer, call: Call) -> Parts:
        call.via = _PREDICT
        request, contents = grpc_codec.parse_request(message)
        spec, models = request.model_spec, self._models
        name = spec.name
        with await models.lease(name, version_of(spec), call) as model:
            call.signature = signature = models.signature_name(model.description, spec.signature_name)
            if signature not in model.description.signatures:
                raise FailedPrecondition(f'Serving signature key "{signature[:256]}" not found.')
            if self._check_methods:
                check_method(model.description, signature, PREDICT, CLASSIFY, REGRESS)
            if request.output_filter and not models.as_ovms:
                call.outputs = tuple(request.output_filter)
            inputs = self._quick_inputs(request, contents, len(message))
            if inputs is None:
                inputs = await asyncio.to_thread(
                    claiming, grpc_codec.decode_inputs, request, contents, self._limit, not models.as_ovms
                )
            try:
                outputs = await models.predict(model, inputs, call)
            except Overloaded as error:
                raise Unavailable(str(error)) from None

            arguments = (outputs, self._numbers_as_content, self._strings_as_content)
            for array in outputs.values():
                if not grpc_codec.is_view(array, self._numbers_as_content):
                    parts = await sized(size_in_bytes(outputs), grpc_codec.encode_outputs, *arguments)
                    break
            else:
                parts = grpc_codec.encode_outputs(*arguments)
            if not models.as_ovms:
                parts += grpc_codec.response_end(name, model.version, signature)
            return parts

    async def one_task(self, method: str, message: Buffer, call: Call) -> Parts:
        call.via = _BY_METHOD[method]
        request = parse_message(
            pb.ClassificationRequest if method == CLASSIFY else pb.RegressionRequest, message
        )
        spec = request.model_spec
        with await self._models.lease(spec.name, version_of(spec), call) as model:
            given = await sized(len(message), examples.serialise, request.input, len(message), self._limit)
            [outputs] = await self._run_tasks(model, call, [(spec, method)], given)
            kind = pb.ClassificationResponse if method == CLASSIFY else pb.RegressionResponse

            def encode() -> bytes:
                result = examples.result_message(method, outputs, len(given))
                return bytes(kind(model_spec=_answered(spec, model), result=result).SerializeToString())

            return [await sized(size_in_bytes(outputs) * _OBJECT_COST, encode)]

    async def multi_inference(self, message: Buffer, call: Call) -> Parts:
        call.via = _MULTI_INFERENCE
        request = parse_message(pb.MultiInferenceRequest, message)
        first = _check_tasks(request.tasks)
        with await self._models.lease(first.name, version_of(first), call) as model:
            given = await sized(len(message), examples.serialise, request.input, len(message), self._limit)
            self._models.count_examples(first.name, model.version, len(given))
            tasks = [(task.model_spec, task.method_name) for task in request.tasks]
            answers = await self._run_tasks(model, call, tasks, given)

            def encode() -> bytes:
                response = pb.MultiInferenceResponse()
                for task, outputs in zip(request.tasks, answers, strict=True):
                    result = examples.result_message(task.method_name, outputs, len(given))
                    fields = {_RESULT_FIELDS[task.method_name]: result}
                    response.results.add(model_spec=_answered(task.model_spec, model), **fields)
                return bytes(response.SerializeToString())

            return [await sized(sum(map(size_in_bytes, answers)) * _OBJECT_COST, encode)]

    async def metadata(self, message: Buffer, call: Call) -> Parts:
        call.via = _METADATA
        if len(message) > LARGE_BYTES:
            raise TooLarge(f"the message has {len(message)} bytes; the limit for this call is {LARGE_BYTES}")
        request = parse_message(pb.GetModelMetadataRequest, message)
        if set(request.metadata_field) != {"signature_def"}:
            raise InvalidArgument(
                f"metadata_field is {brief(request.metadata_field[:8])}; expected 'signature_def'"
            )
        spec = request.model_spec
        answered, signatures = await self._models.metadata(spec.name, version_of(spec), call)
        response = pb.GetModelMetadataResponse(model_spec=answered)
        response.metadata["signature_def"].Pack(signatures)
        return [response.SerializeToString()]

    async def status(self, message: Buffer, call: Call) -> Parts:
        call.via = _STATUS
        request = parse_message(pb.GetModelStatusRequest, message)
        if not request.HasField("model_spec"):
            raise InvalidArgument("the request names no model; set model_spec.name")
        spec = request.model_spec
        return [self._models.status(spec.name, version_of(spec), call).SerializeToString()]

    def _quick_inputs(self, request: Any, contents: grpc_codec.Contents, size: int) -> Tensors | None:
        """None when decoding would hold up the event loop, as padding can even for a tiny request."""
        if size > LARGE_BYTES and not contents:
            return None
        try:
            return grpc_codec.decode_inputs(
                request, contents, min(LARGE_BYTES, self._limit), not self._models.as_ovms
            )
        except TooLarge:
            return None

    async def _run_tasks(
        self, model: Lease, call: Call, tasks: list[tuple[Any, str]], given: Array
    ) -> list[Tensors]:
        if self._models.as_ovms and not model.description.native.keys() & model.description.signatures:
            raise Unimplemented("only a TensorFlow model takes examples; use Predict")
        methods = {spec.signature_name or DEFAULT_SIGNATURE: method for spec, method in tasks}
        try:
            return await examples.run(model, call, methods, given, self._check_methods)
        except Overloaded as error:
            raise Unavailable(str(error)) from None


def _check_tasks(tasks: Any) -> Any:
    """Returns the first task's ModelSpec, which alone chooses the version."""
    if not tasks:
        raise InvalidArgument("the request has no tasks")
    first, seen = tasks[0].model_spec, set()
    for task in tasks:
        name, signature = task.model_spec.name, task.model_spec.signature_name or DEFAULT_SIGNATURE
        if name != first.name:
            raise InvalidArgument(
                f"the tasks name the models {brief(first.name)} and {brief(name)}; name one"
            )
        if signature in seen:
            raise InvalidArgument(f"two tasks have the signature {brief(signature)}")
        seen.add(signature)
    return first


def _answered(spec: Any, model: Lease) -> dict[str, Any]:
    signature = spec.signature_name or DEFAULT_SIGNATURE
    return {"name": spec.name, "version": {"value": model.version}, "signature_name": signature}
