"""torch.export and TorchScript models, against PyTorch's own answers."""

import json
import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tensorgate.backends import registry
from tests.support.environments import transformers_python
from tests.support.server import infer, run, serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

FP32 = {"datatype": "FP32", "shape": [-1, 3]}
CONFIGURED = {
    "numbered": ("two", {"inputs": {"IN__1": FP32, "IN__0": FP32}, "outputs": {"OUT__1": FP32}}),
    "ordered": ("two", {"inputs": {"first": FP32, "second": FP32}, "outputs": {"less": FP32, "more": FP32}}),
    "by_key": ("keyed", {"inputs": {"b": FP32, "a": FP32}, "outputs": {"difference": FP32}}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    subprocess.run([transformers_python(), Path(__file__).with_name("models.py"), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def answers(root):
    return pickle.loads((root / "answers.pickle").read_bytes())


@pytest.fixture(scope="module")
def server(root):
    """It borrows PyTorch, and what that imports, from the oracle's environment."""
    (packages,) = transformers_python().parents[1].glob("lib/*/site-packages")
    (borrowed := root / "borrowed").mkdir()
    for name in ("torch", "torchgen", "functorch", "sympy", "mpmath", "networkx"):
        (borrowed / name).symlink_to(packages / name)
    entries = [{"name": each.name, "base_path": str(each)} for each in (root / "models").iterdir()]
    entries += [
        {"name": name, "base_path": str(root / "models" / model), "options": options}
        for name, (model, options) in CONFIGURED.items()
    ]
    entries += [{"name": file.name, "base_path": str(file)} for file in root.glob("training.*")]
    entries += [{"name": "on_gpu", "base_path": str(root / "models/cnn"), "target_device": "CUDA:99"}]
    config = root / "config.json"
    config.write_text(json.dumps({"model_config_list": [{"config": entry} for entry in entries]}))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(borrowed)]))
    with serve(config, env=os.environ | {"PYTHONPATH": path}) as server:
        yield server


def check(server, model, inputs, expected):
    arrays = {name: np.array(value, object if name == "words" else None) for name, value in inputs.items()}
    result = infer(server.client(), model, arrays)
    assert [output.name for output in result.get_response().outputs] == list(expected)
    for name, array in expected.items():
        if isinstance(array, list):
            assert result.as_numpy(name).tolist() == array
        else:
            np.testing.assert_allclose(result.as_numpy(name), array, rtol=1e-6, strict=True)


def post(server, model, **inputs):
    tensors = [
        {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}
        for name, (datatype, array) in inputs.items()
    ]
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": tensors})


@pytest.mark.parametrize(
    "model", ["mlp", "cnn", "cnn_traced", "cnn_scripted", "nested", "scripted", "keyed", "two", "tupled"]
)
def test_answers_are_pytorchs_in_eval_mode(server, answers, model):
    check(server, model, *answers[model])


def test_bf16_keeps_its_bits(server, answers):
    inputs, outputs = answers["half"]
    (output,) = post(server, "half", input=("BF16", inputs["input"])).json()["outputs"]
    assert output["datatype"] == "BF16"
    assert np.float32(output["data"]).tolist() == outputs["output"].ravel().tolist()


@pytest.mark.parametrize("model", ["mutating", "mutating_scripted"])
def test_no_request_sees_what_another_wrote(server, answers, model):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: check(server, model, *answers[model]), range(12)))


def test_the_signature_comes_from_the_file(server):
    def inputs(model):
        listed = server.http.get(f"/v2/models/{model}").json()["inputs"]
        return {each["name"]: (each["datatype"], each["shape"]) for each in listed}

    assert inputs("cnn") == {"input": ("FP32", [-1, 3, -1, 8])}
    assert inputs("cnn_traced") == {"input": ("FP32", [-1, 3, 8, 8])}
    assert inputs("nested")["pair_b_0"] == ("INT64", [-1])
    assert inputs("scripted").keys() == {"x", "words", "times", "bias"}


def test_the_configuration_names_tensors_by_number_order_or_key(server, answers):
    (inputs, outputs), (a, b) = answers["two"], answers["two"][0].values()
    check(server, "numbered", {"IN__0": a, "IN__1": b}, {"OUT__1": outputs["high"]})
    check(server, "ordered", {"second": b, "first": a}, {"less": outputs["low"], "more": outputs["high"]})
    check(server, "by_key", inputs, {"difference": outputs["low"]})


@pytest.mark.parametrize(
    ("model", "shapes", "complaint"),
    [
        ("cnn", {"input": (1, 3, 33, 8)}, "expected [0:64, 3, 5:32, 8]"),
        ("cnn_traced", {"input": (1, 2, 8, 8)}, "3 channels"),
        ("two", {"a": (2,), "b": (3,)}, "must match the size"),
        ("two", {"a": (2,)}, "input 'b' is missing"),
        ("two", {"a": (2,), "c": (2,)}, "there is no input 'c'"),
    ],
)
def test_unfit_inputs_are_the_callers_mistake(server, model, shapes, complaint):
    reply = post(server, model, **{name: ("FP32", np.zeros(shape)) for name, shape in shapes.items()})
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]
    assert "Traceback" not in reply.text


def test_only_a_graph_that_keeps_rows_apart_is_batched(server, root):
    def batching(model):
        return server.http.get(f"/v2/models/{model}/config").text

    for model in ("cnn", "cnn_lowered", "mlp"):
        assert "agree" in batching(model)
    for model in [*(each.name for each in root.glob("models/mixes_*")), "mutating", "cnn_traced"]:
        assert "off" in batching(model)
        assert "merged" not in batching(model)


def test_training_mode_and_an_absent_gpu_fail_the_load(server):
    assert "'training.pt2' was saved in training mode" in server.output
    assert "'training.pt' was saved in training mode" in server.output
    assert "there is no device CUDA:99" in server.output


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("weights.pth", ["is a state_dict", "torch.export.save"]),
        ("module.pt", ["is a pickled module", "torch.export.save"]),
        ("training.pt2", ["pip install 'tensorgate[torch]'"]),
    ],
)
def test_a_file_that_cannot_be_served_says_what_it_is(root, file, words):
    result = run("check", root / file)
    said = " ".join((result.stdout + result.stderr).split())
    assert result.returncode
    assert all(each in said for each in words), said


def test_checkpoints_and_a_python_models_weights_are_not_models(root, tmp_path):
    def found():
        return [each.match.file for each in registry.find_models(registry.local_listing(tmp_path))]

    (tmp_path / "epoch3.pt").symlink_to(root / "weights.pth")
    (tmp_path / "net.pt").symlink_to(root / "training.pt")
    (tmp_path / "two.pt").symlink_to(root / "models/two/1/model.pt")
    assert found() == ["net.pt", "two.pt"]
    (tmp_path / "model.py").touch()
    assert found() == ["model.py"]
