"""TensorFlow Serving's REST routes."""

import re
from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import Any

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Via
from tensorgate.core.tensors import Buffer, Tensors, size_in_bytes
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import Code, Error, InvalidArgument, brief
from tensorgate.protocols.endpoints import (
    LARGE_BYTES,
    MODEL_NAME,
    Request,
    Response,
    Route,
    error_response,
    json_response,
    sized,
)
from tensorgate.protocols.json_tensors import mostly_native
from tensorgate.protocols.openai import models as openai_models
from tensorgate.protocols.tfserving import examples, json_replies, json_requests
from tensorgate.protocols.tfserving.models import (
    API,
    CLASSIFY,
    PREDICT,
    REGRESS,
    Models,
    Version,
    check_method,
)

_PREDICT = Via(API, "REST", "Predict")
_BY_METHOD = {CLASSIFY: Via(API, "REST", "Classify"), REGRESS: Via(API, "REST", "Regress")}
_METADATA = Via(API, "REST", "GetModelMetadata", infers=False)
_STATUS = Via(API, "REST", "GetModelStatus", infers=False)

_VERSION = re.compile(r"[0-9]{1,19}")


class TfServingRest:
    """The handlers of the routes under /v1/models."""

    def __init__(self, engine: ServerCore, models: Models, settings: ServerSettings) -> None:
        self._engine = engine
        self._models = models
        self._limit = settings.max_request_bytes
        self._check_methods = settings.tfserving.check_method_names
        self._timeout_s = settings.tfserving.rest_timeout_s

    def routes(self) -> list[Route]:
        model = rf"/v1/models/{MODEL_NAME}(?:/versions/(?P<version>[^/]+)|/labels/(?P<label>[^/]+))?"
        route = partial(Route, on_error=error_response if self._models.as_ovms else _error_response)
        return [
            route("POST", f"{model}:predict", self.predict),
            route("POST", f"{model}:classify", partial(self.one_task, CLASSIFY)),
            route("POST", f"{model}:regress", partial(self.one_task, REGRESS)),
            route("GET", f"{model}/metadata", self.metadata),
            route("GET", model, self.status),
        ]

    async def predict(self, request: Request) -> Response:
        params, _, body, call = request
        call.via = _PREDICT
        if self._timeout_s:
            call.deadline = monotonic() + self._timeout_s
        with await self._models.lease(params["name"], _version(params), call) as model:
            if len(body) <= LARGE_BYTES:
                inputs, in_rows = self._decode(body, model, call)
            else:
                inputs, in_rows = await mostly_native(len(body), self._decode, body, model, call)
            outputs = await self._models.predict(model, inputs, call)
            arguments = (outputs, in_rows, model.description.stateful)
            place = mostly_native if json_replies.is_one_array(outputs) else sized
            return Response(await place(size_in_bytes(outputs), json_replies.encode_outputs, *arguments))

    async def one_task(self, method: str, request: Request) -> Response:
        params, _, body, call = request
        call.via = _BY_METHOD[method]
        if self._timeout_s:
            call.deadline = monotonic() + self._timeout_s
        with await self._models.lease(params["name"], _version(params), call) as model:
            parsed = await sized(len(body), json_requests.parse, body)
            methods = {parsed.signature or DEFAULT_SIGNATURE: method}
            given = await sized(len(body), json_requests.decode_examples, parsed, self._limit)
            [outputs] = await examples.run(model, call, methods, given, self._check_methods)
            arguments = (method, outputs, len(given))
            return Response(await sized(size_in_bytes(outputs), json_replies.encode_results, *arguments))

    async def metadata(self, request: Request) -> Response:
        params, call, as_ovms = request.params, request.call, self._models.as_ovms
        call.via = _METADATA
        spec, signatures = await self._models.metadata(params["name"], _version(params), call)
        shown = _document(signatures, camel_case=as_ovms)
        if as_ovms:
            shown = {"@type": f"type.googleapis.com/{signatures.DESCRIPTOR.full_name}", **shown}
        spec_key = "modelSpec" if as_ovms else "model_spec"
        return json_response({spec_key: _document(spec, as_ovms), "metadata": {"signature_def": shown}})

    async def status(self, request: Request) -> Response:
        params, call = request.params, request.call
        if _version(params) is None and openai_models.is_generative(self._engine, params["name"]):
            return await openai_models.retrieve(self._engine, request)  # OpenAI's API has this path too
        call.via = _STATUS
        return json_response(_document(self._models.status(params["name"], _version(params), call)))

    def _decode(self, text: Buffer, model: Lease, call: Call) -> tuple[Tensors, bool]:
        """The inputs, and whether they came in the row form."""
        body, description = json_requests.parse(text), model.description
        call.signature = name = self._models.signature_name(description, body.signature)
        if (signature := description.signatures.get(name)) is None:
            raise InvalidArgument(f'Serving signature name: "{name[:256]}" not found in signature def')
        if self._check_methods:
            check_method(description, name, PREDICT, CLASSIFY, REGRESS)
        extras = not self._models.as_ovms
        inputs = json_requests.decode_inputs(body, signature, description.stateful, extras)
        return inputs, "instances" in body.fields


def _version(params: Mapping[str, str]) -> Version:
    if (text := params.get("version")) is None:
        return params.get("label")
    if not _VERSION.fullmatch(text) or int(text) >= 2**63:
        raise InvalidArgument(f"version {brief(text)} is not a number; a label goes after /labels/")
    return int(text)


def _document(message: Any, camel_case: bool = False) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=not camel_case
    )


def _error_response(error: Error) -> Response:
    response = error_response(error)
    return response._replace(status=400) if error.code is Code.FAILED_PRECONDITION else response
