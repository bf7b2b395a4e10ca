"""Picture files, decoded to `[height, width, channels]` with OpenCV's channels: grey, BGR or BGRA."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Array, Dim, from_base64
from tensorgate.errors import Error, InvalidArgument, TooLarge, Unimplemented, brief

MAX_PIXELS = 2**26
_ONE = 2048
"""OpenCV blends 8-bit pixels in fixed point, with weights of 11 bits."""

Image.init()
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
"""Pillow cannot draw these, or may run Ghostscript to do so."""
_FORMATS = [name for name in Image.ID if name not in _NOT_PICTURES]
_ONLY_OPENCV = re.compile(
    rb"PF\s+(\d{1,9})\s+(\d{1,9})\s"
    rb"|P7\n(?:#.*\n)*WIDTH (\d{1,9})\nHEIGHT (\d{1,9})\n(?:(?!WIDTH|HEIGHT)[A-Z#].*\n)*?ENDHDR\n"
    rb"|#\?(?:RADIANCE|RGBE)\n(?:.{1,120}\n)+\n-Y (\d{1,9}) \+X (\d{1,9})\n"
)
"""The headers of colour PFM, PAM and Radiance HDR, with the two sides of the picture."""
_BASE64 = re.compile(rb"(data:[^,]{0,100};base64,)?(?=[\w+/-]{16})")
_AS_STORED = False, 1, 1
_TURNS = {  # by EXIF orientation: whether to swap the axes, then the steps of the rows and of the columns
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Picture:
    """One picture file, as it is or in base64.

    Only its header is read until `decode`, so sizes can be checked before memory is spent on them. A file
    with several frames stands for its first. Every failure is an `Error` that begins with `label`.
    """

    def __init__(self, file: bytes, label: str = "the picture") -> None:
        self.label = label
        self._image: ImageFile.ImageFile | None = None
        with self._reading():
            self._file = file = from_base64(file[text.end() :]) if (text := _BASE64.match(file)) else file
            if header := _ONLY_OPENCV.match(file[:4096]):
                width, height = (int(side) for side in header.groups() if side)
            else:
                self._image = Image.open(io.BytesIO(file), formats=_FORMATS)
                width, height = self._image.size
        self.stored_size = width, height
        """Before it is turned upright."""
        self.pixel_count = width * height
        if self.pixel_count > MAX_PIXELS:
            raise TooLarge(f"{label} has {width} x {height} pixels; the limit is {MAX_PIXELS}")
        self.is_grey = bool(self._image and self._image.mode.partition(";")[0] in ("1", "L", "I", "F"))

    def decode(self, *, upright: bool = True, full_depth: bool = False) -> Array:
        """The pixels, with the file's own channels, and in 8 bits unless `full_depth`. Call it once."""
        with self._reading(), headroom.claim(self.pixel_count * (32 if full_depth else 16)):
            if (image := self._image) is None:
                return self._by_opencv(full_depth)
            with image:
                # Pillow keeps only the upper 8 bits of a colour.
                is_deep = any(re.search(r";16[BLN]|65535\)", str(tile.args)) for tile in image.tile)
                if full_depth and is_deep and not self.is_grey:
                    pixels = self._by_opencv(full_depth)
                    image.load()  # which turns a TIFF, as OpenCV has, and drops its orientation
                else:
                    pixels = self._by_pillow(image, full_depth)
                return _upright(pixels, image) if upright else pixels

    def decode_for(
        self, height: Dim, width: Dim, *, upright: bool, full_depth: bool
    ) -> tuple[Array, tuple[int, int]]:
        """Like `decode`, for a picture that is about to be resized. It also returns its height and width.

        Copying a photograph out of Pillow takes nearly as long as decoding it. So a JPEG that is far larger
        than a fixed size gives only the rows and columns that `resize` will read.
        """
        image = self._image
        if not (
            isinstance(height, int)
            and isinstance(width, int)
            and image
            and (image.format, image.mode) in (("JPEG", "RGB"), ("MPO", "RGB"))
            and 0 < 4 * min(height, width) <= 4 * max(height, width) <= min(image.size)
        ):
            pixels = self.decode(upright=upright, full_depth=full_depth)
            return pixels, (pixels.shape[0], pixels.shape[1])
        with self._reading(), headroom.claim(self.pixel_count * 16), image:
            image.load()
            swap, down, across = _turn(image) if upright else _AS_STORED
            tall, wide = image.size if swap else image.size[::-1]
            rows = np.arange(tall)[::down][_read_places(tall, height)]
            columns = np.arange(wide)[::across][_read_places(wide, width)]
            pixels = _gather(image, columns, rows).swapaxes(0, 1) if swap else _gather(image, rows, columns)
            return pixels, (tall, wide)

    def as_image(self) -> Image.Image:
        """Pillow's own picture, upright and in the file's mode. Call it in place of `decode`."""
        with self._reading():
            if (image := self._image) is None:
                return Image.fromarray(with_channels(self._by_opencv(full_depth=False), 3)[..., ::-1])
            image.load()
            with suppress(Exception):  # damaged EXIF
                ImageOps.exif_transpose(image, in_place=True)
            return image

    def as_8_bit_image(self) -> Image.Image:
        """`as_image`, safe to convert. Pillow would clip a grey of 16 bits, which leaves a white picture."""
        return Image.fromarray(self.decode()[..., 0]) if self.is_grey else self.as_image()

    def _by_pillow(self, image: Image.Image, full_depth: bool) -> Array:
        image.load()
        if self.is_grey and image.mode not in ("1", "L"):
            grey: Array = np.asarray(image)[..., None]
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
                return grey.astype(np.uint16) if full_depth else (grey >> 8).astype(np.uint8)
            if full_depth:
                return grey
        mode = "L" if self.is_grey else "RGBA" if image.has_transparency_data else "RGB"
        converted = image if image.mode == mode else image.convert(mode)
        data = converted.tobytes("raw", mode.replace("RGB", "BGR"))
        return np.frombuffer(data, np.uint8).reshape(image.height, image.width, len(mode))

    def _by_opencv(self, full_depth: bool) -> Array:
        try:
            import cv2
        except ModuleNotFoundError:
            raise Unimplemented(
                f"{self.label} is a PAM, PFM or HDR file, or has 16-bit colour, and the server lacks OpenCV; "
                "send a PNG of 8 bits, or install it with: pip install 'tensorgate[opencv]'"
            ) from None
        flags = cv2.IMREAD_UNCHANGED if full_depth else cv2.IMREAD_ANYCOLOR
        if (pixels := cv2.imdecode(np.frombuffer(self._file, np.uint8), flags)) is None:
            raise ValueError("OpenCV cannot read it")
        return np.atleast_3d(pixels)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except UnidentifiedImageError:
            raise InvalidArgument(
                f"{self.label} is not a file in a known picture format, such as JPEG, PNG, WebP or TIFF"
            ) from None
        except Image.DecompressionBombError:
            raise TooLarge(f"{self.label} has too many pixels; the limit is {MAX_PIXELS}") from None
        except Exception as error:  # Pillow has no one type for a damaged file
            raise InvalidArgument(f"{self.label} is damaged: {brief(str(error))}") from None


