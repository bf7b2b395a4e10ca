"""Triton's ModelConfig as a protobuf message: with its defaults, as JSON, and as a signature."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgate.config.specs import Spec
from tensorgate.core.protos import schema
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import ANY, BYTES, DTYPES, Array, Dim, Tensors, TensorSpec
from tensorgate.errors import ConfigError, brief

ModelConfig = schema("triton_config").ModelConfig
Config = Any
"""An instance of `ModelConfig`."""

NATIVE = "triton"
"""The key in `Description.native` of a serialised ModelConfig that the model itself has completed."""
IDLE_MICROSECONDS = 1_000_000

_DATA_TYPES = ModelConfig.DESCRIPTOR.file.enum_types_by_name["DataType"]
_DTYPES = {
    value.number: DTYPES.get(value.name.removeprefix("TYPE_"), BYTES) for value in _DATA_TYPES.values[1:]
}
DATA_TYPES = {dtype: number for number, dtype in _DTYPES.items()}

PLATFORMS = {
    "onnxruntime_onnx": ("onnxruntime", "model.onnx"),
    "tensorflow_savedmodel": ("tensorflow", "model.savedmodel"),
    "tensorflow_graphdef": ("tensorflow", "model.graphdef"),
    "pytorch_libtorch": ("pytorch", "model.pt"),
    "tensorrt_plan": ("tensorrt", "model.plan"),
}
"""The backend of each, and the usual name of its file."""
_FILES_WITHOUT_PLATFORM = {"openvino": "model.xml", "python": "model.py"}


def model_config(spec: Spec) -> Config:
    """A new message with what the model's config.pbtxt says, if it has one, and Triton's defaults."""
    return normalise(stated_config(spec))


def stated_config(spec: Spec) -> Config:
    """A new message with the name, the version policy, and only what the config.pbtxt says."""
    config = ModelConfig.FromString(spec.triton.config or b"")
    config.name = spec.name
    if spec.policy.specific is not None:
        config.version_policy.specific.versions.extend(spec.policy.specific)
    elif spec.policy.latest is None:
        config.version_policy.all.SetInParent()
    else:
        config.version_policy.latest.num_versions = spec.policy.latest
    return config


def normalise(config: Config) -> Config:
    """Fill in, in place, what Triton fills in. It may be called again after the message has changed."""
    name_backend(config)
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = IDLE_MICROSECONDS
    for owner, field in ((config, "dynamic_batching"), (sequences, "oldest")):
        sizes = getattr(owner, field).preferred_batch_size
        if owner.HasField(field) and config.max_batch_size and not sizes:
            sizes.append(config.max_batch_size)
    if config.HasField("ensemble_scheduling"):
        return config
    for field in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(field):
            getattr(config.optimization, field).enable = True
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for number, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{number}"
        group.kind = group.kind or group.KIND_CPU
        if group.count < 1:
            group.count = default_count(config) if group.kind == group.KIND_CPU else 1
    return config


def default_count(config: Config) -> int:
    """Of the instances in a CPU's group."""
    return 2 if config.backend in ("onnxruntime", "tensorflow") else 1


def name_backend(config: Config) -> None:
    """Any of `platform`, `backend` and `default_model_filename` may imply the others."""
    file = config.default_model_filename
    for platform, (backend, usual) in PLATFORMS.items():
        implied = file == usual or (config.backend == backend != "tensorflow")
        if config.platform == platform or (
            implied and not config.platform and config.backend in ("", backend)
        ):
            config.platform, config.backend = platform, config.backend or backend
            config.default_model_filename = file or usual
            return
    for backend, usual in _FILES_WITHOUT_PLATFORM.items():
        if (config.backend or config.platform) == backend or (file == usual and not config.backend):
            config.backend, config.default_model_filename = backend, file or usual


