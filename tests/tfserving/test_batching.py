"""Batching as TensorFlow Serving's parameter files configure it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorgate.config.specs import ModelSpec
from tensorgate.config.tfserving import with_batching
from tensorgate.core.scheduling.settings import Batching
from tensorgate.errors import ConfigError
from tests.support.models import write
from tests.support.server import eventually
from tests.support.tfserving import config_text, connected, fails, predict_request, tfserving

PATIENT = "batch_timeout_micros { value: 60000000 }"
UNTIL_FULL = f"{PATIENT} num_batch_threads {{ value: 1 }} max_batch_size {{ value: 4 }}"
PARAMETERS = {
    "full": UNTIL_FULL,
    "padded": f"{UNTIL_FULL} pad_variable_length_inputs: true",
    "sized": "max_batch_size { value: 8 } allowed_batch_sizes: [2, 4, 8]",
    "short": f"{PATIENT} max_batch_size {{ value: 2 }} max_enqueued_batches {{ value: 1 }}",
    "none": None,
}


@pytest.fixture(scope="module")
def api(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batched")
    for name, text in PARAMETERS.items():
        version = shutil.copytree(repository / "plus/0001", folder / name / "1")
        if text:
            write(version / "batching_params.pbtxt", text)
    config = write(folder / "models.config", config_text(**{name: folder / name for name in PARAMETERS}))
    flags = ["--enable_batching", "--enable_per_model_batching_parameters", f"--model_config_file={config}"]
    with connected(tfserving(*flags)) as connection:
        yield connection


def together(api, name, signature, *inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(lambda x: api.predict(name, {"x": np.float32(x)}, signature), inputs))


def test_requests_share_a_run_and_each_gets_its_own_rows(api):
    first, second = together(api, "full", "seen", [[1]], [[2], [3], [4]])
    assert first == {"y": [[2]], "shape": [[4, 1]]}
    assert second == {"y": [[3], [4], [5]], "shape": [[4, 1]] * 3}


def test_outputs_without_rows_are_never_mixed(api):
    assert together(api, "full", "total", [1, 2], [10, 20]) == [{"y": 3}, {"y": 30}]


def test_short_rows_are_padded_with_their_first_value(api):
    first, second = together(api, "padded", "seen", [[1], [2]], [[3, 4], [5, 6]])
    assert first == {"y": [[2, 2], [3, 2]], "shape": [[4, 2]] * 2}
    assert second["y"] == [[4, 5], [6, 7]]


@pytest.mark.parametrize(("rows", "ran"), [(1, 2), (2, 2), (3, 4), (5, 8), (8, 8)])
def test_a_run_is_padded_to_an_allowed_size(api, rows, ran):
    x = np.arange(rows, dtype=np.float32)[:, None]
    assert api.predict("sized", {"x": x}, "seen") == {"y": (x + 1).tolist(), "shape": [[ran, 1]] * rows}


def test_what_cannot_be_batched_is_refused_only_by_a_batched_model(api):
    for inputs, signature, cause in [
        ({"x": [1.0] * 9}, "", "at most 8"),
        ({"x": 1.0}, "", "first dimension"),
        ({}, "calls", "first dimension"),
    ]:
        with fails("INVALID_ARGUMENT", cause):
            api.predict("sized", inputs, signature)
        assert api.predict("none", inputs, signature)


def test_a_full_queue_is_unavailable(api):
    requests = [predict_request("short", {"x": [[1.0] * n]}, "seen") for n in (1, 2, 3)]
    calls = list(map(api.prediction.Predict.future, requests))  # they differ in width, so none joins another
    [refused] = eventually(lambda: [call for call in calls if call.done()])
    for call in calls:
        call.cancel()
    assert refused.code().name == "UNAVAILABLE"


def test_the_defaults_are_tensorflow_servings():
    assert with_batching(ModelSpec(name="m"), None).batching == Batching(max_size=1000, max_request_size=1000)


def test_splitting_caps_a_run_below_a_request(tmp_path):
    text = "enable_large_batch_splitting { value: true } max_execution_batch_size { value: 4 }"
    spec = with_batching(ModelSpec(name="m"), write(tmp_path / "batching", f"{text} allowed_batch_sizes: 4"))
    assert spec.batching == Batching(max_size=4, allowed_sizes=(4,), max_request_size=1000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_batch_size { value: 0 }", "max_batch_size is 0"),
        ("max_batch_size: 4", "line 1"),
        ("max_batch_size { value: 4 } allowed_batch_sizes: [1, 2]", "end at 4"),
        ("max_batch_size { value: 4 } allowed_batch_sizes: [2, 1, 4]", "must rise"),
        ("max_batchsize { value: 4 }", "did you mean 'max_batch_size'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=f"batching'.*{cause}"):
        with_batching(ModelSpec(name="m"), write(tmp_path / "batching", text))
