"""Properties of the codecs that we wrote."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2 as pb

from tensorgate.core.protos import wire
from tensorgate.core.tensors import BF16, BYTES, DTYPE_NAMES, DTYPES, from_strings
from tensorgate.errors import Error
from tensorgate.protocols import json_arrays, json_tensors
from tensorgate.protocols.kserve import grpc_codec
from tensorgate.protocols.kserve.raw import decode_raw, encode_raw
from tensorgate.protocols.kserve.regions import Regions

NUMERIC = st.sampled_from([dtype for dtype in DTYPES.values() if dtype not in (BYTES, BF16)])
TENSORS = arrays.arrays(NUMERIC, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=24))
NO_REGIONS = Regions(False, 0)


def through_json(array):
    text = json_arrays.dump_numbers(array)
    json.loads(text, parse_constant=pytest.fail)
    return json_tensors.flat_array("x", json_tensors.parse(text), array.dtype).reshape(array.shape)


@given(TENSORS)
def test_json_gives_back_every_value(array):
    array = np.atleast_1d(array)
    assert np.array_equal(through_json(array), array, equal_nan=True)


def test_float32_comes_back_bit_for_bit_even_through_a_double():
    bits = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32)
    values = np.append(bits, np.uint32([0x15AE43FD, 0x95AE43FD, 0x80000000])).view(np.float32)
    values = values[np.isfinite(values)]
    assert through_json(values).tobytes() == values.tobytes()


@given(TENSORS, st.text(max_size=20))
def test_protobuf_reads_our_replies_and_we_read_its_requests(array, request_id):
    fields = {"name": "x", "datatype": DTYPE_NAMES[array.dtype], "shape": array.shape}
    sent = pb.ModelInferRequest(id=request_id, inputs=[fields], raw_input_contents=[array.tobytes()])
    inputs = grpc_codec.decode_inputs(*grpc_codec.parse_request(sent.SerializeToString()), NO_REGIONS)
    assert inputs["x"].flags.aligned
    parts = grpc_codec.encode_response("m", 7, request_id, {"x": inputs["x"].T}, {}, NO_REGIONS)
    assert pb.ModelInferResponse.FromString(b"".join(parts)) == pb.ModelInferResponse(
        model_name="m",
        model_version="7",
        id=request_id,
        outputs=[fields | {"shape": array.T.shape}],
        raw_output_contents=[array.T.tobytes()],
    )


@given(st.lists(st.binary()))
def test_strings_survive_the_raw_form(strings):
    raw = encode_raw(from_strings(strings, [len(strings)]))
    assert decode_raw("x", raw, "BYTES", [len(strings)]).tolist() == strings


@given(st.binary(max_size=40))
def test_splitting_any_bytes_loses_none_or_refuses_them(data):
    try:
        rest, values = wire.split_field(data, 7)
    except Error:
        return
    assert len(rest) + sum(map(len, values)) + 2 * len(values) <= len(data)
    assert values or rest == data
