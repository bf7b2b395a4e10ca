"""OVMS's convention for models that have no string type: text as rows of zero-padded bytes."""

from typing import Any

import numpy as np

from tensorgate.core.tensors import Tensors, from_strings


def holds_text_rows(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    return name.endswith("_string") and dtype == np.uint8 and len(shape) == 2


def with_text_rows(outputs: Tensors) -> Tensors:
    """Replace each UINT8 matrix whose name ends in `_string` by its rows, cut at their first zero."""
    for name, array in outputs.items():
        if holds_text_rows(name, array.dtype, array.shape):
            outputs[name] = from_strings([row.tobytes().partition(b"\0")[0] for row in array], [len(array)])
    return outputs
