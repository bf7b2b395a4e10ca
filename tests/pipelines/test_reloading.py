"""A pipeline follows its file and its models, and survives a bad edit."""

import asyncio
import shutil

import pytest

from tensorgate.engine import ServerCore
from tensorgate.errors import NotFound, Unavailable
from tests.support.models import write
from tests.support.pipelines import MODELS, call, floats, node, onnx_text, pipeline, write_config

TWICE = {"twice": MODELS["twice"]}
THRICE = "(float[n,2] x) => (float[n,2] y) <float k = {3}> { y = Mul(x, k) }"
SCALE = "import numpy as np\nF = np.typing.NDArray[np.float32]\ndef f(x: F) -> F: return x * %s\n"


def single(name, runs, outputs="y", source="x", **more):
    return pipeline(name, [node("a", runs, {source: "request.v"}, outputs, **more)], {"r": "a.y"})


PIPELINES = [
    single("latest", "twice"),
    single("pinned", "twice", version=1),
    single("code", "scale.py:f", "output:y"),
]


@pytest.fixture
def engine(tmp_path):
    write(tmp_path / "scale.py", SCALE % 5)
    with ServerCore(write_config(tmp_path, PIPELINES, TWICE), poll_seconds=0) as started:
        yield started


def factor(engine, name):
    return asyncio.run(call(engine, name, {"v": floats([[1, 1]])}))["r"][0, 0]


def test_a_pipeline_goes_down_and_comes_back_with_its_model(engine, tmp_path):
    write(tmp_path / "twice/2/model.onnx", onnx_text(THRICE))
    [problem] = engine.repository.sync()
    assert "'pinned', node 'a'" in str(problem)
    assert factor(engine, "latest") == 3
    assert engine.catalog.entries["latest"].latest.servable.description.signature().inputs["v"].dims == [
        -1,
        2,
    ]
    with pytest.raises(Unavailable):
        factor(engine, "pinned")

    shutil.rmtree(tmp_path / "twice/2")
    assert not engine.repository.sync()
    assert factor(engine, "latest") == factor(engine, "pinned") == 2


def test_a_pinned_version_ignores_a_newer_one(engine, tmp_path):
    write(tmp_path / "twice/2/model.onnx", onnx_text(THRICE))
    write_config(tmp_path, PIPELINES, TWICE, settings={"twice": {"model_version_policy": {"all": {}}}})
    assert not engine.repository.sync()
    assert (factor(engine, "latest"), factor(engine, "pinned")) == (3, 2)


@pytest.mark.parametrize("edit", [single("latest", "twice", "z:y"), single("latest", "latest", "r:y", "v")])
def test_an_invalid_edit_leaves_the_pipeline_serving(engine, tmp_path, edit):
    write_config(tmp_path, [edit], TWICE)
    [problem] = engine.repository.sync()
    assert "pipeline 'latest', node 'a'" in str(problem)
    assert factor(engine, "latest") == 2
    with pytest.raises(NotFound):
        factor(engine, "pinned")


def test_a_python_node_follows_its_file_unless_that_is_broken(engine, tmp_path):
    write(tmp_path / "scale.py", SCALE % 17)
    assert not engine.repository.sync()
    assert factor(engine, "code") == 17
    write(tmp_path / "scale.py", SCALE % "(")
    [problem] = engine.repository.sync()
    assert "node 'a'" in str(problem)
    assert factor(engine, "code") == 17


@pytest.mark.parametrize("change", [{"batch_size": "auto"}, {"stateful": True}])
def test_a_model_in_use_refuses_to_become_unfit(engine, tmp_path, change):
    write_config(tmp_path, PIPELINES, TWICE, settings={"twice": change})
    for _ in range(2):
        [problem] = engine.repository.sync()
        assert "uses this model" in str(problem)
        assert factor(engine, "latest") == 2
    write_config(tmp_path, [], TWICE, settings={"twice": change})
    assert not engine.repository.sync()
