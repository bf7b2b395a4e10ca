"""The task of a diffusion model: what it is asked, and what it answers."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from tensorgate.core.tasks import Task

ImageFormat = Literal["png", "jpeg", "webp"]


class ImageRequest(NamedTuple):
    """None leaves a setting to the model."""

    prompts: Mapping[str, str]
    """`prompt`, and any of `prompt_2`, `prompt_3` and their `negative_` forms."""
    n: int | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    max_sequence_length: int | None = None
    seed: int | None = None
    """Of the first picture, for noise as PyTorch draws it. Each further picture has the next."""
    rng_seed: int | None = None
    """In its place, for noise as OpenVINO GenAI draws it."""
    adapter: str | None = None
    """The alias of a LoRA adapter, or of a blend of them."""
    lora_alphas: Mapping[str, float] | None = None
    image: bytes | None = None
    """A picture file to start from."""
    mask: bytes | None = None
    """A picture file that shows which part of `image` to paint."""
    strength: float | None = None
    format: ImageFormat = "png"
    quality: int = 100
    """Of JPEG and WebP."""


class GeneratedImage(NamedTuple):
    file: bytes
    width: int
    height: int
    seed: int | None
    """What makes this picture again. None under `rng_seed`."""
    blocked: bool
    """Whether the model's safety checker has replaced it with a black one."""


def _request_size(request: ImageRequest) -> int:
    return sum(map(len, (*request.prompts.values(), request.image or b"", request.mask or b"")))


GENERATE_IMAGES: Task[ImageRequest, GeneratedImage] = Task(
    "image_generation",
    ImageRequest,
    GeneratedImage,
    streams=True,
    route="/v1/images/generations",
    size=_request_size,
)
"""Its stream has each picture as soon as that is made."""