def as_json(message: Config) -> dict[str, Any]:
    """As Triton prints it: with every field that is not an absent message, and 64-bit integers as numbers."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _json_value(inner, value[key]) for key in sorted(value)}
        elif not isinstance(value, int | float | str) and not hasattr(value, "DESCRIPTOR"):
            document[field.name] = [_json_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name) or field.name == "max_batch_size":
            document[field.name] = _json_value(field, value)
    return document


def _json_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return as_json(value)
    if field.enum_type:
        return known.name if (known := field.enum_type.values_by_number.get(value)) else value
    if field.type == field.TYPE_FLOAT:
        return int(value) if value.is_integer() else float(str(np.float32(value)))
    return value


def dtype_of(tensor: Any, what: str = "tensor") -> np.dtype[Any]:
    """Of any message that has a `data_type`."""
    if tensor.data_type not in _DTYPES:
        name = brief(getattr(tensor, "name", "") or getattr(tensor, "input_name", ""))
        raise ConfigError(f"{what} {name} needs a data_type, such as TYPE_FP32")
    return _DTYPES[tensor.data_type]


def shape_of(config: Config, dims: Iterable[int]) -> tuple[Dim, ...]:
    """The whole shape for `dims`, which leave out the batch."""
    return tuple(ANY if size < 0 else size for size in ((-1, *dims) if config.max_batch_size else dims))


def signature_of(config: Config) -> Signature:
    """The tensors as clients see them, in the config's order. A model need not give every output."""
    inputs = {
        each.name: TensorSpec(
            dtype_of(each, "input"),
            shape_of(config, each.dims),
            _layout(config, each),
            optional=each.optional,
        )
        for each in config.input
    }
    outputs = {
        each.name: TensorSpec(dtype_of(each, "output"), shape_of(config, each.dims), optional=True)
        for each in config.output
    }
    return Signature(inputs, outputs)


def _layout(config: Config, tensor: Config) -> str | None:
    letters = {tensor.FORMAT_NHWC: "HWC", tensor.FORMAT_NCHW: "CHW"}.get(tensor.format)
    return "N" * (config.max_batch_size > 0) + letters if letters and len(tensor.dims) == 3 else None


def added_inputs(config: Config) -> dict[str, TensorSpec]:
    """The controls and the state of a sequence, which the model takes and clients do not send."""
    sequences = config.sequence_batching
    controls = {
        each.name: TensorSpec(control_values(each).dtype, shape_of(config, [1]))
        for each in sequences.control_input
    }
    return controls | {each.input_name: _state(config, each) for each in sequences.state}


def batch_inputs(config: Config) -> dict[str, TensorSpec]:
    """The tensors that tell the requests of a ragged batch apart."""
    return {
        name: TensorSpec(dtype_of(each, "a batch_input"), None)
        for each in config.batch_input
        for name in each.target_name
    }


def added_outputs(config: Config) -> dict[str, TensorSpec]:
    return {each.output_name: _state(config, each) for each in config.sequence_batching.state}


def _state(config: Config, state: Config) -> TensorSpec:
    return TensorSpec(dtype_of(state, "state"), shape_of(config, state.dims))


def control_values(control_input: Config) -> Array:
    """What stands for false and for true. A sequence's id is 0, or empty, where there is none."""
    control = control_input.control[0]
    if control.kind != control.CONTROL_SEQUENCE_CORRID:
        kinds = {"INT32": control.int32_false_true, "FP32": control.fp32_false_true}
        datatype, values = next(
            (pair for pair in kinds.items() if pair[1]), ("BOOL", control.bool_false_true)
        )
        return np.array(values, DTYPES[datatype])
    dtype = _DTYPES.get(control.data_type)
    if dtype is None or not (dtype == BYTES or (dtype.kind in "iu" and dtype.itemsize >= 4)):
        raise ConfigError(
            f"control_input {brief(control_input.name)} needs a data_type: "
            "TYPE_STRING, or that of an integer of 32 or 64 bits"
        )
    return zeros([2], dtype)


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.full(shape, b"", BYTES) if dtype == BYTES else np.zeros(shape, dtype)


def slots_per_instance(config: Config) -> int:
    """How many sequences one instance holds at a time."""
    return int(max(1, config.sequence_batching.oldest.max_candidate_sequences or config.max_batch_size))


def keeps_rows(config: Config) -> bool:
    """Whether a sequence has the same place in every batch, as under the direct strategy."""
    direct = config.HasField("sequence_batching") and not config.sequence_batching.HasField("oldest")
    return bool(direct and config.max_batch_size > 1)


def idle_inputs(config: Config, like: Tensors) -> Tensors:
    """What fills such a place while it has no step: zeros, and controls that say so."""
    inputs = {name: zeros(array.shape, array.dtype) for name, array in like.items()}
    for each in config.sequence_batching.control_input:
        inputs[each.name][...] = control_values(each)[0]
    return inputs


def is_ragged(config: Config) -> bool:
    return bool(
        config.batch_input or config.batch_output or any(each.allow_ragged_batch for each in config.input)
    )


def parameter(config: Config, name: str, default: str = "") -> str:
    return str(config.parameters[name].string_value.strip()) if name in config.parameters else default


def is_on(config: Config, name: str) -> bool:
    return parameter(config, name).lower() not in ("", "no", "off", "false", "0")
