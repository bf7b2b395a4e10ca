"""KServe inference on the add-one model, with no validation, lookup or metrics. Arguments: path, port."""

import math
import sys
from functools import cache

import h2corn
import numpy as np
import orjson
import simdjson
import uvloop
from onnx_session import Session
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

RAW_INPUT_TAG = 7 << 3 | 2
RAW_OUTPUT_TAG = 6 << 3 | 2

session = Session(sys.argv[1], threads=1)
parser = simdjson.Parser()


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


@cache
def plan(head: bytes) -> tuple[tuple[int, ...], bytes]:
    """From all of a request but its tensor: the tensor's shape, and all of the reply but its tensor."""
    request = ModelInferRequest.FromString(head)
    shape = tuple(request.inputs[0].shape)
    size = 4 * math.prod(shape)
    response = ModelInferResponse(model_name=request.model_name)
    response.outputs.add(name="y", datatype="FP32", shape=shape)
    reply = response.SerializeToString() + bytes([RAW_OUTPUT_TAG]) + varint(size)
    return shape, (len(reply) + size).to_bytes(5) + reply


def answer_grpc(body: bytes) -> bytes:
    # The tensor is the last field. Protobuf sees only what precedes it, and so never copies it.
    at = 5
    while body[at] != RAW_INPUT_TAG:
        at = sum(read_varint(body, at + 1))
    shape, reply = plan(body[5:at])
    x = np.ndarray(shape, np.float32, body, read_varint(body, at + 1)[1])
    return reply + session.run({"x": x})["y"].data


def answer_json(body: bytes) -> bytes:
    tensor = parser.parse(body)["inputs"][0]
    x = np.frombuffer(tensor["data"].as_buffer(of_type="d")).astype(np.float32)
    y = session.run({"x": x.reshape(tensor["shape"].as_list())})["y"]
    output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel()}
    return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


async def app(scope, receive, send) -> None:
    chunks, more = [], True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        chunks.append(message.get("body", b""))
        more = message.get("more_body", False)
    body = b"".join(chunks)
    is_grpc = scope["path"].startswith("/inference.")
    headers = [(b"content-type", b"application/grpc" if is_grpc else b"application/json")]
    reply = answer_grpc(body) if is_grpc else answer_json(body) if body else b"{}"
    await send({"type": "http.response.start", "status": 200, "headers": headers, "trailers": is_grpc})
    await send({"type": "http.response.body", "body": reply})
    if is_grpc:
        await send({"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]})


if __name__ == "__main__":
    config = h2corn.Config(bind=(f"127.0.0.1:{sys.argv[2]}",), grpc=True, access_log=False, lifespan="off")
    uvloop.run(h2corn.Server(app, config).serve())
