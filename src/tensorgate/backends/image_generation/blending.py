"""Puts back what a mask keeps, after the last step, where OpenVINO GenAI forgets to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from tensorgate.backends.huggingface import read_object
from tensorgate.backends.image_generation.noise import TorchNoise
from tensorgate.core.tensors import Array

FORGETFUL = ("EulerAncestralDiscreteScheduler", "EulerDiscreteScheduler", "LCMScheduler")
"""With these, GenAI blends the latents of the last step, but decodes a copy that it made before."""


class LastBlend:
    def __init__(self, folder: Path, device: str, properties: Mapping[str, Any]) -> None:
        self._scale = read_object(folder / "vae_decoder/config.json").get("scaling_factor", 1)
        graph = folder / "vae_encoder/openvino_model.xml"
        self._encoder = ov.Core().compile_model(graph, device, dict(properties))

    def blended(self, latents: Array, picture: Array, mask: Array, seed: int) -> Array:
        """`picture` and `mask` are as the pipeline took them."""
        kept = self._encoder(picture.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1)[0]
        if kept.shape != latents.shape:  # a distribution, and not yet a sample of it
            mean, log_variance = np.split(kept, 2, axis=1)
            noise = TorchNoise(seed).randn_tensor(latents.shape)
            kept = mean + np.exp(log_variance.clip(-30, 20) / 2) * noise.data
        step = mask.shape[1] // latents.shape[2]
        return np.where(mask[0, ::step, ::step, 0] >= 128, latents, kept * self._scale).astype(np.float32)
