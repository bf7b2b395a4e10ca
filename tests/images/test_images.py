"""Pictures through the `openai` client, against those that Diffusers draws with the same model and seed."""

import asyncio
import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import openai
import openvino_genai as genai
import pytest
from PIL import ExifTags, Image

from tensorgate.backends import Call, Context, serial
from tensorgate.backends.image_generation import model as image_model
from tensorgate.backends.image_generation.pipelines import Pipelines
from tensorgate.config.generative import ImageOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.tasks.images import GENERATE_IMAGES, ImageRequest
from tests.images.diffusion import CASES, MASK, PHOTO, USUAL, distance, made, opened, png
from tests.support.hub_models import FIRST_PULL_S, openai_client
from tests.support.language import metrics
from tests.support.ovms import ovms, write_config
from tests.support.server import eventually, serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

ROUNDING = 1
"""Of a colour, out of 255."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {
        "max_num_inference_steps": 999,
        "lora_adapters": [
            {"alias": name, "path": str(made() / "lora.safetensors")} for name in ("style", "twin")
        ],
        "composite_lora_adapters": [
            {"alias": "mild", "components": [{"adapter_alias": "style", "alpha": 0.5}]}
        ],
    }
    model = {"name": "sd", "base_path": str(made() / "export"), "options": options}
    limits = {"queue": {"requests": 1}}
    with serve(write_config(tmp_path_factory.mktemp("images") / "config.json", model | limits)) as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


def generate(api, **fields):
    return api.images.generate(model="sd", prompt="", extra_body=USUAL | fields)


def edit(api, image=PHOTO, mask=None, **fields):
    files = {"image": png(image) if isinstance(image, Image.Image) else image}
    if mask:
        files["mask"] = png(mask)
    return api.images.edit(model="sd", prompt="", **files, extra_body=USUAL | fields)


def first(reply):
    return opened(reply.data[0])


def with_hole(picture):
    """Transparent where `MASK` is white."""
    picture = picture.convert("RGBA")
    picture.putalpha(MASK.point(lambda value: 255 - value))
    return picture


@pytest.mark.parametrize("case", ["usual", "negative", "unguided", "wide", "long", "empty"])
def test_a_seed_gives_the_picture_that_it_gives_in_diffusers(api, case):
    picture = first(generate(api, **CASES[case]))
    assert distance(picture, case) <= ROUNDING
    assert case in ("usual", "wide") or distance(picture, "usual") > ROUNDING


def test_each_picture_has_the_next_seed_whole_or_streamed(api):
    events = list(api.images.generate(model="sd", prompt="", n=2, stream=True, extra_body=USUAL))
    assert {(each.type, each.size) for each in events} == {("image_generation.completed", "64x64")}
    for one, two in (generate(api, n=2, size="64x64").data, events):
        assert (one.seed, two.seed, one.nsfw_content_detected) == (1, 2, False)
        assert max(distance(opened(one), "usual"), distance(opened(two), "second seed")) <= ROUNDING


def test_a_picture_without_a_seed_is_new_and_can_be_made_again(api):
    one, other = (generate(api, seed=None).data[0] for _ in range(2))
    assert generate(api, seed=one.seed).data[0].b64_json == one.b64_json != other.b64_json


@pytest.mark.parametrize("form", ["jpeg", "webp"])
def test_the_format_and_its_compression_are_obeyed(api, form):
    fine, coarse = (generate(api, output_format=form, output_compression=each) for each in (None, 10))
    assert first(fine).format.lower() == fine.output_format == form
    assert len(coarse.data[0].b64_json) < len(fine.data[0].b64_json)


@pytest.mark.parametrize(
    ("case", "fields"), [("edit", {}), ("light edit", {"strength": 0.58, "num_inference_steps": 50})]
)
def test_an_edit_starts_from_the_picture_and_keeps_its_size(api, case, fields):
    assert distance(first(edit(api, **fields)), case) <= ROUNDING


def test_an_edit_may_be_json_whose_addresses_are_held_to_the_allow_list(api):
    def edited(*images, **fields):
        return api.images.edit(model="sd", prompt="", images=images, extra_body=USUAL | fields)

    photo, mask = (
        {"image_url": f"data:image/png;base64,{base64.b64encode(png(each)).decode()}"}
        for each in (PHOTO, MASK)
    )
    assert distance(first(edited(photo)), "edit") <= ROUNDING
    assert distance(first(edited(photo, mask=mask)), "paint") <= ROUNDING
    for images, message in (
        ([{"image_url": str(made() / "photo.png")}], "--allowed-local-media-path"),
        ([{"file_id": "file-1"}], "give an image_url"),
        ([photo, photo], "images: .*length <= 1"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            edited(*images)


def test_a_photo_is_edited_upright(api):
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(file := io.BytesIO(), "png", exif=tags)
    assert distance(first(edit(api, [file.getvalue()])), "edit") <= ROUNDING


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (PHOTO, with_hole(Image.new("L", PHOTO.size))),
        (with_hole(PHOTO), None),
        (PHOTO, MASK),
        (PHOTO, MASK.convert("RGBA")),
    ],
    ids=["transparent mask", "transparent picture", "white mask", "white mask with alpha"],
)
def test_what_a_mask_marks_is_painted(api, image, mask):
    assert distance(first(edit(api, image, mask)), "paint") <= ROUNDING
    assert distance(first(edit(api, image, mask, strength=0.5, n=2)), "light paint") <= ROUNDING


def test_an_adapter_counts_only_for_the_request_that_asks_for_it(api):
    for case, fields in (
        ("adapted", {"model": "style"}),
        ("usual", {}),
        ("half adapted", {"model": "mild"}),
        ("half adapted", {"lora_alphas": {"style": 0.5}}),
        ("adapted", {"lora_alphas": {"style": 0.5, "twin": 0.5}}),
        ("adapted", {"model": "mild", "lora_alphas": {"style": 1}}),
    ):
        assert distance(first(generate(api, **fields)), case) <= ROUNDING, fields
    assert distance(first(edit(api, lora_alphas={"style": 1})), "edit") > ROUNDING
    assert distance(first(edit(api)), "edit") <= ROUNDING


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": "big"}, "size"),
        ({"size": "64x2056"}, "within 2048x2048"),
        ({"size": "65x64"}, "multiple of 8"),
        ({"size": "8x8"}, "at least 32"),
        ({"size": "64x64", "width": 64}, "width or size"),
        ({"n": 11}, "the limit is 10"),
        ({"n": 0}, "n: "),
        ({"num_inference_steps": 1000}, "the limit is 999"),
        ({"num_inference_steps": 1}, "PNDMScheduler takes 2"),
        ({"prompt": "a" * 32_001}, "32000"),
        ({"prompt_2": "a dog"}, "reads no prompt_2"),
        ({"negative_prompt": "a dog", "guidance_scale": 1}, "above 1"),
        ({"max_sequence_length": 128}, "max_sequence_length"),
        ({"strength": 0.01}, "strength"),
        ({"rng_seed": 1}, "rng_seed or seed"),
        ({"lora_alphas": {"other": 1}}, "adapters are style"),
        ({"response_format": "url"}, "b64_json"),
        ({"quality": "high"}, "quality"),
        ({"background": "transparent"}, "background"),
        ({"partial_images": 2}, "partial_images"),
        ({"output_format": "gif"}, "output_format"),
        ({"output_compression": 50}, "jpeg or webp"),
        ({"steps": 20}, "steps"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("call", [generate, edit])
def test_a_field_that_cannot_be_obeyed_is_refused_by_name(api, call, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        call(api, **fields)


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (b"no picture", None, "400.*the image is not a file in a known picture format"),
        (png(PHOTO)[:200], None, "400.*the image is damaged"),
        (b"P5 9000 9000 255\n", None, "the limit is 67108864"),
        (Image.new("L", (2056, 64)), None, "400.*set size within 2048x2048"),
        (PHOTO, Image.new("L", PHOTO.size), "400.*the mask marks nothing"),
        ([png(PHOTO)] * 2, None, "400.*more than one image"),
    ],
    ids=range(6),
)
def test_an_upload_that_cannot_be_edited_is_told_why(api, image, mask, message):
    with pytest.raises(openai.APIStatusError, match=message):
        edit(api, image, mask)


def test_a_long_drawing_keeps_the_queue_bounded_and_ends_when_its_client_leaves(server, api):
    endless = USUAL | {"model": "sd", "size": "1024x1024", "num_inference_steps": 999, "n": 10}
    with ThreadPoolExecutor() as pool:
        with closing(HTTPConnection(server.address)) as leaving:
            leaving.request("POST", "/v1/images/generations", json.dumps(endless))
            eventually(lambda: metrics(server, "sd")["requests_in_flight"] == 1)
            with pytest.raises(openai.BadRequestError):  # by the model's process, which takes calls in order
                generate(api, size="8x8")
            both = as_completed([pool.submit(generate, api) for _ in range(2)])
            assert isinstance(next(both).exception(), openai.RateLimitError)
        assert distance(first(next(both).result()), "usual") <= ROUNDING
    assert "restarting" not in server.output


def test_a_long_drawing_is_stuck_only_while_it_neither_computes_nor_ends_a_step(monkeypatch):
    clock, stuck_s, draw = SimpleNamespace(wall=0, cpu=0), [], Pipelines.draw
    monkeypatch.setattr(serial, "monotonic", lambda: clock.wall)
    monkeypatch.setattr(image_model, "process_time", lambda: clock.cpu)

    def slowly(pipelines, request, stops):
        def after_step():
            for cpu_s in (0, 50, 0):
                clock.wall, clock.cpu = clock.wall + 100, clock.cpu + cpu_s
                stuck_s.append(model.busy_s())
            return stops()

        return draw(pipelines, request, after_step)

    monkeypatch.setattr(Pipelines, "draw", slowly)
    context = Context(ModelSpec(name="sd"), ThreadPool(1), Stats("sd", 1, ""), ImageOptions())
    model = image_model.ImageModel(made() / "export", context)
    asyncio.run(model.infer(ImageRequest({"prompt": "a cat"}, steps=2), Call(task=GENERATE_IMAGES)))
    assert (stuck_s[:6], model.busy_s()) == ([100, 0, 100] * 2, 0)


def test_ovms_flags_give_the_picture_that_genai_gives_for_an_rng_seed():
    flags = ("--task", "image_generation", "--resolution", "96x64", "--target_device", "CPU CPU CPU")
    flags += ("--default_num_inference_steps", 3, "--num_images_per_prompt", 2, "--full_precision")
    flags += ("--source_loras", f"style={made()}/lora.safetensors:0.5,again=@style")
    pipeline = genai.Text2ImagePipeline(made() / "export", "CPU", EXECUTION_MODE_HINT="ACCURACY")
    expected = pipeline.generate(
        "a cat", rng_seed=7, width=96, height=64, num_inference_steps=3, num_images_per_prompt=2
    )
    with (
        ovms("--model_name", "sd", "--model_path", made() / "export", *flags) as server,
        openai_client(server, "v3") as api,
    ):
        plain, adapted = (
            api.images.generate(model=name, prompt="a cat", extra_body={"rng_seed": 7}).data
            for name in ("sd", "again")
        )
        assert np.abs(np.array([opened(each) for each in plain], int) - expected.data).max() <= ROUNDING
        assert adapted[0].b64_json != plain[0].b64_json
        assert distance(first(edit(api, mask=MASK)), "paint") <= ROUNDING
        for fields, message in (({"size": "64x64"}, "one of 96x64"), ({"guidance_scale": 1}, "compiled for")):
            with pytest.raises(openai.BadRequestError, match=message):
                generate(api, **fields)
        assert "safety checker, which is turned off" in server.output
