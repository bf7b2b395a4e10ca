"""What is wrong with a config.pbtxt, what cannot be served, and what means nothing here."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PureWindowsPath

from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.backends import FIL_FILES, OBEYED, instance_counts
from tensorgate.config.triton.model_config import PLATFORMS, Config, parameter, slots_per_instance
from tensorgate.errors import brief

MAX_SLOTS = 2**16
MAX_WARM_UP_RUNS = 2**16

_AS_PYTHON = 'wrap the model in a model.py, and set backend: "python"'
_OTHER_BACKENDS = {
    "tensorrt": "a TensorRT plan runs only on the GPU that built it; serve the ONNX model that it came from",
    "tensorrtllm": "serve the Hugging Face model for text generation, with `tensorgate serve hf://OWNER/NAME`",
    "vllm": "serve the Hugging Face model for text generation, with `tensorgate serve hf://OWNER/NAME`",
    "dali": 'do the preprocessing in a model.py, and set backend: "python"',
}
_UNSUPPORTED = {
    "cc_model_filenames": "keep one model in each version folder",
    "model_operations": "libraries of custom operators are not loaded",
    "model_repository_agents": "check or decrypt the files before they are served",
    "secondary_devices": "remove it to run on one device",
    "is_shape_tensor": "only TensorRT has them, so export the model with plain tensors",
    "is_non_linear_format_io": "only TensorRT has it, so export the model with plain tensors",
}
_UNSUPPORTED_PARAMETERS = {"openvino": "CPU_EXTENSION_PATH", "tensorflow": "TF_INIT_OPS_FILE"}
_IGNORED = {
    "ModelConfig": ("optimization", "metric_tags", "model_metrics"),
    "ModelInstanceGroup": ("passive", "rate_limiter", "profile", "host_policy"),
    "State": ("use_same_buffer_for_input_output", "use_growable_memory"),
    "Step": ("model_namespace",),
}


def refusals(config: Config) -> Iterator[str]:
    yield from _of_backend(config)
    if (file := config.default_model_filename) != PureWindowsPath(file).name or file == "..":
        yield f"default_model_filename {brief(file)} must name a file directly in the version folder"
    if config.max_batch_size < 0:
        yield f"max_batch_size is {config.max_batch_size}; expected 0 or more"
    for message in (config, *config.instance_group, *config.input, *config.output):
        for field, _ in message.ListFields():
            if field.name in _UNSUPPORTED:
                yield f"{field.name} is not supported; {_UNSUPPORTED[field.name]}"
    yield from _of_tensors(config)
    yield from _of_priorities(config.dynamic_batching)
    yield from _of_sequences(config)
    for sample in config.model_warmup:
        if (runs := max(1, sample.count) * max(1, sample.batch_size)) > MAX_WARM_UP_RUNS:
            yield f"model_warmup {brief(sample.name)} asks for {runs} rows; the limit is {MAX_WARM_UP_RUNS}"


def _of_backend(config: Config) -> Iterator[str]:
    if config.HasField("ensemble_scheduling") or config.platform == "ensemble":
        if not (config.ensemble_scheduling.step and config.output):
            yield "an ensemble needs an output, and ensemble_scheduling with at least one step"
        return
    backend = config.backend or PLATFORMS.get(config.platform, (config.platform,))[0]
    if backend not in OBEYED:
        what = f"backend {brief(backend)}" if config.backend else f"platform {brief(config.platform)}"
        yield f"{what} is not supported; {_OTHER_BACKENDS.get(backend, _AS_PYTHON)}"
    elif config.runtime.endswith(".py") and backend != "python" and not _is_module(config):
        yield f"runtime {brief(config.runtime)} is not supported; {_AS_PYTHON}"
    elif config.model_transaction_policy.decoupled and backend not in ("python", ""):
        yield f"model_transaction_policy.decoupled needs the Python backend; {_AS_PYTHON}"
    elif backend == "fil" and (kind := parameter(config, "model_type", "xgboost")) not in FIL_FILES:
        yield f"model_type {brief(kind)} is not supported; save the model as one of {', '.join(FIL_FILES)}"
    elif (name := _UNSUPPORTED_PARAMETERS.get(backend)) and parameter(config, name):
        yield f"parameter {name} is not supported; export a model that runs without it"


def _is_module(config: Config) -> bool:
    return bool(config.runtime == "model.py" and "pytorch" in config.backend + config.platform)


def _of_tensors(config: Config) -> Iterator[str]:
    for side in ("input", "output"):
        tensors = getattr(config, side)
        for name, count in Counter(each.name for each in tensors).items():
            if count > 1:
                yield f"{side} {brief(name)} is declared {count} times"
        for each in tensors:
            dims, shape = list(each.dims), list(each.reshape.shape)
            if each.HasField("reshape") and _pieces(dims) != _pieces(shape):
                yield f"reshape of {side} {brief(each.name)} to {shape} cannot hold its dims, {dims}"
    inputs = [each.name for each in config.input]
    for field in ("batch_input", "batch_output"):
        for each in getattr(config, field):
            if len(each.source_input) != 1 or each.source_input[0] not in inputs:
                yield f"{field} {brief(list(each.target_name))} needs one source_input among {inputs}"


def _pieces(dims: list[int]) -> list[int]:
    """The number of elements between one variable dimension and the next."""
    cuts = [-1, *(place for place, size in enumerate(dims) if size < 0), len(dims)]
    return [math.prod(dims[start + 1 : end]) for start, end in pairwise(cuts)]


def _of_priorities(batching: Config) -> Iterator[str]:
    if levels := batching.priority_levels:
        for level in (batching.default_priority_level, *batching.priority_queue_policy):
            if not 1 <= level <= levels:
                yield f"dynamic_batching names priority level {level}; expected 1 to {levels}"


def _of_sequences(config: Config) -> Iterator[str]:
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and slots_per_instance(config) > MAX_SLOTS:
        yield f"sequence_batching has {slots_per_instance(config)} slots; the limit is {MAX_SLOTS}"
    if not 0 <= sequences.direct.minimum_slot_utilization <= 1:
        yield "minimum_slot_utilization must be from 0 to 1"
    for each in sequences.control_input:
        if len(each.control) != 1:
            yield f"control_input {brief(each.name)} needs exactly one control"
        elif (control := each.control[0]).kind != control.CONTROL_SEQUENCE_CORRID:
            values = (control.int32_false_true, control.fp32_false_true, control.bool_false_true)
            if sorted(map(len, values)) != [0, 0, 2]:
                yield (
                    f"control_input {brief(each.name)} needs two values in one of "
                    "int32_false_true, fp32_false_true and bool_false_true"
                )
    for state in sequences.state:
        if not (state.input_name and state.output_name) or len(state.initial_state) > 1:
            yield "each state needs an input_name and an output_name, and has at most one initial_state"


def ignored(config: Config, spec: ModelSpec) -> Iterator[str]:
    if config.name not in ("", spec.name):
        yield f"name {brief(config.name)}"
    if config.runtime and config.backend != "python" and not config.runtime.endswith(".py"):
        yield "runtime"
    if len(instance_counts(config, spec.device)) < sum(not group.passive for group in config.instance_group):
        yield f"instance_group.kind (the model runs on {spec.device})"
    schedulers = (config.dynamic_batching, config.sequence_batching.oldest, config.sequence_batching.direct)
    if not config.max_batch_size and any(each.max_queue_delay_microseconds for each in schedulers):
        yield "max_queue_delay_microseconds (it needs a max_batch_size beside it)"
    remembers = config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    if config.response_cache.enable and remembers:
        yield "response_cache (not for sequences or decoupled models)"
    sections = {
        "": [config],
        "instance_group.": config.instance_group,
        "sequence_batching.state.": config.sequence_batching.state,
        "ensemble_scheduling.step.": config.ensemble_scheduling.step,
    }
    for prefix, messages in sections.items():
        for message in messages:
            names = (field.name for field, _ in message.ListFields())
            yield from (prefix + name for name in names if name in _IGNORED[message.DESCRIPTOR.name])
    if config.backend != "python":
        yield from ("instance_group.gpus" for group in config.instance_group if group.gpus)
        obeyed = OBEYED.get(config.backend, ())
        yield from (f"parameter {brief(name)}" for name in sorted(config.parameters) if name not in obeyed)
