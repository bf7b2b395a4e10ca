"""Bilinear resizing with the arithmetic of OpenCV's `INTER_LINEAR`, which models were tuned against.

Each result pixel blends the four nearest source pixels, however much the picture shrinks. Pillow's filter of
the same name averages all that the pixel covers, and so gives other numbers.
"""

from typing import Any

import numpy as np

from tensorgate.core.tensors import Array

_ONE = 2048
"""OpenCV blends 8-bit pixels in fixed point, with weights of 11 bits."""


def resize(pixels: Array, height: int, width: int, dtype: np.dtype[Any] | None = None) -> Array:
    """Resize `[height, width, channels]` as if it had first been cast to `dtype`."""
    dtype = pixels.dtype if dtype is None else dtype
    if dtype.kind in "iu" and not np.can_cast(pixels.dtype, dtype):
        limits = np.iinfo(dtype)
        pixels = pixels.clip(limits.min, limits.max)
    if pixels.shape[:2] == (height, width):
        return pixels.astype(dtype, copy=False)

    channels = pixels.shape[2]
    top, bottom, down = _neighbours(pixels.shape[0], height)
    left, right, across = _neighbours(pixels.shape[1], width)
    across[left == right] = 0
    # Rows are handled flat, so that NumPy's inner loops are long.
    left, right = ((side[:, None] * channels + np.arange(channels)).ravel() for side in (left, right))
    across, down = across.repeat(channels), down[:, None]
    weights = [1 - across, across, 1 - down, down]
    work = (
        np.dtype(np.int32)
        if dtype == np.uint8
        else np.dtype(np.float64 if dtype.itemsize > 4 else np.float32)
    )
    if dtype == np.uint8:
        weights = [np.rint(weight * _ONE).astype(work) for weight in weights]

    needed, places = np.unique(np.concatenate([top, bottom]), return_inverse=True)
    rows = pixels.reshape(len(pixels), -1)[needed]
    rows = (
        rows.take(left, axis=1).astype(work) * weights[0] + rows.take(right, axis=1).astype(work) * weights[1]
    )
    upper, lower = rows[places[:height]], rows[places[height:]]
    if dtype == np.uint8:
        blend = (((upper >> 4) * weights[2] >> 16) + ((lower >> 4) * weights[3] >> 16) + 2) >> 2
    else:
        blend = upper * weights[2] + lower * weights[3]
        if dtype.kind in "iu":
            blend = np.rint(blend)
    result: Array = blend.astype(dtype, copy=False).reshape(height, width, channels)
    return result


def _neighbours(source: int, target: int) -> tuple[Array, Array, Array]:
    """For each result pixel along one axis: the source pixels on either side, and the share of the second."""
    centres = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    first = before.astype(np.intp)
    return first.clip(0, source - 1), (first + 1).clip(0, source - 1), centres - before
