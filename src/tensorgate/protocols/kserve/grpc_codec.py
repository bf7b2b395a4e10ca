"""ModelInferRequest in, ModelInferResponse out."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.protos import schema, wire
from tensorgate.core.servable import NOTHING, Parameter
from tensorgate.core.tensors import (
    DTYPE_NAMES,
    STRING_BYTES,
    Array,
    Buffer,
    Tensors,
    check_string_count,
    narrow,
    to_buffer,
)
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols.endpoints import Parts, parse_message
from tensorgate.protocols.kserve.parameters import REGION, Parameters, apply_input_parameters, is_plain
from tensorgate.protocols.kserve.raw import decode_raw, encode_raw, input_dtype, output_label, shaped
from tensorgate.protocols.kserve.regions import Regions

pb = schema("kserve")

RAW_INPUT_FIELD = 7
_RAW_OUTPUT_FIELD = 6
_INFER_RESPONSE_FIELD = 2
_ID_FIELD = 3
MAX_TYPED_BYTES = 64 * 2**20
"""Parsed, typed contents can take twenty times their size."""
_VIEW_BYTES = 16 * 1024
"""From this size, taking views of the tensors beats letting protobuf copy them."""

_TYPED_FIELDS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    "INT8": ("int_contents", np.int32),
    "INT16": ("int_contents", np.int32),
    "INT32": ("int_contents", np.int32),
    "INT64": ("int64_contents", np.int64),
    "UINT8": ("uint_contents", np.uint32),
    "UINT16": ("uint_contents", np.uint32),
    "UINT32": ("uint_contents", np.uint32),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}

FINAL_RESPONSE: bytes = pb.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()
"""Appended to a response, marks it as the last for its request."""


def parse_request(message: Buffer) -> tuple[Any, Sequence[Buffer]]:
    """The request, and its raw input contents."""
    if len(message) < _VIEW_BYTES:
        request = parse_message(pb.ModelInferRequest, message)
        return request, request.raw_input_contents
    rest, raw = wire.split_field(message, RAW_INPUT_FIELD)
    if len(rest) > MAX_TYPED_BYTES:
        raise TooLarge(
            f"the request has {len(rest)} bytes besides its raw contents; "
            f"the limit is {MAX_TYPED_BYTES}, so send large tensors raw"
        )
    return parse_message(pb.ModelInferRequest, rest), raw


def without_inputs(request: Any) -> Any:
    """A copy that shares no memory with the request, and so does not keep its tensors alive."""
    kept = ("model_name", "model_version", "parameters", "outputs")
    return pb.ModelInferRequest(**{field: getattr(request, field) for field in kept})


def decode_parameters(parameters: Any) -> dict[str, Parameter]:
    decoded = {}
    for key, value in parameters.items():
        if choice := value.WhichOneof("parameter_choice"):
            decoded[key] = getattr(value, choice)
    return decoded


def only_views(request: Any, raw: Sequence[Buffer]) -> bool:
    """Whether decoding takes the same short time whatever the size."""
    return len(raw) == len(request.inputs) and all(tensor.datatype != "BYTES" for tensor in request.inputs)


def decode_inputs(request: Any, raw: Sequence[Buffer], regions: Regions, typed: bool = True) -> Tensors:
    inputs: Tensors = {}
    used = 0
    for tensor in request.inputs:
        name = tensor.name
        if name in inputs:
            raise InvalidArgument(f"input {brief(name)} is given twice")
        datatype, shape = tensor.datatype, tensor.shape[:]
        if tensor.parameters and REGION in tensor.parameters:
            if tensor.contents.ListFields():
                raise InvalidArgument(f"input {brief(name)} has contents, and a region with more; send one")
            data = regions.read(name, decode_parameters(tensor.parameters))
            inputs[name] = decode_raw(name, data, datatype, shape, typed)
        elif not raw:
            inputs[name] = shaped(name, _typed_values(tensor, input_dtype(name, datatype)), shape)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidArgument(  # in Triton's words, which its clients look for
                "contents field must not be specified when using raw_input_contents "
                f"for {brief(name)} for model {brief(request.model_name)}"
            )
        else:
            if used < len(raw):
                inputs[name] = decode_raw(name, raw[used], datatype, shape, typed)
            used += 1
        if tensor.parameters and name in inputs:
            inputs[name] = apply_input_parameters(name, inputs[name], decode_parameters(tensor.parameters))
    if used != len(raw):
        raise InvalidArgument(
            f"the request has {len(raw)} raw_input_contents; expected {used}, one for each input"
        )
    return inputs


def encode_response(
    name: str,
    version: int,
    request_id: str,
    outputs: Tensors,
    wanted: Mapping[str, Parameters],
    regions: Regions,
    parameters: Parameters = NOTHING,
) -> Parts:
    parts: list[Buffer] = [_response_start(name, version)]
    if request_id or parameters:
        headroom.take(8 * len(request_id))
        response = pb.ModelInferResponse(id=request_id, parameters=_encode_parameters(parameters))
        parts.append(response.SerializeToString())
    for output, array in outputs.items():
        data, (datatype, shape) = encode_raw(array), output_label(output, array)
        if wanted and REGION in wanted.get(output, NOTHING):
            place = regions.write(output, wanted[output], data)
            parts.append(_output_start.__wrapped__(output, datatype, shape, 0, place))
        else:
            parts += (_output_start(output, datatype, shape, len(data)), data)
    return parts


def plain_response(name: str, version: int, outputs: Tensors) -> Parts | None:
    """The quick form of `encode_response`, for a reply of numbers alone. None if there is more to it."""
    parts: list[Buffer] = [_response_start(name, version)]
    for output, array in outputs.items():
        dtype = array.dtype
        if dtype.metadata or (start := _plain_start(output, dtype, array.shape)) is None:
            return None
        parts += (start, to_buffer(array))
    return parts


def stream_reply(response: Parts) -> Parts:
    return [wire.field_header(_INFER_RESPONSE_FIELD, sum(map(len, response))), *response]


def stream_error(message: str, request_id: str = "") -> Parts:
    """The id does not go through protobuf, since this may be the refusal for lack of memory."""
    reply, text = pb.ModelStreamInferResponse(error_message=message), request_id.encode()
    return [reply.SerializeToString(), *stream_reply([wire.field_header(_ID_FIELD, len(text)), text])]


def _typed_values(tensor: Any, dtype: np.dtype[Any]) -> Array:
    if tensor.datatype not in _TYPED_FIELDS:
        if tensor.contents.ListFields() or 0 not in tensor.shape:
            raise InvalidArgument(f"input {brief(tensor.name)} is {tensor.datatype}, which must be sent raw")
        return np.empty(0, dtype)
    field, wide = _TYPED_FIELDS[tensor.datatype]
    for other, _ in tensor.contents.ListFields():
        if other.name != field:
            raise InvalidArgument(
                f"input {brief(tensor.name)} has {other.name}; expected {field} for {tensor.datatype}"
            )
    values = getattr(tensor.contents, field)
    if wide is object:
        check_string_count(tensor.name, len(values))
    headroom.take(STRING_BYTES * len(values) + sum(map(len, values)) if wide is object else 16 * len(values))
    return narrow(tensor.name, np.fromiter(values, wide, len(values)), dtype)


def _encode_parameters(parameters: Parameters) -> dict[str, Any]:
    def field(value: Parameter) -> str:
        return "uint64_param" if type(value) is int and value >= 2**63 else _PARAMETER_FIELDS[type(value)]

    return {key: {field(value): value} for key, value in parameters.items()}


@lru_cache(1024)
def _response_start(name: str, version: int) -> bytes:
    start: bytes = pb.ModelInferResponse(model_name=name, model_version=str(version)).SerializeToString()
    return start


@lru_cache(4096)
def _plain_start(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    if not is_plain(name, dtype, shape):
        return None
    return _output_start.__wrapped__(name, DTYPE_NAMES[dtype], shape, math.prod(shape) * dtype.itemsize)


@lru_cache(4096)
def _output_start(
    name: str, datatype: str, shape: tuple[int, ...], size: int, parameters: Parameters = NOTHING
) -> bytes:
    """An entry of `outputs`, and the header of its entry in `raw_output_contents`."""
    output = {
        "name": name,
        "datatype": datatype,
        "shape": shape,
        "parameters": _encode_parameters(parameters),
    }
    entry: bytes = pb.ModelInferResponse(outputs=[output]).SerializeToString()
    return entry + wire.field_header(_RAW_OUTPUT_FIELD, size)
