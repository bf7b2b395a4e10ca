"""The manual's files and in-process code, through the real loaders."""

import asyncio
import json
import re
import tomllib
from importlib import import_module

import numpy as np
import pytest
from starlette.testclient import TestClient

import tensorgate
from tensorgate.backends import registry
from tensorgate.config.graphs import graph_spec
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.specs import Invalid, ModelSpec
from tensorgate.config.tfserving import read_message, read_monitoring, specs_of, with_batching
from tensorgate.graphs.ovms_generative import translate
from tests.docs.pages import runs
from tests.support import models
from tests.support.graphs import streams
from tests.support.language import EXACT
from tests.support.ovms import write_config
from tests.support.pipelines import compile_library

DEFAULTS = ModelSpec(name="")
X = np.array([[1, 2]], np.float32)


def read_config(folder, config):
    specs = ConfigFile(models.write(folder / "config.json", json.dumps(config)), DEFAULTS).specs()
    assert not [spec.reason for spec in specs if isinstance(spec, Invalid)]
    return specs


def complaints(caplog):
    """Those about configs. The threads that earlier tests leave behind may log at any time."""
    return [text for logger, _, text in caplog.record_tuples if logger.startswith("tensorgate.config")]


@runs("docs/ray.md#replicas-resources-and-autoscaling json", "docs/rollouts.md#settings json")
def test_a_models_entry_is_read_with_no_warning(blocks, tmp_path, caplog):
    on_ray, rolled = read_config(tmp_path, {"model_config_list": [block.json() for block in blocks]})
    assert on_ray.ray.max_replicas == 8
    assert rolled.rollout.shadow
    assert not complaints(caplog)


@runs("docs/tabular.md#inputs json")
def test_a_boosters_categories_are_read(blocks, tmp_path):
    (spec,) = read_config(tmp_path, {"model_config_list": [blocks[0].json()]})
    assert registry.options_of(registry.installed()["xgboost"], spec).categories["city"][0] == "京都"


@runs("docs/configuration.md#mistakes text")
def test_a_misspelt_key_gets_the_message_shown(blocks, tmp_path, caplog):
    ConfigFile(
        write_config(tmp_path / "config.json", {"name": "m", "base_path": "m", "nirq": 2}), DEFAULTS
    ).specs()
    assert complaints(caplog) == [blocks[0].text.strip().replace("/srv", str(tmp_path))]


@runs("docs/models.md json")
def test_the_entry_takes_channels_last_bytes(blocks, terminal):
    models.write(terminal.folder / "config.json", json.dumps({"model_config_list": [blocks[0].json()]}))
    picture = np.tile(np.array([0, 51, 255], np.uint8), (1, 2, 2, 1))
    with tensorgate.Engine("config.json") as engine:
        assert engine.infer("resnet", {"x": picture})["y"][0, :, 0, 0] == pytest.approx([1, 1.2, 2])


@runs("docs/models.md#served-names json")
def test_a_mapping_renames_tensors(blocks, tmp_path):
    node = models.helper.make_node("Neg", ["input.1"], ["495"])
    port = (models.FLOAT, [1, 2])
    models.write(tmp_path / "model.onnx", models.onnx_model([node], {"input.1": port}, {"495": port}))
    models.write(tmp_path / "mapping_config.json", blocks[0].text)
    with tensorgate.Engine(f"m={tmp_path}") as engine:
        assert engine.infer("m", {"image": X})["scores"].tolist() == [[-1, -2]]


@runs("docs/tensorflow-serving.md#files text")
def test_tensorflow_servings_files_are_read(blocks, tmp_path):
    texts = {re.match(r"# --(\w+)", part)[1]: part for part in blocks[0].text.split("\n\n")}
    files = {flag: models.write(tmp_path / flag, text) for flag, text in texts.items()}
    (half,) = specs_of(read_message("ModelServerConfig", files.pop("model_config_file")), DEFAULTS)
    assert half.labels == {"stable": 1}
    assert with_batching(half, files.pop("batching_parameters_file")).batching.allowed_sizes == (8, 16, 32)
    assert read_monitoring(files.pop("monitoring_config_file")).path == "/monitoring/prometheus/metrics"
    assert read_message("SSLConfig", files.pop("ssl_config_file")).client_verify
    assert not files


@runs("docs/engines.md#options protobuf", "docs/engines.md#precision json")
def test_a_language_models_options_are_read(blocks, tmp_path):
    graph, repeatable = blocks
    models.write(tmp_path / "graph.pbtxt", graph.text)
    spec = translate(graph_spec("chat", tmp_path, ModelSpec(name=""))[0])
    assert (spec.task, spec.options["scheduling"]["cache_size"]) == ("text_generation", 4)
    assert repeatable.json() == json.loads(EXACT)  # with which tests/text shows that answers repeat


