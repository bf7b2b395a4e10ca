"""How two versions, or two answers, differ. Pure functions."""

import math

import numpy as np

from tensorgate.config.rollouts import Replay
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.servable import Description
from tensorgate.core.tables import Table
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import (
    BYTES,
    Array,
    Span,
    Tensors,
    TensorSpec,
    dtype_name,
    format_shape,
    is_float,
)
from tensorgate.errors import InvalidArgument, code_of
from tensorgate.repository.rollouts.samples import Sample
from tensorgate.repository.versions import Finding

PURE_PLATFORMS = ("onnxruntime_onnx", "OpenVINO", "pytorch_export", "sklearn", "xgboost", "lightgbm")
"""Python code, a SavedModel or a TFLite model may keep state or have effects without saying so."""
_SHAPING_FIELDS = ("location", "file", "runtime", "sequences", "openvino", "tensorflow")


def can_split(description: Description) -> bool:
    """Whether each call stands alone, so that either version could take it."""
    return not (description.stateful or description.sessions)


def can_replay(description: Description, replay: Replay) -> bool:
    """Whether a request may be run again, and gives one set of tensors that can be compared."""
    pure = replay == "always" or (replay == "auto" and description.platform in PURE_PLATFORMS)
    return pure and can_split(description) and description.tasks[0] is TENSORS and not description.streams


def reshapes(old: Spec, new: Spec) -> bool:
    """Whether an edit to a model's entry is of a kind that means to change its signature."""
    if not (isinstance(old, ModelSpec) and isinstance(new, ModelSpec)):
        return old != new
    return any(getattr(old, field) != getattr(new, field) for field in _SHAPING_FIELDS)


def breaking_change(old: Description, new: Description, *, shapes: bool) -> str | None:
    """The first thing that would stop a client of `old` from calling `new`."""
    if lost := {task.name for task in old.tasks} - {task.name for task in new.tasks}:
        return f"task {min(lost)!r} is gone"
    for key, before in old.signatures.items():
        if (after := new.signatures.get(key)) is None:
            return f"signature {key!r} is gone"
        if before.table and after.table and _reorders(before.table, after.table):
            return "its columns are in another order, which changes what a matrix means"
        for role, was, now in (
            ("input", before.inputs, after.inputs),
            ("output", before.outputs, after.outputs),
        ):
            for name, spec in was.items():
                if name not in now:
                    return f"{role} {name!r} is gone"
                if now[name].dtype != spec.dtype:
                    return f"{role} {name!r} is {dtype_name(now[name].dtype)}, not {dtype_name(spec.dtype)}"
        for name, spec in after.inputs.items():
            earlier = before.inputs.get(name)
            if spec.default is None and (earlier is None or earlier.default is not None):
                return f"input {name!r} is now required"
            if shapes and earlier and after.strict and not new.adapts_shape and not _covers(spec, earlier):
                return (
                    f"input {name!r} has shape {format_shape(spec.shape)}, not {format_shape(earlier.shape)}"
                )
    return None


def _reorders(old: Table, new: Table) -> bool:
    return old.names.keys() == new.names.keys() and list(old.names) != list(new.names)


def misfit(description: Description, sample: Sample) -> str | None:
    """Why the signature rules this request out, whatever values it holds."""
    if (signature := description.signatures.get(sample.signature)) is None:
        return f"there is no signature {sample.signature!r}"
    required = {name for name, spec in signature.inputs.items() if spec.default is None}
    if signature.table:
        try:
            signature.table.fitted(sample.inputs)
        except InvalidArgument as error:
            return str(error)
    elif not required <= sample.inputs.keys() <= {*signature.inputs, *signature.extra_inputs}:
        return f"its inputs are {list(signature.inputs)}"
    if not signature.outputs.keys() >= set(sample.outputs or ()):
        return f"its outputs are {list(signature.outputs)}"
    if signature.table:
        return None
    any_shape = description.adapts_shape or not signature.strict
    for name, array in sample.inputs.items():
        spec = signature.inputs.get(name) or signature.extra_inputs[name]
        encoded = array.dtype == BYTES != spec.dtype
        if not encoded and (array.dtype != spec.dtype or not (any_shape or spec.fits(array.shape))):
            return f"input {name!r} is {spec}, and clients send {TensorSpec(array.dtype, array.shape)}"
    return None


def compare(
    answer: Tensors | Exception, expected: Tensors, old: int, max_drift: float | None
) -> Finding | None:
    """What is wrong with a new version's answer, given that of version `old`."""
    if isinstance(answer, Exception):
        return Finding("errors", f"it fails with {code_of(answer).name} where version {old} answers", answer)
    if name := new_nan(expected, answer):
        return Finding("nan", f"output {name!r} holds NaN where that of version {old} does not")
    if max_drift is not None:
        for name in expected:
            if name in answer and (found := drift(expected[name], answer[name])) > max_drift:
                text = f"output {name!r} drifts {found:.3g} from version {old}; max_drift is {max_drift:g}"
                return Finding("drift", text)
    return None


def outputs_with_nan(outputs: Tensors) -> list[str]:
    return [name for name, array in outputs.items() if is_float(array.dtype) and np.isnan(array).any()]


def new_nan(old: Tensors, new: Tensors) -> str | None:
    """An output that holds NaN where the old answer's does not."""
    for name in outputs_with_nan(new):
        before = old.get(name)
        if before is None or not is_float(before.dtype):
            return name
        was, now = np.isnan(before), np.isnan(new[name])
        if (now & ~was).any() if was.shape == now.shape else not was.any():
            return name
    return None


def drift(old: Array, new: Array) -> float:
    """For floats, the largest difference over the largest old magnitude. Else the share that differs."""
    if old.shape != new.shape or is_float(old.dtype) != is_float(new.dtype):
        return math.inf
    if not is_float(old.dtype):
        return float(np.count_nonzero(old != new) / max(1, old.size))
    old, new = old.astype(np.float64), new.astype(np.float64)
    changed = (old != new) & ~(np.isnan(old) & np.isnan(new))
    if not changed.any():
        return 0.0
    with np.errstate(all="ignore"):
        ratio = np.abs(new[changed] - old[changed]).max() / np.abs(old[np.isfinite(old)]).max(initial=0)
    return math.inf if np.isnan(ratio) else float(ratio)


def _covers(wide: TensorSpec, narrow: TensorSpec) -> bool:
    if wide.shape is None or narrow.shape is None:
        return wide.shape is None
    spans = [dim if isinstance(dim, Span) else Span(dim, dim) for dim in narrow.shape]
    lowest = [span.low for span in spans]
    highest = [2**63 if span.high is None else span.high for span in spans]
    return wide.fits(lowest) and wide.fits(highest)
