"""A tiny Stable Diffusion with random weights, and Diffusers' pictures from it, kept between runs."""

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
}
"""What each changes of `USUAL`, in the words of `oracle.draw`."""


@cache
def made():
    """Has Diffusers' `checkpoint`, its `export` by `tensorgate pull`, and what `oracle.py` writes."""
    cases = json.dumps({name: USUAL | case for name, case in CASES.items()})
    folder = CACHE / "diffusion" / digest("oracle.py", "tiny_models.py", given=cases)
    with locked("diffusion"):
        if not (folder / "export/tensorgate.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            run_oracle("oracle.py", folder, cases)
            export(folder)
    return folder


def digest(*scripts, given=""):
    """Names the folder of what these scripts make."""
    texts = (Path(__file__).with_name(script).read_text() for script in scripts)
    return hashlib.sha256("".join([*texts, given]).encode()).hexdigest()[:12]


def run_script(script, *arguments, given=""):
    """Beside PyTorch."""
    variables = _variables()
    command = [variables["TENSORGATE_EXPORT_PYTHON"], Path(__file__).with_name(script), *arguments]
    subprocess.run(command, input=given, text=True, check=True, env=variables)


def run_oracle(script, folder, cases):
    PHOTO.save(folder / "photo.png")
    MASK.save(folder / "mask.png")
    run_script(script, folder, given=cases)


def export(folder):
    command = [*COMMAND, "pull", folder / "checkpoint", "--to", folder / "export"]
    subprocess.run(command, check=True, env=_variables())


def _variables():
    return os.environ | converter_variables() | {"HF_HUB_OFFLINE": "1"}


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


def distance(picture, case, folder=None):
    """The most by which a colour differs from Diffusers' picture, out of 255."""
    with Image.open((folder or made()) / f"{case}.png") as expected:
        assert picture.size == expected.size
        return np.abs(np.asarray(picture, int) - np.asarray(expected)).max()
