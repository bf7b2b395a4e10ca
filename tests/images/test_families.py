"""Every family but Stable Diffusion 1 against Diffusers, on tiny models with random weights."""

import io
import json
import shutil
from functools import cache, lru_cache

import numpy as np
import pytest
from PIL import Image

from tensorgate.backends.image_generation.folder import DiffusionFolder
from tensorgate.backends.image_generation.pipelines import Pipelines
from tensorgate.config.generative import ImageOptions
from tensorgate.core.tasks.images import ImageRequest
from tensorgate.errors import ConfigError, InvalidArgument
from tests.images.diffusion import USUAL, digest, distance, export, run_oracle, run_script
from tests.support.environments import CACHE, locked
from tests.support.hub_models import FIRST_PULL_S

pytestmark = [pytest.mark.exhaustive, pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
SIZE = {"width": 96, "height": 64}
EDIT = SIZE | {"image": "photo.png"}
PAINT = EDIT | {"mask_image": "mask.png"}
NEGATIVE = SIZE | {"negative_prompt": "a dog"}
LONG = SIZE | {"prompt": "a cat and an owl " * 40}
GENERATIONS = {"usual": SIZE, "guided": SIZE | {"guidance_scale": 2.5}, "long": LONG}
PAINTINGS = {
    "paint": PAINT,
    "light paint": PAINT | {"strength": 0.5},
    "full paint": PAINT | {"strength": 1.0},
}
ALL_MODES = GENERATIONS | PAINTINGS | {"edit": EDIT, "light edit": EDIT | {"strength": 0.5}}
ALL_MODES["full edit"] = EDIT | {"strength": 1.0}
UNGUIDED = {"unguided": SIZE | {"guidance_scale": 0.0}, "barely guided": SIZE | {"guidance_scale": 1.0}}
SHORT = {"short": SIZE | {"max_sequence_length": 32}}
CASES = {
    "inpainting": PAINTINGS,
    "latent_consistency": ALL_MODES
    | {name: case | {"guidance_scale": 8.5} for name, case in PAINTINGS.items()},  # Diffusers has no default
    "stable_diffusion_xl": ALL_MODES
    | UNGUIDED
    | {
        "prompts": NEGATIVE | {"prompt_2": "a fox"},
        "lcm edit": EDIT | {"scheduler": "LCMScheduler", "strength": 0.7, "num_inference_steps": 5},
        "ancestral paint": PAINT | {"scheduler": "EulerAncestralDiscreteScheduler"},
    },
    "stable_diffusion_3": ALL_MODES | {"prompts": NEGATIVE | {"prompt_2": "a fox", "prompt_3": "an owl"}},
    "flux": ALL_MODES | {"prompts": SIZE | {"prompt_2": "a fox"}},
    "flux_fill": {"paint": PAINT},
    "flux_2_klein": GENERATIONS | UNGUIDED | SHORT,
    "z_image": GENERATIONS | UNGUIDED | SHORT,
    "qwen_image": GENERATIONS | UNGUIDED | {"prompts": NEGATIVE},
}
"""By the function of `tiny_models.py`, what each changes of `USUAL`."""


@cache
def models():
    """Has a folder for each, with its `checkpoint`."""
    folder = CACHE / "diffusion-families" / digest("tiny_models.py")
    with locked("diffusion-families"):
        if missing := [name for name in CASES if not (folder / name).exists()]:
            run_script("tiny_models.py", folder, *missing)
    return folder


@cache
def expected():
    """The folder of Diffusers' pictures."""
    cases = json.dumps({model: {k: USUAL | v for k, v in each.items()} for model, each in CASES.items()})
    folder = models() / digest("family_oracle.py", given=cases)
    with locked("diffusion-families"):
        if not (folder / "done").exists():
            folder.mkdir(exist_ok=True)
            run_oracle("family_oracle.py", folder, cases)
            (folder / "done").touch()
    return folder


@lru_cache(1)
def loaded(model, scheduler=None):
    folder = models() / model
    with locked("diffusion-families"):
        if not (folder / "export/tensorgate.json").exists():
            shutil.rmtree(folder / "export", ignore_errors=True)
            export(folder)
    return Pipelines(DiffusionFolder(folder / "export", scheduler), ImageOptions(), "CPU", EXACT)


def changed(tmp_path, model, file, changes, **options):
    """A model with these changes to one of its JSON files."""
    loaded(model)
    path = shutil.copytree(models() / model / "export", tmp_path / model, dirs_exist_ok=True) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return Pipelines(DiffusionFolder(tmp_path / model), ImageOptions(**options), "CPU", EXACT)


def drawn(pipelines, prompts=None, **fields):
    request = ImageRequest({"prompt": "a cat"} | (prompts or {}), steps=4, seed=1, **SIZE, **fields)
    [result] = pipelines.draw(request, lambda: False)
    return Image.open(io.BytesIO(result.file))


@pytest.mark.parametrize(
    ("model", "name"),
    [(model, name) for model in CASES for name in CASES[model] if (model, name) != ("qwen_image", "guided")],
)
def test_a_picture_is_what_diffusers_draws(model, name):
    case = USUAL | CASES[model][name]
    prompts = {key: case.pop(key) for key in list(case) if "prompt" in key}
    files = [(expected() / case.pop(key)).read_bytes() for key in ("image", "mask_image") if key in case]
    case |= dict(zip(("image", "mask"), files, strict=False), steps=case.pop("num_inference_steps"))
    pipelines = loaded(model, case.pop("scheduler", None))
    [result] = pipelines.draw(ImageRequest(prompts, **case), lambda: False)
    assert distance(Image.open(io.BytesIO(result.file)), f"{model} {name}", expected()) <= 1


@pytest.mark.parametrize("model", ["stable_diffusion_xl", "stable_diffusion_3", "flux"])
def test_a_blank_prompt_for_a_further_text_encoder_stands_for_the_first(model):
    blanks = dict.fromkeys(("prompt_2", "prompt_3", "negative_prompt_2", "negative_prompt_3"), "")
    assert distance(drawn(loaded(model), blanks), f"{model} usual", expected()) <= 1
    if model != "flux":
        negative = {"negative_prompt": "a dog"}
        assert drawn(loaded(model), negative | blanks).tobytes() == drawn(loaded(model), negative).tobytes()


def test_stable_diffusion_3_without_t5_refuses_its_prompt(tmp_path):
    absent = dict.fromkeys(("text_encoder_3", "tokenizer_3"), (None, None))
    pipelines = changed(tmp_path, "stable_diffusion_3", "model_index.json", absent)
    assert drawn(pipelines, {"prompt_2": "a fox"}).tobytes() != drawn(pipelines).tobytes()
    for name in ("prompt_3", "negative_prompt_3"):
        with pytest.raises(InvalidArgument, match=f"reads no {name}"):
            drawn(pipelines, {name: "an owl"})


def test_qwen_image_refuses_the_guidance_that_diffusers_drops():
    pipelines = loaded("qwen_image")
    assert distance(drawn(pipelines), "qwen_image guided", expected()) <= 1
    with pytest.raises(InvalidArgument, match="no effect without a negative_prompt; add one"):
        drawn(pipelines, guidance_scale=2.5)
    weak, strong = (drawn(pipelines, {"negative_prompt": ""}, guidance_scale=each) for each in (2, 100))
    assert np.abs(np.asarray(weak, int) - np.asarray(strong)).max() > 1


@pytest.mark.parametrize("resolution", ["", "96x64"])
def test_a_distilled_klein_takes_only_a_scale_that_asks_for_no_guidance(tmp_path, resolution):
    distilled = (tmp_path, "flux_2_klein", "model_index.json", {"is_distilled": True})
    pipelines = changed(*distilled, resolution=resolution)
    for scale in (None, 0, 1):
        assert distance(drawn(pipelines, guidance_scale=scale), "flux_2_klein unguided", expected()) <= 1
    with pytest.raises(InvalidArgument, match="without guidance; leave it out"):
        drawn(pipelines, guidance_scale=3.5)
    with pytest.raises(ConfigError, match="without guidance; leave it out"):
        changed(*distilled, guidance_scale=3.5)


@pytest.mark.parametrize("resolution", ["", "96x64"])
def test_flux_with_no_guidance_embedding_takes_only_a_scale_that_asks_for_none(tmp_path, resolution):
    schnell = ("transformer/config.json", {"guidance_embeds": False})
    pipelines = changed(tmp_path, "flux", *schnell, resolution=resolution)
    for scale in (None, 0, 1):
        pipelines.check(ImageRequest({"prompt": "a cat"}, guidance_scale=scale))
    with pytest.raises(InvalidArgument, match="without guidance; leave it out"):
        pipelines.check(ImageRequest({"prompt": "a cat"}, guidance_scale=3.5))


@pytest.mark.parametrize("model", ["flux", "latent_consistency"])
def test_embedded_guidance_is_obeyed_on_both_sides_of_1_at_a_fixed_size(model):
    free = np.asarray(drawn(loaded(model), guidance_scale=0), int)
    folder = DiffusionFolder(models() / model / "export")
    fixed = Pipelines(folder, ImageOptions(resolution="96x64"), "CPU", EXACT)
    assert distance(drawn(fixed, guidance_scale=2.5), f"{model} guided", expected()) <= 1
    assert np.abs(free - np.asarray(drawn(fixed, guidance_scale=0))).max() <= 1


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("stable_diffusion_3", {"max_sequence_length": 32}, "max_sequence_length is fixed"),
        ("stable_diffusion_3", {"guidance_scale": 0}, "stay on that side of 1"),
        ("z_image", {"max_sequence_length": 40}, "a multiple of 32"),
        ("latent_consistency", {"image": b"", "mask": b"", "strength": 0.8}, "cannot take the last 3 of 4"),
        ("flux_fill", {"image": b"", "strength": 0.5}, "only a strength of 1"),
    ],
)
def test_what_genai_would_get_wrong_is_refused(model, fields, message):
    with pytest.raises(InvalidArgument, match=message):
        loaded(model).check(ImageRequest({"prompt": "a cat"}, **fields))
