"""A predict, classify or regress body means the same at any size as the standard library's lists of it do."""

import json
import re

import numpy as np

from fuzz.oracles import (
    JSON_WORDS,
    PADDING,
    assert_same,
    depth,
    plain_array,
    repeated,
    standard_json,
    unless_refused,
)
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import BYTES, DTYPES, MAX_RANK, Tensors, TensorSpec
from tensorgate.protocols.tfserving import json_replies, json_requests
from tensorgate.protocols.tfserving.json_requests import Body

SIGNATURES = [Signature({"x": TensorSpec(dtype, None)}, {}) for dtype in DTYPES.values()]
SIGNATURES.append(Signature({"x": TensorSpec(BYTES, None)}, {}, typed=False))
WORDS = [*JSON_WORDS, b'"instances"', b'"inputs"', b'{"b64":"QQ"}', b'"signature_name":""', b'"context":{}']
SEEDS = [
    bytes([[*DTYPES, "graph"].index(datatype)]) + body
    for datatype, body in [
        ("FP32", b'{"instances":[[1,2.5],[NaN,4]]}'),
        ("FP32", b'{"inputs":{"x":[<130:[1,2],>[3,4]]},"more":[[]]}'),
        ("FP16", b'{"instances":[{"x":[<130:1,>2]},{"x":[<130:3,>4]}]}'),
        ("INT64", b'{"inputs":[[<130:1,>2],[<130:3,>4]]} and more'),
        ("UINT8", b'{"instances":["text",{"b64":"_w=="}]}'),
        ("BOOL", b'{"inputs":[[true],[false]]}'),
        ("BYTES", b'{"inputs":[["a"],[{"b64":"/w"}]]}'),
        ("graph", b'{"inputs":{"x":[[<130:1,>2.0]]}}'),
        ("graph", b'{"inputs":<9:[>"a"<9:]>}'),
        ("BYTES", b'{"context":{"n":[<130:1,>2]},"examples":[{"f":[1.0],"s":"a"},{"b":true}]}'),
    ]
]


def check(data: bytes) -> None:
    signature, text = SIGNATURES[int.from_bytes(data[:1]) % len(SIGNATURES)], repeated(data[1:])
    bodies = [unless_refused(json_requests.parse, each) for each in (text, text + PADDING)]
    small, large = (body and decoded(body, signature) for body in bodies)
    document = standard_json(text)
    if not isinstance(document, dict) or depth(document) > MAX_RANK or b"\0" in text:
        return
    if any(not -(2**63) <= int(number) < 2**64 for number in re.findall(rb"-?[0-9]{19,40}", text)):
        return  # past 64 bits, an integer is a float to one parser and out of range to another
    if not isinstance(document.get("signature_name", ""), str):
        assert bodies == [None, None]
        return
    plain = decoded(Body(text, document, ""), signature)
    assert_same(small, plain)
    assert_same(large, plain)

    if (array := plain.get("x")) is None:
        return
    if type(given := document.get("inputs")) is list and array.dtype != BYTES:
        assert_same({"x": array}, {"x": plain_array(given, array.dtype).reshape(np.shape(given))})
    echo = {"inputs": json.loads(json_replies.encode_outputs({"x": array}, in_rows=False))["outputs"]}
    exact = Signature({"x": TensorSpec(array.dtype, None)}, {})
    assert_same(decoded(Body(b"", echo, ""), exact), {"x": array})


def decoded(body: Body, signature: Signature) -> Tensors:
    """Its inputs, and its examples in a form that does not depend on the order of a map."""
    found = unless_refused(json_requests.decode_inputs, body, signature, False, True) or {}
    if (examples := unless_refused(json_requests.decode_examples, body, 2**20)) is not None:
        parsed = map(json_requests.Example.FromString, examples)
        found["examples"] = np.array([each.SerializeToString(deterministic=True) for each in parsed], BYTES)
    return found
