"""Downloads go through the real huggingface_hub, to a stand-in for the Hub on loopback."""

import errno
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from onnx import TensorProto, helper, numpy_helper

from tensorgate.backends import registry
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository import hub
from tests.support.hub import stand_in_hub

WEIGHTS = np.arange(512, dtype=np.float32)


@pytest.fixture
def remote(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as server:
        yield server


def adder():
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [512]) for name in "xy"]
    node = helper.make_node("Add", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "add", ports[:1], ports[1:], [numpy_helper.from_array(WEIGHTS, "w")])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def published(folder, prefix=""):
    return {f"{prefix}{file.name}": file.read_bytes() for file in folder.iterdir() if file.is_file()}


def assert_adds_its_weights(file, runtime):
    runner = registry.load_runner(file, ModelSpec(name="adder", runtime=runtime), 1)
    np.testing.assert_array_equal(runner.run({"x": np.ones(512, np.float32)}, Call())["y"], WEIGHTS + 1)


@pytest.mark.parametrize(
    ("url", "ref"),
    [
        ("hf://org/name", ("org/name", "", None)),
        ("hf://org/name/", ("org/name", "", None)),
        ("hf://org/na.me-2/onnx/model.onnx", ("org/na.me-2", "onnx/model.onnx", None)),
        ("hf://org/name@v1.0/onnx/", ("org/name", "onnx", "v1.0")),
        ("hf://org/name@refs/pr/3/model.onnx", ("org/name", "model.onnx", "refs/pr/3")),
        ("hf://models/org/name@team%2Fbranch", ("org/name", "", "team/branch")),
    ],
)
def test_a_url_names_a_repository_a_path_and_a_revision(url, ref):
    assert hub.parse(url) == ref


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "org",
        "org/",
        "../name",
        "org/name@",
        "org/a b",
        "org/name/../x",
        "org/name//x",
        "org/name@..%2Fx",
        "org/name/model.onnx@v1",
    ],
)
def test_a_malformed_url_is_shown_the_right_form(rest):
    with pytest.raises(ConfigError, match=re.escape("hf://org/name[@revision]")):
        hub.parse(f"hf://{rest}")


@pytest.mark.parametrize(
    ("path", "files", "chosen"),
    [
        ("", "onnx/model_quantized.onnx onnx/model.onnx openvino/openvino_model.xml", "onnx/model.onnx"),
        ("", "openvino_tokenizer.xml openvino_tokenizer.bin openvino_model.xml", "openvino_model.xml"),
        ("", "pom.xml README.md weights/yolo.onnx", "weights/yolo.onnx"),
        ("unet", "vae/model.onnx unet/model.onnx", "unet/model.onnx"),
        ("tf", "tf/1/saved_model.pb tf/1/fingerprint.pb", "tf/1/saved_model.pb"),
        ("small.onnx", "model.onnx small.onnx", "small.onnx"),
    ],
)
def test_the_plain_model_is_chosen(path, files, chosen):
    assert hub.choose(hub.HubRef("org/repo", path), files.split()) == chosen


