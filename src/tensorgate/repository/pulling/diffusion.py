"""Decides which files of a folder in Diffusers' layout to fetch. Each component has a folder of its own."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from tensorgate.backends.huggingface import DIFFUSION_EXPORT, MODEL_INDEX, components_of
from tensorgate.backends.image_generation.folder import family_of
from tensorgate.config.files import read_json
from tensorgate.errors import ConfigError
from tensorgate.repository.pulling.origins import Origin

_SETTINGS = r"(?!.*\.index\.)[^/]+\.(?:json|txt|jinja|model)"
_EXPORTED = r"openvino_\w+\.xml"
_WEIGHTS = r"(?:diffusion_pytorch_)?model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?"
_LIBRARIES = ("diffusers", "transformers", "stable_diffusion")
"""Diffusers imports whatever module the index names for a component."""


class DiffusionFiles(NamedTuple):
    kept: list[str]
    checkpoint: list[str]
    """The PyTorch weights to convert. Empty for an export."""
    pipeline: str


def diffusion_files(origin: Origin, converts: bool) -> DiffusionFiles:
    if MODEL_INDEX not in origin.files:
        raise ConfigError(
            f"{origin.name!r} has no {MODEL_INDEX}; a model that makes images needs Diffusers' layout"
        )
    index = read_json(origin.path(MODEL_INDEX), dict[str, Any])
    family_of(pipeline := str(index.get("_class_name")))
    components = components_of(index)

    def inside(folders: Collection[str], pattern: str) -> list[str]:
        split = (file.partition("/") for file in sorted(origin.files))
        return [
            f"{folder}/{name}"
            for folder, _, name in split
            if folder in folders and re.fullmatch(pattern, name)
        ]

    if DIFFUSION_EXPORT in origin.files and not converts:
        folders = {*components, "vae_decoder", "vae_encoder"} - {"vae"}
        exported = inside(folders, f"{_SETTINGS}|{_EXPORTED}") + inside(
            {"safety_checker"} & folders, _WEIGHTS
        )
        return DiffusionFiles([MODEL_INDEX, *exported], [], pipeline)
    for name in components:
        if index[name][0] not in _LIBRARIES:
            raise ConfigError(
                f"the {name} of {origin.name!r} needs code from {index[name][0]!r}, which is never run"
            )
        if f"{name}/config.json" in origin.files and not (name.startswith("tok") or inside({name}, _WEIGHTS)):
            raise ConfigError(
                f"the {name} of {origin.name!r} has no safetensors weights to convert; "
                "pickled weights, and variants such as fp16, are not read"
            )
    return DiffusionFiles(
        [MODEL_INDEX, *inside(components, _SETTINGS)], inside(components, _WEIGHTS), pipeline
    )
