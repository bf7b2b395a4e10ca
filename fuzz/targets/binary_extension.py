"""Binary inputs are the bytes after the JSON, in order, and a binary reply reads back as the same tensors."""

from fuzz.oracles import assert_same, standard_json, unless_refused
from tensorgate.core.tensors import DTYPES, pack_strings
from tensorgate.protocols.kserve import json_codec
from tensorgate.protocols.kserve.raw import encode_raw
from tensorgate.protocols.kserve.regions import Regions

REGIONS = Regions(False, 0)
WORDS = [*(name.encode() for name in DTYPES), b',"parameters":{"binary_data_size":4}', b',"data":[1]']
SEEDS = [
    b'{"inputs":[{"name":"a","datatype":"UINT8","shape":[1]},{"name":"b","datatype":"FP32","shape":[2]}]}'
    b"|\1" + bytes(range(8)),
    b'{"inputs":[{"name":"a","datatype":"BYTES","shape":[2],"parameters":{"binary_data_size":9}},'
    b'{"name":"b","datatype":"BOOL","shape":[1,2]}]}|' + pack_strings([b"a", b""]) + b"\0\2",
    b'{"inputs":[{"name":"a","datatype":"BYTES","shape":[1]}]}|' + pack_strings([b"one"]),
]


def check(data: bytes) -> None:
    """The JSON ends at the first `|`. Without one, the input's start is the header that gives its length."""
    text, bar, binary = data.partition(b"|")
    if not bar:
        unless_refused(json_codec.decode_request, data[4:], data[:4].strip(), REGIONS)
        return
    decoded = unless_refused(json_codec.decode_request, text + binary, b"%d" % len(text), REGIONS)
    if decoded is None:
        return
    inputs = decoded[1]
    for tensor in (standard_json(text) or {}).get("inputs", ()):
        array = inputs[tensor["name"]]
        assert (array.dtype, list(array.shape)) == (DTYPES[tensor["datatype"]], tensor["shape"])
        assert array.flags.aligned
        if tensor.get("data") is None:
            content = bytes(encode_raw(array))
            sent, binary = binary[: len(content)], binary[len(content) :]
            assert content == (bytes(map(bool, sent)) if array.dtype.kind == "b" else sent)

    request = json_codec.InferRequest([], parameters={"binary_data_output": True})
    if inputs and b"\\u" not in text and text.isascii():
        reply = json_codec.encode_response("m", 1, request, inputs, {}, REGIONS)
        length = dict(reply.headers)[json_codec.HEADER_LENGTH]
        echo = reply.body.replace(b'"outputs":', b' "inputs":', 1)
        assert_same(json_codec.decode_request(echo, length, REGIONS)[1], inputs)
