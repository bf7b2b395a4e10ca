"""Properties of the codecs, checked against TensorFlow's and NumPy's own readers."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from tensorgate.core.servable import Signature
from tensorgate.core.tensors import TensorSpec
from tensorgate.errors import Error, InvalidArgument, TooLarge
from tensorgate.protocols.tfserving import grpc_codec, json_requests
from tests.support.tfserving import predict_request

DTYPES = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"])
TENSORS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0))


def decode(message, room=2**20):
    return grpc_codec.decode_inputs(*grpc_codec.parse_request(message), room)


def from_json(value, typed=True, **more):
    signature = Signature({"x": TensorSpec(np.dtype("f4"), None)}, {}, typed=typed)
    body = json_requests.parse(json.dumps({"inputs": value, **more}).encode())
    return json_requests.decode_inputs(body, signature, False, True)["x"]


@given(TENSORS, st.booleans())
def test_tensorflow_reads_what_we_write_and_so_do_we(array, as_content):
    written = PredictResponse.FromString(b"".join(grpc_codec.encode_outputs({"y": array}, as_content, False)))
    np.testing.assert_array_equal(
        tf.io.parse_tensor(written.outputs["y"].SerializeToString(), array.dtype), array
    )
    message = predict_request("m", {"x": written.outputs["y"]}).SerializeToString()
    np.testing.assert_array_equal(decode(message)["x"], array, strict=True)


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=5))
def test_tensorflow_reads_our_strings_as_content(strings):
    parts = grpc_codec.encode_outputs({"y": np.array(strings, object)}, True, True)
    written = PredictResponse.FromString(b"".join(parts)).outputs["y"]
    assert not written.string_val
    assert tf.io.parse_tensor(written.SerializeToString(), tf.string).numpy().tolist() == strings
    assert decode(predict_request("m", {"x": written}).SerializeToString())["x"].tolist() == strings


def test_a_large_tensor_is_a_view_of_the_message():
    x = np.arange(100_000).astype(np.uint8)
    message = predict_request("m", {"x": x, "n": np.int32(3), "s": [b"text"]}).SerializeToString()
    inputs = decode(message)
    assert np.shares_memory(inputs["x"], np.frombuffer(message, np.uint8))
    assert {key: array.tolist() for key, array in inputs.items()} == {"x": x.tolist(), "n": 3, "s": [b"text"]}


def test_the_padding_of_all_inputs_together_obeys_the_limit():
    padded = tf.make_tensor_proto(1.0, shape=[100])
    message = predict_request("m", {"a": padded, "b": padded}).SerializeToString()
    assert len(decode(message, room=800)) == 2
    with pytest.raises(TooLarge):
        decode(message, room=799)


@given(st.integers(0, 60), st.integers(0, 255), st.sampled_from([3, 10_000]))
def test_a_damaged_message_is_read_as_protobuf_reads_it(place, byte, count):
    def outcome(read):
        try:
            return {name: (array.dtype, array.shape, array.tobytes()) for name, array in read().items()}
        except Error as error:
            return error.code

    message = bytearray(predict_request("m", {"x": np.ones(count, "f4")}).SerializeToString())
    message[place % len(message)] = byte

    def plainly():
        return grpc_codec.decode_inputs(
            grpc_codec.parse_message(grpc_codec.pb.PredictRequest, message), {}, 2**20
        )

    assert outcome(lambda: decode(bytes(message))) == outcome(plainly)


@given(
    st.sampled_from([(2, 3), (3000,), (2, 1500), (1500, 2), (10, 10, 30), (1, 1500, 1)]),
    st.sampled_from(["whole", "moved", "wrapped", "emptied", "null", "unwrapped"]),
    st.randoms(use_true_random=False),
    st.sampled_from([{}, {"note": "[["}, {"note": [[1]]}]),
)
def test_json_is_accepted_exactly_when_it_is_a_full_grid_of_numbers(shape, damage, random, more):
    value = np.arange(np.prod(shape)).reshape(shape).tolist()

    def some_row():
        row = value
        while isinstance(row[0], list):
            row = random.choice(row)
        return row

    row, other = some_row(), some_row()
    if damage == "moved":
        other.append(row.pop())
    elif damage == "wrapped":
        row[-1] = [row[-1]]
    elif damage == "emptied":
        row[-2:] = [[], row[-2:]]
    elif damage == "null":
        row[-1] = None
    elif damage == "unwrapped":
        value[-1] = 0
    try:
        expected = None if damage == "null" else np.array(value, np.float32)
    except ValueError:
        expected = None
    if expected is None:
        with pytest.raises(InvalidArgument, match=r"ragged|null"):
            from_json(value, **more)
    else:
        np.testing.assert_array_equal(from_json(value, **more), expected, strict=True)


@pytest.mark.parametrize("repeats", [1, 3000])
@pytest.mark.parametrize(("row", "dtype"), [([1, 2], "i8"), ([1, 2.5], "f4"), ([True], "?"), (["a"], "O")])
def test_where_no_type_is_declared_the_spelling_gives_it(row, dtype, repeats):
    found = from_json([row] * repeats, typed=False)
    assert (found.dtype, found.shape) == (dtype, (repeats, len(row)))
