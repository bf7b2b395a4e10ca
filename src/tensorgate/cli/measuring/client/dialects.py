"""KServe v2 as a client speaks it, over REST and gRPC. Nothing here does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
import numpy as np
import orjson

from tensorgate.cli.measuring.client import http1, http2
from tensorgate.cli.measuring.client.connection import Connection, Reply, Request
from tensorgate.core.tensors import ANY, BYTES, DTYPES, Tensors, TensorSpec
from tensorgate.errors import InvalidArgument
from tensorgate.protocols import json_arrays, json_tensors
from tensorgate.protocols.endpoints import parse_message
from tensorgate.protocols.kserve import grpc_codec, json_codec
from tensorgate.protocols.kserve.grpc_codec import pb
from tensorgate.protocols.kserve.raw import decode_raw, encode_raw, input_dtype, output_label, shaped
from tensorgate.protocols.kserve.regions import Regions

_NO_REGIONS = Regions(False, 0)


@dataclass
class Dialect(ABC):
    model: str
    version: str | None
    headers: Mapping[str, str]
    connection: ClassVar[type[Connection]]

    @abstractmethod
    def metadata_request(self) -> Request: ...

    @abstractmethod
    def inputs(self, metadata: Reply) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def infer_request(self, inputs: Tensors) -> Request: ...

    @abstractmethod
    def outputs(self, reply: Reply) -> Tensors: ...


class _Port(msgspec.Struct):
    name: str
    datatype: str = ""
    shape: list[int] = []


class _Sizes(msgspec.Struct):
    binary_data_size: int = 0


class _Output(_Port):
    data: Any = None
    parameters: _Sizes | None = None


class _Metadata(msgspec.Struct):
    inputs: list[_Port] | None = None
    extensions: list[str] | None = None


@dataclass
class Rest(Dialect):
    prefix: str
    binary: bool
    connection = http1.Http1

    def __str__(self) -> str:
        return f"REST with {'binary' if self.binary else 'JSON'} tensors"

    def extensions_request(self) -> Request:
        return http1.request(f"{self.prefix}/v2", self.headers)

    def offers_binary(self, extensions: Reply) -> bool:
        return "binary_tensor_data" in (_metadata(extensions).extensions or ())

    def metadata_request(self) -> Request:
        return http1.request(self._path(), self.headers)

    def inputs(self, metadata: Reply) -> dict[str, TensorSpec]:
        return _specs(_metadata(metadata).inputs or ())

    def infer_request(self, inputs: Tensors) -> Request:
        entries, buffers = [], []
        for name, array in inputs.items():
            datatype, shape = output_label(name, array)
            entries.append(entry := dict[str, Any](name=name, datatype=datatype, shape=shape))
            if self.binary:
                buffers.append(encode_raw(array))
                entry["parameters"] = {"binary_data_size": len(buffers[-1])}
            elif array.dtype == BYTES:
                try:
                    entry["data"] = [string.decode() for string in array.flat]
                except UnicodeDecodeError:
                    raise InvalidArgument(f"input {name!r} is not text, so JSON cannot carry it") from None
            else:
                entry["data"] = orjson.Fragment(json_arrays.dump_numbers(np.ravel(array), False))
        if self.binary:
            text = orjson.dumps({"inputs": entries, "parameters": {"binary_data_output": True}})
            own = {
                "content-type": "application/octet-stream",
                json_codec.HEADER_LENGTH.decode(): str(len(text)),
            }
        else:
            text, own = orjson.dumps({"inputs": entries}), {"content-type": "application/json"}
        return http1.request(f"{self._path()}/infer", {**self.headers, **own}, b"".join([text, *buffers]))

    def outputs(self, reply: Reply) -> Tensors:
        document = json_tensors.parse(reply.body[: reply.json_length])
        try:
            tensors = msgspec.convert(document["outputs"], list[_Output])
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise InvalidArgument(f"it has no list of outputs ({error})") from None
        rest = memoryview(reply.body)[reply.json_length or len(reply.body) :]
        outputs = {}
        for each in tensors:
            if each.data is None:
                size = (each.parameters or _Sizes()).binary_data_size
                outputs[each.name] = decode_raw(each.name, rest[:size], each.datatype, each.shape)
                rest = rest[size:]
            else:
                values = json_tensors.flat_array(each.name, each.data, input_dtype(each.name, each.datatype))
                outputs[each.name] = shaped(each.name, values, each.shape)
        return outputs

    def _path(self) -> str:
        version = "" if self.version is None else f"/versions/{quote(self.version, safe='')}"
        return f"{self.prefix}/v2/models/{quote(self.model, safe='')}{version}"


@dataclass
class Grpc(Dialect):
    secure: bool
    connection = http2.Http2

    def __str__(self) -> str:
        return "gRPC"

    def metadata_request(self) -> Request:
        return self._request("ModelMetadata", pb.ModelMetadataRequest(name=self.model, version=self.version))

    def inputs(self, metadata: Reply) -> dict[str, TensorSpec]:
        return _specs(parse_message(pb.ModelMetadataResponse, metadata.body).inputs)

    def infer_request(self, inputs: Tensors) -> Request:
        request = pb.ModelInferRequest(model_name=self.model, model_version=self.version)
        for name, array in inputs.items():
            datatype, shape = output_label(name, array)
            request.inputs.add(name=name, datatype=datatype, shape=shape)
            request.raw_input_contents.append(bytes(encode_raw(array)))
        return self._request("ModelInfer", request)

    def outputs(self, reply: Reply) -> Tensors:
        response = parse_message(pb.ModelInferResponse, reply.body)
        tensors = SimpleNamespace(inputs=response.outputs)  # they have the form of a request's
        return grpc_codec.decode_inputs(tensors, response.raw_output_contents, _NO_REGIONS)

    def _request(self, method: str, message: Any) -> Request:
        path = f"/inference.GRPCInferenceService/{method}"
        return http2.request(path, self.headers, message.SerializeToString(), self.secure)


def _metadata(reply: Reply) -> _Metadata:
    try:
        return msgspec.json.decode(reply.body, type=_Metadata)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"it is not KServe metadata: {error}") from None


def _specs(ports: Sequence[Any]) -> dict[str, TensorSpec]:
    """None at all if any has no known type, as a graph's inputs do not."""
    if any(port.datatype not in DTYPES for port in ports):
        return {}
    return {
        port.name: TensorSpec(DTYPES[port.datatype], tuple(ANY if size < 0 else size for size in port.shape))
        for port in ports
    }
