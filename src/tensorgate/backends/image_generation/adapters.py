"""A model's LoRA adapters, and the blend of them that a request asks for."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import ml_dtypes  # noqa: F401 - it lets NumPy read bfloat16
import numpy as np
import openvino_genai as genai
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from tensorgate.config.files import prefixed
from tensorgate.config.generative import ImageOptions
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument, brief

Blend = Mapping[str, float]
"""Weights by alias."""

_MATRIX = re.compile(r"(?P<layer>.+)[._]lora[12]?[._](?:A|down|(?P<up>B|up))\.weight")
_OTHER_SCALES = ("alpha_pattern", "use_rslora")


class Adapters:
    """The adapters that a model's options name, read from their files."""

    def __init__(self, folder: Path, options: ImageOptions) -> None:
        single, composite = options.lora_adapters, options.composite_lora_adapters
        if len({each.alias for each in single} | {each.alias for each in composite}) < len(single) + len(
            composite
        ):
            raise ConfigError("two LoRA adapters have the same alias; rename one")
        self.loaded = {each.alias: _read(folder / each.path) for each in single}
        self._empty, self._turns = _adapter({}), itertools.count()
        self._always = {each.alias: each.alpha for each in single if each.mode == "FUSE"}
        self._optional = own = {each.alias: each.alpha for each in single if each.mode == "DYNAMIC"}
        self.blends: dict[str, Blend] = {alias: {alias: alpha} for alias, alpha in own.items()}
        """By the alias that a request may give as its model."""
        for blend in composite:
            if unknown := [part.adapter_alias for part in blend.components if part.adapter_alias not in own]:
                raise ConfigError(f"{blend.alias!r} blends {unknown[0]!r}, which is no DYNAMIC LoRA adapter")
            self.blends[blend.alias] = {
                part.adapter_alias: own[part.adapter_alias] if part.alpha is None else part.alpha
                for part in blend.components
            }

    def blend(self, alias: str | None, alphas: Blend) -> Blend:
        known = ", ".join(self._optional) or "none"
        if alias is not None and alias not in self.blends:
            raise InvalidArgument(f"there is no adapter {brief(alias)}; the model has {known}")
        if unknown := [name for name in alphas if name not in self._optional]:
            raise InvalidArgument(f"lora_alphas names {brief(unknown[0])}; the model's adapters are {known}")
        return {**self._always, **({} if alias is None else self.blends[alias]), **alphas}

    def properties(self, blend: Blend) -> dict[str, genai.AdapterConfig]:
        """For GenAI, which goes on with the last blend unless the weight of the final adapter has changed.

        So the final one is empty, and has a new weight each time.
        """
        if not self.loaded:
            return {}
        weights = [(adapter, blend.get(alias, 0.0)) for alias, adapter in self.loaded.items()]
        return {"adapters": genai.AdapterConfig([*weights, (self._empty, next(self._turns) % 2**24)])}


def _read(file: Path) -> genai.Adapter:
    """GenAI would pass over weights that have Diffusers' names, and ignores the scale that a file states."""
    label = f"the LoRA adapter {str(file)!r}"
    if not file.is_file():
        raise ConfigError(f"{label} is not a file")
    with prefixed(label, SafetensorError), prefixed(label, ValueError):
        with safe_open(file, "numpy") as opened:
            settings = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        return _adapter(dict(_scaled(load_file(file), settings)))


def _adapter(weights: Mapping[str, Array]) -> genai.Adapter:
    with NamedTemporaryFile(suffix=".safetensors") as copy:
        save_file({name.removeprefix("unet."): values for name, values in weights.items()}, copy.name)
        return genai.Adapter(copy.name)


def _scaled(weights: Mapping[str, Array], settings: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each layer's two matrices, with alpha / rank multiplied in.

    Kohya stores an alpha beside each layer, and Diffusers one in the `settings` of each network.
    """
    if odd := [key for key, value in settings.items() if value and key.endswith(_OTHER_SCALES)]:
        raise ValueError(f"its {odd[0]} is not supported")
    for name, values in weights.items():
        if name.endswith(".alpha"):
            continue
        if name.startswith("text_encoder"):
            raise ValueError("it adapts a text encoder under Diffusers' names; save it with Kohya's")
        if not (matrix := _MATRIX.fullmatch(name)):
            raise ValueError(f"{brief(name)} is no weight of a plain LoRA; DoRA and LyCORIS are unsupported")
        network = name.partition(".")[0]
        alpha = weights.get(f"{matrix['layer']}.alpha", settings.get(f"{network}.lora_alpha"))
        if matrix["up"] and alpha is not None:
            scale = np.asarray(alpha, np.float32).item() / values.shape[1]
            values = (values.astype(np.float32) * scale).astype(values.dtype)
        yield name, values
