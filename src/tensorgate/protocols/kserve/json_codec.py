"""KServe's JSON inference request and response, with Triton's binary tensor and generate extensions."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import orjson

from tensorgate.config.triton.model_config import NATIVE
from tensorgate.core.headroom import headroom
from tensorgate.core.servable import FINAL, NOTHING, Call, Description, Parameter
from tensorgate.core.tensors import (
    BYTES,
    DTYPE_NAMES,
    DTYPES,
    MAX_RANK,
    Array,
    Buffer,
    Tensors,
    TensorSpec,
    element_count,
    format_shape,
    from_buffer,
    from_strings,
    label_of,
    to_buffer,
)
from tensorgate.errors import InvalidArgument, TooLarge, brief
from tensorgate.protocols import json_tables, json_tensors
from tensorgate.protocols.endpoints import Parts, Response, admitted, joined
from tensorgate.protocols.json_arrays import dump_numbers, dump_objects
from tensorgate.protocols.kserve.parameters import (
    REGION,
    Parameters,
    apply_input_parameters,
    apply_parameters,
    is_plain,
    option,
    wanted_outputs,
)
from tensorgate.protocols.kserve.raw import decode_raw, encode_raw, input_dtype, output_label, shaped
from tensorgate.protocols.kserve.regions import Regions

HEADER_LENGTH = b"inference-header-content-length"
BINARY_SIZE = "binary_data_size"
_OCTET_STREAM = b"content-type", b"application/octet-stream"
MAX_ROWS = 2**22
"""Inner lists in one input of `generate_stream`. Each becomes a Python object."""


class Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: dict[str, Parameter] | None = None


class Output(msgspec.Struct):
    name: str
    parameters: dict[str, Parameter] | None = None


class InferRequest(msgspec.Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: dict[str, Parameter] | None = None

    def apply(self, call: Call) -> Mapping[str, Parameters]:
        """Put what it asks for in `call`. Returns the parameters of each output that it lists."""
        call.id = self.id or ""
        if self.parameters:
            apply_parameters(self.parameters, call)
        if not self.outputs:
            return NOTHING
        return wanted_outputs(((output.name, output.parameters or NOTHING) for output in self.outputs), call)


_DECODE = msgspec.json.Decoder(InferRequest).decode


def decode_request(
    body: Buffer, header_length: bytes | None, regions: Regions, typed: bool = True, table: bool = False
) -> tuple[InferRequest, Tensors]:
    binary: Buffer = b""
    if header_length is not None:
        if not header_length.isdigit() or len(header_length) > 18 or int(header_length) > len(body):
            raise InvalidArgument(
                f"Inference-Header-Content-Length is {brief(header_length.decode('latin-1'))}; "
                f"expected a number up to the body's {len(body)} bytes"
            )
        view = memoryview(body)
        body, binary = view[: int(header_length)], view[int(header_length) :]
    request = _parse(body)
    read = json_tables.with_missing if table else json_tensors.flat_array
    inputs: Tensors = {}
    for tensor in request.inputs:
        name, parameters = tensor.name, tensor.parameters or NOTHING
        if name in inputs:
            raise InvalidArgument(f"input {brief(name)} is given twice")
        if tensor.data is not None:
            dtype = input_dtype(name, tensor.datatype)
            if parameters and (BINARY_SIZE in parameters or REGION in parameters):
                raise InvalidArgument(
                    f"input {brief(name)} has data, and parameters that point to more; send one"
                )
            inputs[name] = shaped(name, read(name, tensor.data, dtype), tensor.shape)
            tensor.data = None  # it holds the whole parsed document
        elif REGION in parameters:
            inputs[name] = decode_raw(
                name, regions.read(name, parameters), tensor.datatype, tensor.shape, typed
            )
        else:
            size = _binary_size(tensor, len(request.inputs), len(binary))
            inputs[name] = decode_raw(name, binary[:size], tensor.datatype, tensor.shape, typed)
            binary = binary[size:]
        if parameters:
            inputs[name] = apply_input_parameters(name, inputs[name], parameters)
    if len(binary):
        raise InvalidArgument(f"{len(binary)} bytes of binary data belong to no input; check the shapes")
    return request, inputs


def decode_bare(body: Buffer, description: Description) -> tuple[InferRequest, Tensors]:
    """A request with no JSON, whose body is the model's one input. Its reply is all in binary."""
    signature, why = description.main_signature, "with an Inference-Header-Content-Length of 0"
    if not signature.typed or len(signature.inputs) != 1:
        raise InvalidArgument(f"{why}, the model must declare exactly 1 input; send a JSON header")
    [(name, spec)] = signature.inputs.items()
    if (dims := spec.dims)[1:].count(-1) > 1:
        raise InvalidArgument(f"{why}, the shape of input {name!r}, {spec}, is not known; send a JSON header")
    if spec.dtype == BYTES:
        headroom.take(len(body))
        array = from_strings([bytes(body)], _shape_holding(name, 1, dims))
    else:
        shape = _shape_holding(name, len(body) // spec.dtype.itemsize, dims)
        array = from_buffer(name, body, spec.dtype, shape)
    return InferRequest([], parameters={"binary_data_output": True}), {name: array}


def _shape_holding(name: str, count: int, dims: Sequence[int]) -> list[int]:
    """As in Triton, the last free dimension takes what the fixed ones leave, and any other is 1."""
    shape = [1 if size < 0 else size for size in dims]
    if free := [axis for axis, size in enumerate(dims) if size < 0]:
        shape[free[-1]] = count // (math.prod(shape) or 1)
    if math.prod(shape) != count:
        raise InvalidArgument(
            f"input {brief(name)} has {count} values, which do not fill {format_shape(dims)}"
        )
    return shape


def encode_response(
    name: str,
    version: int,
    request: InferRequest,
    outputs: Tensors,
    wanted: Mapping[str, Parameters],
    regions: Regions,
    parameters: Parameters = NOTHING,
) -> Response:
    all_binary = bool(request.parameters) and option(
        request.parameters or NOTHING, "binary_data_output", False
    )
    parts, buffers = [_response_start(name, version)], []
    for output, array in outputs.items():
        datatype, shape = output_label(output, array)
        entry: dict[str, Any] = {"name": output, "datatype": datatype, "shape": shape}
        options = wanted.get(output)
        if options and REGION in options:
            entry["parameters"] = regions.write(output, options, encode_raw(array))
        elif option(options, "binary_data", all_binary) if options else all_binary:
            buffers.append(encode_raw(array))
            entry["parameters"] = {BINARY_SIZE: len(buffers[-1])}
        else:
            parts += (orjson.dumps(entry)[:-1], b',"data":', _json_data(output, array), b"}", b",")
            continue
        parts += (orjson.dumps(entry), b",")
    if outputs:
        parts.pop()

    rest: dict[str, Any] = {} if request.id is None else {"id": request.id}
    if parameters:
        rest["parameters"] = parameters
    try:
        parts.append(b"]," + orjson.dumps(admitted(rest))[1:] if rest else b"]}")
    except TypeError:
        raise InvalidArgument("the request's id is not valid Unicode") from None
    return _with_binary(parts, buffers) if buffers else Response(joined(parts))


def plain_response(name: str, version: int, outputs: Tensors) -> Response | None:
    """The quick form of `encode_response`, for a reply of numbers alone. None if there is more to it."""
    parts = [_response_start(name, version)]
    for output, array in outputs.items():
        dtype = array.dtype
        if dtype.metadata or (start := _plain_start(output, dtype, array.shape)) is None:
            return None
        parts += (start, dump_numbers(array.ravel()), b"},")
    parts[-1] = b"}]}"
    return Response(joined(parts)) if outputs else None


def binary_response(name: str, version: int, outputs: Tensors) -> Response | None:
    """Likewise, for numbers that are all wanted in binary."""
    entries, buffers = [], []
    for output, array in outputs.items():
        dtype = array.dtype
        if dtype.metadata or (entry := _binary_entry(output, dtype, array.shape)) is None:
            return None
        entries.append(entry)
        buffers.append(to_buffer(array))
    header = b"%b%b]}" % (_response_start(name, version), b",".join(entries))
    return _with_binary([header], buffers) if outputs else None


def _with_binary(header: Parts, buffers: Parts) -> Response:
    length = HEADER_LENGTH, b"%d" % sum(map(len, header))
    return Response(joined([*header, *buffers]), 200, (_OCTET_STREAM, length))


def _parse(body: Buffer) -> InferRequest:
    if len(body) <= json_tensors.SMALL_BYTES:
        try:
            return _DECODE(body)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            pass  # the general parser takes bare NaN, and words the errors
    try:
        return msgspec.convert(json_tensors.parse(body, keep_strings=True), InferRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidArgument(f"the body is not an inference request: {error}") from None


@lru_cache(1024)
def _response_start(name: str, version: int) -> bytes:
    return orjson.dumps({"model_name": name, "model_version": str(version), "outputs": []})[:-2]


@lru_cache(4096)
def _plain_start(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    if not is_plain(name, dtype, shape):
        return None
    return orjson.dumps({"name": name, "datatype": DTYPE_NAMES[dtype], "shape": shape})[:-1] + b',"data":'


@lru_cache(4096)
def _binary_entry(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    if not is_plain(name, dtype, shape):
        return None
    size = {BINARY_SIZE: math.prod(shape) * dtype.itemsize}
    return orjson.dumps({"name": name, "datatype": DTYPE_NAMES[dtype], "shape": shape, "parameters": size})


def _binary_size(tensor: Input, input_count: int, available: int) -> int:
    name, dtype = tensor.name, DTYPES.get(tensor.datatype, BYTES)
    count = element_count(name, tensor.shape)
    if tensor.parameters and BINARY_SIZE in tensor.parameters:
        size = option(tensor.parameters, BINARY_SIZE, 0)
    elif count and not available:
        raise InvalidArgument(f"input {brief(name)} has no data, and no binary data follows the JSON")
    elif dtype is not BYTES or not count:
        size = count * dtype.itemsize
    elif input_count == count == 1:
        size = available
    else:
        raise InvalidArgument(
            f"{brief(tensor.datatype)} input {brief(name)} needs the parameter {BINARY_SIZE!r}"
        )
    if size > available:
        raise InvalidArgument(f"input {brief(name)} needs {size} bytes of binary data; {available} are left")
    return size


def _json_data(name: str, array: Array) -> bytes:
    if label := label_of(array):
        try:
            array = decode_raw(name, to_buffer(array), *label)
        except InvalidArgument:
            raise InvalidArgument(
                f"output {name!r}, of datatype {brief(label[0])}, has no JSON form; "
                "ask for it with 'binary_data': true"
            ) from None
    if array.dtype.kind != "O":
        return dump_numbers(array.reshape(-1))
    try:
        return _dump_strings(array)
    except UnicodeDecodeError:
        raise InvalidArgument(
            f"output {name!r} is not UTF-8 text; ask for it with 'binary_data': true"
        ) from None


def _dump_strings(array: Array) -> bytes:
    return dump_objects(array.reshape(-1), lambda piece: list(map(bytes.decode, piece)))


def decode_generate(body: Buffer, description: Description, call: Call) -> Tensors:
    """Triton's shorter form of a request, which has a key for each input.

    A model that a Triton config binds also takes any input as a flat list, and parameters beside its inputs.
    """
    document = json_tensors.parse(body)
    if not isinstance(document, dict):
        raise InvalidArgument("the body must be a JSON object with a key for each input")
    try:
        parameters = msgspec.convert(document.pop("parameters", {}), dict[str, Parameter])
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"'parameters' is not valid: {error}") from None
    named = option(parameters, "signature_name", call.signature)
    signature = description.signature(description.signature_for(document, named))
    if not signature.typed:
        raise InvalidArgument("a graph declares no datatypes; name them in a request to infer_stream")
    # As in Triton, an input may also stand among the parameters.
    among: dict[str, Any] = {key: parameters.pop(key) for key in list(parameters) if signature.input(key)}
    document = among | document
    if isinstance(document.get("id"), str) and not signature.input("id"):
        call.id = document.pop("id")
    if as_triton := NATIVE in description.native:
        for key in list(document):
            if isinstance(document[key], int | float | str) and not signature.input(key):
                parameters.setdefault(key, document.pop(key))
    apply_parameters(parameters, call)
    inputs = {}
    for name, value in document.items():
        if (spec := signature.input(name)) is None:
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(signature.inputs)}")
        inputs[name] = array = nested_array(name, value, spec)
        if as_triton and _is_array(value) and len(value) and not _is_array(value[0]):
            inputs[name] = array.reshape(_shape_holding(name, array.size, spec.dims))
    return inputs


def nested_array(name: str, value: Any, spec: TensorSpec) -> Array:
    shape: list[int] = []
    level = [value]
    while level and len(shape) <= MAX_RANK and any(map(_is_array, level)):
        if not all(_is_array(row) and len(row) == len(level[0]) for row in level):
            raise InvalidArgument(f"the rows of input {brief(name)} differ in length")
        shape.append(len(level[0]))
        if not shape[-1] or not _is_array(level[0][0]):
            break
        if len(level) * shape[-1] > MAX_ROWS:
            raise TooLarge(f"input {brief(name)} has over {MAX_ROWS} lists; send it flat to infer_stream")
        level = [item for row in level for item in row]
    values = json_tensors.flat_array(name, value if shape else [value], spec.dtype)
    return shaped(name, values, [1] * (len(spec.shape or ()) - len(shape)) + shape)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | dict)  # a list, or simdjson's


def generated(model: str, version: int, description: Description, outputs: Tensors, call: Call) -> bytes:
    """A model that a Triton config binds gives flat lists, and its response's parameters beside them."""
    as_triton = NATIVE in description.native
    head = {"model_name": model, "model_version": str(version)} | ({"id": call.id} if call.id else {})
    parameters = (call.reply or NOTHING) if as_triton else NOTHING
    try:
        fields: dict[str, Buffer] = {
            key: orjson.dumps(value) for key, value in {**parameters, **head}.items() if key != FINAL
        }
    except TypeError:
        raise InvalidArgument("the request's id is not valid Unicode") from None
    for name, array in outputs.items():
        try:
            if array.dtype == BYTES:
                text = _dump_strings(array)
            else:
                text = dump_numbers(array.reshape(-1) if as_triton or array.size == 1 else array)
        except UnicodeDecodeError:
            raise InvalidArgument(f"output {name!r} is not UTF-8 text; use a gRPC stream") from None
        fields[name] = memoryview(text)[1:-1] if array.size == 1 else text
    parts = [part for name, value in fields.items() for part in (b",", orjson.dumps(name), b":", value)]
    return joined([b"{", *parts[1:], b"}"])
