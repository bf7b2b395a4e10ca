"""Classify and Regress: tf.Examples in, and one result for each out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Call, Description, Leased
from tensorgate.core.tensors import (
    BYTES,
    STRING_BYTES,
    Array,
    Tensors,
    TensorSpec,
    check_string_count,
    from_strings,
    size_in_bytes,
)
from tensorgate.errors import InvalidArgument, TooLarge, Unimplemented, brief
from tensorgate.protocols.tfserving.models import CLASSIFY, REGRESS, check_method

INPUT = "inputs"
_FP32 = np.dtype(np.float32)
_RESULT_BYTES = 400
"""For each score, on its way to a reply."""


class Classes(NamedTuple):
    """Both have one row for each example, and one column for each class."""

    labels: list[list[str]]
    scores: Array


def serialise(given: Any, size: int, limit: int) -> Array:
    """The examples of an Input message, which came in `size` bytes, as one tensor."""
    headroom.take(4 * size, 4 * size)
    if given.HasField("example_list_with_context"):
        listed = given.example_list_with_context
        context = listed.context.SerializeToString()
    else:
        listed, context = given.example_list, b""
    check_string_count(INPUT, len(listed.examples))
    headroom.take(STRING_BYTES * len(listed.examples) + 4 * size, 4 * size)
    return with_context([example.SerializeToString() for example in listed.examples], context, limit)


def with_context(examples: Sequence[bytes], context: bytes, limit: int) -> Array:
    """Messages merge when they are joined, and the later one's features win."""
    if not examples:
        raise InvalidArgument("the request has no examples")
    if (size := len(context) * len(examples)) > limit:
        raise TooLarge(f"the context, repeated for each example, takes {size} bytes; the limit is {limit}")
    headroom.take(size + sum(map(len, examples)) + STRING_BYTES * len(examples))
    return from_strings([context + example for example in examples], [len(examples)])


async def run(
    model: Leased, call: Call, methods: Mapping[str, str], examples: Array, check_name: bool
) -> list[Tensors]:
    """The outputs of each signature in `methods`. The graph runs once if a joint signature has them all."""
    wanted = {
        name: {key: f"{name}/{key}" for key in wanted_outputs(model.description, name, method, check_name)}
        for name, method in methods.items()
    }
    fetched = tuple(output for outputs in wanted.values() for output in outputs.values())
    for joint, signature in model.description.signatures.items():
        if len(wanted) > 1 and signature.outputs.keys() >= set(fetched):
            call.signature, call.outputs = joint, fetched
            found = await model.infer({INPUT: examples})
            return [{key: found[output] for key, output in outputs.items()} for outputs in wanted.values()]
    answers = []
    for name, outputs in wanted.items():
        call.signature, call.outputs = name, tuple(outputs)
        answers.append(await model.infer({INPUT: examples}))
    return answers


def wanted_outputs(description: Description, name: str, method: str, check_name: bool) -> tuple[str, ...]:
    if method not in (CLASSIFY, REGRESS):
        raise Unimplemented(f"a task has method {brief(method)}; expected {CLASSIFY} or {REGRESS}")
    signature = description.signature(name)
    if check_name:
        check_method(description, name, method)
    if list(signature.inputs) != [INPUT] or signature.inputs[INPUT].dtype != BYTES:
        found = ", ".join(f"{key} {spec}" for key, spec in signature.inputs.items()) or "nothing"
        raise InvalidArgument(
            f"signature {name!r} takes {found}; examples need a single string input {INPUT!r}, so use Predict"
        )
    keys, most = (("classes", "scores"), 2) if method == CLASSIFY else (("outputs",), 1)
    wanted = tuple(key for key in keys if key in signature.outputs)
    if not wanted or len(signature.outputs) > most:
        needed = " or ".join(map(repr, keys))
        raise InvalidArgument(f"signature {name!r} gives {list(signature.outputs)}; {method} needs {needed}")
    return wanted


def classes(outputs: Tensors, count: int) -> Classes:
    shape = next(iter(outputs.values())).shape
    for name, array in outputs.items():
        dtype = BYTES if name == "classes" else _FP32
        if array.dtype != dtype or array.shape != shape or array.ndim != 2 or len(array) != count:
            raise _unfit(
                name, array, f"{TensorSpec(dtype, None)} with {count} rows and a column for each class"
            )
    headroom.take(_RESULT_BYTES * math.prod(shape) + 8 * size_in_bytes(outputs))
    if "classes" in outputs:
        labels = [[label.decode(errors="replace") for label in row] for row in outputs["classes"]]
    else:
        labels = [[""] * shape[1]] * count
    return Classes(labels, outputs.get("scores", np.zeros(shape, _FP32)))


def values(outputs: Tensors, count: int) -> Array:
    array = outputs["outputs"]
    if array.dtype != _FP32 or array.shape not in ((count,), (count, 1)):
        raise _unfit("outputs", array, f"FP32 [{count}] or [{count}, 1]")
    return array.reshape(-1)


def result_message(method: str, outputs: Tensors, count: int) -> dict[str, Any]:
    """The fields of a ClassificationResult or a RegressionResult."""
    if method == REGRESS:
        headroom.take(_RESULT_BYTES * count)
        return {"regressions": [{"value": value} for value in values(outputs, count).tolist()]}
    labels, scores = classes(outputs, count)
    rows = (zip(*row, strict=True) for row in zip(labels, scores.tolist(), strict=True))
    return {"classifications": [{"classes": [{"label": a, "score": b} for a, b in row]} for row in rows]}


def _unfit(name: str, array: Array, expected: str) -> InvalidArgument:
    return InvalidArgument(f"output {name!r} is {TensorSpec(array.dtype, array.shape)}; expected {expected}")
