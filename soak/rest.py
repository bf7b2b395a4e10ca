"""Each REST protocol as a request that is encoded once, with its number patched in."""

import struct
from abc import ABC, abstractmethod

import orjson

from soak.ledger import Answer, Ledger
from soak.wire import Connection, head

_PAIR = struct.Struct("<2f")
_TENSOR = '"name":"x","datatype":"FP32","shape":[1,2]'


class Route(ABC):
    label: str

    def __init__(self, model: str) -> None:
        self.model = model

    @abstractmethod
    def encode(self, number: int) -> bytes: ...

    @abstractmethod
    def decode(self, body: bytes) -> Answer: ...

    async def ask(self, connection: Connection, ledger: Ledger) -> bool:
        async def send(number: int) -> Answer:
            return self.decode(await connection.ask(self.encode(number)))

        return await ledger.ask(self.label, self.model, send)


class KServeJson(Route):
    label = "KServe REST, JSON"

    def __init__(self, model: str, timeout_s: float | None = None, second: int = 0) -> None:
        super().__init__(model)
        parameters = f'"parameters":{{"timeout":{round(timeout_s * 1e6)}}},' if timeout_s else ""
        self._head = head(f"/v2/models/{model}/infer")
        self._body = f'{{"id":"%d",{parameters}"inputs":[{{{_TENSOR},"data":[%d,{second}]}}]}}'.encode()

    def encode(self, number: int) -> bytes:
        body = self._body % (number, number)
        return self._head % len(body) + body

    def decode(self, body: bytes) -> Answer:
        reply = orjson.loads(body)
        return Answer(
            reply["outputs"][0]["data"], reply["model_name"], int(reply["model_version"]), reply["id"]
        )


class KServeBinary(Route):
    label = "KServe REST, binary"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        inputs = f'"inputs":[{{{_TENSOR},"parameters":{{"binary_data_size":{_PAIR.size}}}}}]'
        header = f'{{{inputs},"parameters":{{"binary_data_output":true}}}}'.encode()
        start = head(f"/v2/models/{model}/infer", f"inference-header-content-length: {len(header)}")
        self._start = start % (len(header) + _PAIR.size) + header

    def encode(self, number: int) -> bytes:
        return self._start + _PAIR.pack(number, 0)

    def decode(self, body: bytes) -> Answer:
        reply = orjson.loads(body[: -_PAIR.size])
        return Answer(
            list(_PAIR.unpack(body[-_PAIR.size :])), reply["model_name"], int(reply["model_version"])
        )


class TFServing(Route):
    label = "TensorFlow Serving REST"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._head = head(f"/v1/models/{model}:predict")

    def encode(self, number: int) -> bytes:
        body = b'{"instances":[[%d,0]]}' % number
        return self._head % len(body) + body

    def decode(self, body: bytes) -> Answer:
        [row] = orjson.loads(body)["predictions"]
        return Answer(row)