def with_channels(pixels: Array, count: int) -> Array:
    """As grey, grey and alpha, BGR or BGRA. Like Pillow and OpenCV, it drops an alpha without blending."""
    if (own := pixels.shape[2]) == count:
        return pixels
    if own < 3:
        result = pixels[..., :1].repeat(1 if count < 3 else 3, axis=2)
    elif count < 3:  # the weights of ITU-R 601, in 16 bits
        grey = np.einsum("hwc,c", pixels[..., :3], np.array([7471, 38470, 19595], np.uint32))
        result = ((grey + 2**15) // 2**16).astype(pixels.dtype)[..., None]
    else:
        result = pixels[..., :3]
    if count % 2:
        return result
    opaque = np.full_like(result[..., :1], 65535 if pixels.dtype == np.uint16 else 255)
    return np.concatenate([result, opaque if own % 2 else pixels[..., -1:]], axis=2)


def _upright(pixels: Array, image: Image.Image) -> Array:
    swap, rows, columns = _turn(image)
    return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]


def _turn(image: Image.Image) -> tuple[bool, int, int]:
    with suppress(Exception):  # viewers show a picture as stored if its EXIF is damaged or has no orientation
        return _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    return _AS_STORED


def _gather(image: Image.Image, rows: Array, columns: Array) -> Array:
    """These rows and columns of an RGB picture, as BGR."""
    strips = Image.new("RGB", (image.width, len(rows)))
    for place, row in enumerate(rows.tolist()):
        strips.paste(image.crop((0, row, image.width, row + 1)), (0, place))
    return np.asarray(strips).take(columns, 1)[..., ::-1]


