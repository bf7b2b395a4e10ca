"""OpenCV is the standard here, because OVMS decodes and resizes with it."""

import io
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tensorgate.core.decoding import MAX_PICTURES, decode_bytes
from tensorgate.core.decoding.pictures import Picture, resize
from tensorgate.core.tensors import ANY, BF16, Span, TensorSpec, from_strings
from tensorgate.errors import InvalidArgument, TooLarge

CAT = (Path(__file__).parents[1] / "examples/resnet/cat.jpg").read_bytes()


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def saved(mode="RGB", kind="PNG", size=(6, 9), **options):
    image = Image.fromarray(noise(*size, 4))
    image = Image.fromarray(noise(*size).astype(np.uint16) * 257) if mode == "I;16" else image
    image = image if "A" in mode or mode == "I;16" else image.convert("RGB")
    image.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def by_opencv(file):
    return np.atleast_3d(cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED))


def decode(files, shape, dtype=np.float32, layout=None):
    return decode_bytes("x", from_strings(files, [len(files)]), TensorSpec(np.dtype(dtype), shape, layout))


def claiming(width, height):
    """A PNG whose header is all that is true of it."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (file := saved())[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def rotated():
    (exif := Image.Exif())[0x0112] = 6
    return saved(kind="JPEG", exif=exif)


FILES = {
    **{f"png {mode}": saved(mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")},
    "png palette with a clear colour": saved("P", transparency=0),
    "png with a clear colour": saved(transparency=tuple(noise(4)[:3].tolist())),
    "png grey with a clear shade": saved("L", transparency=0),
    "jpeg photograph": CAT,
    "jpeg grey": saved("L", "JPEG"),
    "jpeg progressive": saved(kind="JPEG", progressive=True),
    "jpeg rotated": rotated(),
    "bmp": saved(kind="BMP"),
    "webp": saved(kind="WEBP", lossless=True),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_decode_to_opencvs_pixels(kind):
    np.testing.assert_array_equal(
        Picture(FILES[kind]).decode(upright=False, full_depth=True), by_opencv(FILES[kind]), strict=True
    )


def test_a_cmyk_jpeg_decodes_to_nearly_opencvs_pixels():
    file = saved("CMYK", "JPEG")
    np.testing.assert_allclose(Picture(file).decode().astype(int), by_opencv(file), atol=2)


SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))


@pytest.mark.parametrize(
    ("dtype", "error"), [("uint8", 0), ("float32", 0.01), ("float64", 0.01), ("int16", 1)]
)
@given(source=SIZES, target=SIZES, channels=st.sampled_from([1, 3, 4]))
def test_resizing_gives_opencvs_numbers(dtype, error, source, target, channels):
    pixels = noise(*source, channels)
    got = resize(pixels, *target, np.dtype(dtype))
    expected = np.atleast_3d(cv2.resize(pixels.astype(dtype), target[::-1]))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype(float), expected, rtol=0, atol=error)


@pytest.mark.parametrize("layout", [None, "NHWC", "N...", "N...HWC", "?HWC"])
def test_pictures_of_any_size_are_cast_and_then_resized_to_a_fixed_input(layout):
    expected = [cv2.resize(by_opencv(file).astype(np.float32), (32, 24)) for file in (CAT, saved())]
    np.testing.assert_allclose(decode([CAT, saved()], (ANY, 24, 32, 3), layout=layout), expected, atol=0.01)


@pytest.mark.parametrize("orientation", range(1, 9))
@given(source=st.tuples(*[st.integers(36, 90)] * 2), target=st.tuples(*[st.integers(1, 9)] * 2))
def test_a_photograph_that_shrinks_far_is_turned_and_resized_as_in_opencv(orientation, source, target):
    (exif := Image.Exif())[0x0112] = orientation
    file = saved(kind="JPEG", size=source, exif=exif)
    upright = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
    pixels, whole = Picture(file).decode_for(*target, upright=True, full_depth=False)
    assert pixels.shape[0] < whole[0] == len(upright)
    [got] = decode([file], (ANY, *target, 3), np.uint8)
    np.testing.assert_array_equal(got, cv2.resize(upright, target[::-1]))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, BF16, np.int64])
def test_a_cast_saturates_and_never_wraps(dtype):
    expected = by_opencv(saved()).clip(0, 127 if dtype is np.int8 else 255)
    got = decode([saved()], (1, 6, 9, 3), dtype)
    assert (got.dtype, got[0].tolist()) == (dtype, expected.tolist())


def test_a_range_takes_the_first_pictures_size_as_far_as_it_allows():
    assert decode([saved(), CAT], (2, Span(1, 50), Span(20, 50), 3)).shape == (2, 6, 20, 3)


def test_a_free_size_is_kept_and_must_be_shared():
    assert decode([saved(), saved()], (ANY,) * 4).shape == (2, 6, 9, 3)
    with pytest.raises(InvalidArgument, match=r"picture 1 .* 300 high and 451 wide; expected 6 and 9"):
        decode([saved(), CAT], (ANY, ANY, ANY, 3))


@pytest.mark.parametrize("count", [0, 2])
def test_an_input_that_a_pipeline_splits_gets_one_picture_in_each_part(count):
    assert decode([CAT] * count, (ANY, 1, 4, 5, 3), layout="N?HWC").shape == (count, 1, 4, 5, 3)


@pytest.mark.parametrize(
    ("files", "shape", "layout", "error", "message"),
    [
        ([b""], (1, 4, 4, 3), None, InvalidArgument, "picture 0 of input 'x' is not a file .* JPEG, PNG"),
        (
            [b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n"],
            (1, 4, 4, 3),
            None,
            InvalidArgument,
            "is not a file",
        ),
        ([b"A" * 17 + b"!"], (1, 4, 4, 3), None, InvalidArgument, "damaged.*base64"),
        ([b"PF\n9000 9000\n-1\n"], (1, 4, 4, 3), None, TooLarge, "9000 x 9000"),
        ([CAT, CAT[:9000]], (2, 4, 4, 3), None, InvalidArgument, "picture 1 .* damaged"),
        ([CAT], (1, 3, 224, 224), None, InvalidArgument, "set its layout to NHWC:NCHW"),
        ([CAT], (1, 3, 3, 3), "NCHW", InvalidArgument, "layout to NHWC:NCHW"),
        ([CAT], (1, 4), None, InvalidArgument, "has type BYTES; expected FP32"),
        ([CAT], None, None, InvalidArgument, "has type BYTES; expected FP32"),
        ([claiming(9000, 9000)], (1, 4, 4, 3), None, TooLarge, "9000 x 9000"),
        ([claiming(2**30, 2**30)], (1, 4, 4, 3), None, TooLarge, "too many pixels"),
        ([claiming(8000, 8000)] * 20, (ANY, 4, 4, 3), None, TooLarge, "1280000000 pixels"),
        ([saved()] * 100, (ANY, 1000, 1000, 3), None, TooLarge, "would decode to"),
        ([b""] * (MAX_PICTURES + 1), (ANY, 4, 4, 3), None, TooLarge, "4097 pictures"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(files, shape, layout, error, message):
    with pytest.raises(error, match=message):
        decode(files, shape, layout=layout)


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_decoded_or_refused_but_never_a_fault_of_ours(kind, place, damage):
    file = FILES[kind][:place] + damage + FILES[kind][place + len(damage) :]
    with suppress(InvalidArgument, TooLarge):
        assert decode([file], (1, 4, 4, ANY)).shape[:3] == (1, 4, 4)


@given(st.lists(st.binary(max_size=9), max_size=5))
def test_strings_become_rows_that_end_in_zeros(strings):
    width = max(map(len, strings), default=0) + 1
    got = decode(strings, (ANY, ANY), np.uint8)
    assert got.shape == (len(strings), width)
    assert [row.tobytes() for row in got] == [string.ljust(width, b"\0") for string in strings]


def test_strings_must_be_a_flat_list_that_pads_to_a_sane_size():
    with pytest.raises(InvalidArgument, match=r"must be \[N\]"):
        decode_bytes("x", from_strings([b"a"], [1, 1]), TensorSpec(np.dtype(np.uint8), (ANY, ANY)))
    with pytest.raises(TooLarge):
        decode([b"a" * 2**20] + [b""] * 2000, (ANY, ANY), np.uint8)
