import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.server import infer, serve

EXAMPLES = Path(__file__).parents[2] / "examples"
DETECTION = EXAMPLES / "graph-detection"
YELLOW = (255, 255, 0)


@pytest.fixture(scope="module")
def server():
    with serve(DETECTION, EXAMPLES / "graph-events") as running:
        yield running


def test_every_streamed_frame_comes_back_with_boxes_around_its_squares(server):
    client = runpy.run_path(DETECTION / "client.py")
    frames = client["annotate"](server.address)
    assert len(frames) == client["FRAMES"]
    for number, annotated in enumerate(frames):
        original = client["frame"](number)
        changed = (annotated != original).any(axis=2)
        for half in (slice(0, 192), slice(192, 384)):
            square = np.argwhere((original[half] != 40).any(axis=2))
            drawn = np.argwhere((annotated[half] == YELLOW).all(axis=2))
            np.testing.assert_allclose(drawn.min(axis=0), square.min(axis=0), atol=5)
            np.testing.assert_allclose(drawn[:, 0].max(), square[:, 0].max(), atol=5)
            assert (
                (annotated[half][square[:, 0].max() - 8, square[:, 1].max() - 3 :][:9] == YELLOW).all(1).any()
            )
        assert changed.mean() < 0.05


def test_a_picture_with_nothing_in_it_comes_back_as_it_was(server):
    blank = np.full((50, 70, 3), 90, np.uint8)
    with server.client() as client:
        np.testing.assert_array_equal(
            infer(client, "graph-detection", {"frame": blank}).as_numpy("annotated"), blank
        )


def test_the_client_writes_a_gif(server, tmp_path):
    command = [sys.executable, DETECTION / "client.py", "--address", server.address]
    subprocess.run(command, cwd=tmp_path, check=True)
    with Image.open(tmp_path / "annotated.gif") as gif:
        assert gif.n_frames == 40


def test_the_model_is_the_one_that_its_script_makes():
    made = runpy.run_path(DETECTION / "make_model.py")["build"]()
    assert made.graph == onnx.load(DETECTION / "shapes/1/model.onnx").graph


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.system
def test_curl_reads_the_events_that_the_readme_shows(server):
    readme = (EXAMPLES / "graph-events/README.md").read_text()
    command = readme[readme.index("curl -N") :].partition("```")[0].replace("127.0.0.1:8000", server.address)
    output = subprocess.check_output(f"no_proxy='*' {command}", shell=True, text=True)
    assert output == "".join(f'data: {{"word": "{word}"}}\n\n' for word in ["one", "word", "at", "a", "time"])
