"""Joining requests along their first dimension, parting the answers, and comparing them."""

from collections.abc import Sequence

import numpy as np

from tensorgate.core.tensors import Array, Tensors, is_float
from tensorgate.errors import FailedPrecondition


def row_count(inputs: Tensors) -> int | None:
    """The first dimension that all inputs share, if there is one."""
    counts = {array.shape[0] if array.ndim else None for array in inputs.values()}
    return counts.pop() if len(counts) == 1 else None


def join(requests: Sequence[Tensors], padded_rows: int = 0, pad_lengths: bool = False) -> Tensors:
    """Stack requests, repeating the first row until there are `padded_rows`."""
    joined = {}
    for name in requests[0]:
        parts = [request[name] for request in requests]
        if pad_lengths:
            parts = _same_lengths(parts)
        if padded_rows and (missing := padded_rows - sum(map(len, parts))) > 0:
            parts.append(parts[0][:1].repeat(missing, axis=0))
        joined[name] = np.concatenate(parts)
    return joined


def part(outputs: Tensors, counts: Sequence[int], padded_rows: int = 0) -> list[Tensors]:
    expected = max(sum(counts), padded_rows)
    for name, array in outputs.items():
        if array.shape[:1] != (expected,):
            raise FailedPrecondition(
                f"output {name!r} has shape {list(array.shape)} for {expected} rows of input, "
                "so the model cannot be batched"
            )
    answers: list[Tensors] = [{} for _ in counts]
    for name, array in outputs.items():
        start = 0
        for answer, count in zip(answers, counts, strict=True):
            answer[name] = array[start : start + count]
            start += count
    return answers


def difference(first: Tensors, second: Tensors, tolerance: tuple[float, float]) -> str | None:
    """The name of an output on which two answers disagree."""
    for name, array in first.items():
        other = second[name]
        if array.shape != other.shape:
            return name
        if is_float(array.dtype):
            if not np.allclose(array.astype(float), other.astype(float), *tolerance, equal_nan=True):
                return name
        elif not np.array_equal(array, other):
            return name
    return None


def _same_lengths(parts: list[Array]) -> list[Array]:
    shapes = {array.shape[1:] for array in parts}
    if len(shapes) == 1:
        return parts
    longest = tuple(map(max, *shapes))
    padded = []
    for array in parts:
        # TensorFlow Serving pads a tensor with its first element, and its users' models expect that.
        filler = array.flat[0] if array.size else b"" if array.dtype == object else 0
        whole = np.empty((len(array), *longest), array.dtype)
        whole.fill(filler)
        whole[tuple(map(slice, array.shape))] = array
        padded.append(whole)
    return padded
