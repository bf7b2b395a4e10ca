"""The short cuts for the usual request must agree with the general code."""

import asyncio
import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensorgate.core.servable import Call
from tensorgate.core.tensors import DTYPE_NAMES, opaque
from tensorgate.protocols import json_tensors
from tensorgate.protocols.json_tensors import mostly_native
from tensorgate.protocols.kserve import grpc_codec, json_codec
from tensorgate.protocols.kserve.grpc_layouts import LayoutCache
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.protocols.kserve.rest_layouts import find_layout

NO_REGIONS = Regions(False, 0)
ALL_BINARY = {"parameters": {"binary_data_output": True}}
numbers = arrays.arrays(
    st.sampled_from(["u1", "i2", "i8", "f2", "f4", "f8"]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
)
tensors = st.dictionaries(st.text('xyé"', min_size=1, max_size=3), numbers, min_size=1, max_size=3)


def message_of(inputs, model_name="m", **fields):
    return grpc_codec.pb.ModelInferRequest(
        model_name=model_name,
        inputs=[{"name": k, "datatype": DTYPE_NAMES[x.dtype], "shape": x.shape} for k, x in inputs.items()],
        raw_input_contents=[x.tobytes() for x in inputs.values()],
        **fields,
    ).SerializeToString()


def parsed(message):
    request, raw = grpc_codec.parse_request(message)
    return request, grpc_codec.decode_inputs(request, raw, NO_REGIONS)


def contents(inputs):
    return [(name, x.dtype, x.shape, x.tobytes()) for name, x in inputs.items()]


@given(tensors, st.data())
def test_a_recognised_message_means_what_protobuf_says_it_does(inputs, data):
    layouts, first = LayoutCache(), message_of(inputs, model_version="3", outputs=[{"name": "y"}])
    layouts.learn(first, *parsed(first))
    assert layouts.find(first)

    changed = bytearray(first)
    changed[data.draw(st.integers(0, len(first) - 1))] ^= data.draw(st.integers(1, 255))
    if layout := layouts.find(memoryview(changed)):
        request, expected = parsed(bytes(changed))
        assert contents(layout.inputs(memoryview(changed))) == contents(expected)
        assert (layout.model, str(layout.version)) == (request.model_name, request.model_version)
        assert layout.outputs == tuple(output.name for output in request.outputs)


def test_requests_of_one_length_that_alternate_are_all_recognised():
    x = np.zeros(6, np.float32)
    messages = [
        message_of(
            inputs, model_name=f"text_classifier_{language}", model_version=version, outputs=[{"name": y}]
        )
        for language in ("en", "de")
        for version in "12"
        for y in "yz"
        for inputs in ({"x": x.reshape(2, 3)}, {"x": x.reshape(3, 2)}, {"ample": x[:5].reshape(1, 5)})
    ]
    assert len(set(map(len, messages))) == 1
    layouts = LayoutCache()
    for message in messages:
        layouts.learn(message, *parsed(message))
    for message in messages:
        (request, inputs), layout = parsed(message), layouts.find(memoryview(bytearray(message)))
        assert (layout.model, str(layout.version)) == (request.model_name, request.model_version)
        assert (layout.outputs[0], contents(layout.inputs(message))) == (
            request.outputs[0].name,
            contents(inputs),
        )


def test_new_values_are_recognised_and_aligned():
    layouts, first = LayoutCache(), message_of({"x": np.zeros(3)})
    layouts.learn(first, *parsed(first))
    second = message_of({"x": np.arange(3.0)})
    x = layouts.find(second).inputs(second)["x"]
    assert x.tolist() == [0, 1, 2]
    assert x.flags.aligned


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "1"},
        {"parameters": {"priority": {"int64_param": 1}}},
        {"outputs": [{"name": "y", "parameters": {"classification": {"int64_param": 1}}}]},
    ],
)
def test_a_request_with_more_than_tensors_is_always_parsed(fields):
    layouts, message = LayoutCache(), message_of({"x": np.zeros(3)}, **fields)
    layouts.learn(message, *parsed(message))
    assert layouts.find(message) is None


