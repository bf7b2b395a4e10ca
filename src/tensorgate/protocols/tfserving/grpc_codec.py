"""PredictRequest in, PredictResponse out."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tensorgate.core.protos import schema, wire
from tensorgate.core.servable import NOTHING
from tensorgate.core.tensors import Buffer, Tensors, size_in_bytes
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.endpoints import Parts, parse_message
from tensorgate.protocols.tfserving import tensor_proto

pb = schema("tfserving")
_Entry = pb.message("tensorflow.serving.PredictRequest.InputsEntry")

_KEY_FIELD = 1
_INPUTS_FIELD = _VALUE_FIELD = 2
_STRING_TENSOR = b"\x08\x07"
"""How a TensorProto of strings begins. It has a field for each, too many to step through in Python."""
_VIEW_BYTES = 32 * 1024
"""From this size, taking views of the tensors beats letting protobuf copy them."""
_MAX_VIEWED_INPUTS = 16

Contents = Mapping[str, Buffer]


def parse_request(message: Buffer) -> tuple[Any, Contents]:
    """The request, and views of the `tensor_content` that was taken out of its inputs."""
    if len(message) >= _VIEW_BYTES:
        rest, entries = wire.split_field(message, _INPUTS_FIELD)  # which also bounds the number of inputs
        with suppress(InvalidArgument):  # on a tensor, protobuf's own parser has the last word
            if viewed := _with_views(rest, entries):
                return viewed
    return parse_message(pb.PredictRequest, message), NOTHING


def decode_inputs(request: Any, contents: Contents, room: int, pad: bool = True) -> Tensors:
    """Padding stops with `TooLarge` before the tensors together pass `room` bytes."""
    inputs: Tensors = {}
    tensors = request.inputs
    for name in tensors:
        tensor = tensors[name]
        content = contents.get(name) or tensor.tensor_content
        inputs[name] = array = tensor_proto.decode(name, tensor, content, room, pad)
        room -= len(content) or size_in_bytes({name: array})
    return inputs


def encode_outputs(outputs: Tensors, numbers_as_content: bool, strings_as_content: bool) -> list[Buffer]:
    parts: list[Buffer] = []
    for name, array in outputs.items():
        as_content = strings_as_content if array.dtype.hasobject else numbers_as_content
        parts += tensor_proto.encode_output(name, array, as_content)
    return parts


@lru_cache(1024)
def response_end(name: str, version: int, signature: str) -> Parts:
    spec = {"name": name, "version": {"value": version}, "signature_name": signature}
    return (pb.PredictResponse(model_spec=spec).SerializeToString(),)


def _with_views(rest: bytes, entries: list[memoryview]) -> tuple[Any, Contents] | None:
    """None unless nearly all of the message is numbers in `tensor_content`."""
    if len(entries) > _MAX_VIEWED_INPUTS:
        return None
    pieces, contents = [rest], dict[str, Buffer]()
    for entry in entries:
        key, values = wire.split_field(entry, _VALUE_FIELD)
        if len(values) != 1 or (values[0][:2] == _STRING_TENSOR and len(entry) >= _VIEW_BYTES):
            return None
        if wire.split_field(key, _KEY_FIELD)[0]:  # protobuf drops an entry that has any other field
            return None
        tensor, content = wire.split_field(values[0], tensor_proto.CONTENT_FIELD)
        if len(tensor) >= _VIEW_BYTES:
            return None
        contents[parse_message(_Entry, key).key] = content[-1] if content else b""
        emptied = key + wire.field_header(_VALUE_FIELD, len(tensor)) + tensor
        pieces += (wire.field_header(_INPUTS_FIELD, len(emptied)), emptied)
    return parse_message(pb.PredictRequest, b"".join(pieces)), contents