def resize(
    pixels: Array,
    height: int,
    width: int,
    dtype: np.dtype[Any] | None = None,
    whole: tuple[int, int] | None = None,
) -> Array:
    """Resize `[height, width, channels]` as if it had first been cast to `dtype`.

    `whole` is the size that `Picture.decode_for` returned with these pixels.

    This is the arithmetic of OpenCV's `INTER_LINEAR`, which models were tuned against. Each result pixel
    blends the four nearest source pixels, however much the picture shrinks. Pillow's bilinear filter averages
    all that the pixel covers, and so gives other numbers.
    """
    dtype = pixels.dtype if dtype is None else dtype
    if dtype.kind in "iu" and not np.can_cast(pixels.dtype, dtype):
        limits = np.iinfo(dtype)
        pixels = pixels.clip(limits.min, limits.max)
    tall, wide = whole or pixels.shape[:2]
    if (tall, wide) == (height, width):
        return pixels.astype(dtype, copy=False)

    channels = pixels.shape[2]
    top, bottom, down = _neighbours(tall, height)
    left, right, across = _neighbours(wide, width)
    if (tall, wide) != pixels.shape[:2]:
        top, bottom = _read_places(tall, height).searchsorted([top, bottom])
        left, right = _read_places(wide, width).searchsorted([left, right])
    across[left == right] = 0
    # Rows are handled flat, so that NumPy's inner loops are long.
    left, right = ((side[:, None] * channels + np.arange(channels)).ravel() for side in (left, right))
    across, down = across.repeat(channels), down[:, None]
    weights = [1 - across, across, 1 - down, down]
    work = np.int32 if dtype == np.uint8 else np.float64 if dtype.itemsize > 4 else np.float32
    if dtype == np.uint8:
        weights = [np.rint(weight * _ONE).astype(work) for weight in weights]

    needed, places = np.unique(np.concatenate([top, bottom]), return_inverse=True)
    rows = pixels.reshape(len(pixels), -1)[needed]
    rows = rows.take(left, 1).astype(work) * weights[0] + rows.take(right, 1).astype(work) * weights[1]
    upper, lower = rows[places[:height]], rows[places[height:]]
    if dtype == np.uint8:
        blend = (((upper >> 4) * weights[2] >> 16) + ((lower >> 4) * weights[3] >> 16) + 2) >> 2
    else:
        blend = upper * weights[2] + lower * weights[3]
        if dtype.kind in "iu":
            blend = np.rint(blend)
    result: Array = blend.astype(dtype, copy=False).reshape(height, width, channels)
    return result


def _read_places(source: int, target: int) -> Array:
    """The source pixels along one axis that have a share in the result, in order."""
    return np.union1d(*_neighbours(source, target)[:2])


def _neighbours(source: int, target: int) -> tuple[Array, Array, Array]:
    """For each result pixel along one axis: the source pixels on either side, and the share of the second."""
    centres = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    first = before.astype(np.intp)
    return first.clip(0, source - 1), (first + 1).clip(0, source - 1), centres - before
