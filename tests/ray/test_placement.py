import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tensorgate.config.cluster import Placement
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.pipelines import PipelineEntry, PipelineSpec
from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.errors import ConfigError
from tensorgate.scaling.ray.placement import (
    LOAD,
    application_name,
    placement_for,
    replica_spec,
    replicas_for_load,
    retries_for,
    serve_options,
)
from tests.support.models import write
from tests.support.server import run

MODEL = ModelSpec(name="org/model")
STATEFUL = replace(MODEL, sequences=SequenceLimits())
CALLER = GraphSpec(name="g", folder=".", file="graph.pbtxt", text=b'servable_name: "m"')
CHAIN = PipelineSpec(name="p", entry=PipelineEntry(name="p", inputs=(), nodes=(), outputs=()))
counts = st.none() | st.integers(1, 9)


def name_of(spec, path, **placement):
    chosen = placement_for(spec, Placement(**placement))
    replica = replica_spec(spec, 1, path, "s3://bucket/model", chosen)
    return application_name(replica, serve_options(chosen, {}), (0, 1))


@given(counts, counts, counts)
def test_an_entrys_count_is_kept_whatever_the_flags_say(own, fewest, more):
    flags = Placement(replicas=fewest, max_replicas=more and (fewest or 1) + more)
    with_fewest = placement_for(replace(MODEL, ray=Placement(replicas=own)), flags)
    with_most = placement_for(replace(MODEL, ray=Placement(max_replicas=own)), flags)
    assert with_fewest.replicas == (own or fewest or 1)
    assert with_most.max_replicas == (own or flags.max_replicas)
    assert all(each.replicas <= (each.max_replicas or each.replicas) for each in (with_fewest, with_most))


def test_flags_never_autoscale_or_retry_a_stateful_model():
    placement = placement_for(STATEFUL, Placement(replicas=0, max_replicas=5, retries=3))
    assert (placement.replicas, placement.max_replicas, placement.retries) == (1, None, 0)


@pytest.mark.parametrize(
    ("file", "content", "task", "retries"),
    [
        ("model.onnx", "", None, 2),
        ("model.onnx", "", "embeddings", 2),
        ("openvino_model.xml", "", "text_generation", 2),
        ("model.gguf", "", None, 2),
        ("model.py", "def predict(): ...", None, 0),
        ("model.py", "class TritonPythonModel: ...", None, 0),
        ("MLmodel", "flavors:\n  python_function:\n    loader_module: mlflow.pyfunc.model\n", None, 0),
        ("saved_model.pb", "", None, 0),
        ("model.tflite", "", None, 0),
    ],
)
def test_a_call_that_may_have_side_effects_is_retried_only_on_request(tmp_path, file, content, task, retries):
    write(tmp_path / file, content)
    assert retries_for(spec := replace(MODEL, task=task), tmp_path, Placement()) == retries
    assert retries_for(spec, tmp_path, Placement(retries=1)) == 1


def test_graphs_and_pipelines_are_not_retried(tmp_path):
    assert retries_for(CALLER, tmp_path, Placement()) == retries_for(CHAIN, None, Placement()) == 0


def test_a_graph_that_calls_models_stays_in_the_front():
    assert placement_for(CALLER, Placement(replicas=3)) is None


def test_a_pipelines_code_moves_to_replicas_when_it_asks_and_an_edit_replaces_them(tmp_path):
    coded = replace(CHAIN, code={"node": str(file := write(tmp_path / "node.py", "one"))})
    assert placement_for(coded, Placement(replicas=3)) is None
    name = name_of(asking := replace(coded, ray=Placement(replicas=2)), None)
    file.write_text("two")
    assert name_of(asking, None) != name


@pytest.mark.parametrize(
    ("running", "loads", "wanted"), [(2, [20, 4], 3), (2, [0, 0], 0), (2, [0], 2), (2, [40], 5), (0, [], 2)]
)
def test_autoscaling_follows_the_calls_and_removes_no_replica_before_all_have_said(running, loads, wanted):
    context = SimpleNamespace(
        aggregated_metrics={LOAD: dict(enumerate(loads))},
        total_num_requests=0,
        current_num_replicas=running,
        target_num_replicas=2,
        config=SimpleNamespace(target_ongoing_requests=8),
    )
    assert replicas_for_load(context)[0] == wanted


@pytest.mark.parametrize(
    ("spec", "keys", "message"),
    [
        (STATEFUL, {"max_replicas": 2}, "fixed number of replicas"),
        (STATEFUL, {"in_front": True}, "each front would have its own state"),
        (CALLER, {"replicas": 2}, "key on those models"),
        (CHAIN, {"replicas": 2}, "key on those models"),
        (MODEL, {"replicas": 0}, "needs max_replicas"),
        (MODEL, {"replicas": 3, "max_replicas": 2}, "less than replicas"),
    ],
)
def test_keys_that_cannot_be_right_are_refused(spec, keys, message):
    with pytest.raises(ConfigError, match=message):
        placement_for(replace(spec, ray=Placement(**keys)), Placement())


def test_fronts_share_replicas_only_for_the_same_files_and_settings(tmp_path):
    mine = write(tmp_path / "mine/deep/weights.bin", "1234").parents[1]
    yours = shutil.copytree(mine, tmp_path / "yours")
    write(yours / "__pycache__/model.pyc", "left by a run")
    name = name_of(MODEL, mine)
    assert name.startswith("tensorgate:org_model:1:")
    assert name_of(replace(MODEL, policy=VersionPolicy(latest=2)), yours) == name
    write(yours / "deep/weights.bin", "1235")
    others = [
        name_of(MODEL, yours),
        name_of(replace(MODEL, device="GPU"), mine),
        name_of(MODEL, mine, replicas=2),
    ]
    assert len({name, *others}) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas 2", "replicas need a cluster"),
        ("--ray local --workers 2", "--workers cannot be used on Ray"),
        ("--ray local --memory-budget 1GB", "--memory-budget cannot be used on Ray"),
        ("--ray ray://127.0.0.1:1", "replicas cannot reach a Ray Client"),
    ],
)
def test_flags_that_cannot_be_right_stop_the_start(tmp_path, flags, message):
    result = run("serve", tmp_path, *flags.split())
    assert result.returncode == 1
    assert message in result.stderr
