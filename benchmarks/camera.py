"""ResNet-50 on a photograph as a camera saves it, where decoding costs more than the network."""

import io
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import onnx
from PIL import Image

from benchmarks import CACHE, CORES
from benchmarks.calls import Call, kserve_grpc
from benchmarks.cases import RATE, Contender, Sample
from benchmarks.direct import time_calls
from benchmarks.models import Model
from benchmarks.resnet import RESNET, SIDE

CAMERA = (4000, 3000)


def _write() -> Path:
    """The network behind the arithmetic that turns BGR bytes into its input."""
    if not (path := CACHE / "models/resnet50_pictures.onnx").exists():
        front = onnx.parser.parse_model(f"""
            <ir_version: 9, opset_import: ["" : 17]>
            front (uint8[batch, {SIDE}, {SIDE}, 3] picture) => (float[batch, 3, {SIDE}, {SIDE}] pixels)
            <int64[3] order = {{2, 1, 0}}, float[3, 1, 1] mean = {{123.675, 116.28, 103.53}},
             float[3, 1, 1] deviation = {{58.395, 57.12, 57.375}}> {{
                planes = Transpose<perm = [0, 3, 1, 2]>(picture)
                rgb = Gather<axis = 1>(planes, order)
                floats = Cast<to = 1>(rgb)
                centred = Sub(floats, mean)
                pixels = Div(centred, deviation)
            }}
        """)
        whole = onnx.compose.merge_models(front, onnx.load(RESNET.path), [("pixels", "pixel_values")])
        onnx.save(whole, draft := path.with_name(f".{path.name}"))
        draft.replace(path)
    return path


CLASSIFIER = Model("resnet", _write)


@cache
def photograph() -> bytes:
    """The example's cat, enlarged, with enough grain to make a file of a camera's size."""
    cat = Image.open(Path(__file__).parents[1] / "examples/resnet/cat.jpg").resize(CAMERA)
    grain = np.random.default_rng(0).integers(-8, 9, (*CAMERA[::-1], 1), np.int16)
    pixels = (np.asarray(cat) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def call() -> Call:
    """Its answer must be that of OpenCV's decoding and resizing."""

    @cache
    def expected() -> dict[str, np.ndarray]:
        pixels = cv2.imdecode(np.frombuffer(photograph(), np.uint8), cv2.IMREAD_COLOR)
        return CLASSIFIER.answer({"picture": cv2.resize(pixels, (SIDE, SIDE))[None]})

    return kserve_grpc(CLASSIFIER.name, {"picture": np.array([photograph()], object)}, expected)


@cache
def _session(model: Path):
    return Model(CLASSIFIER.name, lambda: model).session(threads=1)


def _classify_for(seconds: float, model: Path, file: bytes) -> float:
    session = _session(model)

    def classify() -> object:
        small = Image.open(io.BytesIO(file)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return session.run(None, {"picture": np.asarray(small)[None, ..., ::-1]})

    return float(time_calls([classify], seconds)[RATE])


def plain_processes() -> Contender:
    """Pillow and the runtime, in a process for each core."""
    pool = ProcessPoolExecutor(CORES, get_context("spawn"))

    def measure(seconds: float) -> Sample:
        runs = [pool.submit(_classify_for, seconds, CLASSIFIER.path, photograph()) for _ in range(CORES)]
        return {RATE: sum(run.result() for run in runs)}

    return Contender("pillow-and-runtime", measure, pool.shutdown)
