"""Applies a Triton `config.pbtxt` to a model's spec.

A setting is honoured, or refused if its neglect would change answers, or else named in one warning.
The names, types and shapes of tensors always come from the model itself.
"""

import logging
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import Any

from msgspec.structs import replace

from tensorgate.config import pbtxt
from tensorgate.config.files import parse_labels, prefixed
from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.config.triton.model_config import ModelConfig
from tensorgate.core.scheduling.settings import Batching
from tensorgate.errors import ConfigError, brief

log = logging.getLogger(__name__)

FILE_NAME = "config.pbtxt"
MAX_INSTANCES = 256
MAX_THREADS = 1024

_BACKENDS = ("onnxruntime", "openvino", "python")
_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "openvino": "openvino"}
_THREADS = "intra_op_thread_count"

_UNSUPPORTED = {
    "sequence_batching": "Triton's control inputs and implicit state are not provided",
    "ensemble_scheduling": "serve each step as a model of its own",
    "batch_input": "export the model with padded inputs",
    "batch_output": "export the model with padded outputs",
    "cc_model_filenames": "keep one model in each version folder",
    "model_operations": "libraries of custom operators are not loaded",
    "model_repository_agents": "check or decrypt the files before they are served",
    "secondary_devices": "remove it to run on one device",
}
_UNSUPPORTED_ON_TENSORS = ("allow_ragged_batch", "is_shape_tensor", "is_non_linear_format_io")
_UNSUPPORTED_PARAMETERS = ("RESHAPE_IO_LAYERS", "ENABLE_BATCH_PADDING", "CPU_EXTENSION_PATH")
_OFF = ("", "no", "off", "false", "0")

_IGNORED = {
    "ModelConfig": (
        "runtime",
        "optimization",
        "model_warmup",
        "response_cache",
        "metric_tags",
        "model_metrics",
    ),
    "ModelDynamicBatching": (  # preserve_ordering always holds: a stream is answered in order
        "preferred_batch_size",
        "priority_levels",
        "default_priority_level",
        "priority_queue_policy",
    ),
    "ModelQueuePolicy": ("timeout_action", "default_timeout_microseconds"),
    "ModelInput": ("format", "optional"),
    "ModelInstanceGroup": ("passive", "gpus", "rate_limiter", "profile", "host_policy"),
}


def apply_config(spec: ModelSpec, read: Callable[[str], bytes]) -> ModelSpec:
    """`read` gives a file in the model's folder. Its own errors pass through: the file may yet arrive."""
    config = pbtxt.parse(ModelConfig, read(FILE_NAME), FILE_NAME)
    with prefixed(repr(FILE_NAME)):
        if refusals := list(_refusals(config)):
            raise ConfigError(". ".join(refusals))
        queue_size = config.dynamic_batching.default_queue_policy.max_queue_size
        spec = replace(
            _with_batching(spec, config),
            file=spec.file
            or config.default_model_filename
            or ("model.py" if config.backend == "python" else None),
            triton=replace(spec.triton, config=_kept(config)),
            policy=_policy(config.version_policy) or spec.policy,
            queue=replace(spec.queue, requests=queue_size or spec.queue.requests),
            runtime=spec.runtime or ("openvino" if _backend(config) == "openvino" else None),
            slots=spec.slots or _slots(config, spec.device),
            threads=spec.threads or _threads(config),
            class_labels=spec.class_labels | _class_labels(config, read),
            output_ranks={output.name: len(output.dims) for output in config.output if output.dims},
        )
    if ignored := dict.fromkeys(_ignored(config, spec)):
        log.warning("%s of model %r: these have no effect here: %s", FILE_NAME, spec.name, ", ".join(ignored))
    return spec


def _kept(config: Any) -> bytes:
    """Without what can change while a loaded version stays as it is."""
    kept = ModelConfig()
    kept.CopyFrom(config)
    kept.ClearField("name")
    kept.ClearField("version_policy")
    return bytes(kept.SerializeToString(deterministic=True))


def _backend(config: Any) -> str | None:
    return config.backend or _PLATFORMS.get(config.platform)


