"""Gives a flow-matching scheduler the shift that Diffusers works out from the size of the picture.

OpenVINO GenAI works it out by FLUX.2's formula, also for the families that have another.
"""

import json
import math
from collections.abc import Mapping
from tempfile import NamedTemporaryFile
from typing import Any

import openvino_genai as genai

from tensorgate.backends.image_generation.folder import DiffusionFolder
from tensorgate.backends.image_generation.pictures import Sides


def is_miscalculated(folder: DiffusionFolder) -> bool:
    is_dynamic = folder.scheduler.get("use_dynamic_shifting", False)
    return is_dynamic is True and folder.family_name in ("Flux", "FluxFill", "ZImage")


def scheduler_for(folder: DiffusionFolder, size: Sides) -> Any:
    """GenAI's scheduler with that shift as a fixed one."""
    patches = math.prod(side // folder.family.side_multiple for side in size)
    fixed = {"use_dynamic_shifting": False, "shift": _shift(folder.scheduler, patches)}
    with NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({**folder.scheduler, **fixed}, file)
        file.flush()
        return genai.Scheduler.from_config(file.name)


def _shift(settings: Mapping[str, Any], patches: int) -> float:
    """Its logarithm lies on a line through two points."""
    few, many = settings.get("base_image_seq_len", 256), settings.get("max_image_seq_len", 4096)
    low, high = settings.get("base_shift", 0.5), settings.get("max_shift", 1.15)
    return math.exp(low + (high - low) * (patches - few) / (many - few))
