"""Cutting out raw contents changes nothing that protobuf reads, and a reply carries the same values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuzz.oracles import assert_same, unless_refused
from tensorgate.core.protos import wire
from tensorgate.core.tensors import BYTES, DTYPES, pack_strings
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.endpoints import parse_message
from tensorgate.protocols.kserve import grpc_codec
from tensorgate.protocols.kserve.grpc_codec import pb
from tensorgate.protocols.kserve.regions import Regions

PADDING = wire.field_header(1000, 2**16) + bytes(2**16)
"""An unknown field, which makes any message large enough to be taken apart."""
REGIONS = Regions(False, 0)
WORDS = [name.encode() for name in DTYPES]


def _request(datatype: str, raw: list[bytes], **contents: object) -> bytes:
    inputs = [
        {"name": name, "datatype": datatype, "shape": [1, 2], "contents": contents or None} for name in "xy"
    ]
    return pb.ModelInferRequest(model_name="m", inputs=inputs, raw_input_contents=raw * 2).SerializeToString()


SEEDS = [
    _request("FP32", [bytes(range(8))]),
    _request("BOOL", [b"\0\2"]),
    _request("BYTES", [pack_strings([b"a", b""])]),
    _request("BYTES", [], bytes_contents=[b"a", b""]),
    _request("INT8", [], int_contents=[-128, 127]),
    _request("UINT64", [], uint64_contents=[0, 2**64 - 1]),
    _request("FP64", [], fp64_contents=[0.1, np.inf]),
]


def taken_apart(parse: Callable[[bytes], Any], data: bytes, plain: Any) -> Any:
    """The request and its views. None if we, or protobuf when it gave `plain`, had reason to refuse it."""
    try:
        request, views = parse(PADDING + data)
    except InvalidArgument as error:
        if plain is None or "wire type 3" in str(error):  # a group, which proto3 cannot send
            return None
        raise
    if plain is None:
        assert views  # only an overlong spelling of a header that is cut out may be forgiven
        return None
    return request, views


def check(data: bytes) -> None:
    plain = unless_refused(parse_message, pb.ModelInferRequest, data)
    if (viewed := taken_apart(grpc_codec.parse_request, data, plain)) is None:
        return
    request, raw = viewed
    assert list(map(bytes, raw)) == list(plain.raw_input_contents)
    inputs = unless_refused(grpc_codec.decode_inputs, request, raw, REGIONS)
    assert_same(inputs, unless_refused(grpc_codec.decode_inputs, plain, plain.raw_input_contents, REGIONS))
    if inputs is None:
        return

    if quick := grpc_codec.plain_response("m", 1, inputs):
        assert b"".join(quick) == b"".join(grpc_codec.encode_response("m", 1, "", inputs, {}, REGIONS))
    parts = grpc_codec.encode_response("m", 1, request.id, inputs, {}, REGIONS)
    reply = pb.ModelStreamInferResponse.FromString(b"".join(grpc_codec.stream_reply(parts))).infer_response
    assert reply.id == plain.id
    triples = zip(plain.inputs, reply.outputs, reply.raw_output_contents, strict=True)
    for index, (sent, output, content) in enumerate(triples):
        assert (output.name, output.datatype, output.shape) == (sent.name, sent.datatype, sent.shape)
        dtype = DTYPES[sent.datatype]
        if raw:
            assert content == (bytes(map(bool, raw[index])) if dtype.kind == "b" else raw[index])
            continue
        values = [value for _, field in sent.contents.ListFields() for value in field]
        if dtype == BYTES:
            assert content == pack_strings(values)
        else:
            assert_same({"": np.frombuffer(content, dtype)}, {"": np.array(values, dtype)})
