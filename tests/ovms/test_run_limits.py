"""The limits on a run and on a file reach every kind of servable, under every command."""

import json
import tracemalloc

import pytest

from tensorgate.cli import tfserving_flags
from tensorgate.cli.ovms import generative
from tensorgate.cli.ovms.flags import parse
from tensorgate.cli.ovms.settings import source_of
from tensorgate.config.graphs import graph_spec
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.specs import ModelSpec
from tensorgate.config.tfserving import read_message
from tensorgate.errors import ConfigError
from tensorgate.repository.sources import open_source
from tensorgate.repository.stores import Stores


@pytest.fixture
def config(tmp_path):
    def pipeline(name, **node):
        nodes = [{"name": "n", "inputs": [], "outputs": [], **node}]
        return {"name": name, "inputs": [], "nodes": nodes, "outputs": []}

    (tmp_path / "graph").mkdir()
    (tmp_path / "graph/graph.pbtxt").touch()
    content = {
        "model_config_list": [{"config": {"name": name, "base_path": name}} for name in ("model", "graph")],
        "pipeline_config_list": [
            pipeline("chain", type="DL model", model_name="model"),
            pipeline("code", type="python", file="node.py"),
        ],
    }
    (file := tmp_path / "config.json").write_text(json.dumps(content))
    return file


@pytest.mark.parametrize(
    ("given", "hang_s", "waiting"), [([], 600, 4096), (["--hang_seconds=900", "--max_queue=7"], 900, 7)]
)
def test_the_stand_in_commands_limit_runs_and_queues(config, given, hang_s, waiting):
    task = ["--model_name", "m", "--model_path", str(config.parent), "--task", "embeddings"]
    one = parse(["--port=9", *task, *given])
    specs = [
        *source_of(parse(["--port=9", f"--config_path={config}", *given])).specs(),
        *source_of(one, generative.prepare(one)).specs(),
        tfserving_flags.model_defaults(
            tfserving_flags.make_parser().parse_args(["--enable_batching", *given])
        ),
    ]
    assert [spec.hang_s for spec in specs] == [hang_s] * 6
    unbatched = tfserving_flags.model_defaults(tfserving_flags.make_parser().parse_args(given))
    assert (specs[0].queue.requests, unbatched.queue.requests) == (waiting, waiting)


def test_the_isolation_flag_reaches_whatever_runs_code_of_its_own(config):
    specs = ConfigFile(config, ModelSpec(name="", isolation="process")).specs()
    assert [spec.name for spec in specs if spec.isolation == "process"] == ["model", "graph", "code"]


def test_a_graph_folder_follows_the_flags_too(config):
    usual = ModelSpec(name="", isolation="process", hang_s=900)
    [graph] = open_source(str(config.parent / "graph"), Stores(), usual).specs()
    assert (graph.isolation, graph.hang_s) == ("process", 900)


def test_a_huge_pbtxt_is_refused_without_being_read(tmp_path):
    with (tmp_path / "graph.pbtxt").open("wb") as file:
        file.truncate(2**28)
    tracemalloc.start()
    try:
        graph, _ = graph_spec("g", tmp_path, ModelSpec(name=""))
        with pytest.raises(ConfigError, match="too large"):
            read_message("ModelServerConfig", tmp_path / "graph.pbtxt")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "too large" in graph.reason
    assert peak < 2**26
