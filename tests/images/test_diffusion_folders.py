"""What a folder says of its scheduler, safety checker and adapters is obeyed as in Diffusers, or refused."""

import io
import json

import msgspec
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from tensorgate.backends.image_generation.folder import DiffusionFolder
from tensorgate.backends.image_generation.noise import TorchNoise
from tensorgate.backends.image_generation.pipelines import Pipelines
from tensorgate.backends.image_generation.safety import SafetyChecker
from tensorgate.cli.ovms.loras import lora_options
from tensorgate.config.generative import ImageOptions
from tensorgate.core.tasks.images import ImageRequest
from tensorgate.errors import ConfigError
from tensorgate.repository.pulling import PullOptions, pull
from tensorgate.repository.references import files_under
from tests.images.diffusion import SCHEDULERS, distance, made, numbers, variant
from tests.support.hub import stand_in_hub
from tests.support.hub_models import FIRST_PULL_S

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
WEIGHTS = "safety_checker/model.safetensors"


def drawn(folder, **options):
    options = msgspec.convert(options, ImageOptions)
    pipelines = Pipelines(DiffusionFolder(folder, options.scheduler), options, "CPU", EXACT)
    [result] = pipelines.draw(ImageRequest({"prompt": "a cat"}, steps=4, seed=1), lambda: False)
    return Image.open(io.BytesIO(result.file)), result.blocked


def with_thresholds(folder, **margins):
    """Puts one threshold of each kind this far above the cosine that PyTorch found for the usual picture."""
    weights = load_file(made() / "export" / WEIGHTS)
    for kind, margin in margins.items():
        weights[f"{kind}_weights"] = thresholds = weights[f"{kind}_weights"].copy()
        thresholds[1] = numbers()["cosines"]["usual"][kind][1] + margin
    save_file(weights, folder / WEIGHTS)
    return folder


def test_the_noise_is_pytorchs_also_in_later_draws():
    noise = TorchNoise(2**40 + 7)
    for expected in numbers()["noise"]:
        assert noise.randn_tensor([len(expected)]).data == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_scheduler_is_the_one_that_the_index_names(tmp_path, name):
    folder = variant(tmp_path / "m", {"scheduler": ["diffusers", name]}, SCHEDULERS[name])
    assert distance(drawn(folder)[0], name) <= 1


def test_a_scheduler_that_genai_lacks_can_be_replaced_by_choice(tmp_path):
    folder = variant(tmp_path / "m", {"scheduler": ["diffusers", "UniPCMultistepScheduler"]})
    assert distance(drawn(folder, scheduler="DDIMScheduler")[0], "DDIMScheduler") <= 1


@pytest.mark.parametrize(
    ("index", "scheduler", "message"),
    [
        ({"scheduler": ["diffusers", "LMSDiscreteScheduler"]}, {}, "no LMSDiscreteScheduler; choose one"),
        ({"scheduler": ["diffusers", "DDIMScheduler"]}, {}, "clip_sample is true"),
        ({"scheduler": ["diffusers", "EulerDiscreteScheduler"]}, {"use_karras_sigmas": True}, "karras"),
        ({"controlnet": ["diffusers", "ControlNetModel"]}, {}, "would skip the controlnet"),
        ({"_class_name": "KandinskyPipeline"}, {}, "KandinskyPipeline is not supported"),
        ({"safety_checker": ["diffusers", "IFSafetyChecker"]}, {}, "`safety_checker` to false"),
    ],
)
def test_what_genai_would_replace_or_skip_fails_the_load(tmp_path, index, scheduler, message):
    with pytest.raises(ConfigError, match=message):
        drawn(variant(tmp_path / "m", index, scheduler))


@pytest.mark.parametrize(
    ("concept", "special", "blocked"),
    [(-0.002, 0.002, True), (0.002, 0.002, False), (0.008, -0.002, True), (0.012, -0.002, False)],
)
def test_the_safety_checker_decides_as_in_diffusers(tmp_path, concept, special, blocked):
    folder = with_thresholds(variant(tmp_path / "m"), concept_embeds=concept, special_care_embeds=special)
    with Image.open(made() / "usual.png") as picture:
        assert SafetyChecker(folder, "StableDiffusionSafetyChecker", "CPU", EXACT).blocks(picture) == blocked


