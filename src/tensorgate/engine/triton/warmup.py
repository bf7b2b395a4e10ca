"""`model_warmup`: requests that a version answers before it serves."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.config.triton.model_config import Config, added_inputs, dtype_of, signature_of, zeros
from tensorgate.core.servable import Call, Servable, Via
from tensorgate.core.tensors import BYTES, Array, Tensors, TensorSpec, from_strings, is_float, unpack_strings
from tensorgate.errors import ConfigError, Error, Unavailable, brief

WARM_UP = Via("Python", "in-process", "warm-up", infers=False)
MAX_TENSOR_BYTES = 2**30
AT_ONCE = 64


def warm_up(servable: Servable, config: Config, spec: Spec) -> None:
    """Each instance gets each sample. A failure fails the load."""
    if not isinstance(spec, ModelSpec):
        return
    for sample in config.model_warmup:
        try:
            if sample.batch_size or not config.max_batch_size:
                asyncio.run(_run(servable, _requests(sample, config, spec), max(1, sample.count), spec))
        except TimeoutError:
            raise ConfigError(f"model_warmup {brief(sample.name)} took over {spec.hang_s:g} s") from None
        except Error as error:
            kind = type(error) if isinstance(error, Unavailable) else ConfigError
            raise kind(f"model_warmup {brief(sample.name)} failed: {error}") from None


def _requests(sample: Config, config: Config, spec: ModelSpec) -> list[Tensors]:
    """As on Triton, a Python model gets a batch as so many requests."""
    declared = {**signature_of(config).inputs, **added_inputs(config)}
    row = {name: _tensor(name, each, config.max_batch_size > 0, spec) for name, each in sample.inputs.items()}
    for name, array in row.items():
        if name not in declared:
            raise ConfigError(f"there is no input {brief(name)}; expected {list(declared)}")
        if array.dtype != declared[name].dtype or not declared[name].fits(array.shape):
            raise ConfigError(
                f"input {name!r} is {TensorSpec(array.dtype, array.shape)}; expected {declared[name]}"
            )
    for name, tensor in declared.items():
        if name not in row and name in added_inputs(config):
            row[name] = zeros([abs(size) for size in tensor.dims], tensor.dtype)
        elif name not in row and not tensor.optional:
            raise ConfigError(f"input {name!r} is missing")
    if not config.max_batch_size:
        return [row]
    if sample.batch_size > config.max_batch_size:
        raise ConfigError(f"its batch_size is above the max_batch_size of {config.max_batch_size}")
    if config.backend == "python" or config.HasField("sequence_batching"):
        return [row] * int(sample.batch_size)
    return [{name: array.repeat(sample.batch_size, 0) for name, array in row.items()}]


def _tensor(name: str, described: Config, batched: bool, spec: ModelSpec) -> Array:
    shape, dtype = [1] * batched + list(described.dims), dtype_of(described, "an input of the")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ConfigError(f"input {brief(name)} needs fixed dims, of at most {MAX_TENSOR_BYTES} bytes")
    if described.input_data_file:
        return from_file(spec, f"warmup/{described.input_data_file}", shape, dtype)
    if not described.random_data or dtype == BYTES:
        return zeros(shape, dtype)
    values = np.random.default_rng(0).random(shape, np.float32)  # random bits would be NaNs, or wild indices
    return np.asarray(values if is_float(dtype) else values.round(), dtype)


def from_file(spec: Spec, file: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """A tensor from its raw bytes. As on Triton, the file may go on after it."""
    data, count = spec.triton.data[file.replace("\\", "/")], math.prod(shape)
    if dtype != BYTES and len(data) >= count * dtype.itemsize:
        return np.frombuffer(data, dtype, count).reshape(shape).copy()
    if dtype == BYTES and (strings := unpack_strings(data, count)) is not None:
        return from_strings(strings, shape)
    raise ConfigError(f"{file!r} has {len(data)} bytes, which do not hold {TensorSpec(dtype, tuple(shape))}")


async def _run(servable: Servable, requests: list[Tensors], count: int, spec: ModelSpec) -> None:
    async def answer(inputs: Tensors, process: int) -> None:
        call = Call(WARM_UP, process=process if spec.processes > 1 else None)
        async with asyncio.timeout(spec.hang_s):
            async for _ in servable.stream({name: array.copy() for name, array in inputs.items()}, call):
                pass

    width = 1 if spec.queue.priorities else min(AT_ONCE, spec.queue.requests)  # a policy may admit few
    for process in range(spec.processes):
        for _ in range(count):
            for start in range(0, len(requests), width):
                await asyncio.gather(*(answer(each, process) for each in requests[start : start + width]))
