"""What goes into a reply, whichever transport carries it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgate.core.servable import NOTHING, Call, Description
from tensorgate.core.tensors import DTYPE_NAMES, Array, Tensors, dtype_name, from_strings, is_float
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.kserve.options import Parameters, option
from tensorgate.protocols.text_outputs import holds_text_rows, with_text_rows


def present(outputs: Tensors, wanted: Mapping[str, Parameters], description: Description) -> Tensors:
    outputs = with_text_rows(outputs)
    for name, parameters in wanted.items():
        if parameters and name in outputs and (count := option(parameters, "classification", 0)):
            outputs[name] = top_classes(name, outputs[name], count, description.class_labels.get(name, ()))
    return outputs


def is_plain(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether an output is numbers that are sent as they are."""
    return dtype in DTYPE_NAMES and not dtype.hasobject and not holds_text_rows(name, dtype, shape)


def reply_parameters(call: Call) -> Parameters:
    """A client that let the server choose its sequence's id learns it here."""
    return {"sequence_id": call.sequence.id} if call.sequence else call.reply or NOTHING


def reply_size(outputs: Tensors) -> int:
    size = 0
    for array in outputs.values():
        size += array.nbytes
    return size


def top_classes(name: str, scores: Array, count: int, labels: tuple[str, ...]) -> Array:
    """`score:index` or `score:index:label` for the highest scores along the last dimension."""
    if not scores.ndim or not (is_float(scores.dtype) or scores.dtype.kind in "iu"):
        raise InvalidArgument(
            f"output {name!r} is {dtype_name(scores.dtype)} of rank {scores.ndim}; "
            "classification needs numbers of rank 1 or more"
        )
    if is_float(scores.dtype) and scores.itemsize < 4:
        scores = scores.astype(np.float32)
    descending = -scores if is_float(scores.dtype) else ~scores
    best = np.argsort(descending, axis=-1, kind="stable")[..., : min(count, scores.shape[-1])]
    strings = [
        ":".join((str(score), str(index), *labels[index : index + 1])).encode()
        for score, index in zip(np.take_along_axis(scores, best, -1).flat, best.flat, strict=True)
    ]
    return from_strings(strings, best.shape)
