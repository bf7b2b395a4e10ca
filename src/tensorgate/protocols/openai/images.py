"""`POST images/generations` and `POST images/edits`."""

import base64
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.config.server import Media
from tensorgate.core.tasks.images import GENERATE_IMAGES, GeneratedImage, ImageFormat, ImageRequest
from tensorgate.engine import ServerCore
from tensorgate.protocols.bodies import check_size, read_form
from tensorgate.protocols.endpoints import Request, Response, json_response, sized
from tensorgate.protocols.openai.calls import (
    BadField,
    Fields,
    error_event,
    event,
    leased,
    read,
    refusal,
    unsupported,
)
from tensorgate.protocols.openai.pictures import load
from tensorgate.protocols.server_events import event_response

MAX_FORM_BYTES = 64 * 2**20
MAX_PROMPT_CHARACTERS = 32_000

Prompt = Annotated[str, Meta(max_length=MAX_PROMPT_CHARACTERS)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 2**32)]
Weight = Annotated[float, Meta(ge=-1000, le=1000)]

_PROMPTS = ("prompt", "prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2", "negative_prompt_3")
_FILES = ("image", "mask")


class ImagesRequest(Fields, frozen=True, forbid_unknown_fields=True):
    """The body of a generation, or the form of an edit but for its files.

    As in OVMS, other fields are refused: every server has its own names for a diffusion model's settings.
    """

    model: str
    prompt: Prompt
    n: Count | None = None
    size: Annotated[str, Meta(pattern=r"^(auto|[1-9][0-9]{0,8}x[1-9][0-9]{0,8})$")] | None = None
    output_format: ImageFormat | None = None
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    stream: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    response_format: Any = unsupported("pictures are not stored, so ask for b64_json", ("b64_json",))
    quality: Any = unsupported("use num_inference_steps", ("auto", "standard"))
    background: Any = unsupported("every picture is opaque", ("auto", "opaque"))
    moderation: Any = unsupported("the model's own safety checker decides", ("auto",))
    partial_images: Any = unsupported("a stream has only whole pictures", (0, "0"))
    style: Any = unsupported("describe it in the prompt")
    input_fidelity: Any = unsupported("use strength")
    store: Any = unsupported(passing=(False, "false"))

    # OVMS's
    prompt_2: Prompt | None = None
    prompt_3: Prompt | None = None
    negative_prompt: Prompt | None = None
    negative_prompt_2: Prompt | None = None
    negative_prompt_3: Prompt | None = None
    width: Count | None = None
    height: Count | None = None
    num_images_per_prompt: Count | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Weight | None = None
    strength: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_sequence_length: Count | None = None
    rng_seed: Annotated[int, Meta(ge=0)] | None = None
    lora_alphas: dict[str, Weight] | None = None

    # vLLM's
    seed: Seed | None = None


class _Address(Fields, frozen=True):
    image_url: str = ""
    file_id: Any = unsupported("files are not stored, so give an image_url")


class JsonEdit(ImagesRequest, frozen=True, kw_only=True):
    """The body of an edit that is not a form."""

    images: Annotated[list[_Address], Meta(min_length=1, max_length=1)]
    mask: _Address | None = None


async def generate(engine: ServerCore, request: Request) -> Response:
    body = await read(request, ImagesRequest)
    if body.strength not in (None, 1):
        raise BadField("strength needs a picture to start from; use images/edits", "strength")
    return await _answer(engine, request, body, {})


async def edit(engine: ServerCore, request: Request, media: Media) -> Response:
    if form := await sized(len(request.body), _read_form, request):
        return await _answer(engine, request, *form)
    body = await read(request, JsonEdit)
    addresses = [each.image_url for each in (*body.images, body.mask) if each]
    files = dict(zip(_FILES, await load(addresses, media, "images"), strict=False))
    return await _answer(engine, request, body, files)


async def _answer(
    engine: ServerCore, request: Request, body: ImagesRequest, files: dict[str, bytes]
) -> Response:
    name, adapter = _model_and_adapter(engine, body.model)
    wanted = _task_request(body, files, adapter)
    method = "ImageEdit" if files else "ImageGeneration"
    if body.stream:
        return await event_response(_events(engine, request, name, wanted, f"{method}Stream"), error_event)
    async with leased(engine, name, request.call, method) as model:
        async with aclosing(model.stream(GENERATE_IMAGES, wanted)) as pictures:
            made = [each async for each in pictures]
        document = {"created": int(time.time()), **_shared(made[0], wanted)}
        size = sum(len(each.file) for each in made)
        return await sized(size, lambda: json_response(document | {"data": list(map(_item, made))}))


