"""BatchingParameters, as a model's batching and queue limits."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tensorgate.config.specs import ModelSpec
from tensorgate.config.tfserving.files import read_message
from tensorgate.core.protos import schema
from tensorgate.core.scheduling.settings import Batching
from tensorgate.errors import ConfigError

VERSION_FILE = "batching_params.pbtxt"
MAX_THREADS = 4096


def with_batching(spec: ModelSpec, file: Path | None) -> ModelSpec:
    """Without a file, TensorFlow Serving's defaults apply."""
    given = read_message("BatchingParameters", file) if file else schema("tfserving").BatchingParameters()
    try:
        return _apply(given, spec)
    except ConfigError as error:
        raise ConfigError(f"{str(file)!r}: {error}") from None


def with_version_batching(spec: ModelSpec, version: Path) -> ModelSpec:
    """The limits in the folder of a version. One that has none is not batched."""
    for file in (version / VERSION_FILE, version / "assets.extra" / VERSION_FILE):
        if file.is_file():
            return with_batching(spec, file)
    return replace(spec, batching="off")


def _apply(given: Any, spec: ModelSpec) -> ModelSpec:
    def number(field: str, default: int, least: int = 1) -> int:
        if not given.HasField(field):
            return default
        if (value := int(getattr(given, field).value)) < least:
            raise ConfigError(f"{field} is {value}; expected {least} or more")
        return value

    request_rows = run_rows = number("max_batch_size", 1000)
    if given.enable_large_batch_splitting.value:
        run_rows = number("max_execution_batch_size", request_rows)
    allowed = list(given.allowed_batch_sizes)
    if allowed and (allowed != sorted(set(allowed)) or allowed[0] < 1 or allowed[-1] != run_rows):
        raise ConfigError(f"allowed_batch_sizes is {allowed}; it must rise, and end at {run_rows}")
    batching = Batching(
        max_size=run_rows,
        max_wait_s=number("batch_timeout_micros", 0, least=0) / 1e6,
        allowed_sizes=tuple(allowed),
        pad_lengths=given.pad_variable_length_inputs,
        max_request_size=request_rows,
    )
    # Our queue counts requests, and the fullest of theirs holds one for each row.
    queue = replace(spec.queue, requests=number("max_enqueued_batches", 10) * run_rows)
    slots = min(number("num_batch_threads", 0), MAX_THREADS) or None
    return replace(spec, batching=batching, queue=queue, slots=slots)
