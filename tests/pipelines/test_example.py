"""examples/pipeline, encoded images, and what `tensorgate check` shows."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.pipelines import JOIN, SPLIT, WORK, compile_library, node, pipeline, write_config
from tests.support.server import infer, run, serve

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/pipeline"
DIGITS = ROOT / "examples/digits/digits.onnx"
PNG = (EXAMPLE / "number.png").read_bytes()
PIXELS = np.asarray(Image.open(EXAMPLE / "number.png"), np.float32)[None, :, :, None]


@pytest.fixture(
    scope="module", params=["config.json", pytest.param("config-c.json", marks=pytest.mark.system)]
)
def server(request, tmp_path_factory):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "pipeline")
    if request.param == "config-c.json":
        compile_library(folder / "crop.c", folder / "libcrop.so")
    config = json.loads((folder / request.param).read_text())
    detect = node("detect", "detector", {"image": "request.v"}, "scores")
    config["pipeline_config_list"].append(pipeline("each_image", [detect], {"r": "detect.scores"}, split=-1))
    (folder / request.param).write_text(json.dumps(config))
    with serve(DIGITS, folder / request.param) as running:
        yield running


def test_the_example_reads_the_number_in_its_request(server):
    reply = server.http.post(
        "/v1/models/read_number:predict", content=(EXAMPLE / "request.json").read_bytes()
    )
    assert reply.json() == {"outputs": ["2718"]}


@pytest.mark.parametrize(
    ("image", "number"),
    [(np.array([PNG], object), b"2718"), (np.tile(PIXELS, (1, 1, 50, 1)), b"2718" * 50), (PIXELS * 0, b"")],
    ids=["encoded", "long", "blank"],
)
def test_the_example_reads_any_number_of_digits(server, image, number):
    with server.client() as client:
        assert infer(client, "read_number", {"image": image}).as_numpy("number").tolist() == [number]


def test_each_encoded_image_becomes_a_shard(server):
    with server.client() as client:
        alone = infer(client, "detector", {"image": PIXELS}).as_numpy("scores")
        shards = infer(client, "each_image", {"v": np.array([PNG] * 3, object)}).as_numpy("r")
    np.testing.assert_allclose(shards, np.stack([alone] * 3), atol=1e-5, strict=True)


def test_check_prints_the_graph_that_the_docs_show():
    result = run("check", DIGITS, EXAMPLE / "config.json")
    assert result.returncode == 0, result.stdout
    graph = result.stdout[result.stdout.index("pipeline read_number\n") :]
    assert f"```text\n{graph}```" in (ROOT / "docs/pipelines.md").read_text()


def test_mermaid_keeps_names_as_text_and_problems_apart(tmp_path):
    odd = 'a"] --> <b>`x`\nend'
    pipelines = [
        pipeline("p", [SPLIT, WORK, JOIN], {odd: "join.sum"}) | {"isolation": "process"},
        pipeline("bad", [WORK], {"r": "work.big"}),
    ]
    result = run("check", "--mermaid", write_config(tmp_path, pipelines))
    assert result.returncode == 1
    assert "pipeline 'bad', node 'work'" in result.stderr
    assert result.stdout.startswith("flowchart TD\n")
    arrows = re.findall(r'(?m)^ +(n\d) (-->|==>)\|"([^"<]*)<br>([^"<]*)"\| (n\d)$', result.stdout)
    assert arrows[2] == ("n2", "==>", "x", "FP32 [3, 1, 2]", "n3")
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), arrows[3][2]) == odd
