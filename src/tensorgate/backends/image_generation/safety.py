"""Stable Diffusion's safety checker, which OpenVINO GenAI skips.

Exports keep it as PyTorch weights, so its graph is built here: CLIP's vision model, up to the embedding.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # noqa: F401 - it lets NumPy read bfloat16
import numpy as np
import openvino as ov
import openvino.opset13 as ops
from msgspec import Struct
from PIL import Image
from safetensors.numpy import load_file

from tensorgate.backends.huggingface import CONFIG
from tensorgate.backends.predictors.preprocessing import read_preprocessor
from tensorgate.config.files import read_json
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError

_WEIGHTS = "safety_checker/model.safetensors"
_MARGIN = 0.01
"""By how much the thresholds fall for a picture that is near a concept of special care."""


class _Vision(Struct, frozen=True):
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-5
    hidden_act: Literal["quick_gelu"] = "quick_gelu"


class _Config(Struct, frozen=True):
    vision_config: _Vision = _Vision()


class SafetyChecker:
    """Blocks a picture whose embedding is nearer to one of its concepts than that one's threshold."""

    def __init__(self, folder: Path, kind: str, device: str, properties: Mapping[str, Any]) -> None:
        if kind != "StableDiffusionSafetyChecker" or not (folder / _WEIGHTS).is_file():
            raise ConfigError(
                f"the model names a {kind}, and only a StableDiffusionSafetyChecker in {_WEIGHTS} can be "
                "run; to serve it with none, set the option `safety_checker` to false"
            )
        self._preprocess = read_preprocessor(folder / "feature_extractor")
        # Before its release 5, Transformers has this prefix twice.
        weights = {
            name.replace("vision_model.", ""): values.astype(np.float32, copy=False)
            for name, values in load_file(folder / _WEIGHTS).items()
        }
        self._concepts = {name: values for name, values in weights.items() if "_embeds" in name}
        vision = read_json(folder / "safety_checker" / CONFIG, _Config).vision_config
        self._embed = ov.Core().compile_model(_clip_vision(weights, vision), device, dict(properties))

    def blocks(self, picture: Image.Image) -> bool:
        [embedding] = self._embed(self._preprocess(picture)[0][None])[0]

        def is_near(kind: str, margin: float) -> bool:
            concepts = self._concepts[kind]
            cosines = concepts @ embedding / np.linalg.norm(concepts, axis=1) / np.linalg.norm(embedding)
            return bool((np.round(cosines - self._concepts[f"{kind}_weights"] + margin, 3) > 0).any())

        return is_near("concept_embeds", _MARGIN * is_near("special_care_embeds", 0))


def _clip_vision(weights: Mapping[str, Array], config: _Vision) -> ov.Model:
    kernel, places = (weights[f"embeddings.{name}_embedding.weight"] for name in ("patch", "position"))
    (tokens, width), patch = places.shape, kernel.shape[-1]

    def normalized(x: ov.Node, name: str) -> ov.Node:
        scaled = ops.mvn(x, [-1], True, config.layer_norm_eps, "inside_sqrt")
        return ops.add(ops.multiply(scaled, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def linear(x: ov.Node, name: str) -> ov.Node:
        return ops.add(ops.matmul(x, weights[f"{name}.weight"], False, True), weights[f"{name}.bias"])

    def by_head(x: ov.Node) -> ov.Node:
        return ops.transpose(ops.reshape(x, [1, tokens, config.num_attention_heads, -1], False), [0, 2, 1, 3])

    side = round((tokens - 1) ** 0.5) * patch
    pixels = ops.parameter([1, 3, side, side], np.float32)
    patches = ops.convolution(pixels, kernel, [patch, patch], [0, 0], [0, 0], [1, 1])
    patches = ops.transpose(ops.reshape(patches, [1, width, -1], False), [0, 2, 1])
    x = ops.concat([ops.constant(weights["embeddings.class_embedding"][None, None]), patches], 1)
    x = normalized(ops.add(x, places), "pre_layrnorm")
    for layer in (f"encoder.layers.{number}" for number in range(config.num_hidden_layers)):
        y = normalized(x, f"{layer}.layer_norm1")
        y = ops.scaled_dot_product_attention(
            *(by_head(linear(y, f"{layer}.self_attn.{n}_proj")) for n in "qkv")
        )
        y = ops.reshape(ops.transpose(y, [0, 2, 1, 3]), [1, tokens, width], False)
        x = ops.add(x, linear(y, f"{layer}.self_attn.out_proj"))
        y = linear(normalized(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
        x = ops.add(x, linear(ops.swish(y, np.float32(1.702)), f"{layer}.mlp.fc2"))
    pooled = normalized(ops.gather(x, 0, 1), "post_layernorm")
    return ov.Model(ops.matmul(pooled, weights["visual_projection.weight"], False, True), [pixels])
