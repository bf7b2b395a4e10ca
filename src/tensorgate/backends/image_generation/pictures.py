"""The pictures of a request as a pipeline takes them, and its results as files."""

import io

import numpy as np
from PIL import Image

from tensorgate.core.decoding.pictures import Picture, with_channels
from tensorgate.core.tasks.images import ImageFormat
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument

Sides = tuple[int, int]
"""The width and the height."""


def read_sources(image: bytes, mask: bytes | None) -> list[Image.Image]:
    """The picture in RGB, and then a grey mask that is white where to paint, if there is one.

    As for OpenAI, what is transparent is painted, in the picture itself if no mask comes with it. A mask
    with nothing transparent is read as OVMS and Diffusers do, by what is white.
    """
    pixels = Picture(image, "the image").decode()
    marks = pixels if mask is None else Picture(mask, "the mask").decode()
    picture = Image.fromarray(with_channels(pixels, 3)[..., ::-1])
    if marks.shape[2] == 4 and marks[..., 3].min() < 128:
        return [picture, Image.fromarray(255 - marks[..., 3])]
    if mask is None:
        return [picture]
    if (grey := with_channels(marks, 1)[..., 0]).max() < 128:
        raise InvalidArgument("the mask marks nothing; make the part to paint transparent, or white")
    return [picture, Image.fromarray(grey)]


def as_batch(picture: Image.Image, size: Sides) -> Array:
    """`[1, height, width, 3]`, resized with Diffusers' filter and not GenAI's."""
    return np.array(picture.resize(size, Image.Resampling.LANCZOS).convert("RGB"))[None]


def encoded(picture: Image.Image, form: ImageFormat, quality: int) -> bytes:
    picture.save(file := io.BytesIO(), form, quality=quality)
    return file.getvalue()
