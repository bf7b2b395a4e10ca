"""The two Python nodes of the pipeline that reads a number."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

SIDE = 8
FULL_INK = 16


def crop(
    image: Annotated[NDArray[np.float32], (1, SIDE, -1, 1)],
    scores: Annotated[NDArray[np.float32], (1, -1)],
    threshold: float,
) -> Annotated[NDArray[np.float32], (-1, 1, SIDE, SIDE)]:
    """The windows that outscore their neighbours, from left to right, each as a batch of one."""
    row = scores[0]
    crops = []
    for left in np.flatnonzero(row > threshold):
        first = max(0, left - SIDE // 2)
        if first + row[first : left + SIDE // 2 + 1].argmax() == left:
            crops.append(image[:, :, left : left + SIDE, 0] * FULL_INK / 255)
    return np.array(crops, np.float32).reshape(-1, 1, SIDE, SIDE)


def spell(digits: Annotated[NDArray[np.int64], (-1, 1)]) -> str:
    return "".join(map(str, digits[:, 0]))
