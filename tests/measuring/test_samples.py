"""Made-up inputs, users' files, and the comparison of answers."""

import json
import math

import numpy as np
import pytest

from tensorgate.cli.measuring.answers import Comparison, Tolerance, relative_error
from tensorgate.cli.measuring.samples import InputOptions, samples_for, synthetic
from tensorgate.core.tensors import ANY, DTYPES, Span, TensorSpec
from tensorgate.errors import ConfigError


def spec(datatype, *shape):
    return TensorSpec(DTYPES[datatype], tuple(ANY if dim == -1 else dim for dim in shape))


ONE = {"x": spec("FP32", -1, 2)}
TEXT = {
    name: spec("INT64", -1, -1) for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
}
KSERVE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
ROWS = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        ((), ()),
        ((-1, -1), (1, 16)),
        ((-1, -1, -1, -1), (1, 3, 224, 224)),
        ((-1, -1, -1, 3), (1, 224, 224, 3)),
        ((Span(2, 4), Span(1, 8), 5), (2, 8, 5)),
    ],
)
def test_free_dimensions_get_usual_sizes(dims, shape):
    assert synthetic({"x": spec("FP16", *dims)}, {})[0]["x"].shape == shape


def test_made_up_text_inputs_suit_any_vocabulary():
    for sample in synthetic(TEXT, {None: (2, 5)}):
        assert set(sample["input_ids"].flat) <= {0, 1}
        assert sample["attention_mask"].tolist() == [[1] * 5] * 2
        assert not sample["token_type_ids"].any()
        assert sample["position_ids"].tolist() == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [({"y": (1,)}, "names 'y'"), ({None: (1, 2, 3)}, "suits no"), ({"x": (2**30, 2)}, "limit")],
)
def test_a_shape_that_cannot_be_used_is_refused(shapes, cause):
    with pytest.raises(ConfigError, match=cause):
        synthetic(ONE, shapes)


def saved(folder, name, content):
    with (folder / name).open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        elif name.lower().endswith(".json"):
            file.write(json.dumps(content, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
        elif name.lower().endswith(".npy"):
            np.save(file, content)
        else:
            np.savez(file, **content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", KSERVE),
        ("a.JSON", {"x": ROWS}),
        ("a.json", [{"x": ROWS[:1]}, {"x": ROWS[1:]}]),
        ("a.json", ROWS),
        ("a.npy", np.asfortranarray(ROWS, ">f8")),
        ("a.NPZ", {"x": ROWS}),
        ("a.npz", {"arr_0": ROWS}),
    ],
)
def test_every_form_of_a_file_gives_the_same_requests(tmp_path, name, content):
    samples = samples_for(ONE, InputOptions([saved(tmp_path, name, content)], split=True))
    assert [(each["x"].dtype, each["x"].tolist()) for each in samples] == [
        (np.float32, [row]) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"1,2", "ends in .json"),
        ("a.json", b"{'x': 1}", "double quotes"),
        ("a.json", {"Input_ids": [1]}, "did you mean 'input_ids'"),
        ("a.json", {"input_ids": [[1], [2, 3]]}, "differ in length"),
        ("a.json", {"input_ids": [1.5]}, "not a valid INT64"),
        ("a.json", [], "hold 0 requests"),
        ("a.npy", np.ones(2), "does not name its array"),
        ("a.npy", b"text", "a.npy"),
        ("a.npz", b"text", "not a zip file"),
        ("a.npz", {"input_ids": [1.5]}, "does not fit INT64"),
        ("a.npz", {"input_ids": np.array([{}])}, "allow_pickle"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        samples_for(TEXT, InputOptions([saved(tmp_path, name, content)]))


@pytest.mark.parametrize(
    ("reference", "other", "agrees"),
    [
        ([100.0, 0.0], [100.05, 0.0005], True),
        ([100.0, 0.0], [100.0, 0.5], False),
        ([math.nan, math.inf], [math.nan, math.inf], True),
        ([math.nan], [1.0], False),
        ([1.0], [math.nan], False),
        ([math.inf], [-math.inf], False),
        (1.0, 2.0, False),
        ([], [], True),
        ([10**9], [10**9 + 1], False),
        ([1.0, 1.0], [1.0], False),
        ([1.0], [1], False),
    ],
)
def test_answers_agree_only_in_type_shape_and_value(reference, other, agrees):
    answers = {"y": np.array(reference)}, {"y": np.array(other)}
    comparison = Comparison(Tolerance(1e-3, 1e-3))
    comparison.add(*answers)
    assert comparison.agrees == (relative_error(*answers) <= 1e-3) == agrees


def test_large_values_do_not_hide_an_error_in_small_ones():
    assert relative_error({"y": np.array([640, 0.5, 0.5])}, {"y": np.array([640, 0.6, 0.5])}) > 0.1
