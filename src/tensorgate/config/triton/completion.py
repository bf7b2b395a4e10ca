"""A config and the model that it describes: the config as Triton would complete it, and whether they fit."""

from collections.abc import Iterator
from dataclasses import replace

from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.config.triton.model_config import (
    DATA_TYPES,
    NATIVE,
    Config,
    ModelConfig,
    added_inputs,
    added_outputs,
    dtype_of,
    is_ragged,
    name_backend,
    normalise,
    shape_of,
    stated_config,
)
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.servable import Description, Signature
from tensorgate.core.tensors import TensorSpec, common_spec
from tensorgate.errors import brief

DEFAULT_MAX_BATCH_SIZE = 4
"""What Triton gives a model that can take batches, if its config does not say."""

_BACKENDS = {"xgboost": "fil", "lightgbm": "fil"}
_FORMATS = {"NHWC": 1, "HWC": 1, "NCHW": 2, "CHW": 2}


def is_binding(spec: Spec, description: Description) -> bool:
    """Whether requests are held to the config. If not, it only describes a model that has its own shapes."""
    config = stated_config(spec)
    name_backend(config)
    return (
        NATIVE in description.native
        or spec.triton.strict
        or config.backend not in ("", "onnxruntime", "openvino")
        or config.WhichOneof("scheduling_choice") in ("sequence_batching", "ensemble_scheduling")
        or is_ragged(config)
        or any(each.HasField("reshape") and each.reshape.shape != each.dims for each in _tensors(config))
    )


def completed(spec: Spec, description: Description) -> Config:
    """A new message, with what the config.pbtxt leaves out taken from the loaded model."""
    config = stated_config(spec)
    if (own := description.native.get(NATIVE)) is not None:
        settled = ModelConfig.FromString(own)
        settled.version_policy.CopyFrom(config.version_policy)
        return settled
    if config.HasField("ensemble_scheduling"):
        config.platform = "ensemble"
        config.model_transaction_policy.decoupled = description.streams
        return normalise(config)
    name_backend(config)
    if not (config.backend or config.platform):
        backend = description.platform.partition("_")[0].lower()
        config.backend = _BACKENDS.get(backend, backend)
        config.platform = "" if config.backend in ("openvino", "fil") else description.platform
    if description.stateful and not config.HasField("sequence_batching"):
        config.sequence_batching.SetInParent()
    if description.streams:
        config.model_transaction_policy.decoupled = True
    _add_tensors(config, spec, description.main_signature)
    return normalise(config)


def reported(spec: Spec, description: Description) -> Config:
    """For clients. Tensors in a config that neither binds nor fits the model give way to the model's own."""
    config = completed(spec, description)
    described = spec.triton.config is not None and NATIVE not in description.native
    if described and misfit(config, description.main_signature):
        for field in ("input", "output", "max_batch_size"):
            config.ClearField(field)
        _add_tensors(config, spec, description.main_signature)
    return config


def _add_tensors(config: Config, spec: Spec, signature: Signature) -> None:
    if not (config.max_batch_size or config.input or config.output):
        _choose_batching(config, spec, signature)
    sides = (
        (config.input, signature.inputs, added_inputs(config)),
        (config.output, signature.outputs, added_outputs(config)),
    )
    for declared, own, added in sides:
        if not declared:
            for name in own:
                if name not in added:
                    declared.add(name=name)
        for each in declared:
            if tensor := own.get(each.name):
                _fill(each, tensor, config.max_batch_size > 0)


def _choose_batching(config: Config, spec: Spec, signature: Signature) -> None:
    if not has_free_rows(signature) or config.HasField("sequence_batching"):
        return
    batching = spec.batching if isinstance(spec, ModelSpec) else "off"
    sizes = spec.triton.default_max_batch_sizes
    usual = sizes.get(config.backend, sizes.get("", DEFAULT_MAX_BATCH_SIZE))
    config.max_batch_size = batching.max_size if isinstance(batching, Batching) else usual
    if isinstance(batching, Batching):
        config.dynamic_batching.max_queue_delay_microseconds = round(batching.max_wait_s * 1e6)
    elif batching == "auto" and usual > 1:
        config.dynamic_batching.SetInParent()


def has_free_rows(signature: Signature) -> bool:
    """Whether Triton would take the first dimension of every tensor for the batch."""
    tensors = (*signature.inputs.values(), *signature.outputs.values())
    return bool(tensors) and all(each.shape and not isinstance(each.shape[0], int) for each in tensors)


def _fill(declared: Config, tensor: TensorSpec, batched: bool) -> None:
    declared.data_type = declared.data_type or DATA_TYPES.get(tensor.dtype, 0)
    if declared.dims:
        return
    dims = tensor.dims[batched:]
    declared.dims.extend(dims or [1])
    if not dims:
        declared.reshape.SetInParent()
    if hasattr(declared, "format"):
        declared.optional |= tensor.optional or tensor.default is not None
        if len(dims) == 3 and not declared.format:
            declared.format = _FORMATS.get(tensor.layout or "", 0)


def _tensors(config: Config) -> Iterator[Config]:
    yield from config.input
    yield from config.output


def model_side(config: Config) -> Signature:
    """The tensors as the model gets and gives them: reshaped, and with those that the server adds."""

    def inner(tensor: Config) -> TensorSpec:
        dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        return TensorSpec(
            dtype_of(tensor), shape_of(config, dims), optional=getattr(tensor, "optional", True)
        )

    inputs, outputs = ({each.name: inner(each) for each in side} for side in (config.input, config.output))
    return Signature(inputs | added_inputs(config), outputs | added_outputs(config))


def fitted(declared: TensorSpec, own: TensorSpec) -> TensorSpec | None:
    """What both allow. A config cannot declare a scalar, so its last dimension of 1 may stand for none."""
    if (common := common_spec(declared, own)) is None and declared.shape and declared.shape[-1] == 1:
        return common_spec(replace(declared, shape=declared.shape[:-1]), own)
    return common


def misfit(config: Config, own: Signature) -> str | None:
    """How the config's tensors differ from those of the model."""
    ports = {"input": {**own.inputs, **own.extra_inputs}, "output": dict(own.outputs)}
    for side, added in (("input", added_inputs(config)), ("output", added_outputs(config))):
        for name in (*(each.name for each in getattr(config, side)), *added):
            if name not in ports[side]:
                return f"the model has no {side} {brief(name)}; it has {list(ports[side])}"
    declared = model_side(config)
    for name, tensor in own.inputs.items():
        if name not in declared.inputs and tensor.default is None and not tensor.optional:
            return f"the model needs input {name!r}, which is not declared"
    for side, stated in (("input", declared.inputs), ("output", declared.outputs)):
        for name, tensor in stated.items():
            if fitted(tensor, ports[side][name]) is None:
                return f"{side} {name!r} is declared as {tensor}, but the model has {ports[side][name]}"
    return None
