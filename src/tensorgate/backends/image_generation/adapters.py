"""A model's LoRA adapters, and the blend of them that a request asks for."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile

import ml_dtypes  # noqa: F401 - it lets NumPy read bfloat16
import openvino_genai as genai
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tensorgate.config.files import prefixed
from tensorgate.config.generative import ImageOptions
from tensorgate.errors import ConfigError, InvalidArgument, brief

Blend = Mapping[str, float]
"""Weights by alias."""


class Adapters:
    def __init__(self, folder: Path, options: ImageOptions) -> None:
        single, composite = options.lora_adapters, options.composite_lora_adapters
        if len({each.alias for each in (*single, *composite)}) < len(single) + len(composite):
            raise ConfigError("two LoRA adapters have the same alias; rename one")
        self.loaded = {each.alias: _read(folder / each.path) for each in single}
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
        """For GenAI. It would go on with the last blend, or with all adapters, if it were given none."""
        weights = [(adapter, blend.get(alias, 0.0)) for alias, adapter in self.loaded.items()]
        return {"adapters": genai.AdapterConfig(weights)} if weights else {}


def _read(file: Path) -> genai.Adapter:
    """GenAI reads Kohya's names for the weights, and would pass over those that Diffusers gives them."""
    if not file.is_file():
        raise ConfigError(f"the LoRA adapter {str(file)!r} is not a file")
    with prefixed(f"the LoRA adapter {str(file)!r} cannot be read", SafetensorError):
        weights = load_file(file)
    if any(name.startswith("text_encoder") for name in weights):
        raise ConfigError(f"{str(file)!r} adapts a text encoder under Diffusers' names; save it with Kohya's")
    with NamedTemporaryFile(suffix=".safetensors") as copy:
        save_file({name.removeprefix("unet."): values for name, values in weights.items()}, copy.name)
        return genai.Adapter(copy.name)
