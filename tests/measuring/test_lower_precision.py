"""`tune --lower-precision` on small real networks: making, judging and rolling out INT8 versions."""

import io
import json
import logging
import math
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

from tensorgate.backends.analysis.onnx_graph import traits
from tensorgate.cli import main
from tensorgate.cli.measuring.samples import InputOptions
from tensorgate.cli.measuring.tuning import quantization
from tensorgate.cli.measuring.tuning.accuracy import Bound, errors
from tensorgate.cli.measuring.tuning.candidates import Candidates, divide
from tensorgate.cli.measuring.tuning.measurement import Goal
from tensorgate.cli.measuring.tuning.quantization import onnx_runtime, quantize, versions
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Overrides, find_subject
from tensorgate.core.protos.onnx_outline import outline
from tensorgate.errors import ConfigError
from tests.support import models
from tests.support.server import eventually, infer, serve
from tests.support.toy_encoders import WORDS, toy_embedder, toy_reranker, write_files

WIDTH = 32
COSINE = Bound(0.01, {None: "cosine"})
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": 8, "crop_size": 8, "do_normalize": False}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(outlier=0.0):
    """Four products. The third ignores its first input, to which `outlier` is added."""
    constants = {f"w{n}": normal(WIDTH, WIDTH, seed=n) / 6 for n in range(4)}
    constants |= {"spike": np.float32([outlier] + [0] * (WIDTH - 1)), "bias": normal(WIDTH)}
    constants["w2"][0] = 0
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["a"], "first"),
        helper.make_node("MatMul", ["a", "w1"], ["b"]),
        helper.make_node("Add", ["b", "spike"], ["c"]),
        helper.make_node("MatMul", ["c", "w2"], ["d"], "sensitive"),
        helper.make_node("Gemm", ["d", "w3", "bias"], ["y"], transB=1),
    ]
    port = (models.FLOAT, ["rows", WIDTH])
    return models.onnx_model(nodes, {"x": port}, {"y": port}, constants)


def convolutional(x="x", y="y"):
    nodes, constants, last = [], {}, x
    for n, (wide, deep) in enumerate([(8, 3), (8, 8), (8, 8), (3, 8)]):
        constants[f"w{n}"] = normal(wide, deep, 3, 3, seed=n) / 5
        nodes.append(helper.make_node("Conv", [last, f"w{n}"], [f"c{n}"], f"conv{n}", pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{n}"], [last := f"r{n}"]))
    nodes += [helper.make_node("GlobalAveragePool", [last], ["p"]), helper.make_node("Flatten", ["p"], [y])]
    ports = {x: (models.FLOAT, ["rows", 3, 8, 8])}, {y: (models.FLOAT, ["rows", 3])}
    return models.onnx_model(nodes, *ports, constants)


def embedder(folder):
    toy_embedder(folder)
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["tokens"]),
        helper.make_node("MatMul", ["tokens", "weights"], ["vectors"]),
    ]
    ports = (
        {"input_ids": (onnx.TensorProto.INT64, ["b", "n"])},
        {"vectors": (models.FLOAT, ["b", "n", WIDTH])},
    )
    constants = {"table": normal(len(WORDS), WIDTH), "weights": normal(WIDTH, WIDTH, seed=1)}
    return write_files(folder, {"model.onnx": models.onnx_model(nodes, *ports, constants)})


def classifier(folder):
    config = {"architectures": ["BitForImageClassification"], "id2label": dict(enumerate("abc"))}
    files = {"config.json": config, "preprocessor_config.json": PROCESSOR}
    return write_files(folder, files | {"model.onnx": convolutional("pixel_values", "logits")})


def texts(count=40):
    return [" ".join(WORDS[4 + int(digit)] for digit in np.base_repr(number, 6)) for number in range(count)]


def rows_file(folder, *shape):
    np.save(folder / "rows.npy", normal(40, *shape, seed=9))
    return InputOptions([folder / "rows.npy"], split=True)


def quantizer_of(file, method, rows):
    return next(each for each in onnx_runtime.quantizers(file, [{"x": rows}]) if each.name == method)


def candidates_for(source, inputs, bound=COSINE):
    return Candidates(find_subject(str(source), None), inputs, Goal(8), 1, bound)


