"""Views of a PredictRequest's tensors equal protobuf's copies, and each encoding of a reply reads back."""

from typing import Any

import numpy as np

from fuzz.oracles import assert_same, unless_refused
from fuzz.targets.kserve_grpc import taken_apart
from tensorgate.core.tensors import Array
from tensorgate.protocols.endpoints import parse_message
from tensorgate.protocols.tfserving import grpc_codec
from tensorgate.protocols.tfserving.grpc_codec import pb

ROOM = 2**14


def _request(dtype: int, size: int, **values: object) -> bytes:
    tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": 1}, {"size": size}]}, **values}
    return pb.PredictRequest(model_spec={"name": "m"}, inputs={"x": tensor}).SerializeToString()


SEEDS = [
    _request(1, 2, tensor_content=bytes(range(8))) + _request(10, 2, tensor_content=b"\0\2"),
    _request(1, 4, float_val=[1, 2]),
    _request(10, 260, bool_val=[True, False] * 130),
    _request(6, 2, int_val=[-128, 127]),
    _request(7, 3, string_val=[b"a", b"bc"]),
    _request(7, 2, tensor_content=b"\1\2abc"),
    _request(8, 2, scomplex_val=[1, 2, 3]),
    _request(19, 2, half_val=[0x3C00, 0xFFFF]),
    _request(24, 2, float8_val=b"\1\xff"),
    _request(29, 2, int_val=[-8, 7]),
    _request(29, 2, tensor_content=b"\x08\7"),
    _request(11, 2, int_val=[-128]),
]


def check(data: bytes) -> None:
    plain = unless_refused(parse_message, pb.PredictRequest, data)
    if (viewed := taken_apart(grpc_codec.parse_request, data, plain)) is None:
        return
    assert viewed[0].model_spec == plain.model_spec
    inputs = unless_refused(grpc_codec.decode_inputs, *viewed, ROOM)
    assert_same(inputs, unless_refused(grpc_codec.decode_inputs, plain, {}, ROOM))
    if inputs is None:
        return
    for name, array in inputs.items():
        check_values(plain.inputs[name], array)
    for as_content in (False, True):
        reply = pb.PredictResponse.FromString(b"".join(grpc_codec.encode_outputs(inputs, *[as_content] * 2)))
        echo = pb.PredictRequest(inputs=reply.outputs)
        assert_same(grpc_codec.decode_inputs(echo, {}, 0, pad=False), inputs)


def check_values(tensor: Any, array: Array) -> None:
    """A typed list is cut to the shape, or its last value repeats."""
    kind = grpc_codec.BY_NUMBER[tensor.dtype]
    assert (array.dtype, array.shape) == (kind.dtype, tuple(dim.size for dim in tensor.tensor_shape.dim))
    if tensor.tensor_content or kind.dtype.kind == "c" or not array.size:
        return
    values = list(getattr(tensor, kind.field)) or [b"" if array.dtype.hasobject else 0]
    expected = np.array((values + values[-1:] * array.size)[: array.size], kind.wide)
    with np.errstate(invalid="ignore"):
        assert_same({"": array.reshape(-1).view(kind.stored).astype(kind.wide)}, {"": expected})