@runs(
    "docs/pipelines.md json", "docs/pipelines.md#python-nodes python", "docs/pipelines.md#python-nodes json"
)
def test_the_pipeline_runs_as_it_is_and_with_the_python_node(blocks, tmp_path):
    config, code, node = blocks[0].json(), blocks[1].text, blocks[2].json()
    (pipeline,) = config["pipeline_config_list"]
    kept = [{"kept": {"node_name": node["name"], "data_item": "kept"}}]
    longer = pipeline | {"name": "longer", "nodes": [*pipeline["nodes"], node], "outputs": kept}
    config["pipeline_config_list"].append(longer)
    models.write(tmp_path / "nodes.py", code)
    for name in ("backbone", "head"):
        models.write(tmp_path / name / "1/model.onnx", models.add())
    with tensorgate.Engine(models.write(tmp_path / "config.json", json.dumps(config))) as engine:
        assert engine.infer("classify", {"images": [[[1, 2]], [[3, 4]]]})["scores"].tolist() == [
            [[3, 4]],
            [[5, 6]],
        ]
        assert engine.infer("longer", {"images": [[[-2, 0]]]})["kept"].tolist() == [[1]]


@pytest.mark.system
@runs("docs/pipelines.md#custom-nodes-in-c json")
def test_the_library_entry_serves_the_example(blocks, terminal):
    folder = terminal.folder / "examples/pipeline"
    compile_library(folder / "crop.c", folder / "libcrop.so")
    config = json.loads((folder / "config-c.json").read_text())
    del config["custom_node_library_config_list"]
    models.write(folder / "config.json", json.dumps(config | json.loads(f"{{{blocks[0].text}}}")))
    with tensorgate.Engine("examples/digits/digits.onnx", folder / "config.json") as engine:
        assert engine.models()["read_number"] == [1]


@runs("docs/graphs.md#python-nodes protobuf", "docs/graphs.md#python-nodes python")
def test_the_graph_doubles(blocks, tmp_path):
    for name, block in zip(("graph.pbtxt", "model.py"), blocks, strict=True):
        models.write(tmp_path / "double" / name, block.text)
    with tensorgate.Engine(tmp_path / "double") as engine:
        assert engine.infer("double", {"x": X})["y"].tolist() == [[2, 4]]


@runs("docs/graphs.md#adding-one toml", "docs/graphs.md#adding-one python")
def test_an_installed_calculator_is_found_and_takes_its_options(blocks, tmp_path, monkeypatch):
    ((group, entries),) = tomllib.loads(blocks[0].text)["project"]["entry-points"].items()
    ((name, target),) = entries.items()
    models.write(tmp_path / "my_package.py", blocks[1].text)
    models.write(tmp_path / "my_package-1.dist-info/METADATA", "Name: my_package\nVersion: 1\n")
    models.write(tmp_path / "my_package-1.dist-info/entry_points.txt", f"[{group}]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    node = f"""node {{ calculator: "{name}" input_stream: "IN:x" output_stream: "OUT:y"
      node_options {{ [type.googleapis.com/mediapipe.{name}Options] {{ factor: 3 }} }} }}"""
    models.write(tmp_path / "scale/graph.pbtxt", streams(["x"], ["y"]) + node)
    with tensorgate.Engine(tmp_path / "scale") as engine:
        assert engine.infer("scale", {"x": X})["y"].tolist() == [[3, 6]]


@runs("docs/python-api.md python")
def test_the_engine_writes_into_the_callers_array(blocks, terminal):
    assert terminal.python(*blocks)["scores"].sum() == pytest.approx(1)


@runs("docs/python-api.md#in-your-application python")
def test_the_mounted_app_answers_at_the_path_shown(blocks, terminal):
    path = re.search(r"# POST (\S+)", blocks[0].text)[1]
    request = (terminal.folder / "examples/digits/request.json").read_bytes()
    with tensorgate.Engine("examples/digits/digits.onnx") as engine:
        reply = TestClient(terminal.python(*blocks, engine=engine)["app"]).post(path, content=request)
    assert {output["name"]: output["data"] for output in reply.json()["outputs"]}["digit"] == [3]


@runs("docs/containment.md#supervising-other-objects python")
def test_a_supervised_object_streams(blocks, tmp_path, monkeypatch, capsys):
    models.write(tmp_path / "counter.py", blocks[0].text)
    monkeypatch.syspath_prepend(tmp_path)
    asyncio.run(import_module("counter").main())
    assert capsys.readouterr().out.split() == ["0", "2", "4", "6", "8"]
