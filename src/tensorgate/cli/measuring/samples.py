"""The requests to measure with: made up from a model's inputs, or read from the user's files."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tensorgate.config.ovms.document import Document
from tensorgate.core.scheduling.rows import row_count
from tensorgate.core.tensors import (
    BYTES,
    DTYPE_NAMES,
    Array,
    Tensors,
    TensorSpec,
    dtype_name,
    format_shape,
    from_strings,
    is_float,
    narrow,
)
from tensorgate.errors import ConfigError, Error, brief, suggestion
from tensorgate.protocols import json_tensors
from tensorgate.protocols.examples import example_shape
from tensorgate.protocols.kserve import json_codec
from tensorgate.protocols.kserve.regions import Regions

Specs = Mapping[str, TensorSpec]
Shape = tuple[int, ...]

SYNTHETIC_REQUESTS = 8
LENGTH = 16
MAX_BYTES = 2**30
"""Of one file's arrays, and of all made-up requests together."""
MAX_SAMPLES = 100_000


@dataclass(frozen=True, slots=True)
class InputOptions:
    files: Sequence[Path] = ()
    split: bool = False
    """Each row of a file's arrays is a request of its own."""
    shapes: Mapping[str | None, Shape] = field(default_factory=dict)
    """For made-up inputs, by name. None stands for every input of that rank."""