async def _events(
    engine: ServerCore, request: Request, name: str, wanted: ImageRequest, method: str
) -> AsyncGenerator[bytes]:
    kind = "image_generation.completed" if wanted.image is None else "image_edit.completed"
    async with (
        leased(engine, name, request.call, method) as model,
        aclosing(model.stream(GENERATE_IMAGES, wanted)) as pictures,
    ):
        async for each in pictures:
            about = {"type": kind, "created_at": int(time.time()), "quality": "auto"}
            yield event(about | _shared(each, wanted) | _item(each))


def _read_form(request: Request) -> tuple[ImagesRequest, dict[str, bytes]] | None:
    """Its fields and its files. None if the body is no form."""
    check_size(request.body, MAX_FORM_BYTES)
    parts = read_form(request.content_type, request.body)
    if parts is None:
        return None
    files: dict[str, bytes] = {}
    fields: dict[str, Any] = {}
    alphas: dict[str, Any] = {}
    try:
        for key, value in parts:
            name, _, inner = key.removesuffix("]").partition("[")
            if name in files:
                raise BadField(f"the form has more than one {name}; a model edits one picture", name)
            if name in _FILES:
                files[name] = value
            elif name == "lora_alphas":
                alphas |= (
                    {inner: value.decode()} if inner else msgspec.json.decode(value, type=dict[str, Any])
                )
            elif value or name in _PROMPTS:
                fields[name] = value.decode()
        body = msgspec.convert(fields | {"lora_alphas": alphas}, ImagesRequest, strict=False)
    except UnicodeError:
        raise BadField("a field of the form is neither UTF-8, nor the image or its mask", name[:80]) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise refusal(error) from None
    if "image" not in files:
        raise BadField("the form has no image", "image")
    return body, files


def _model_and_adapter(engine: ServerCore, name: str) -> tuple[str, str | None]:
    """As in OVMS, the alias of a LoRA adapter stands for its model with that adapter."""
    if name in (entries := engine.catalog.entries):
        return name, None
    served = ((model, entry.latest.servable.description) for model, entry in entries.items() if entry.latest)
    owners = [
        model for model, it in served if GENERATE_IMAGES in it.tasks and name in it.info.get("adapters", ())
    ]
    if len(owners) > 1:
        raise BadField(
            f"{' and '.join(owners)} each have that adapter; name one, and use lora_alphas", "model"
        )
    return (owners[0], name) if owners else (name, None)


def _task_request(body: ImagesRequest, files: dict[str, bytes], adapter: str | None) -> ImageRequest:
    size = body.size if body.size and "x" in body.size else None
    for one, other, value in (
        ("num_images_per_prompt", "n", body.n),
        ("rng_seed", "seed", body.seed),
        ("width", "size", size),
        ("height", "size", size),
    ):
        if value is not None and getattr(body, one) is not None:
            raise BadField(f"give {one} or {other}, not both", one)
    form = body.output_format or "png"
    if form == "png" and body.output_compression not in (None, 100):
        raise BadField("output_compression needs the output_format jpeg or webp", "output_compression")
    width, height = map(int, size.split("x")) if size else (body.width, body.height)
    return ImageRequest(
        {name: text for name in _PROMPTS if (text := getattr(body, name)) is not None},
        n=body.n or body.num_images_per_prompt,
        width=width,
        height=height,
        steps=body.num_inference_steps,
        guidance_scale=body.guidance_scale,
        max_sequence_length=body.max_sequence_length,
        seed=body.seed,
        rng_seed=body.rng_seed,
        adapter=adapter,
        lora_alphas=body.lora_alphas,
        image=files.get("image"),
        mask=files.get("mask"),
        strength=body.strength,
        format=form,
        quality=100 if body.output_compression is None else body.output_compression,
    )


def _shared(picture: GeneratedImage, wanted: ImageRequest) -> dict[str, Any]:
    return {
        "size": f"{picture.width}x{picture.height}",
        "output_format": wanted.format,
        "background": "opaque",
    }


def _item(picture: GeneratedImage) -> dict[str, Any]:
    encoded = base64.b64encode(picture.file).decode()
    return {"b64_json": encoded, "seed": picture.seed, "nsfw_content_detected": picture.blocked}
