"""The noise that PyTorch draws on a CPU, so that a seed gives the picture that it gives in Diffusers."""

import math
from collections.abc import Iterable

import numpy as np
import openvino as ov
import openvino_genai as genai

from tensorgate.core.tensors import Array

_BLOCK = 16
"""PyTorch makes this many normal numbers at a time. It fills smaller tensors in another way."""


class TorchNoise(genai.Generator):  # type: ignore[misc]
    """`torch.randn` in float32, with `torch.Generator().manual_seed(seed)`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._twister = np.random.RandomState(seed % 2**32)

    def randn_tensor(self, shape: Iterable[int]) -> ov.Tensor:
        sides = list(shape)
        numbers = self._uniform(math.prod(sides))
        whole = len(numbers) - len(numbers) % _BLOCK
        numbers[:whole] = _box_muller(numbers[:whole])
        if whole < len(numbers):
            numbers[-_BLOCK:] = _box_muller(self._uniform(_BLOCK))
        return ov.Tensor(numbers.reshape(sides))

    def _uniform(self, count: int) -> Array:
        bits = self._twister.randint(2**32, size=count, dtype=np.uint32)
        return ((bits % 2**24) / 2**24).astype(np.float32)


class PatchNoise(TorchNoise):
    """For FLUX.2, whose noise Diffusers draws with each patch of 2 x 2 spread over four channels."""

    def randn_tensor(self, shape: Iterable[int]) -> ov.Tensor:
        batch, channels, height, width = shape
        patches = super().randn_tensor([batch, channels, 2, 2, height // 2, width // 2]).data
        return ov.Tensor(patches.transpose(0, 1, 4, 2, 5, 3).reshape(batch, channels, height, width).copy())


class _SkippingNoise(TorchNoise):
    """Passes over a draw that Diffusers makes for a sample which it never uses, and GenAI leaves out."""

    draws_before: int

    def randn_tensor(self, shape: Iterable[int]) -> ov.Tensor:
        if self.draws_before == 0:
            super().randn_tensor(shape)
        self.draws_before -= 1
        return super().randn_tensor(shape)


class FillNoise(_SkippingNoise):
    """For FLUX.1 Fill, where that sample is of the whole picture."""

    draws_before = 0


class MaskNoise(_SkippingNoise):
    """For a mask on a model that was not trained for one, where that sample is of the masked picture."""

    draws_before = 2


NOISES = {"Flux2Klein": PatchNoise, "FluxFill": FillNoise}
"""The families that do not use `TorchNoise` itself."""


def _box_muller(uniform: Array) -> Array:
    """The first half of each block gives the radii, and the second the angles."""
    first, second = uniform.reshape(-1, 2, _BLOCK // 2).swapaxes(0, 1)
    radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * math.pi * second
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()
