import shutil
from contextlib import closing

import pytest

from tests.docs.pages import BLOCKS, ROOT
from tests.docs.terminal import Terminal
from tests.support import models


@pytest.fixture
def blocks(request):
    """Those that `runs` names."""
    assert not (gone := set(request.param) - BLOCKS.keys()), f"the manual no longer has {gone}"
    return [BLOCKS[name] for name in request.param]


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """In a folder with a copy of the examples, and models that add one under the names that pages use."""
    made = shutil.ignore_patterns("model", "*.so", "__pycache__")
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=made)
    (tmp_path / "src").symlink_to(ROOT / "src")
    models.write(tmp_path / "model.onnx", models.add())
    models.write(tmp_path / "models/half/1/model.onnx", models.add(shape=["n"]))
    models.write(tmp_path / "models/resnet/1/model.onnx", models.add(shape=[1, 3, 2, 2]))
    for name in ("model", "ranker", "search"):
        models.write(tmp_path / "models" / name / "1/model.onnx", models.add())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(Terminal(tmp_path)) as opened:
        yield opened
