"""Default exports of scikit-learn and LightGBM, beside the trained models themselves."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.environments import python_with
from tests.support.hub_models import FIRST_PULL_S
from tests.support.server import infer, serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

EXPORTERS = ["lightgbm==4.7.0", "onnxmltools==1.16.0", "packaging", "scikit-learn==1.9.1", "skl2onnx==1.20.0"]
SCIKIT, LIGHTGBM = ("output_label", "output_probability"), ("label", "probabilities")
CLASSIFIERS = {
    "logistic": SCIKIT,
    "forest": SCIKIT,
    "tfidf": SCIKIT,
    "lightgbm": LIGHTGBM,
    "lightgbm_binary": LIGHTGBM,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classical")
    script = Path(__file__).with_name("export_classical.py")
    subprocess.run([python_with("classical", EXPORTERS), script, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(*folder.glob("*.onnx")) as server:
        yield server


@pytest.fixture
def original(folder):
    return lambda name: json.loads((folder / f"{name}.json").read_text())


def rows_of(answers):
    return np.array(answers["x"], object if isinstance(answers["x"][0], str) else np.float32)


@pytest.mark.parametrize("count", [1, 3, 150, 20_000])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_its_labels_and_probabilities(server, original, name, count):
    answers = original(name)
    chosen = np.arange(min(count, 150) if name == "tfidf" else count) % len(answers["x"])
    with server.client() as client:
        labels, scores = map(infer(client, name, {"X": rows_of(answers)[chosen]}).as_numpy, CLASSIFIERS[name])
    assert labels.astype(str).tolist() == np.array(answers["predict"], str)[chosen].tolist()
    np.testing.assert_allclose(scores, np.array(answers["predict_proba"])[chosen], atol=1e-5)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_classes_are_in_the_metadata_and_name_the_top_scores(server, original, name):
    answers, output = original(name), CLASSIFIERS[name][1]
    classes = list(map(str, answers["classes"]))
    metadata = server.http.get(f"/v2/models/{name}").json()
    assert json.loads(metadata["properties"][f"{output}.classes"]) == classes
    assert {"name": output, "datatype": "FP32", "shape": [-1, len(classes)]} in metadata["outputs"]
    assert [each["shape"][0] for each in metadata["outputs"]] == [-1, -1]
    with server.client() as client:
        assert (
            json.loads(client.get_model_config(name).config.parameters[f"{output}.classes"].string_value)
            == classes
        )
        wanted = [tritonclient.grpc.InferRequestedOutput(output, class_count=1)]
        best = infer(client, name, {"X": rows_of(answers)[:1]}, outputs=wanted).as_numpy(output)
    assert best[0, 0].decode().split(":")[2] == str(answers["predict"][0])


def test_a_regressor_answers_each_row(client, original):
    answers = original("lightgbm_regressor")
    result = infer(client, "lightgbm_regressor", {"X": rows_of(answers)})
    np.testing.assert_allclose(result.as_numpy("variable")[:, 0], answers["predict"], atol=1e-5)


def test_each_target_of_a_multioutput_classifier_has_its_probabilities(client, original):
    answers = original("multioutput")
    result = infer(client, "multioutput", {"X": rows_of(answers)})
    padded, shapes = result.as_numpy("probabilities"), result.as_numpy("probabilities.shapes")
    for scores, (rows, columns), expected in zip(padded, shapes, answers["predict_proba"], strict=True):
        np.testing.assert_allclose(scores[:rows, :columns], expected, atol=1e-5)


def test_a_dictionary_of_features_is_sent_as_json(client, original):
    answers = original("records")
    result = infer(client, "records", {"X": np.array([json.dumps(answers["x"][0])], object)})
    np.testing.assert_allclose(result.as_numpy("variable")[0], answers["predict"], atol=1e-5)
