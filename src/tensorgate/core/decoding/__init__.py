"""Turns a BYTES tensor into the numbers that an input takes: rows of text, or a batch of pictures."""

import math

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import ANY, Array, Dim, TensorSpec, dtype_name, format_shape, nearest_size
from tensorgate.errors import InvalidArgument, TooLarge

MAX_DECODED_BYTES = 2**30
MAX_PICTURES = 4096
MAX_TOTAL_PIXELS = 2**30
"""In all the pictures of one input, before resizing. A small file can claim a great many."""
_RESIZING_BYTES = 48
"""For each value of the picture that is being resized."""


def decode_bytes(name: str, encoded: Array, spec: TensorSpec, as_ovms: bool = False) -> Array:
    """The caller checks the result against the spec, as it would any other tensor.

    Pictures come upright and with the input's channels, or with `as_ovms` exactly as they are stored.
    """
    shape = spec.shape or ()
    is_text = len(shape) == 2 and spec.dtype == np.uint8
    is_picture = (len(shape) == 4 or (len(shape) == 5 and _fits(shape[1], 1))) and spec.dtype != np.bool_
    if not (is_text or is_picture):
        raise InvalidArgument(f"input {name!r} has type BYTES; expected {dtype_name(spec.dtype)}")
    if is_picture and encoded.shape[1:] == (1,):  # as Triton's clients batch files
        encoded = encoded[:, 0]
    if encoded.ndim != 1:
        raise InvalidArgument(
            f"input {name!r} has shape {format_shape(encoded.shape)}; "
            f"as BYTES it must be [N], with one {'string' if is_text else 'picture file'} for each row"
        )
    if is_text:
        with headroom.claim():
            return _text_rows(name, encoded)
    _check_layout(name, spec.layout or "N...", len(shape))
    with headroom.claim():
        pictures = _pictures(name, encoded, spec, as_ovms, *shape[-3:])
    return pictures if len(shape) == 4 else pictures[:, None]


def _text_rows(name: str, strings: Array) -> Array:
    """Every row ends in at least one zero."""
    width = max(map(len, strings), default=0) + 1
    _check_size(name, (len(strings), width), 1)
    headroom.take(len(strings) * width)
    return strings.astype(f"S{width}").view(np.uint8).reshape(len(strings), width)


def _pictures(
    name: str, files: Array, spec: TensorSpec, as_ovms: bool, height: Dim, width: Dim, channels: Dim
) -> Array:
    from tensorgate.core.decoding.pictures import Picture, resize, with_channels

    if len(files) > MAX_PICTURES:
        raise TooLarge(f"input {name!r} has {len(files)} pictures; the limit is {MAX_PICTURES}")
    if not len(files):
        return np.empty((0, *(nearest_size(dim, 0) for dim in (height, width, channels))), spec.dtype)
    pictures = [Picture(file, f"picture {index} of input {name!r}") for index, file in enumerate(files)]
    if (pixels := sum(picture.pixel_count for picture in pictures)) > MAX_TOTAL_PIXELS:
        raise TooLarge(
            f"the pictures of input {name!r} have {pixels} pixels; the limit is {MAX_TOTAL_PIXELS}"
        )

    if not 1 <= nearest_size(channels, 3) <= 4:
        raise InvalidArgument(
            f"input {name!r} is {spec}, but a picture has 1 to 4 channels, which come last; "
            "if the model takes channels first, set its layout to NHWC:NCHW"
        )

    batch: Array = np.empty(0)
    # An input that can hold 16-bit grey as it is may well be meant for depth maps or scans.
    takes_deep_grey = _fits(channels, 1) and np.can_cast(np.uint16, spec.dtype)
    for index, picture in enumerate(pictures):
        full_depth = as_ovms or spec.dtype == np.uint16 or (takes_deep_grey and picture.is_grey)
        own, whole = picture.decode_for(height, width, upright=not as_ovms, full_depth=full_depth)
        if not index:
            shape = (len(pictures), *map(nearest_size, (height, width, channels), own.shape))
            _check_size(name, shape, spec.dtype.itemsize)
            headroom.take(math.prod(shape) * spec.dtype.itemsize + _RESIZING_BYTES * math.prod(shape[1:]))
            batch = np.empty(shape, spec.dtype)
        rows, columns, depth = batch.shape[1:]
        if as_ovms and own.shape[2] != depth:
            raise InvalidArgument(
                f"{picture.label} has {own.shape[2]} channels; expected {depth}, for {spec}"
            )
        if ANY in (height, width) and own.shape[:2] != (rows, columns):
            raise InvalidArgument(
                f"{picture.label} is {own.shape[0]} high and {own.shape[1]} wide; expected {rows} and "
                f"{columns}, since pictures are not resized for an input whose height or width is -1"
            )
        batch[index] = resize(with_channels(own, depth), rows, columns, spec.dtype, whole)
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


def _fits(dim: Dim, size: int) -> bool:
    return nearest_size(dim, size) == size