@given(tensors)
def test_plain_replies_equal_general_ones(outputs):
    general = grpc_codec.encode_response("m", 2, "", outputs, {}, NO_REGIONS)
    assert b"".join(grpc_codec.plain_response("m", 2, outputs)) == b"".join(general)
    general = json_codec.encode_response("m", 2, json_codec.InferRequest([]), outputs, {}, NO_REGIONS)
    assert json.loads(json_codec.plain_response("m", 2, outputs).body) == json.loads(general.body)


def binary_request(inputs, tensor=None, **fields):
    entries = [
        {"name": name, "datatype": DTYPE_NAMES[x.dtype], "shape": x.shape}
        | {"parameters": {"binary_data_size": x.nbytes}}
        | (tensor or {})
        for name, x in inputs.items()
    ]
    header = json.dumps({"inputs": entries} | (fields or ALL_BINARY)).encode()
    return header + b"".join(x.tobytes() for x in inputs.values()), b"%d" % len(header)


@given(
    tensors, st.sampled_from([ALL_BINARY, {"outputs": [{"name": "y", "parameters": {"binary_data": True}}]}])
)
def test_a_binary_request_and_its_reply_equal_general_ones(inputs, fields):
    body, length = binary_request(inputs, **fields)
    if (layout := find_layout(body, length)) is None:
        assert any(not x.size for x in inputs.values())
        return
    request, general = json_codec.decode_request(body, length, NO_REGIONS)
    wanted = request.apply(expected := Call(began=0, parameters={"header": "a"}))
    assert contents(layout.read(body, call := Call(began=0, parameters={"header": "a"}))) == contents(general)
    assert call == expected
    outputs = {"y": next(iter(inputs.values()))} if wanted else inputs
    reply = json_codec.encode_response("m", 2, request, outputs, wanted, NO_REGIONS)
    assert json_codec.binary_response("m", 2, outputs) == reply
    assert find_layout(body + b"\0", length) is find_layout(body[:-1], length) is None


@pytest.mark.parametrize(
    ("tensor", "fields"),
    [
        ({}, ALL_BINARY | {"id": "1"}),
        ({}, {"parameters": {"binary_data_output": True, "priority": 1}}),
        ({}, {"parameters": {"binary_data_output": 1}}),
        ({}, {"parameters": {}}),
        ({}, {"outputs": [{"name": "y", "parameters": {"binary_data": True, "classification": 1}}]}),
        ({}, ALL_BINARY | {"outputs": [{"name": "y", "parameters": {"binary_data": False}}]}),
        ({"data": [1] * 3}, {}),
        ({"datatype": "BOOL"}, {}),
        ({"shape": [-3, -1]}, {}),
        ({"parameters": {"binary_data_size": 3.0}}, {}),
        ({"parameters": {"binary_data_size": 3, "content_type": "base64"}}, {}),
    ],
)
def test_a_binary_request_with_more_than_numbers_is_always_parsed(tensor, fields):
    inputs = {"x": np.zeros(3, "u1")}
    assert find_layout(*binary_request(inputs))
    assert find_layout(*binary_request(inputs, tensor, **fields)) is None


@pytest.mark.parametrize("codec", [grpc_codec, json_codec])
@pytest.mark.parametrize(
    "outputs",
    [{"y": np.array([b"a"], object)}, {"y_string": np.zeros((1, 2), "u1")}, {"y": opaque(b"ab", "X", [1])}],
)
def test_text_and_opaque_outputs_are_not_plain(codec, outputs):
    assert codec.plain_response("m", 1, {"y": np.zeros(2, "u1")})
    assert codec.plain_response("m", 1, outputs) is None


@pytest.mark.parametrize(
    ("last", "count", "on_loop"), [(2.0, 10**5, True), ("NaN", 10**5, False), (2.0, 10**6, False)]
)
def test_large_json_leaves_the_event_loop_only_if_it_is_slow_or_huge(last, count, on_loop):
    body = json.dumps([1.0] * count + [last]).encode()

    def decode():
        return json_tensors.flat_array("x", json_tensors.parse(body), np.dtype("f4")), threading.get_ident()

    array, thread = asyncio.run(mostly_native(len(body), decode))
    np.testing.assert_array_equal(array, np.float32([1] * count + [float(last)]))
    assert (thread == threading.get_ident()) == on_loop
