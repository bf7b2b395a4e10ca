"""One request with many answers over REST, as server-sent events."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
import orjson

from tensorgate.core.servable import NOTHING, Call, Parameter, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import BYTES, MAX_RANK, Array, Buffer, Tensors, TensorSpec
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols import json_tensors
from tensorgate.protocols.endpoints import MODEL_NAME, Request, Route, sized
from tensorgate.protocols.kserve import json_codec
from tensorgate.protocols.kserve.parameters import (
    apply_parameters,
    option,
    parse_version,
    present,
    reply_parameters,
    reply_size,
)
from tensorgate.protocols.kserve.raw import shaped
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.protocols.server_events import event, event_response

STREAM = Via("KServe", "REST", "ModelInferStream")
MAX_ROWS = 2**22
"""Inner lists in one input of `generate_stream`. Each becomes a Python object."""


class RestStreams:
    """The handlers of the routes that answer with events."""

    def __init__(self, engine: ServerCore, regions: Regions) -> None:
        self._engine = engine
        self._regions = regions

    def routes(self) -> list[Route]:
        model = rf"/v2/models/{MODEL_NAME}(?:/versions/(?P<version>[^/]+))?"
        return [
            Route("POST", f"{model}/infer_stream", lambda request: event_response(self._infer(request))),
            Route(
                "POST", f"{model}/generate_stream", lambda request: event_response(self._generate(request))
            ),
        ]

    async def _infer(self, request: Request) -> AsyncGenerator[bytes]:
        """The body and each event are those of `infer`."""
        params, headers, body, call = request
        with await self._lease(request) as model:
            length, typed = headers.get(json_codec.HEADER_LENGTH), not model.description.sessions
            parsed, inputs = await sized(
                len(body), json_codec.decode_request, body, length, self._regions, typed
            )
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
                    params["name"],
                    model.version,
                    plain,
                    shown,
                    wanted,
                    self._regions,
                    reply_parameters(call),
                )
                assert isinstance(reply.body, bytes)
                return event(reply.body)

            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                async for outputs in answers:
                    if text := await sized(reply_size(outputs), encode, outputs):
                        yield text

    async def _generate(self, request: Request) -> AsyncGenerator[bytes]:
        """Triton's shorter form: a key for each input, and for each output."""
        with await self._lease(request) as model:
            inputs = await sized(len(request.body), _plain_inputs, request.body, model, request.call)
            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                async for outputs in answers:
                    start = {"model_name": request.params["name"], "model_version": str(model.version)}
                    yield await sized(reply_size(outputs), _plain_event, start, outputs)

    async def _lease(self, request: Request) -> Lease:
        request.call.via = STREAM
        version = parse_version(request.params.get("version", ""))
        return await self._engine.lease_when_loaded(request.params["name"], version, request.call)


def _plain_inputs(body: Buffer, model: Lease, call: Call) -> Tensors:
    document = json_tensors.parse(body)
    if not isinstance(document, dict):
        raise InvalidArgument("the body must be a JSON object with a key for each input")
    try:
        parameters = msgspec.convert(document.pop("parameters", {}), dict[str, Parameter])
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"'parameters' is not valid: {error}") from None
    signature = model.description.signature(option(parameters, "signature_name", call.signature))
    if not signature.typed:
        raise InvalidArgument("a graph declares no datatypes; name them in a request to infer_stream")
    # As in Triton, an input may also stand among the parameters.
    document = {key: parameters.pop(key) for key in list(parameters) if signature.input(key)} | document
    apply_parameters(parameters, call)
    inputs = {}
    for name, value in document.items():
        if (spec := signature.input(name)) is None:
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(signature.inputs)}")
        inputs[name] = _plain_array(name, value, spec)
    return inputs


def _plain_array(name: str, value: Any, spec: TensorSpec) -> Array:
    shape: list[int] = []
    level = [value]
    while level and len(shape) <= MAX_RANK and any(map(_is_array, level)):
        if not all(_is_array(row) and len(row) == len(level[0]) for row in level):
            raise InvalidArgument(f"the rows of input {brief(name)} differ in length")
        shape.append(len(level[0]))
        if not shape[-1] or not _is_array(level[0][0]):
            break
        if len(level) * shape[-1] > MAX_ROWS:
            raise TooLarge(f"input {brief(name)} has over {MAX_ROWS} lists; send it flat to infer_stream")
        level = [item for row in level for item in row]
    values = json_tensors.flat_array(name, value if shape else [value], spec.dtype)
    return shaped(name, values, [1] * (len(spec.shape or ()) - len(shape)) + shape)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | dict)  # a list, or simdjson's


def _plain_event(start: Mapping[str, str], outputs: Tensors) -> bytes:
    document: dict[str, Any] = dict(start)
    for name, array in outputs.items():
        if array.dtype != BYTES:
            text = json_tensors.dump_numbers(array.reshape(-1) if array.size == 1 else array)
            document[name] = orjson.Fragment(text[1:-1] if array.size == 1 else text)
            continue
        try:
            strings = [string.decode() for string in array.flat]
        except UnicodeDecodeError:
            raise InvalidArgument(f"output {name!r} is not UTF-8 text; use a gRPC stream") from None
        document[name] = strings[0] if array.size == 1 else strings
    return event(orjson.dumps(document))
