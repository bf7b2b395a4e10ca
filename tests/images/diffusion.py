"""Tiny Stable Diffusions with random weights, and Diffusers' pictures from them, kept between runs."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.environments import CACHE, locked
from tests.support.hub_models import converter_variables
from tests.support.server import COMMAND

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (7, 10, 3), np.uint8)).resize((100, 70))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (24, 16, 64, 48))

USUAL = {"prompt": "a cat", "seed": 1, "num_inference_steps": 4}
_PAINT = {"image": "photo.png", "mask_image": "mask.png", "width": 96, "height": 64}
SCHEDULERS = {
    "DDIMScheduler": {"clip_sample": False, "timestep_spacing": "leading"},
    "EulerDiscreteScheduler": {"timestep_spacing": "trailing"},
    "EulerAncestralDiscreteScheduler": {"timestep_spacing": "leading"},
    "LCMScheduler": {},
}
LATER_MODELS = {
    "xl": {"prompt_2": "a fox", "negative_prompt": "a dog", "width": 96, "height": 64},
    "3": {"prompt_3": "an owl", "negative_prompt": "a dog", "width": 96, "height": 64},
}
CASES = {
    "usual": {},
    "second seed": {"seed": 2},
    "negative": {"negative_prompt": "a dog", "guidance_scale": 12.0},
    "unguided": {"guidance_scale": 1.0},
    "wide": {"width": 104, "height": 40},
    "long": {"prompt": "A Cät & 猫 " * 30},
    "empty": {"prompt": ""},
    "edit": {"image": "photo.png"},
    "light edit": {"image": "photo.png", "strength": 0.58, "num_inference_steps": 50},
    "paint": _PAINT,
    "light paint": _PAINT | {"strength": 0.5},
    "half adapted": {"lora": 0.5},
    "adapted": {"lora": 1.0},
    **{name: {"scheduler": {"_class_name": name} | more} for name, more in SCHEDULERS.items()},
    **{name: {"model": name} | more for name, more in LATER_MODELS.items()},
}
"""What each changes of `USUAL`, in the words of `oracle.draw`."""


@cache
def made():
    """Has Diffusers' `checkpoint`, its `export` by `tensorgate pull`, and what `oracle.py` writes.

    The two folders of each of `LATER_MODELS` end in its name.
    """
    oracle = Path(__file__).with_name("oracle.py")
    cases = json.dumps({name: USUAL | case for name, case in CASES.items()})
    folder = CACHE / "diffusion" / hashlib.sha256(oracle.read_bytes() + cases.encode()).hexdigest()[:12]
    with locked("diffusion"):
        if not (folder / "export/tensorgate.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            PHOTO.save(folder / "photo.png")
            MASK.save(folder / "mask.png")
            variables = os.environ | converter_variables() | {"HF_HUB_OFFLINE": "1"}
            command = [variables["TENSORGATE_EXPORT_PYTHON"], "-P", oracle, folder]
            subprocess.run(command, input=cases, text=True, check=True, env=variables)
            for name in (*LATER_MODELS, ""):
                command = [*COMMAND, "pull", folder / f"checkpoint{name}", "--to", folder / f"export{name}"]
                subprocess.run(command, check=True, env=variables)
    return folder


def numbers():
    return json.loads((made() / "numbers.json").read_text())


def variant(folder, index=None, scheduler=None):
    """A copy of the export, with these changes to its index and to its scheduler's settings."""
    shutil.copytree(made() / "export", folder)
    for file, changes in (("model_index.json", index), ("scheduler/scheduler_config.json", scheduler)):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | (changes or {})))
    return folder


def png(picture):
    picture.save(file := io.BytesIO(), "png")
    return file.getvalue()


def opened(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def distance(picture, case):
    """The most by which a colour differs from Diffusers' picture, out of 255."""
    with Image.open(made() / f"{case}.png") as expected:
        assert picture.size == expected.size
        return np.abs(np.asarray(picture, int) - np.asarray(expected)).max()
