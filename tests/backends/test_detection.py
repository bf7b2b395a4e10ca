"""Which file is the model, in folders as people keep them."""

import json

import numpy as np
import pytest
from onnx import numpy_helper

from tensorgate import Engine, Error
from tests.support import ir_models, models
from tests.support.models import write
from tests.support.server import run

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4000\n"
UNRELATED = {
    "pom.xml": '<?xml version="1.0"?>\n<!-- <net> -->\n<project xmlns="x"></project>',
    "annotations.xml": "\ufeff<annotations>\r\n</annotations>",
    "input_0.pb": numpy_helper.from_array(np.ones(3, np.float32)).SerializeToString(),
    "graph.pbtxt": 'node {\n  name: "x"\n  op: "Placeholder"\n}\n',
    "config.json": '["not", "a", "model"]',
    "model.py": "raise SystemExit",
    "export.py": "raise SystemExit",
    "model.safetensors": POINTER,
    "2023/photo.jpg": "",
    "docs/notes.xml": "<notes/>",
}


def answer(source, name):
    with Engine(source, poll_seconds=0) as engine:
        assert list(engine.models()) == [name]
        return engine.infer(name, {"x": [[1]]})["y"].item()


@pytest.mark.parametrize("model", ["1/model.onnx", "1/net.onnx", "model.onnx", "net.onnx"])
@pytest.mark.parametrize("other", UNRELATED)
def test_an_unrelated_file_beside_a_model_changes_nothing(tmp_path, model, other):
    file = write(tmp_path / "m" / model, models.add(2))
    write(file.parent / other, UNRELATED[other])
    assert answer(tmp_path / "m", "m") == answer(tmp_path, "m") == 3


def test_an_unrelated_file_in_a_repository_is_no_model(tmp_path):
    write(tmp_path / "m/1/model.onnx", models.add(2))
    write(tmp_path / "pom.xml", UNRELATED["pom.xml"])
    with Engine(tmp_path, poll_seconds=0) as engine:
        assert (engine.models(), engine.reload()) == ({"m": [1]}, [])


def test_the_usual_name_wins_over_the_preferred_format(tmp_path):
    write(tmp_path / "m/1/model.onnx", models.add(2))
    ir_models.save(tmp_path / "m/1", ir_models.add(), "openvino_tokenizer.xml")
    assert answer(tmp_path, "m") == 3


@pytest.mark.parametrize("pointer", ["model.onnx", "model.xml", "model.bin"])
def test_a_git_lfs_pointer_is_named_as_the_cause(tmp_path, pointer):
    """These weights are shorter than a pointer, so OpenVINO itself would take its text for them."""
    if pointer != "model.onnx":
        ir_models.save(tmp_path, ir_models.add())
    write(tmp_path / pointer, POINTER)
    checked = run("check", tmp_path)
    assert checked.returncode == 1
    assert f"'{pointer}' is a Git LFS pointer" in " ".join((checked.stdout + checked.stderr).split())


def test_an_option_that_the_backend_does_not_have_is_refused(tmp_path):
    write(tmp_path / "m/1/model.onnx", models.add())
    entry = {"name": "m", "base_path": "m", "options": {"decimals": 2}}
    config = write(tmp_path / "config.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with pytest.raises(Error, match="onnxruntime has no option 'decimals'"):
        Engine(config)