def _refusals(config: Any) -> Iterator[str]:
    if config.backend and config.backend not in _BACKENDS:
        yield f"backend {brief(config.backend)} is not supported; expected {' or '.join(_BACKENDS)}"
    elif config.platform and config.platform not in _PLATFORMS:
        yield f"platform {brief(config.platform)} is not supported; expected {' or '.join(_PLATFORMS)}"
    if (file := config.default_model_filename) != PureWindowsPath(file).name or file == "..":
        yield f"default_model_filename {brief(file)} must name a file directly in the version folder"
    for message in (config, *config.instance_group):
        for field, _ in message.ListFields():
            if field.name in _UNSUPPORTED:
                yield f"{field.name} is not supported; {_UNSUPPORTED[field.name]}"
    if config.model_transaction_policy.decoupled and config.backend != "python":
        yield "model_transaction_policy.decoupled is not supported; a request gets one response"
    for side in ("input", "output"):
        for tensor in getattr(config, side):
            where = f"{side} {brief(tensor.name)}"
            if tensor.HasField("reshape") and list(tensor.reshape.shape) != list(tensor.dims):
                yield f"reshape of {where} is not supported; remove it, and use the model's own shape"
            for flag in _UNSUPPORTED_ON_TENSORS:
                if getattr(tensor, flag, False):
                    yield f"{flag} of {where} is not supported; export the model with plain tensors"
    for name in _UNSUPPORTED_PARAMETERS:
        if name in config.parameters and config.parameters[name].string_value.strip().lower() not in _OFF:
            yield f"parameter {name} is not supported; export a model that runs without it"


def _policy(policy: Any) -> VersionPolicy | None:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return VersionPolicy(latest=None)
        case "latest":
            if not policy.latest.num_versions:
                raise ConfigError("version_policy.latest would serve nothing; set num_versions to 1 or more")
            return VersionPolicy(latest=policy.latest.num_versions)
        case "specific":
            versions = tuple(sorted(set(policy.specific.versions)))
            if not versions or versions[0] < 0:
                raise ConfigError(
                    f"version_policy.specific has versions {brief(list(versions))}; "
                    "expected the numbers of one or more version folders"
                )
            return VersionPolicy(specific=versions)
    return None


def _with_batching(spec: ModelSpec, config: Any) -> ModelSpec:
    if not config.HasField("max_batch_size"):
        return spec
    if config.max_batch_size < 0:
        raise ConfigError(f"max_batch_size is {config.max_batch_size}; expected 0 or more")
    if config.max_batch_size == 0 or not config.HasField("dynamic_batching"):
        return replace(spec, batching="off")
    wait_s = config.dynamic_batching.max_queue_delay_microseconds / 1e6
    return replace(spec, batching=Batching(max_size=config.max_batch_size, max_wait_s=wait_s))


def _suits(group: Any, device: str) -> bool:
    """A count chosen for a GPU says nothing about a CPU, nor the other way round."""
    return bool(group.kind != (group.KIND_GPU if device.upper().startswith("CPU") else group.KIND_CPU))


def _slots(config: Any, device: str) -> int | None:
    counts = [group.count for group in config.instance_group if _suits(group, device) and not group.passive]
    if not any(counts):
        return None
    total: int = sum(count or 1 for count in counts)
    if total > MAX_INSTANCES:
        raise ConfigError(f"instance_group has a count of {total}; the limit is {MAX_INSTANCES}")
    return total


def _threads(config: Any) -> int | None:
    if _THREADS not in config.parameters:
        return None
    text = config.parameters[_THREADS].string_value.strip()
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_THREADS):
        raise ConfigError(f"parameter {_THREADS} is {brief(text)}; expected a number from 0 to {MAX_THREADS}")
    return int(text) or None


def _class_labels(config: Any, read: Callable[[str], bytes]) -> dict[str, tuple[str, ...]]:
    labels = {}
    for output in config.output:
        if name := output.label_filename:
            path = PureWindowsPath(name)  # it splits at either kind of slash
            if path.anchor or ".." in path.parts or not name.isprintable():
                raise ConfigError(f"label_filename {brief(name)} must name a file inside the model's folder")
            labels[output.name] = parse_labels(read(path.as_posix()), name)
    return labels


def _ignored(config: Any, spec: ModelSpec) -> Iterator[str]:
    if config.name not in ("", spec.name):
        yield f"name {brief(config.name)}"
    batching = config.dynamic_batching
    if config.HasField("dynamic_batching") and not config.max_batch_size:
        yield "dynamic_batching without a max_batch_size above 0"
    if not all(_suits(group, spec.device) for group in config.instance_group):
        yield f"instance_group.kind (the model runs on {spec.device})"
    sections = {
        "": [config],
        "dynamic_batching.": [batching],
        "dynamic_batching.default_queue_policy.": [batching.default_queue_policy],
        "input.": config.input,
        "instance_group.": config.instance_group,
    }
    for prefix, messages in sections.items():
        for message in messages:
            for field, _ in message.ListFields():
                if field.name in _IGNORED[message.DESCRIPTOR.name]:
                    yield f"{prefix}{field.name}"
    if config.backend != "python":
        yield from (f"parameter {brief(name)}" for name in sorted(config.parameters) if name != _THREADS)
