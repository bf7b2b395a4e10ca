"""A request of any size gives the values that the standard library reads, and a reply gives them back."""

import json
import math
from typing import Any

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
from tensorgate.core.tensors import DTYPES, MAX_EMPTY_ELEMENTS, MAX_RANK, Tensors
from tensorgate.protocols.kserve import json_codec
from tensorgate.protocols.kserve.regions import Regions

REGIONS = Regions(False, 0)
WORDS = [*JSON_WORDS, *(name.encode() for name in DTYPES), b',"parameters":{}', b',"id":"a"']
SEEDS = [
    b'{"inputs":[{"name":"x","datatype":"%b","shape":[%b],"data":[%b]}]}' % each
    for each in [
        (b"FP32", b"2,2", b'[1,-2.5e3],[null,"Infinity"]'),
        (b"FP32", b"131", b"<130:0.1,>7"),
        (b"FP16", b"131,1", b"<130:[1.5],>[65504]"),
        (b"BF16", b"131", b"<130:3,>NaN"),
        (b"FP64", b"131", b"<130:1e-320,>9007199254740993"),
        (b"INT8", b"2", b"-128,127.0"),
        (b"INT64", b"131", b"<130:-1,>9223372036854775807"),
        (b"UINT64", b"131", b"<130:0,>18446744073709551615"),
        (b"BOOL", b"2", b"true,false"),
        (b"BYTES", b"2", b'"\\u00e9",""'),
    ]
]


def check(data: bytes) -> None:
    body = repeated(data)
    document = standard_json(body)
    expected = plain_inputs(document)
    for text in (body, body + PADDING):
        decoded = unless_refused(json_codec.decode_request, text, None, REGIONS)
        if decoded is None:
            assert expected is None or not is_simple(document, text)
            continue
        request, inputs = decoded
        if document is not None:
            assert_same(inputs, expected)
        else:  # an unknown key's value may be skipped unread, and padding may complete UTF-16
            assert b"\0" in body or not is_simple(json.loads(body.decode(errors="replace")), b"")
        full = unless_refused(json_codec.encode_response, "m", 1, request, inputs, {}, REGIONS)
        for reply in (full, json_codec.plain_response("m", 1, inputs)):
            if reply and len(reply.headers) == 1:
                assert_same(plain_inputs({"inputs": json.loads(reply.body)["outputs"]}), inputs)


def plain_inputs(document: Any) -> Tensors | None:
    inputs = {}
    try:
        for tensor in document["inputs"]:
            name, shape, data = tensor["name"], tensor["shape"], tensor.get("data")
            if name in inputs or any(type(size) is not int or size < 0 for size in shape):
                return None
            if not isinstance(data, list | None) or math.prod(filter(None, shape)) > MAX_EMPTY_ELEMENTS:
                return None
            inputs[name] = plain_array(data or [], DTYPES[tensor["datatype"]]).reshape(shape)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return inputs


def is_simple(document: Any, text: bytes) -> bool:
    """Whether nothing but its tensors' values could be a reason to refuse it."""
    kinds = {"name": str, "datatype": str, "shape": list, "data": list}
    return (
        text.isascii()
        and not any(mark in text for mark in (b"\0", b"\\ud", b"\\uD"))
        and {key: type(value) for key, value in document.items()} == {"inputs": list}
        and all({key: type(value) for key, value in each.items()} == kinds for each in document["inputs"])
        and all(len(each["shape"]) <= MAX_RANK for each in document["inputs"])
        and depth(document) <= MAX_RANK
    )
