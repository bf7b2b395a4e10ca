"""What a projector is given for a picture file."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from tensorgate.backends.llama_cpp.projector import decoded
from tensorgate.core.decoding.pictures import Picture

GREYS = np.uint8([[10, 90, 255], [200, 0, 40]])


def seen(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    bitmap = decoded(Picture(file.getvalue()), file.getvalue())
    return np.frombuffer(bitmap.rgb, np.uint8).reshape(*bitmap.size[::-1], 3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("pixels", [GREYS, GREYS * np.uint16(257), np.dstack([GREYS] * 3)])
def test_a_picture_looks_the_same_in_any_depth_and_is_upright(pixels, kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 8
    np.testing.assert_array_equal(seen(pixels, kind), np.dstack([GREYS] * 3))
    np.testing.assert_array_equal(seen(pixels, exif=exif), np.dstack([np.rot90(GREYS)] * 3))


def test_what_is_transparent_becomes_white():
    assert seen(np.uint8([[[9, 0, 0, 0], [9, 0, 0, 255]]])).tolist() == [[[255, 255, 255], [9, 0, 0]]]