def samples_for(specs: Specs, input_options: InputOptions) -> list[Tensors]:
    if not input_options.files:
        return synthetic(specs, input_options.shapes)
    samples: list[Tensors] = []
    for file in input_options.files:
        try:
            for request in _read(file, specs):
                samples += _rows(request) if input_options.split else [request]
        except ConfigError:
            raise  # it names the file already
        except (Error, OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise ConfigError(f"{str(file)!r}: {getattr(error, 'strerror', None) or error}") from None
    if not 0 < len(samples) <= MAX_SAMPLES:
        raise ConfigError(f"the input files hold {len(samples)} requests; expected 1 to {MAX_SAMPLES}")
    return samples


def describe(samples: Sequence[Tensors]) -> str:
    tensors = ", ".join(f"{name!r} {TensorSpec(x.dtype, x.shape)}" for name, x in samples[0].items())
    return f"{len(samples)} like {tensors}"


def synthetic(specs: Specs, shapes: Mapping[str | None, Shape]) -> list[Tensors]:
    if not specs:
        raise ConfigError("the model does not describe its inputs; give some with --inputs")
    for name, shape in shapes.items():
        if name is None and not any(_takes_rank(spec, len(shape)) for spec in specs.values()):
            raise ConfigError(f"--shape {format_shape(shape)} suits no input; they are {_listed(specs)}")
        if name is not None and name not in specs:
            raise ConfigError(f"--shape names {brief(name)}; the inputs are {_listed(specs)}")
    chosen = {name: _shape(name, spec, shapes) for name, spec in specs.items()}
    size = sum(math.prod(shape) * specs[name].dtype.itemsize for name, shape in chosen.items())
    if size > MAX_BYTES:
        raise ConfigError(f"a request would have {size} bytes; the limit is {MAX_BYTES}")
    random = np.random.default_rng(0)
    return [
        {name: _values(name.lower(), specs[name].dtype, shape, random) for name, shape in chosen.items()}
        for _ in range(min(SYNTHETIC_REQUESTS, MAX_BYTES // max(1, size)))
    ]


def _listed(specs: Specs) -> str:
    return ", ".join(f"{name!r} {spec}" for name, spec in specs.items())


def _takes_rank(spec: TensorSpec, rank: int) -> bool:
    return len(spec.dims) == rank or spec.dims == [-1]  # which is how metadata shows an unknown rank


def _shape(name: str, spec: TensorSpec, shapes: Mapping[str | None, Shape]) -> Shape:
    if name in shapes:
        return shapes[name]
    if None in shapes and _takes_rank(spec, len(shapes[None])):
        return shapes[None]
    return tuple(example_shape(spec, LENGTH))


def _values(name: str, dtype: np.dtype[Any], shape: Shape, random: np.random.Generator) -> Array:
    if dtype == BYTES:
        return from_strings([b"sample %d" % n for n in random.integers(1000, size=math.prod(shape))], shape)
    if "mask" in name:
        return np.ones(shape, dtype)
    if is_float(dtype):
        return random.random(shape, np.float32).astype(dtype)
    if "type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    # Metadata gives no vocabulary's size, but every one has ids 0 and 1. Bytes are usually pixels.
    return random.integers(256 if dtype == np.uint8 else 2, size=shape).astype(dtype)


def _read(file: Path, specs: Specs) -> Iterator[Tensors]:
    suffix = file.suffix.lower()
    if suffix == ".json":
        value = Document.read(file).value
        several = isinstance(value, list) and all(isinstance(each, dict) for each in value)
        for each in value if several else [value]:
            yield _from_json(each if isinstance(each, dict) else {_only_input(specs): each}, specs)
    elif suffix == ".npy":
        array = np.lib.format.open_memmap(file, "r")  # which checks the shape against the file's size
        _check_size(array.nbytes)
        name = _only_input(specs)
        yield {name: _converted(name, np.array(array), specs)}
    elif suffix == ".npz":
        with zipfile.ZipFile(file) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
        with np.load(file) as loaded:
            arrays = {name: np.asarray(array) for name, array in loaded.items()}
        if list(arrays) == ["arr_0"]:
            arrays = {_only_input(specs): arrays["arr_0"]}
        _check_names(arrays, specs)
        yield {name: _converted(name, array, specs) for name, array in arrays.items()}
    else:
        raise ValueError("expected a file that ends in .json, .npy or .npz")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds {size} bytes; the limit is {MAX_BYTES}")


def _only_input(specs: Specs) -> str:
    if len(specs) != 1:
        raise ValueError(f"it does not name its array, and the model's inputs are {list(specs) or 'unknown'}")
    return next(iter(specs))


def _check_names(given: Mapping[str, object], specs: Specs) -> None:
    """Whether a missing input may be left out is for the model to say."""
    if not given:
        raise ValueError("it has no inputs")
    for name in given:
        if specs and name not in specs:
            hint = suggestion(name, specs) or f"; expected {list(specs)}"
            raise ValueError(f"the model has no input {brief(name)}{hint}")


def _from_json(value: dict[str, Any], specs: Specs) -> Tensors:
    listed = value.get("inputs")
    if isinstance(listed, list) and listed and isinstance(listed[0], dict):
        request = json_codec.decode_request(json.dumps(value).encode(), None, Regions(False, 0))[1]
        _check_names(request, specs)
        return request
    if not specs:
        raise ValueError("the model does not give its inputs' types, so write a whole KServe request")
    _check_names(value, specs)
    request = {}
    for name, data in value.items():
        flat = json_tensors.flat_array(name, [data], specs[name].dtype)
        nested = np.array(data, object)
        if any(isinstance(each, list) for each in nested.flat):
            raise ValueError(f"the rows of input {name!r} differ in length")
        request[name] = flat.reshape(nested.shape)
    return request


def _converted(name: str, array: Array, specs: Specs) -> Array:
    """As the model's type, since NumPy saves 64-bit numbers unless it is told otherwise."""
    if array.dtype.kind in "SU":
        strings = [each.encode() if isinstance(each, str) else each for each in array.ravel().tolist()]
        return from_strings(strings, array.shape)
    wanted = specs[name].dtype if specs else array.dtype.newbyteorder("=")
    if array.dtype.kind not in "biuf" or wanted == BYTES or wanted not in DTYPE_NAMES:
        raise ValueError(f"input {name!r} is {array.dtype}, which cannot be sent as {dtype_name(wanted)}")
    return narrow(name, array, wanted)


def _rows(request: Tensors) -> list[Tensors]:
    count = row_count(request)
    if count is None or count > MAX_SAMPLES:
        raise ValueError(f"--split needs inputs that share a first dimension, of up to {MAX_SAMPLES}")
    return [{name: array[row : row + 1] for name, array in request.items()} for row in range(count)]
