"""Makes a model's input from a picture, as its image processor in Transformers does, or timm."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from tensorgate.backends.huggingface import CONFIG, read_object
from tensorgate.backends.huggingface.image_processors import (
    BICUBIC,
    DEFAULTS,
    IMAGENET,
    PREPROCESSOR,
    family_of,
)
from tensorgate.backends.predictors.resampling import resize_as_torchvision
from tensorgate.config.generative import Count
from tensorgate.core.decoding.pictures import MAX_PIXELS
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument

MAX_SIDE = 2**16
MAX_INPUT_PIXELS = 2**22
"""Of what the model gets, where its size follows the picture's."""

Sides = tuple[int, int]
"""The width and the height, in Pillow's order."""
Share = Annotated[float, Meta(gt=0)]


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    height: Count | None = None
    width: Count | None = None
    shortest_edge: Count | None = None
    longest_edge: Count | None = None
    max_height: Count | None = None
    max_width: Count | None = None


AnySize = Count | Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)] | Size
"""With `tuple[Count, Count]` in this union, msgspec 0.23 crashes the garbage collector."""


class Settings(Struct, frozen=True):
    """preprocessor_config.json, over the defaults of its family."""

    family: str
    image_processor_type: str = ""
    """Transformers has each processor twice. The name of the one on torchvision ends in Fast."""
    do_resize: bool = True
    size: AnySize = 224
    max_size: Count | None = None
    default_to_square: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = BICUBIC  # type: ignore[assignment]
    crop_pct: Share | None = None
    do_center_crop: bool = False
    crop_size: AnySize = 224
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5
    include_top: bool = False
    do_flip_channel_order: bool = False
    do_pad: bool = False
    pad_size: AnySize | None = None

    def __call__(self, image: Image.Image) -> tuple[Array, Array]:
        # DINOv3 alone resizes floats, and so does not round what it has blended.
        planes = [plane.convert("F") for plane in image.split()] if self.family == "DINOv3ViT" else [image]
        pixels = np.dstack([_numbers(self._shaped(plane)) for plane in planes])
        if self.do_rescale:
            pixels *= self.rescale_factor
            pixels -= self.rescale_offset
        if self.do_normalize and self.family != "MobileViT":
            pixels = _normalized(pixels, self.image_mean, self.image_std)
        if self.include_top:
            pixels = _normalized(pixels, 0, self.image_std)
        pixels = pixels.transpose(2, 0, 1)[:: -1 if self.do_flip_channel_order else 1]
        mask = np.ones(pixels.shape[1:], bool)
        if not (self.do_pad and self.pad_size):
            return pixels, mask
        right, below = np.subtract(_sides(self.pad_size), mask.shape[::-1])
        if min(right, below) < 0:
            raise InvalidArgument("is larger than the preprocessor's pad_size after resizing")
        return np.pad(pixels, ((0, 0), (0, below), (0, right))), np.pad(mask, ((0, below), (0, right)))

    def _shaped(self, image: Image.Image) -> Image.Image:
        size, fast = self.size, self.image_processor_type.endswith("Fast")
        resize, whole = (resize_as_torchvision, math.trunc) if fast else (Image.Image.resize, math.floor)
        if isinstance(size, int) and not self.default_to_square:
            size = Size(shortest_edge=size, longest_edge=self.max_size)
        if self.do_resize and self.family == "ConvNext" and isinstance(size, Size) and size.shortest_edge:
            side, share = size.shortest_edge, self.crop_pct or 1
            wider = _with_shorter(image.size, int(side / share)) if side < 384 else (side, side)
            image = _cropped(resize(image, _checked(image, wider), self.resample), (side, side), whole)
        elif self.do_resize:
            image = resize(image, _checked(image, self._target(size, image.size)), self.resample)
        return _cropped(image, _sides(self.crop_size), whole) if self.do_center_crop else image

    def _target(self, size: AnySize, own: Sides) -> Sides:
        shorter = size.shortest_edge if isinstance(size, Size) else None
        if self.family == "PoolFormer" and self.crop_pct:
            width, height = (int(side / self.crop_pct) for side in _sides(shorter or size))
            return _with_shorter(own, width) if width == height else (width, height)
        if self.family == "Levit" and shorter:
            return _with_shorter(own, int(256 / 224 * shorter))
        if isinstance(size, Size) and shorter and size.longest_edge:
            return _within(own, shorter, size.longest_edge, self.family == "Yolos")
        if isinstance(size, Size) and size.max_height and size.max_width:
            scale = min(size.max_width / own[0], size.max_height / own[1])
            return int(own[0] * scale), int(own[1] * scale)
        return _with_shorter(own, shorter) if shorter else _sides(size)


