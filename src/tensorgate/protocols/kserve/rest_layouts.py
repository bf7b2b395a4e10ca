"""Remembers what the JSON before a request's binary tensors says, since clients repeat it byte for byte."""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from tensorgate.core.servable import Call
from tensorgate.core.tensors import DTYPES, Buffer, Tensors, element_count
from tensorgate.errors import Error
from tensorgate.protocols.endpoints import LARGE_BYTES
from tensorgate.protocols.kserve.grpc_layouts import MAX_LAYOUTS, MAX_TEXT_BYTES, VIEWABLE, Placing, views
from tensorgate.protocols.kserve.json_codec import BINARY_SIZE, InferRequest
from tensorgate.protocols.kserve.parameters import Parameters


class BinaryLayout(NamedTuple):
    """A request of nothing but numbers, which it sends in binary and wants in binary."""

    request: InferRequest
    """Shared by all such requests, so it must not be changed."""
    tensors: Placing
    size: int

    def read(self, body: Buffer, call: Call) -> Tensors:
        """The inputs. What else it asks for goes in `call`."""
        if parameters := self.request.parameters:
            call.parameters = {**parameters, **(call.parameters or {})}
        if outputs := self.request.outputs:
            call.outputs = tuple([output.name for output in outputs])
        return views(self.tensors, body)


def find_layout(body: Buffer, header_length: bytes) -> BinaryLayout | None:
    """None for a large request, or any other kind, valid or not."""
    if len(body) > LARGE_BYTES or len(header_length) > 4 or not header_length.isdigit():
        return None
    if (end := int(header_length)) > MAX_TEXT_BYTES or b'"id"' in (header := b"" + body[:end]):
        return None  # an id differs each time, and would crowd the others out
    layout = _layout(header)
    return layout if layout and layout.size == len(body) and end == len(header) else None


@lru_cache(MAX_LAYOUTS)
def _layout(header: bytes) -> BinaryLayout | None:
    try:
        request = msgspec.json.decode(header, type=InferRequest)
        counts = [element_count(tensor.name, tensor.shape) for tensor in request.inputs]
    except (msgspec.DecodeError, RecursionError, UnicodeError, Error):
        return None
    if request.id is not None or not _wants_only_binary(request):
        return None
    tensors, offset = {}, len(header)
    for tensor, count in zip(request.inputs, counts, strict=True):
        if tensor.name in tensors or tensor.data is not None or tensor.datatype not in VIEWABLE or not count:
            return None
        size = count * (dtype := DTYPES[tensor.datatype]).itemsize
        if not _is_exactly(tensor.parameters, BINARY_SIZE, size):
            return None
        tensors[tensor.name] = tensor.name, tuple(tensor.shape), dtype, offset
        offset += size
    return BinaryLayout(request, list(tensors.values()), offset)


def _wants_only_binary(request: InferRequest) -> bool:
    """In either of the two ways in which Triton's clients say so."""
    if not request.outputs:
        return _is_exactly(request.parameters, "binary_data_output", True)
    return not request.parameters and all(
        _is_exactly(output.parameters, "binary_data", True) for output in request.outputs
    )


def _is_exactly(parameters: Parameters | None, key: str, value: int) -> bool:
    return parameters is not None and parameters == {key: value} and type(parameters[key]) is type(value)
