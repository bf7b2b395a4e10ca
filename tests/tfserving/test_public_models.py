"""The test models that TensorFlow Serving publishes, if a copy lies beside the checkout."""

from pathlib import Path

import numpy as np
import pytest
from tensorflow_serving.apis import classification_pb2, regression_pb2

from tests.support.models import write
from tests.support.tfserving import config_text, connected, example_input, model_spec, tfserving

FOLDER = Path(__file__).parents[3] / "shared/models/tfs"
SAVED = ["cpu", "2_versions", "tf2_cpu"]

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not FOLDER.is_dir(), reason="TensorFlow Serving's test models are absent"),
]


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    listed = {name: FOLDER / f"saved_model_half_plus_two_{name}" for name in (*SAVED, "tflite_with_sigdef")}
    listed["2_versions"] = (listed["2_versions"], "model_version_policy { latest { num_versions: 2 } }")
    text = config_text(**listed, counter=FOLDER / "saved_model_counter")
    config = write(tmp_path_factory.mktemp("public") / "models.config", text)
    with connected(tfserving(f"--model_config_file={config}", "--prefer_tflite_model")) as api:
        yield api


@pytest.mark.parametrize("name", [*SAVED, "tflite_with_sigdef"])
def test_half_plus_two_predicts(public, name):
    assert public.predict(name, {"x": [1.0, 2.0, 5.0]}) == {"y": [2.5, 3, 4.5]}
    assert public.predict(name, {"x": [[1.0]]}) == {"y": [[2.5]]}
    assert public.post(f"{name}:predict", instances=[1.0, 2.0, 5.0]) == {"predictions": [2.5, 3, 4.5]}


@pytest.mark.parametrize("name", SAVED)
def test_half_plus_two_takes_examples(public, name):
    given, examples = example_input({"x": 2.0}, {"x": 4.0}), [{"x": 2.0}, {"x": 4.0}]
    for signature, expected in (("regress_x_to_y", [3, 4]), ("regress_x_to_y2", [4, 5])):
        request = regression_pb2.RegressionRequest(model_spec=model_spec(name, signature), input=given)
        assert [each.value for each in public.prediction.Regress(request).result.regressions] == expected
        assert (
            public.post(f"{name}:regress", signature_name=signature, examples=examples)["results"] == expected
        )
    request = classification_pb2.ClassificationRequest(
        model_spec=model_spec(name, "classify_x_to_y"), input=given
    )
    assert [row.classes[0].score for row in public.prediction.Classify(request).result.classifications] == [
        3,
        4,
    ]
    reply = public.post(f"{name}:classify", signature_name="classify_x_to_y", examples=examples)
    assert reply == {"results": [[["", 3]], [["", 4]]]}


@pytest.mark.parametrize("name", SAVED)
def test_half_plus_three_takes_floats(public, name):
    assert public.predict(name, {"inputs": [2.0]}, "regress_x2_to_y3") == {"outputs": [4]}
    if name != "cpu":
        assert public.post(f"{name}:predict", signature_name="classify_x2_to_y3", inputs=[2]) == {
            "outputs": [4]
        }


def test_versions_defaults_and_stored_signatures(public):
    assert public.states("2_versions") == {124: "AVAILABLE", 123: "AVAILABLE"}
    assert public.predict("tf2_cpu", {}) == {"y": [2]}
    shown = public.http.get("/v1/models/tflite_with_sigdef/metadata").json()["metadata"]["signature_def"]
    assert shown["signature_def"]["serving_default"]["inputs"]["x"]["name"].startswith("tflite_input")


def test_the_counter_counts(public):
    steps = [
        ("get_counter", {}, 0),
        ("incr_counter", {}, 1),
        ("incr_counter_by", {"delta": np.float32(2)}, 3),
    ]
    for signature, inputs, expected in steps:
        assert public.predict("counter", inputs, signature) == {"output": expected}
    assert public.post("counter:predict", signature_name="incr_counter_by", inputs=2) == {"outputs": 5}
    assert public.predict("counter", {}, "reset_counter") == {"output": 0}
    body = {"signature_name": "get_counter", "inputs": {}}
    assert public.http.post("/v1/models/counter:predict", json=body).status_code == 400