@pytest.mark.parametrize(
    ("path", "files", "message"),
    [
        ("", "vae/model.onnx unet/model.onnx", "several models: 'unet/model.onnx', 'vae/model.onnx'"),
        ("", "model.safetensors config.json", "no model in a format that can be served"),
        ("modle.onnx", "model.onnx", "no model at 'modle.onnx'; its models are 'model.onnx'"),
        ("config.json", "model.onnx config.json", "no model at 'config.json'"),
        ("on", "onnx/model.onnx", "no model at 'on'"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(path, files, message):
    with pytest.raises(ConfigError, match=message):
        hub.choose(hub.HubRef("org/repo", path), files.split())


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("location", ["model.onnx_data", "w" * 150])
def test_an_onnx_model_runs_from_the_cache_with_its_external_data(remote, tmp_path, runtime, location):
    model = adder()
    helper.set_model_props(model, {"location": "Oslo"})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=location)
    remote.files = published(tmp_path, "onnx/") | {
        "onnx/model_q4.onnx": b"other",
        "model.safetensors": b"big",
    }
    file = hub.download("hf://org/repo")
    assert remote.fetched == ["onnx/model.onnx", f"onnx/{location}"]
    assert_adds_its_weights(file, runtime)


def test_an_openvino_model_runs_from_the_cache_with_its_weights(remote, tmp_path):
    import openvino  # after `registry`, which turns its telemetry off

    model = openvino.Core().read_model(adder().SerializeToString())
    openvino.save_model(model, tmp_path / "openvino_model.xml", compress_to_fp16=False)
    remote.files = published(tmp_path) | {"pytorch_model.bin": b"big"}
    file = hub.download("hf://org/repo@v1")
    assert remote.fetched == ["openvino_model.xml", "openvino_model.bin"]
    assert_adds_its_weights(file, "openvino")


def test_a_saved_model_comes_with_its_variables_and_assets(remote):
    needed = ["saved_model.pb", "assets/words.txt", "variables/variables.data-00000-of-00001"]
    needed.append("variables/variables.index")
    remote.files = {name: name.encode() for name in [*needed, "logs/events"]}
    hub.download("hf://org/repo")
    assert remote.fetched == needed


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        ({"model.xml": b"graph"}, "model.bin"),
        ({"saved_model.pb": b"VarHandleOp"}, "variables/variables.data-00000-of-00001"),
        (
            dict.fromkeys(
                ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00002"],
                b"",
            ),
            "variables/variables.data-00001-of-00002",
        ),
        ({"saved_model.pb": b"\x12\x09\x32\x07\x12\x05words"}, "assets/words"),
    ],
)
def test_a_model_whose_repository_lacks_a_part_of_it_is_refused(remote, files, missing):
    remote.files = files
    with pytest.raises(ConfigError, match=f"needs '{missing}', which is missing"):
        hub.download("hf://org/repo")


def test_external_data_is_copied_where_it_cannot_be_linked(remote, tmp_path, monkeypatch):
    def across_file_systems(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    onnx.save(adder(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    remote.files = published(tmp_path)
    monkeypatch.setattr(Path, "hardlink_to", across_file_systems)
    file = hub.download("hf://org/repo")
    assert_adds_its_weights(file, "openvino")
    remote.outage = 503
    assert hub.download("hf://org/repo") == file


def test_a_file_is_downloaded_once(remote):
    remote.files = {"model.onnx": b"graph"}
    assert hub.download("hf://org/repo") == hub.download("hf://org/repo/model.onnx")
    assert remote.fetched == ["model.onnx"]


@pytest.mark.parametrize("outage", ["hang up", 503, 429])
def test_the_cache_answers_while_the_hub_is_down(remote, outage):
    remote.files = {"yolo.onnx": b"graph"}
    file = hub.download("hf://org/repo")
    remote.outage = outage
    assert hub.download("hf://org/repo") == file


def test_a_cache_that_another_tool_filled_works_offline(remote, tmp_path, monkeypatch):
    remote.files = {"onnx/model.onnx": b"graph"}
    file = hub.download("hf://org/repo")
    shutil.rmtree(tmp_path / "assets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download("hf://org/repo") == file


def test_an_outage_never_swaps_in_another_cached_model(remote):
    remote.files = {"model.onnx": b"plain", "model_quantized.onnx": b"quantised"}
    hub.download("hf://org/repo/model_quantized.onnx")
    remote.outage = 503
    with pytest.raises(Unavailable, match=r"HTTP 503.*not in the cache"):
        hub.download("hf://org/repo")


def test_a_model_without_its_weights_does_not_count_as_cached(remote):
    remote.files = {"model.xml": b"graph", "model.bin": None}
    with pytest.raises(ConfigError, match="HTTP 403"):
        hub.download("hf://org/repo")
    remote.outage = 503
    with pytest.raises(Unavailable, match="not in the cache"):
        hub.download("hf://org/repo")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://org/absent", "the Hub has no model 'org/absent'; if it is private"),
        ("hf://org/gated", "is gated; accept its terms"),
        ("hf://org/repo@v9", "no branch, tag or commit 'v9'"),
        ("hf://org/repo/absent.onnx", "no model at 'absent.onnx'"),
        ("hf://org/re--po", "not a valid name"),
    ],
)
def test_a_refusal_says_what_to_do(remote, url, message):
    remote.files = {"model.onnx": b"graph"}
    with pytest.raises(ConfigError, match=message):
        hub.download(url)
