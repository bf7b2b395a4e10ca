"""OVMS's convention for models that have no string type: text as rows of zero-padded bytes."""

import numpy as np

from tensorgate.tensors import Tensors, from_strings


def with_text_rows(outputs: Tensors) -> Tensors:
    """Replace each UINT8 matrix whose name ends in `_string` by its rows, cut at their first zero."""
    for name, array in outputs.items():
        if name.endswith("_string") and array.dtype == np.uint8 and array.ndim == 2:
            outputs[name] = from_strings([row.tobytes().partition(b"\0")[0] for row in array], [len(array)])
    return outputs