@contextmanager
def quantized(source, inputs, bound=COSINE):
    """The candidates, the settings of each method that passed, and the reasons for those not tried."""
    with candidates_for(source, inputs, bound) as candidates:
        admitted, reasons = quantize(candidates, source.parent / "m.int8", source.parent)
        yield candidates, {each.int8.method: each for each in admitted}, reasons


@pytest.fixture
def without_nncf(monkeypatch):
    """It takes seconds to import."""
    monkeypatch.delitem(quantization._LIBRARIES[".onnx"], "NNCF")


@pytest.fixture
def tune(tmp_path, monkeypatch, without_nncf):
    """The command, where INT8 is the faster. On networks this small, the true winner is chance."""
    score = Candidates.score
    monkeypatch.setattr(
        Candidates, "score", lambda self, each, _: score(self, each, 0) and 1 + bool(each.int8)
    )
    monkeypatch.setattr("tensorgate.cli.tune.tune_process", lambda: None)
    monkeypatch.setattr("tensorgate.cli.tune.start_logging", lambda _: None)
    monkeypatch.setattr(logging.getLogger("tensorgate.repository.reconciler"), "disabled", False)  # restored
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert main(["tune", *arguments, "--threads=1", "--concurrency=4", "--json=found.json"]) == 0
        return json.loads((tmp_path / "found.json").read_text())

    return run


