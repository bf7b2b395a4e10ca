"""Picture files through a model that returns its input, beside what Pillow and OpenCV make of them."""

import base64
import io

import cv2
import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.ovms import ovms, write_config
from tests.support.server import infer, serve

NOISE = np.random.default_rng(0).integers(2**16, size=(16, 24, 4), dtype=np.uint16)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
GRAPH = """
input_stream: "IMAGE:x"
output_stream: "IMAGE:y"
node { calculator: "ImageTransformationCalculator" input_stream: "IMAGE:x" output_stream: "IMAGE:y" }
"""


def saved(mode, kind, orientation=None, **options):
    if orientation:
        (options.setdefault("exif", Image.Exif()))[0x0112] = orientation
    image = Image.fromarray((NOISE >> 8).astype(np.uint8))
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(suffix, pixels):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def by_pillow(file, channels):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    pixels = np.atleast_3d(image.convert("RGBA").convert(MODES[channels]))
    return pixels[..., [2, 1, 0, 3][:channels]] if channels > 1 else pixels


def by_opencv(file, flags):
    return np.atleast_3d(cv2.imdecode(np.frombuffer(file, np.uint8), flags))


TURNED = {
    f"{kind} turned {orientation}": saved("RGB", kind, orientation)
    for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")
    for orientation in range(1, 9)
}
SHOWN_BY_PILLOW = {
    **TURNED,
    **{f"PNG {mode}": saved(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA")},
    **{f"JPEG {mode}": saved(mode, "JPEG", 6) for mode in ("L", "CMYK")},
    **{f"TIFF {mode}": saved(mode, "TIFF") for mode in ("1", "CMYK", "RGBA", "I")},
    **{
        kind: saved("RGB", kind)
        for kind in ("BMP", "DDS", "GIF", "ICO", "JPEG2000", "PCX", "PPM", "QOI", "SGI", "TGA")
    },
    "PNG with a clear colour": saved("P", "PNG", transparency=0),
    "GIF of two frames": saved("P", "GIF", save_all=True, append_images=[Image.new("P", (24, 16))]),
    "MPO": saved("RGB", "MPO", 8, save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    "JPEG with an orientation that does not exist": saved("RGB", "JPEG", 9),
}
DEEP = {
    f"{suffix} of {channels} x 16 bits": encoded(suffix, NOISE[..., :channels])
    for suffix, counts in ((".png", (1, 3, 4)), (".tiff", (1, 3)), (".pnm", (1, 3)))
    for channels in counts
}
SHOWN_BY_OPENCV = {
    **DEEP,
    **{
        suffix: encoded(suffix, (NOISE[..., :3] >> 8).astype(np.uint8))
        for suffix in (".ras", ".pam", ".pfm", ".hdr")
    },
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    inputs = {f"float{channels}": (TensorProto.FLOAT, [None] * 3 + [channels]) for channels in MODES}
    inputs |= {
        "bytes1": (TensorProto.UINT8, [None] * 3 + [1]),
        "words3": (TensorProto.UINT16, [None] * 3 + [3]),
    }
    inputs |= {"any": (TensorProto.FLOAT, [None] * 4), "fixed": (TensorProto.UINT8, [None, 10, 7, 3])}
    for name, port in inputs.items():
        models.write(folder / name / "1/model.onnx", models.identity(*port))
    models.write(folder / "graph/graph.pbtxt", GRAPH)
    entries = [{"name": name, "base_path": name, "runtime": "onnxruntime"} for name in inputs]
    return write_config(folder / "config.json", *entries, mediapipe_config_list=[{"name": "graph"}])


@pytest.fixture(scope="module")
def server(config):
    with serve(config) as server:
        yield server


@pytest.fixture(scope="module")
def as_ovms(config):
    with ovms("--config_path", config) as server:
        yield server


def received(server, model, *files):
    with server.client("http") as client:
        return infer(client, model, {"x": np.array(files, object)}).as_numpy("y")


@pytest.mark.parametrize("name", SHOWN_BY_PILLOW)
def test_a_picture_arrives_upright_with_the_models_channels_as_in_pillow(server, name):
    file = SHOWN_BY_PILLOW[name]
    for channels in MODES:
        np.testing.assert_array_equal(received(server, f"float{channels}", file), [by_pillow(file, channels)])


@pytest.mark.parametrize("name", SHOWN_BY_OPENCV)
def test_deep_and_rare_pictures_arrive_in_8_bits_as_in_opencv(server, name):
    file = SHOWN_BY_OPENCV[name]
    np.testing.assert_allclose(received(server, "float3", file), [by_opencv(file, cv2.IMREAD_COLOR)], atol=1)


def test_16_bits_are_kept_only_for_an_input_that_is_meant_for_them(server):
    grey, colour = DEEP[".png of 1 x 16 bits"], DEEP[".png of 3 x 16 bits"]
    np.testing.assert_array_equal(received(server, "float1", grey), [NOISE[..., :1]])
    np.testing.assert_array_equal(received(server, "bytes1", grey), [NOISE[..., :1] >> 8])
    np.testing.assert_array_equal(received(server, "words3", colour), [NOISE[..., :3]])


def test_unlike_pictures_share_a_batch_and_are_turned_before_they_are_resized(server):
    files = [TURNED["JPEG turned 6"], SHOWN_BY_PILLOW["PNG RGBA"], SHOWN_BY_PILLOW["PNG L"]] * 20
    expected = [cv2.resize(by_opencv(file, cv2.IMREAD_COLOR), (7, 10)) for file in files]
    np.testing.assert_array_equal(received(server, "fixed", *files), expected)
    assert received(server, "fixed").shape == (0, 10, 7, 3)


@pytest.mark.parametrize(
    "spell",
    [
        lambda file: base64.b64encode(file).decode(),
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: "data:image/jpeg;base64," + base64.b64encode(file).decode(),
        lambda file: {"b64": base64.b64encode(file).decode()},
    ],
)
@pytest.mark.parametrize("shape", [[1], [1, 1]])
def test_a_picture_may_be_base64_in_json(server, spell, shape):
    file = TURNED["JPEG turned 6"]
    body = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": shape, "data": [spell(file)]}]}
    [output] = server.http.post("/v2/models/float3/infer", json=body).json()["outputs"]
    np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), [by_pillow(file, 3)])


@pytest.mark.parametrize("name", ["JPEG turned 6", "PNG RGBA", "PNG L"])
def test_a_graphs_image_may_be_a_file_and_is_then_upright_rgb(server, name):
    file = SHOWN_BY_PILLOW[name]
    np.testing.assert_array_equal(received(server, "graph", file), by_pillow(file, 3)[..., ::-1])


STORED = {
    **{name: file for name, file in TURNED.items() if name.endswith("6") and "AVIF" not in name},
    **{
        name: file
        for name, file in SHOWN_BY_PILLOW.items()
        if name.startswith(("PNG ", "BMP", "PPM")) and name not in TURNED
    },
    **SHOWN_BY_OPENCV,
}


@pytest.mark.parametrize("name", STORED)
def test_the_ovms_command_gives_pictures_as_they_are_stored(as_ovms, name):
    file = STORED[name]
    np.testing.assert_array_equal(received(as_ovms, "any", file), [by_opencv(file, cv2.IMREAD_UNCHANGED)])


def test_the_ovms_command_converts_no_channels(as_ovms):
    with pytest.raises(InferenceServerException, match="has 4 channels; expected 3"):
        received(as_ovms, "float3", SHOWN_BY_PILLOW["PNG RGBA"])