def test_a_blocked_picture_is_black_and_says_so(tmp_path):
    picture, blocked = drawn(with_thresholds(variant(tmp_path / "m"), concept_embeds=-0.1))
    assert blocked
    assert not np.asarray(picture).any()


def test_a_fused_adapter_is_always_on():
    adapter = {"alias": "a", "path": "../lora.safetensors", "alpha": 0.5, "mode": "FUSE"}
    assert distance(drawn(made() / "export", lora_adapters=[adapter])[0], "half adapted") <= 1


def test_an_adapter_is_scaled_by_the_alpha_in_its_file(tmp_path):
    weights = load_file(made() / "lora.safetensors")
    (name, down), (_, up) = sorted(weights.items())
    layer = f"lora_{name.removesuffix('.lora_A.weight').replace('.', '_')}"
    kohya = {"lora_down.weight": down, "lora_up.weight": up, "alpha": np.array(0.25, np.float16)}
    save_file({f"{layer}.{key}": each for key, each in kohya.items()}, tmp_path / "kohya")
    save_file(weights, tmp_path / "peft", {"lora_adapter_metadata": '{"unet.lora_alpha": 0.75}'})
    adapters = [{"alias": file.name, "path": str(file), "mode": "FUSE"} for file in tmp_path.iterdir()]
    # The rank is 2, so they weigh an eighth and three eighths.
    assert distance(drawn(made() / "export", lora_adapters=adapters)[0], "half adapted") <= 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("mid", "odd", "'odd' changes nothing"), ("lora_B.weight", "dora_scale", "no weight of a plain LoRA")],
)
def test_an_adapter_of_another_model_or_kind_fails_the_load(tmp_path, old, new, message):
    weights = load_file(made() / "lora.safetensors")
    save_file({name.replace(old, new): each for name, each in weights.items()}, file := tmp_path / "a")
    with pytest.raises(ConfigError, match=message):
        drawn(made() / "export", lora_adapters=[{"alias": "odd", "path": str(file)}])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as server:
        yield server


def published(name):
    return {file: (made() / name / file).read_bytes() for file in files_under(made() / name)}


def test_an_export_on_the_hub_is_fetched_without_its_code_and_pickles(hub):
    hub.files = published("export") | {"unet/code.py": b"", "unet/model.bin": b"", "whole.safetensors": b""}
    folder, task = pull("hf://org/repo", PullOptions())
    assert task == "image_generation"
    assert files_under(folder) == {
        file for file in published("export") if not file.startswith(("vae/", "openvino"))
    }
    assert distance(drawn(folder)[0], "usual") <= 1


@pytest.mark.parametrize(
    ("index", "without", "message"),
    [
        ({"unet": ["own_module", "Network"]}, "", "needs code from 'own_module'"),
        ({"_class_name": "KandinskyPipeline"}, "", "KandinskyPipeline is not supported"),
        ({}, "unet/diffusion_pytorch_model.safetensors", "the unet of 'org/repo' has no safetensors"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_is_refused_before_its_download(hub, index, without, message):
    hub.files = {file: content for file, content in published("checkpoint").items() if file != without}
    hub.files["model_index.json"] = json.dumps(json.loads(hub.files["model_index.json"]) | index).encode()
    with pytest.raises(ConfigError, match=message):
        pull("hf://org/repo", PullOptions())
    assert hub.fetched == ["model_index.json"]


def test_ovms_adapters_come_from_the_hub_with_their_weights(hub, tmp_path):
    hub.files = {"my style.safetensors": b"weights", "README.md": b""}
    options = lora_options("a=org/repo:0.5,b=org/repo@my style.safetensors,c=@a+@b:-1", tmp_path)
    path = "loras/org/repo/my style.safetensors"
    assert [tuple(each.values()) for each in options["lora_adapters"]] == [
        ("a", path, 0.5),
        ("b", path, None),
    ]
    [blend] = options["composite_lora_adapters"]
    assert [tuple(each.values()) for each in blend["components"]] == [("a", None), ("b", -1)]
    assert (tmp_path / path).read_bytes() == b"weights"
