"""Replays a version's recorded requests before it takes traffic."""

import asyncio
import struct
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import google_crc32c

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.metrics.tfserving import count_warmup
from tensorgate.core.protos import schema
from tensorgate.core.servable import DEFAULT_SIGNATURE, NOTHING, Call, Servable
from tensorgate.core.tensors import Tensors
from tensorgate.engine import validation
from tensorgate.errors import ConfigError, Error
from tensorgate.protocols.endpoints import parse_message
from tensorgate.protocols.tfserving import examples, grpc_codec
from tensorgate.protocols.tfserving.models import CLASSIFY, REGRESS

FILE = "assets.extra/tf_serving_warmup_requests"
MAX_RECORDS = 1000
MAX_BYTES = 2**31 - 1
"""Of one record, and of its tensors."""

_HEADER = struct.Struct("<8sI")
_CHECKSUM = struct.Struct("<I")
_METHODS = {"classify_log": CLASSIFY, "regress_log": REGRESS}


def replay_file(spec: Spec, path: Path | None, servable: Servable, stats: Stats, *, repeats: int = 1) -> None:
    if path is None or not (path / FILE).is_file():
        return
    began, done = monotonic(), 0
    try:
        with (path / FILE).open("rb") as file, asyncio.Runner() as loop:
            for record in _records(file):
                log = parse_message(schema("tfserving").PredictionLog, record)
                for _ in range(repeats):
                    loop.run(_replay(servable, log))
                done += 1
    except Error as error:
        count_warmup(stats, done, monotonic() - began, succeeded=False)
        raise ConfigError(f"warm-up record {done + 1} of {FILE!r} failed: {error}") from None
    count_warmup(stats, done, monotonic() - began, succeeded=True)


def _records(file: BinaryIO) -> Iterator[bytes]:
    """TFRecord: a length, its checksum, that many bytes, and their checksum."""
    count = 0
    while header := file.read(_HEADER.size):
        if (count := count + 1) > MAX_RECORDS:
            raise ConfigError(f"the limit is {MAX_RECORDS} records")
        length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if checksum != _checksum(length) or (size := int.from_bytes(length, "little")) > MAX_BYTES:
            raise ConfigError("it is damaged, or the file is not an uncompressed TFRecord file")
        data = file.read(size)
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(data)):
            raise ConfigError("it is damaged or cut short")
        yield data


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


async def _replay(servable: Servable, log: Any) -> None:
    if (kind := log.WhichOneof("log_type")) is None:
        raise ConfigError("expected a Predict, Classify, Regress or MultiInference log")
    request = getattr(log, kind).request
    if kind == "predict_log":
        inputs = grpc_codec.decode_inputs(request, NOTHING, MAX_BYTES)
        await _infer(servable, request.model_spec, inputs, tuple(request.output_filter))
        return
    if kind == "multi_inference_log":
        tasks = [(task.model_spec, task.method_name) for task in request.tasks]
    else:
        tasks = [(request.model_spec, _METHODS[kind])]
    given = examples.serialise(request.input, request.input.ByteSize(), MAX_BYTES)
    for model_spec, method in tasks:
        signature = model_spec.signature_name or DEFAULT_SIGNATURE
        wanted = examples.wanted_outputs(servable.description, signature, method, check_name=False)
        outputs = await _infer(servable, model_spec, {examples.INPUT: given}, wanted)
        examples.result_message(method, outputs, len(given))


async def _infer(servable: Servable, model_spec: Any, inputs: Tensors, wanted: tuple[str, ...]) -> Tensors:
    """What a lease would do. None can be had for a version that is not yet served."""
    call = Call(signature=model_spec.signature_name or DEFAULT_SIGNATURE, outputs=wanted or None)
    description = servable.description
    signature = description.signature(call.signature)
    validation.check_wanted_outputs(signature, call)
    outputs = await servable.infer(validation.checked_inputs(description, signature, inputs), call)
    return validation.checked_outputs(signature, outputs, call)
