"""Picture files, decoded to the pixels that OpenCV's `imdecode` gives with `IMREAD_UNCHANGED`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, UnidentifiedImageError

from tensorgate.core.tensors import Array, Buffer
from tensorgate.errors import InvalidArgument, TooLarge, brief

FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
MAX_PIXELS = 2**26

_CHANNELS = {"L": 1, "I;16": 1, "RGB": 3, "RGBA": 4}


class Picture:
    """Only the header is read until `decode`, so sizes can be checked before memory is spent on them."""

    def __init__(self, file: Buffer, label: str = "the picture") -> None:
        self.label = label
        with self._reading():
            self._image = image = Image.open(io.BytesIO(file), formats=FORMATS)
        self.width, self.height = image.size
        if self.width * self.height > MAX_PIXELS:
            raise TooLarge(f"{label} has {self.width} x {self.height} pixels; the limit is {MAX_PIXELS}")
        if image.mode == "I;16":
            self._mode = "I;16"
        elif image.format == "PNG" and any(str(tile.args).endswith(";16B") for tile in image.tile):
            # Pillow would drop the lower 8 bits.
            raise InvalidArgument(f"{label} is a colour PNG with 16 bits a channel; save it with 8")
        elif image.mode in ("1", "L"):
            self._mode = "L"
        else:
            self._mode = "RGBA" if image.has_transparency_data else "RGB"
        self.channels = _CHANNELS[self._mode]

    def decode(self, *, bgr: bool = False) -> Array:
        """Read-only pixels as `[height, width, channels]`, with no regard to EXIF rotation. Call it once."""
        with self._reading():
            image = self._image if self._image.mode == self._mode else self._image.convert(self._mode)
            data = image.tobytes("raw", self._mode.replace("RGB", "BGR") if bgr else self._mode)
        self._image.close()
        dtype = np.uint16 if self._mode == "I;16" else np.uint8
        return np.frombuffer(data, dtype).reshape(self.height, self.width, self.channels)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError:
            raise InvalidArgument(
                f"{self.label} is not a file in one of the formats {', '.join(FORMATS)}"
            ) from None
        except Image.DecompressionBombError:
            raise TooLarge(f"{self.label} has too many pixels; the limit is {MAX_PIXELS}") from None
        except Exception as error:  # Pillow has no one type for a damaged file
            raise InvalidArgument(f"{self.label} is damaged: {brief(str(error))}") from None
