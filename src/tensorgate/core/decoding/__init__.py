"""Turns a BYTES tensor into the numbers that an input takes: rows of text, or a batch of pictures."""

import math

import numpy as np

from tensorgate.core.tensors import ANY, Array, Dim, TensorSpec, dtype_name, format_shape
from tensorgate.errors import InvalidArgument, TooLarge

MAX_DECODED_BYTES = 2**30
MAX_PICTURES = 4096
MAX_TOTAL_PIXELS = 2**30
"""In all the pictures of one input, before resizing. A small file can claim a great many."""


def decode_bytes(name: str, encoded: Array, spec: TensorSpec) -> Array:
    """The caller checks the result against the spec, as it would any other tensor."""
    shape = spec.shape or ()
    is_text = len(shape) == 2 and spec.dtype == np.uint8
    is_picture = (len(shape) == 4 or (len(shape) == 5 and _fits(shape[1], 1))) and spec.dtype != np.bool_
    if not (is_text or is_picture):
        raise InvalidArgument(f"input {name!r} has type BYTES; expected {dtype_name(spec.dtype)}")
    if encoded.ndim != 1:
        raise InvalidArgument(
            f"input {name!r} has shape {format_shape(encoded.shape)}; "
            f"as BYTES it must be [N], with one {'string' if is_text else 'picture file'} for each row"
        )
    if is_text:
        return _text_rows(name, encoded)
    _check_layout(name, spec.layout or "N...", len(shape))
    pictures = _pictures(name, encoded, spec, *shape[-3:])
    return pictures if len(shape) == 4 else pictures[:, None]


def _text_rows(name: str, strings: Array) -> Array:
    """Every row ends in at least one zero."""
    width = max(map(len, strings), default=0) + 1
    _check_size(name, (len(strings), width), 1)
    return strings.astype(f"S{width}").view(np.uint8).reshape(len(strings), width)


def _pictures(name: str, files: Array, spec: TensorSpec, height: Dim, width: Dim, channels: Dim) -> Array:
    from tensorgate.core.decoding.pictures import Picture
    from tensorgate.core.decoding.resizing import resize

    if len(files) > MAX_PICTURES:
        raise TooLarge(f"input {name!r} has {len(files)} pictures; the limit is {MAX_PICTURES}")
    if not len(files):
        return np.empty((0, _nearest(height, 0), _nearest(width, 0), _nearest(channels, 0)), spec.dtype)
    pictures = [Picture(file, f"picture {index} of input {name!r}") for index, file in enumerate(files)]
    if (pixels := sum(picture.height * picture.width for picture in pictures)) > MAX_TOTAL_PIXELS:
        raise TooLarge(
            f"the pictures of input {name!r} have {pixels} pixels; the limit is {MAX_TOTAL_PIXELS}"
        )

    first = pictures[0]
    size = (_nearest(height, first.height), _nearest(width, first.width))
    depth = _nearest(channels, first.channels)
    for picture in pictures:
        if picture.channels != depth:
            advice = "" if depth <= 4 else ". If the model takes channels first, set its layout to NHWC:NCHW"
            raise InvalidArgument(
                f"{picture.label} has {picture.channels} channels; expected {depth}, for {spec}{advice}"
            )
        if ANY in (height, width) and (picture.height, picture.width) != size:
            raise InvalidArgument(
                f"{picture.label} is {picture.height} high and {picture.width} wide; expected {size[0]} and "
                f"{size[1]}, since pictures are not resized for an input whose height or width is -1"
            )
    _check_size(name, (len(pictures), *size, depth), spec.dtype.itemsize)
    batch = np.empty((len(pictures), *size, depth), spec.dtype)
    for row, picture in zip(batch, pictures, strict=True):
        row[...] = resize(picture.decode(bgr=True), *size, spec.dtype)
    return batch


def _check_layout(name: str, layout: str, rank: int) -> None:
    wanted = "NHWC" if rank == 4 else "N?HWC"
    letters = layout.replace("...", "?" * (rank - len(layout) + 3))
    if len(letters) != rank or any(mine not in ("?", its) for mine, its in zip(letters, wanted, strict=True)):
        of_model = layout.replace("N?", "N") if rank == 5 else layout
        raise InvalidArgument(
            f"input {name!r} has layout {layout}, but pictures are decoded to {wanted}; "
            f"send numbers, or set the model's layout to NHWC:{of_model}"
        )


def _check_size(name: str, shape: tuple[int, ...], item_size: int) -> None:
    if math.prod(shape) * item_size > MAX_DECODED_BYTES:
        raise TooLarge(
            f"input {name!r} would decode to shape {format_shape(shape)}; "
            f"the limit is {MAX_DECODED_BYTES} bytes"
        )


def _nearest(dim: Dim, size: int) -> int:
    return dim if isinstance(dim, int) else max(dim.low, min(size, dim.high or size))


def _fits(dim: Dim, size: int) -> bool:
    return _nearest(dim, size) == size
