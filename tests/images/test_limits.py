"""What GenAI is asked for a request, by the settings in a folder. `test_families.py` checks the pictures."""

import json
from types import SimpleNamespace

import pytest

from tensorgate.backends.huggingface import DIFFUSION_EXPORT, MODEL_INDEX
from tensorgate.backends.image_generation.folder import MODES, SCHEDULER_FILE, DiffusionFolder
from tensorgate.backends.image_generation.limits import Limits
from tensorgate.config.generative import ImageOptions
from tensorgate.core.tasks.images import ImageRequest
from tensorgate.errors import ConfigError, InvalidArgument
from tests.support.models import write

USUAL = SimpleNamespace(
    width=64, height=64, strength=1, max_sequence_length=512, num_inference_steps=4, guidance_scale=3.5
)
T5 = {"text_encoder_3": ["transformers", "T5EncoderModel"]}


@pytest.fixture
def settings(tmp_path):
    def settings(family, prompts=None, scale=None, index=None, embeds=True, **options):
        named = {"_class_name": f"{family}Pipeline", "scheduler": ["diffusers", "EulerDiscreteScheduler"]}
        write(tmp_path / MODEL_INDEX, json.dumps(named | (index or {})))
        write(tmp_path / SCHEDULER_FILE, json.dumps({"num_train_timesteps": 1000}))
        write(tmp_path / "transformer/config.json", json.dumps({"guidance_embeds": embeds}))
        write(tmp_path / DIFFUSION_EXPORT, "")
        limits = Limits(DiffusionFolder(tmp_path), ImageOptions(**options), MODES[0], USUAL)
        return limits.settings(ImageRequest({"prompt": "a cat"} | (prompts or {}), guidance_scale=scale))

    return settings


@pytest.mark.parametrize("family", ["StableDiffusionXL", "StableDiffusion3", "Flux"])
def test_a_blank_prompt_for_a_further_text_encoder_is_left_out(settings, family):
    blanks = dict.fromkeys(("prompt_2", "prompt_3", "negative_prompt_2", "negative_prompt_3"), "")
    assert settings(family, blanks, index=T5) == settings(family, index=T5)
    assert "a fox" in settings(family, {"prompt_2": "a fox"}).values()


def test_a_third_prompt_needs_its_encoder(settings):
    assert settings("StableDiffusion3", {"prompt_3": "an owl"}, index=T5)["prompt_3"] == "an owl"
    with pytest.raises(InvalidArgument, match="reads no prompt_3"):
        settings("StableDiffusion3", {"prompt_3": "an owl"})


@pytest.mark.parametrize("resolution", ["", "96x64"])
@pytest.mark.parametrize(
    ("family", "distilled"), [("Flux", {"embeds": False}), ("Flux2Klein", {"index": {"is_distilled": True}})]
)
def test_only_a_distilled_model_refuses_guidance(settings, family, distilled, resolution):
    assert settings(family, scale=2.5, resolution=resolution)["guidance_scale"] == 2.5
    for scale in (None, 0, 1):
        assert settings(family, scale=scale, resolution=resolution, **distilled)["guidance_scale"] <= 1
    with pytest.raises(InvalidArgument, match="without guidance; leave it out"):
        settings(family, scale=2.5, resolution=resolution, **distilled)
    with pytest.raises(ConfigError, match="without guidance; leave it out"):
        settings(family, guidance_scale=2.5, resolution=resolution, **distilled)


def test_qwen_image_takes_guidance_only_with_a_negative_prompt(settings):
    guided = settings("QwenImage", {"negative_prompt": ""}, 2.5)
    assert (guided["guidance_scale"], guided["negative_prompt"]) == (2.5, "")
    with pytest.raises(InvalidArgument, match="no effect without a negative_prompt"):
        settings("QwenImage", scale=2.5)
