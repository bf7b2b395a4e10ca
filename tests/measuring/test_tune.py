"""`tensorgate tune` on tiny real models. Who wins there is chance, so some tests dictate the scores."""

import json

import numpy as np
import openvino
import pytest
from onnx import TensorProto, helper

from tensorgate.cli import main
from tensorgate.cli.measuring.samples import InputOptions
from tensorgate.cli.measuring.tuning import tune
from tensorgate.cli.measuring.tuning.accuracy import Bound
from tensorgate.cli.measuring.tuning.candidates import Candidates
from tensorgate.cli.measuring.tuning.measurement import Goal
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Overrides, find_subject
from tensorgate.errors import ConfigError
from tests.support import models
from tests.support.server import infer, run, serve

OPENVINO = Overrides("openvino", 1, 1)
ROWS = (models.FLOAT, ["rows", 4])


def one_node(kind, **attributes):
    return models.onnx_model([helper.make_node(kind, ["x"], ["y"], **attributes)], {"x": ROWS}, {"y": ROWS})


def candidates_for(file, content, bound=None):
    models.write(file, content)
    return Candidates(find_subject(str(file), None), InputOptions(), Goal(8), 1, bound)


def test_the_command_writes_a_config_that_serve_takes(tmp_path):
    models.write(tmp_path / "add/3/model.onnx", models.add())
    done = run(
        "tune",
        "add",
        "--seconds",
        0.3,
        "--concurrency",
        4,
        "--threads",
        1,
        "--p99-ms",
        60_000,
        "--json",
        "r.json",
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "kept within a p99 of 60000 ms" in done.stdout
    found = json.loads((tmp_path / "r.json").read_text())
    assert {each["settings"].get("runtime") for each in found["tried"]} == {None, "onnxruntime", "openvino"}
    assert all(each["readings"] and each["error"] == 0 for each in found["tried"])
    [item] = json.loads((tmp_path / "config.json").read_text())["model_config_list"]
    assert item["config"] == {"name": "add", "base_path": str(tmp_path / "add")} | found["chosen"]
    with serve(tmp_path / "config.json") as server, server.client() as client:
        assert infer(client, "add", {"x": np.ones((1, 1), np.float32)}).as_numpy("y").tolist() == [[2]]


def test_a_limit_that_cannot_be_met_sets_the_exit_code(tmp_path):
    models.write(tmp_path / "add.onnx", models.add())
    done = run(
        "tune",
        "add.onnx",
        "--seconds",
        0.1,
        "--threads",
        1,
        "--concurrency",
        1,
        "--p99-ms",
        0.001,
        cwd=tmp_path,
    )
    assert done.returncode == 3, done.stderr
    assert "MISSED" in done.stdout


def test_a_clear_winner_is_chosen_and_the_rest_of_the_users_config_is_kept(tmp_path):
    models.write(tmp_path / "add.onnx", models.add())
    entries = [
        {"name": name, "base_path": "add.onnx", "version_labels": {"é": 1}} for name in ("add", "other")
    ]
    config = {"model_config_list": [{"config": each} for each in entries], "monitoring": {}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    subject = find_subject(str(tmp_path / "config.json"), "add")
    with Candidates(subject, InputOptions(), Goal(8), 1, None) as candidates:
        candidates.score = lambda each, _: (2 if each.runtime == "openvino" else 1) + (each.max_rows == 2)
        choice = tune(candidates, 1)
    assert choice.confirmation.gain == pytest.approx(3)
    (tmp_path / "tuned.json").write_text(subject.config(choice.settings), encoding="utf-8")
    entries[0] |= {"runtime": "openvino", "nireq": 1, "threads": 1, "batching": {"max_size": 2}}
    assert json.loads((tmp_path / "tuned.json").read_bytes()) == config
    with serve(tmp_path / "tuned.json") as server:
        assert "up to 2 rows" in server.output
        assert "openvino" in server.http.get("/v2/models/add").json()["platform"].lower()


def test_a_lead_that_is_not_repeated_leaves_the_default(tmp_path):
    steps = []
    with candidates_for(tmp_path / "add.onnx", models.add()) as candidates:
        candidates.score = lambda each, _: 2 if each == OPENVINO and "confirming" not in steps[-1] else 1
        choice = tune(candidates, 1, steps.append)
    assert (choice.challenger, choice.settings) == (OPENVINO, DEFAULT)


@pytest.mark.parametrize(("axis", "limits"), [(1, [1, 2, 8]), (0, [])])
def test_batch_limits_are_tried_only_where_rows_are_proven_independent(tmp_path, axis, limits):
    with candidates_for(tmp_path / "m.onnx", one_node("Softmax", axis=axis)) as candidates:
        assert [each.max_rows for each in candidates.batch_limits(DEFAULT)] == limits


def test_batching_that_the_user_set_is_left_alone(tmp_path):
    models.write(tmp_path / "add.onnx", models.add())
    entry = {"name": "add", "base_path": "add.onnx", "batching": "off"}
    with candidates_for(
        tmp_path / "c.json", json.dumps({"model_config_list": [{"config": entry}]})
    ) as candidates:
        assert candidates.admit(OPENVINO)
        assert candidates.batch_limits(OPENVINO) == []


def test_a_runtime_that_would_answer_differently_is_refused(tmp_path):
    # OpenVINO computes FP64 as FP32, in which adding so much loses the input.
    nodes = [
        helper.make_node("Add", ["x", "much"], ["sum"]),
        helper.make_node("Mod", ["sum", "one"], ["y"], fmod=1),
    ]
    port, constants = (TensorProto.DOUBLE, ["rows", 4]), {"much": 1e9, "one": 1.0}
    content = models.onnx_model(nodes, {"x": port}, {"y": port}, constants)
    with candidates_for(tmp_path / "m.onnx", content) as candidates:
        assert candidates.admit(Overrides("onnxruntime", 1, 1))
        assert not candidates.admit(OPENVINO)
        assert "would compute the FP64" in candidates.tried[OPENVINO].refusal


@pytest.mark.parametrize(("allowed", "passes"), [(0.002, False), (0.5, True)])
def test_only_lower_precision_gets_the_error_that_the_user_allows(tmp_path, allowed, passes):
    file, lower = tmp_path / "add.onnx", Overrides("openvino", 1, 1, lower_precision=True)
    with candidates_for(file, models.add(), Bound(allowed)) as candidates:
        has_bf16 = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32
        assert (lower in candidates.layouts()) == has_bf16
        models.write(file, models.add(1.01))  # stands in for rounding, which not every processor does
        assert candidates.admit(lower) == passes
        assert not candidates.admit(OPENVINO)
        assert "its answers have an error of" in candidates.tried[OPENVINO].refusal


def test_a_model_with_random_answers_is_not_tuned(tmp_path):
    with pytest.raises(ConfigError, match="does not repeat its own answers"):
        candidates_for(tmp_path / "m.onnx", one_node("RandomUniformLike")).__enter__()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["all/a.onnx"], "'config.json' exists"),
        (["all/a.onnx", "--output", "a.txt"], "must end in .json"),
        (["all/a.onnx", "--output", "no/a.json"], "cannot write"),
        (["config.json", "--output", "all/c.json"], "must be beside"),
        (["config.json", "--output", "config.json"], "exists"),
        (["all"], "choose one with --model"),
        (["all", "--model", "A"], "did you mean 'a'"),
        (["triton"], "config.pbtxt"),
        (["model.py"], "Python model"),
    ],
)
def test_what_cannot_be_tuned_or_written_is_refused_first(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("all/a.onnx", "all/b.onnx", "triton/1/model.onnx"):
        models.write(tmp_path / name, models.add())
    models.write(tmp_path / "triton/config.pbtxt", "max_batch_size: 0")
    models.write(tmp_path / "model.py", "")
    mine = json.dumps({"model_config_list": [{"config": {"name": "a", "base_path": "all/a.onnx"}}]})
    models.write(tmp_path / "config.json", mine)
    assert main(["tune", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == mine


def test_a_default_with_no_rival_is_still_measured(tmp_path):
    with candidates_for(tmp_path / "m.onnx", one_node("Softmax", axis=0)) as candidates:
        candidates.admit = lambda _: False
        assert tune(candidates, 0.1).settings == DEFAULT
        assert candidates.tried[DEFAULT].readings