class TimmSettings(Struct, frozen=True):
    """The `pretrained_cfg` in timm's config.json. Its `test_` sizes are unused, as in Transformers."""

    family: str
    input_size: tuple[Literal[3], Count, Count] = (3, 224, 224)
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    crop_pct: Share = 0.875
    crop_mode: str = "center"
    mean: list[float] = msgspec.field(default_factory=IMAGENET["image_mean"].copy)
    std: list[float] = msgspec.field(default_factory=IMAGENET["image_std"].copy)

    def __call__(self, image: Image.Image) -> tuple[Array, Array]:
        _, height, width = self.input_size
        target = math.floor(width / self.crop_pct), math.floor(height / self.crop_pct)
        if self.crop_mode == "center" and target[0] == target[1]:
            target = _with_shorter(image.size, target[0])
        elif self.crop_mode != "squash":
            ratios = image.width / target[0], image.height / target[1]
            ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
            target = round(image.width / ratio), round(image.height / ratio)
        image = image.resize(_checked(image, target), Image.Resampling[self.interpolation.upper()])
        if image.width < width or image.height < height:
            fill = np.broadcast_to(self.mean if self.crop_mode == "border" else 0, 3)
            sides = max(width, image.width), max(height, image.height)
            canvas = Image.new("RGB", sides, tuple(round(255 * each) for each in fill.tolist()))
            canvas.paste(image, ((sides[0] - image.width) // 2, (sides[1] - image.height) // 2))
            image = canvas
        pixels = _normalized(_numbers(_cropped(image, (width, height), round)) / 255, self.mean, self.std)
        return pixels.transpose(2, 0, 1), np.ones((height, width), bool)


def read_preprocessor(folder: Path) -> Settings | TimmSettings:
    """Called with an RGB picture, it gives `[3, height, width]` numbers and a mask of what is not padding."""
    timm = read_object(folder / CONFIG).get("pretrained_cfg")
    stated = timm if isinstance(timm, dict) else read_object(folder / PREPROCESSOR)
    stated = {key: value for key, value in stated.items() if value is not None}
    try:
        if isinstance(timm, dict):
            return msgspec.convert(stated | {"family": "timm"}, TimmSettings)
        if (family := family_of(stated)) not in DEFAULTS:
            raise ConfigError(f"{PREPROCESSOR} must name the image processor of {', '.join(DEFAULTS)}")
        return msgspec.convert({**DEFAULTS[family], **stated, "family": family}, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the settings of the model's preprocessor are not supported: {error}") from None


def _sides(size: AnySize) -> Sides:
    """A pair in a file has the height first."""
    if not isinstance(size, Size):
        return (size, size) if isinstance(size, int) else (size[1], size[0])
    if not (size.width and size.height):
        raise ConfigError(f"{PREPROCESSOR} has a size that its processor does not take: {size}")
    return size.width, size.height


def _with_shorter(own: Sides, shorter: int, exact: float | None = None) -> Sides:
    longer = int((exact or shorter) * max(own) / min(own))
    return (shorter, longer) if own[0] <= own[1] else (longer, shorter)


def _within(own: Sides, shorter: int, longer: int, in_patches: bool) -> Sides:
    """DETR's rule: the shorter side is met, unless the longer one would pass its limit."""
    exact = longer * min(own) / max(own) if max(own) / min(own) * shorter > longer else shorter
    width, height = _with_shorter(own, round(exact), exact)
    if own[0] == own[1]:
        width = height = round(exact)
    elif round(exact) == min(own) and not (in_patches and own[0] < own[1]):
        width, height = own
    return (width - width % 16, height - height % 16) if in_patches else (width, height)


def _checked(image: Image.Image, sides: Sides) -> Sides:
    """The size that a picture is about to be given."""
    if max(image.size) > MAX_SIDE or not 0 < sides[0] * sides[1] <= MAX_PIXELS:
        raise InvalidArgument(f"is too long and narrow to be resized to {sides[0]} x {sides[1]}; crop it")
    return sides


def _cropped(image: Image.Image, sides: Sides, whole: Callable[[float], int]) -> Image.Image:
    """The middle, with black around a picture that is smaller."""
    left, top = (whole((own - side) / 2) for own, side in zip(image.size, sides, strict=True))
    return image.crop((left, top, left + sides[0], top + sides[1]))


def _numbers(image: Image.Image) -> Array:
    if image.width * image.height > MAX_INPUT_PIXELS:
        raise InvalidArgument(
            f"would give the model over {MAX_INPUT_PIXELS} pixels; crop it or scale it down"
        )
    return np.array(image, np.float32)


def _normalized(pixels: Array, mean: Any, deviation: Any) -> Array:
    result: Array = (pixels - np.asarray(mean, np.float32)) / np.asarray(deviation, np.float32)
    return result
