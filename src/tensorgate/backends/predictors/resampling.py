"""Resizes a picture to the bytes that torchvision gives.

Its filters are Pillow's, but it rounds their weights to 16 bits. That moves a few pixels by one level, and
the scores of a ResNet by up to 0.005.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image

from tensorgate.core.tensors import Array

_BLOCK = 16
"""So many result rows are made by one product, from just the source rows that they need."""


def _cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


_FILTERS: dict[int, tuple[int, Callable[[Array], Array]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}
"""How far each reaches, and its weight at a distance within that."""


def resize_as_torchvision(image: Image.Image, sides: tuple[int, int], resample: int) -> Image.Image:
    if resample not in _FILTERS or image.mode != "RGB":  # no weights are rounded
        return image.resize(sides, resample)
    for count in sides:
        image = image.transpose(Image.Transpose.TRANSPOSE)
        if count != image.height:
            image = Image.fromarray(_resized_rows(np.asarray(image), count, resample))
    return image


def _resized_rows(pixels: Array, count: int, resample: int) -> Array:
    firsts, weights = _weights(len(pixels), count, resample)
    source, result = pixels.reshape(len(pixels), -1), np.empty((count, pixels[0].size), np.uint8)
    for start in range(0, count, _BLOCK):
        block = slice(start, start + _BLOCK)
        places = firsts[block, None] - firsts[start] + np.arange(weights.shape[1])
        matrix = np.zeros((len(places), places[-1, -1] + 1))
        np.put_along_axis(matrix, places, weights[block], axis=1)
        rows = source[firsts[start] :][: matrix.shape[1]]
        result[block] = (matrix[:, : len(rows)] @ rows + 0.5).clip(0, 255)
    return result.reshape(count, *pixels.shape[1:])


def _weights(size: int, count: int, resample: int) -> tuple[Array, Array]:
    """For each result row: its first source row, and the weights from there on."""
    (reach, shape), stretch = _FILTERS[resample], max(size / count, 1)
    centres = (np.arange(count) + 0.5) * (size / count)
    firsts = np.maximum(centres - reach * stretch + 0.5, 0).astype(int)
    places = firsts[:, None] + np.arange(2 * int(np.ceil(reach * stretch)) + 1)
    distances = abs(places - centres[:, None] + 0.5) / stretch
    weights = np.where((distances < reach) & (places < size), shape(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    unit = 2 ** next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    return firsts, np.trunc(weights * unit + np.copysign(0.5, weights)) / unit