@pytest.mark.parametrize(
    ("measure", "old", "new", "error"),
    [
        ("cosine", [[1.0, 0], [0, 0]], [[2.0, 0], [0, 0]], 0),
        ("cosine", [[1.0, 0], [1, 0]], [[1.0, 0], [1, 1]], 1 - math.sqrt(0.5)),
        ("cosine", [[1.0, 0]], [[0.0, 0]], math.inf),
        ("cosine", [[1.0, 0]], [[math.nan, 0]], math.inf),
        ("cosine", [[2.0]], [[3.0]], 0.5),
        ("cosine", [[1, 2]], [[2, 4]], math.inf),
        ("top-class", [[1.0, 2], [2, 1]], [[1.0, 9], [1, 2]], 0.5),
        ("top-class", [[2.0, 1]], [[math.nan, 1]], 1),
        ("top-class", [[2.0, 1]], [[2.0, 1, 0]], 1),
        ("top-class", [[2.0]], [[3.0]], 0.5),
        ("top-class", [1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ("relative", [[10.0, 20]], [[10.0, 22]], 0.1),
    ],
)
def test_each_measure_gives_its_error(measure, old, new, error):
    found = errors({"y": measure}, [{"y": np.array(old)}], [{"y": np.array(new)}])
    assert found == {"y": pytest.approx(error)}


def test_boxes_are_compared_only_where_the_labels_agree():
    old = [{"labels": np.array([1]), "boxes": np.array([[10.0]])}] * 2
    new = [{"labels": np.array([2]), "boxes": np.array([[99.0]])}, old[0] | {"boxes": np.array([[11.0]])}]
    assert errors({"labels": "top-class", "boxes": "relative"}, old, new) == {"labels": 0.5, "boxes": 0.1}


def test_no_request_is_both_calibrated_and_judged_on():
    requests = [{"x": np.array([number % 40])} for number in range(120)]
    calibration, held_out = ([int(requests[place]["x"][0]) for place in side] for side in divide(requests))
    assert len(calibration) == 20
    assert sorted(calibration + held_out) == list(range(40))
    assert divide(requests[:31] * 2) == ([], [])


@pytest.mark.parametrize(
    ("content", "shape", "opset", "method"),
    [
        (dense, [WIDTH], 11, "per-row"),
        (dense, [WIDTH], 18, "per-row"),
        (dense, [WIDTH], 17, "mixed"),
        (convolutional, [3, 8, 8], 11, "static"),
    ],
)
def test_a_rows_answer_is_the_same_beside_any_other_rows(tmp_path, content, shape, opset, method):
    model = onnx.load_from_string(content())
    model.opset_import[0].version = opset
    onnx.save(model, tmp_path / "m.onnx")
    rows = normal(20, *shape)
    quantizer_of(tmp_path / "m.onnx", method, rows).write(tmp_path / "int8.onnx", ())
    exact, int8 = (onnxruntime.InferenceSession(tmp_path / name) for name in ("m.onnx", "int8.onnx"))
    [expected], [alone] = (each.run(None, {"x": rows[:1]}) for each in (exact, int8))
    assert 0 < np.abs(alone - expected).max() < 0.1 * np.abs(expected).max()
    for others in (rows[1:4], 1e6 * rows[1:], 0 * rows[1:2], np.nan * rows[1:2]):
        [together] = int8.run(None, {"x": np.concatenate([others, rows[:1]])})
        np.testing.assert_array_equal(together[-1:], alone)
    assert traits(outline(tmp_path / "int8.onnx")).mixes_rows is None


def test_a_version_whose_answers_vary_with_the_batch_is_only_served_unbatched(
    tmp_path, monkeypatch, without_nncf
):
    def write_with_one_scale(self, file, keep):
        onnxruntime.quantization.quantize_dynamic(self._copy(), file, reduce_range=True)
        return keep

    monkeypatch.setattr(onnx_runtime.RowQuantizer, "write", write_with_one_scale)
    models.write(tmp_path / "m.onnx", dense())
    entry = {"name": "m", "base_path": "m.onnx", "batching": {"max_size": 8, "max_wait_s": 0.01}}
    models.write(tmp_path / "c.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with quantized(tmp_path / "c.json", rows_file(tmp_path, WIDTH)) as (candidates, made, _):
        assert made["mixed"].keys()["batching"] == "off"
        assert "share a run" in candidates.tried[replace(made["mixed"], max_rows=None)].refusal
        assert {each.max_rows for each in candidates.layouts([*made.values()]) if each.int8} == {1}


def test_a_sensitive_layer_stays_at_full_precision(tmp_path, without_nncf):
    models.write(tmp_path / "m.onnx", dense(outlier=1000))
    with quantized(tmp_path / "m.onnx", rows_file(tmp_path, WIDTH)) as (candidates, made, _):
        assert made["per-row"].int8.kept == ("sensitive",)
        assert made["per-row"].keys()["batching"] == "off"  # a float product of one row feeds an INT8 one
        assert candidates.tried[made["per-row"]].error < 0.01
        missed = [each for each in candidates.tried.values() if each.too_inexact]
        assert [each.settings.int8.kept for each in missed] == [(), ()]
        assert all("'y' has a cosine error of" in each.refusal for each in missed)


def test_only_a_layer_whose_rows_are_of_one_size_gets_a_fixed_scale(tmp_path):
    models.write(tmp_path / "m.onnx", dense())
    for largest, scaled_by_row in ((1, 0), (100, 4)):
        rows = normal(20, WIDTH) * np.float32([[largest]] + [[1]] * 19)
        quantizer_of(tmp_path / "m.onnx", "mixed", rows).write(tmp_path / "int8.onnx", ())
        kinds = [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
        assert (kinds.count("MatMulIntegerToFloat"), kinds.count("ReduceMax")) == (4, scaled_by_row)


def test_a_kept_convolution_runs_in_floats(tmp_path):
    models.write(tmp_path / "m.onnx", convolutional())
    quantizer = quantizer_of(tmp_path / "m.onnx", "static", normal(8, 3, 8, 8))
    assert sorted(quantizer.most_sensitive()) == ["conv0", "conv1", "conv2", "conv3"]
    assert quantizer.write(tmp_path / "int8.onnx", ["conv2"]) == {"conv1", "conv2"}
    assert not quantizer.must_run_alone({"conv1", "conv2"})
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    onnxruntime.InferenceSession(tmp_path / "int8.onnx", options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node if "Conv" in node.op_type]
    assert [kind == "QLinearConv" for kind in kinds] == [True, False, False, True]


@pytest.mark.system
@pytest.mark.parametrize(
    ("content", "shape", "kept"),
    [(dense(1000), [WIDTH], 1), (convolutional(), [3, 8, 8], 0)],
    ids=["dense", "convolutional"],
)
def test_nncf_makes_a_version_for_openvino(tmp_path, content, shape, kept):
    models.write(tmp_path / "m.onnx", content)
    with quantized(tmp_path / "m.onnx", rows_file(tmp_path, *shape), Bound(0.05, {None: "cosine"})) as (
        _,
        made,
        reasons,
    ):
        assert not reasons
        assert len(made["nncf"].int8.kept) <= kept
        assert "FakeQuantize" in (made["nncf"].int8.folder / "openvino_model.xml").read_text()


@pytest.mark.system
def test_nncf_reports_nothing_home():
    code = (
        "import sys, tensorgate.cli.measuring.tuning.quantization.openvino;"
        "client = sys.modules['nncf.telemetry.wrapper'].telemetry;"
        "print(type(client).__name__, sys.modules['openvino_telemetry'])"
    )
    # CI, which stays set, would stop the real client too.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NNCF_")} | {
        "CI": "true"
    }
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=variables, text=True) == "MagicMock None\n"
    )


def test_a_bound_that_nothing_keeps_gives_no_version(tmp_path, tune, capsys):
    models.write(tmp_path / "m.onnx", dense())
    rows_file(tmp_path, WIDTH)
    found = tune("m.onnx", "--inputs=rows.npy", "--split", "--lower-precision=0.002")
    assert found["version"] is None
    assert not (tmp_path / "m.int8").exists()
    assert "has a relative error of" in capsys.readouterr().out


def test_a_second_run_leaves_the_version_of_the_first_as_the_newest_in_its_folder(tmp_path, tune):
    models.write(tmp_path / "m.onnx", dense())
    rows_file(tmp_path, WIDTH)
    flags = "--inputs=rows.npy", "--split", "--lower-precision=0.01", "--measure=cosine", "--overwrite"
    written = [tune("m.onnx", *flags, f"--output={name}.json")["version"] for name in ("first", "second")]
    assert written == [str(tmp_path / "m.int8/2"), str(tmp_path / "m-2.int8/2")]


def test_of_several_served_versions_the_default_is_quantised(tmp_path):
    for version in (1, 2):
        models.write(tmp_path / f"m/{version}/model.onnx", dense())
    entry = {"name": "m", "base_path": "m", "model_version_policy": {"all": {}}}
    models.write(tmp_path / "c.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with candidates_for(tmp_path / "c.json", InputOptions()) as candidates:
        assert (candidates.version, candidates.path) == (2, tmp_path / "m/2")


@pytest.mark.parametrize(
    ("keys", "lacking", "max_rows"),
    [
        ({}, ["batching"], [None]),  # with more layers at full precision, it can be batched
        ({"batching": "off", "runtime": "openvino"}, ["runtime"], []),
        ({"batching": "off"}, [], [1]),
    ],
)
def test_a_watched_folder_gets_only_a_version_that_its_entry_serves_as_it_was_checked(
    tmp_path, without_nncf, keys, lacking, max_rows
):
    models.write(tmp_path / "m/1/model.onnx", dense(outlier=1000))
    entry = {"name": "m", "base_path": "m"} | keys
    models.write(tmp_path / "c.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with candidates_for(tmp_path / "c.json", rows_file(tmp_path, WIDTH)) as candidates:
        admitted, _ = quantize(candidates, tmp_path / "m", tmp_path)
        assert [each.max_rows for each in admitted] == max_rows
        refusals = "".join(each.refusal or "" for each in candidates.tried.values())
        assert re.findall(r'first set "(\w+)"', refusals)[:1] == lacking


def test_precision_is_not_lowered_unasked(tmp_path, tune):
    models.write(tmp_path / "m.onnx", dense())
    rows_file(tmp_path, WIDTH)
    found = tune("m.onnx", "--inputs=rows.npy", "--split")
    assert not any(each["int8"] or "full_precision" in each["settings"] for each in found["tried"])


def test_the_new_version_takes_over_through_a_servers_checks(tmp_path, tune):
    models.write(tmp_path / "m/3/model.onnx", dense())
    models.write(tmp_path / "m/3/mapping_config.json", '{"inputs": {"x": "features"}}')
    rows_file(tmp_path, WIDTH)
    request = {"features": normal(1, WIDTH, seed=5)}
    with serve(tmp_path / "m", "--max-drift=0.2") as server, server.client() as client:
        before = infer(client, "m", request).as_numpy("y")
        found = tune(
            "m", "--inputs=rows.npy", "--split", "--lower-precision=0.01", "--measure=cosine", "--to=m"
        )
        assert found["version"] == str(tmp_path / "m/4")
        assert "base_path" not in found["chosen"]
        eventually(lambda: server.http.get("/v2/models/m").json()["versions"] == ["4"])
        server.wait_for("version 4 answered 1 recent requests")
        after = infer(client, "m", request).as_numpy("y")
    assert 0 < np.abs(after - before).max() < 0.1 * np.abs(before).max()
    assert sorted(each.name for each in (tmp_path / "m").iterdir()) == ["3", "4"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_version_policy": {"specific": {"versions": [1]}}}, "would not serve a new version"),
        ({"version_labels": {"stable": 1}}, "name its own folder with --to"),
        ({"rollout": {"max_drift": 1e-5}}, "a rollout would hold it back"),
    ],
)
def test_a_version_that_would_not_be_served_is_not_offered(tmp_path, without_nncf, keys, reason):
    models.write(tmp_path / "m/1/model.onnx", dense())
    entry = {"name": "m", "base_path": "m"} | keys
    models.write(tmp_path / "c.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with quantized(tmp_path / "c.json", rows_file(tmp_path, WIDTH)) as (candidates, made, reasons):
        assert not made
        assert reason in str([reasons, *(each.refusal for each in candidates.tried.values())])


def test_what_cannot_be_quantised_is_explained(tmp_path, without_nncf):
    inputs = rows_file(tmp_path, WIDTH)
    models.write(tmp_path / "m.onnx", dense())
    models.write(tmp_path / "add.onnx", models.add())
    quantizer_of(tmp_path / "m.onnx", "per-row", normal(1, WIDTH)).write(tmp_path / "int8.onnx", ["first"])
    for file, given, reason in [
        ("m.onnx", replace(inputs, split=False), "32 different requests"),
        ("add.onnx", inputs, "no convolutions or matrix products"),
        ("int8.onnx", inputs, "quantised already"),
    ]:
        with quantized(tmp_path / file, given) as (_, made, [found]):
            assert not made
            assert reason in found


def test_a_version_never_hides_a_model_or_replaces_a_version(tmp_path):
    models.write(tmp_path / "flat/model.onnx", models.add())
    for place in ("flat", "flat/model.onnx", "flat/model.onnx/below"):
        with pytest.raises(ConfigError, match="--to"):
            versions.check_destination(tmp_path / place)
    made = [versions.publish(tmp_path / "flat", tmp_path / "new", after).name for after in (4, 1)]
    assert made == ["5", "6"]


def test_an_embedder_is_tuned_from_texts_and_served_for_its_task(tmp_path, tune):
    embedder(tmp_path / "e")
    (tmp_path / "texts.txt").write_text("\r\n\r\n".join(texts()), encoding="utf-16")
    found = tune("e", "--inputs=texts.txt", "--lower-precision=0.01")
    assert found["version"] == str(tmp_path / "e.int8/2")
    [item] = json.loads((tmp_path / "config.json").read_text())["model_config_list"]
    config = [item, {"config": {"name": "exact", "base_path": "e"}}]
    (tmp_path / "config.json").write_text(json.dumps({"model_config_list": config}))
    with serve(tmp_path / "config.json") as server:

        def embed(model, *inputs):
            reply = server.http.post("/v1/embeddings", json={"model": model, "input": inputs})
            return reply.json()["data"][0]["embedding"]

        assert embed("e", "a b") == embed("e", "a b", "f e d", "c") != embed("exact", "a b")
        assert np.dot(embed("e", "a b"), embed("exact", "a b")) > 0.99


def test_a_classifier_is_tuned_from_a_folder_of_pictures(tmp_path, tune):
    classifier(tmp_path / "c")
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(32, 8, 8, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        models.write(tmp_path / f"pictures/{number % 2}/{number}.PNG", file.getvalue())
    models.write(tmp_path / "pictures/Thumbs.db", "")
    found = tune("c", "--inputs=pictures", "--lower-precision=0.1")
    [chosen] = (each for each in found["tried"] if each["chosen"])
    assert chosen["int8"]["method"] == "static"
    assert found["chosen"]["task"] == "image_classification"
    assert chosen["error"] == chosen["by_measure"]["top-class"] <= 0.1


def text_model(architecture, labels, output, body):
    config = {"architectures": [f"BertFor{architecture}"], "id2label": dict(enumerate(labels))}
    config["max_position_embeddings"] = 512
    return lambda folder: toy_embedder(folder, {"config.json": config}, body, output)


def converted(make, task):
    return lambda folder: write_files(
        make(folder), {"tensorgate.json": {"task": task, "weight_format": "fp32"}}
    )


def image_model(architecture, processor, ports, body):
    graph = f"""
        <ir_version: 9, opset_import: ["" : 17]>
        first_pixels (float[b, 3, h, w] pixel_values) => ({ports})
        <int64[3] shape = {{-1, 1, 4}}, int64[1] zero = {{0}}, int64[1] end = {{4}}, int64[1] one = {{1}}> {{
            flat = Flatten(pixel_values)
            four = Slice(flat, zero, end, one)
            row = Reshape(four, shape)
            {body}
        }}"""
    files = {
        "config.json": {"architectures": [architecture], "id2label": dict(enumerate("abc"))},
        "preprocessor_config.json": processor,
    }
    content = onnx.parser.parse_model(graph).SerializeToString()
    return lambda folder: write_files(folder, files | {"model.onnx": content})


SUMS = "[b, 2] logits", "logits = ReduceSum<keepdims = 0>(plain, along)"
SPANS = (
    "[b, n] start_logits, float[b, n] end_logits",
    "start_logits = Identity(ids) end_logits = Identity(ids)",
)
BOXES = "float[b, 1, 4] logits, float[b, 1, 4] pred_boxes", "logits = Exp(row) pred_boxes = Sigmoid(row)"
TASK_MODELS = {
    "text_classification": (text_model("SequenceClassification", "ab", *SUMS), {"scores"}),
    "zero_shot_classification": (
        text_model("SequenceClassification", ["entailment", "b"], *SUMS),
        {"scores"},
    ),
    "token_classification": (
        text_model("TokenClassification", ["B-X", "O"], "[b, n, 2] logits", "logits = Identity(plain)"),
        {"spans"},
    ),
    "question_answering": (text_model("QuestionAnswering", [], *SPANS), {"spans"}),
    "image_classification": (classifier, {"scores"}),
    "object_detection": (
        image_model(
            "DetrForObjectDetection", {"image_processor_type": "DetrImageProcessor", "size": 8}, *BOXES
        ),
        {"labels", "boxes"},
    ),
    "image_embeddings": (
        image_model(
            "BitModel", PROCESSOR, "float[b, 1, 4] last_hidden_state", "last_hidden_state = Exp(row)"
        ),
        {"embedding"},
    ),
    "rerank": (toy_reranker, {"scores"}),
}


@pytest.mark.parametrize("task", TASK_MODELS)
def test_every_task_is_called_and_judged(tmp_path, task):
    make, outputs = TASK_MODELS[task]
    with candidates_for(converted(make, task)(tmp_path), InputOptions(), Bound(0.01)) as candidates:
        assert candidates.admit(lower := Overrides("onnxruntime", 1, 1, lower_precision=True))
        assert candidates.measures.keys() == outputs
        assert candidates.tried[lower].error == pytest.approx(0, abs=1e-6)
        assert candidates.score(DEFAULT, 0) > 0


@pytest.mark.parametrize(
    ("make", "name", "content", "cause"),
    [
        (embedder, "texts.csv", "a", "expected a .txt file"),
        (embedder, "texts.txt", "\n \n", "hold 0 requests"),
        (embedder, "texts.json", '[{"text": "a"}]', "is a text"),
        (toy_reranker, "texts.txt", "a", '"query"'),
        (classifier, "cat.jpg", "not a picture", "refuses the inputs"),
        (classifier, "many.json", '{"inputs": ["a", "b"]}', "expected one input"),
    ],
)
def test_inputs_that_do_not_suit_the_task_are_refused(tmp_path, make, name, content, cause):
    models.write(tmp_path / name, content)
    with pytest.raises(ConfigError, match=cause):
        candidates_for(make(tmp_path / "m"), InputOptions([tmp_path / name])).__enter__()


def test_a_measure_for_no_output_is_refused(tmp_path):
    models.write(tmp_path / "m.onnx", dense())
    with pytest.raises(ConfigError, match=r"the outputs are \['y'\]"):
        candidates_for(tmp_path / "m.onnx", InputOptions(), Bound(0.1, {"z": "cosine"})).__enter__()
