"""config.json, from its text to specs and messages."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.ovms import ConfigFile, subconfig_specs
from tensorgate.config.ovms.document import Document
from tensorgate.config.ovms.schema import json_schema
from tensorgate.config.specs import Invalid, ModelSpec, VersionPolicy
from tensorgate.core.scheduling.settings import Batching, QueueLimits, SequenceLimits
from tensorgate.errors import ConfigError
from tests.support.models import write
from tests.support.ovms import config_text, write_config

DEFAULTS = ModelSpec(name="")
MODEL = {"name": "m", "base_path": "m"}
EVERY_KEY = MODEL | {
    "model_version_policy": {"specific": {"versions": [1, 3]}},
    "batch_size": 8,
    "shape": {"x": "(1,-1,2:4,3)"},
    "layout": "NHWC:NCHW",
    "mean": [1.5, 2, 3],
    "scale": "255",
    "color_format": "RGB:BGR",
    "precision": "uint8:fp32",
    "nireq": 4,
    "target_device": "auto: gpu, cpu",
    "plugin_config": {"NUM_STREAMS": 2, "PERF_COUNT": True},
    "allow_cache": True,
    "stateful": True,
    "low_latency_transformation": True,
    "idle_sequence_cleanup": False,
    "max_sequence_number": 7,
    "runtime": "OpenVINO",
    "batching": {"allowed_sizes": [8, 2], "max_wait_s": 0.01},
    "isolation": "process",
    "hang_seconds": 1.5,
    "threads": 2,
    "queue": {"requests": 9},
    "version_labels": {"stable": 1},
    "full_precision": False,
}
PIPELINE = {"name": "p", "inputs": ["x"], "nodes": [], "outputs": []}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.json"


def read(file, *models, defaults=DEFAULTS, **sections):
    return ConfigFile(write_config(file, *models, **sections), defaults).specs()


def test_every_key_reaches_the_spec(file):
    [spec] = read(file, EVERY_KEY)
    assert spec == ModelSpec(
        name="m",
        location=str(file.parent / "m"),
        policy=VersionPolicy(specific=(1, 3)),
        labels={"stable": 1},
        isolation="process",
        hang_s=1.5,
        runtime="openvino",
        device="AUTO:GPU,CPU",
        batching=Batching(max_size=8, allowed_sizes=(2, 8), max_wait_s=0.01),
        queue=QueueLimits(requests=9),
        slots=4,
        threads=2,
        full_precision=False,
        sequences=SequenceLimits(max_open=7, idle_s=None),
        openvino=OpenVINOOptions(
            shape={"x": "(1,-1,2:4,3)"},
            batch_size="8",
            layout="NHWC:NCHW",
            mean="[1.5,2.0,3.0]",
            scale="255",
            color_format="RGB:BGR",
            precision="uint8:fp32",
            plugin_config={"NUM_STREAMS": "2", "PERF_COUNT": "True"},
            low_latency_transformation=True,
            allow_cache=True,
        ),
    )
    assert spec.openvino.properties()["PERF_COUNT"] == "YES"


def test_keys_that_are_left_out_follow_the_command_line(file):
    defaults = ModelSpec(name="", runtime="openvino", device="GPU", batching="off", full_precision=False)
    plain, own = read(file, MODEL | {"nireq": 0}, MODEL | {"name": "n", "runtime": "auto"}, defaults=defaults)
    assert (plain.runtime, plain.device, plain.batching, plain.slots) == ("openvino", "GPU", "off", None)
    assert not plain.full_precision
    assert not plain.openvino.needed
    assert own.runtime is None


def test_a_batch_size_of_zero_is_literal(file):
    assert read(file, MODEL | {"batch_size": 0})[0].openvino.batch_size == "0"


@pytest.mark.parametrize(
    ("written", "policy"),
    [
        ({"all": {}}, VersionPolicy(latest=None)),
        ({"latest": {"num_versions": 2}}, VersionPolicy(latest=2)),
        ({"specific": {"versions": []}}, VersionPolicy(specific=())),
    ],
)
def test_version_policies(file, written, policy):
    assert read(file, MODEL | {"model_version_policy": written})[0].policy == policy


def test_paths_start_at_the_file_and_urls_stay(file, monkeypatch):
    paths = ["a/./b/", "/models/c", "s3://bucket/d/"]
    write_config(file, *({"name": path, "base_path": path} for path in paths))
    monkeypatch.chdir(file.parent.parent)
    specs = ConfigFile(Path(file.parent.name, file.name), DEFAULTS).specs()
    assert [spec.location for spec in specs] == [str(file.parent / "a/b"), "/models/c", "s3://bucket/d"]


def test_with_no_base_path_versions_are_looked_for_beside_the_file_then_under_the_name(file):
    source = ConfigFile(write_config(file, {"name": "m"}), DEFAULTS)
    assert "base_path is missing" in source.specs()[0].reason
    (file.parent / "m").mkdir()
    assert source.specs()[0].location == str(file.parent / "m")
    (file.parent / "1").mkdir()
    assert source.specs()[0].location == str(file.parent)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"layout": "NHWC:NCHX"}, "layout 'NHWC:NCHX' is malformed"),
        ({"shape": "(1,3"}, "is malformed"),
        ({"batch_size": "many"}, "is malformed"),
        ({"base_path": "../m"}, "'..'"),
        ({"base_path": "azfs://share/m"}, "azfs:// is not supported"),
        ({"custom_loader_options": {"loader_name": "x"}}, "custom loaders are not supported"),
        ({"model_version_policy": {"all": {}, "latest": {"num_versions": 1}}}, "exactly one"),
        ({"model_version_policy": {"lastest": {"num_versions": 1}}}, "exactly one"),
        ({"max_sequence_number": 5}, "only a stateful model"),
        ({"batching": {"max_size": 4, "allowed_sizes": [2, 8]}}, "must equal max_size"),
    ],
)
def test_a_bad_value_spoils_only_its_entry_and_is_pointed_at(file, keys, words):
    good, bad = read(file, MODEL, MODEL | {"name": "bad", "color_format": "RGB:BGR"} | keys)
    [key] = keys
    line = max(n for n, text in enumerate(file.read_text().splitlines(), 1) if f'"{key}"' in text)
    assert isinstance(good, ModelSpec)
    assert isinstance(bad, Invalid)
    assert f"line {line}, at model_config_list[1].config.{key}: " in bad.reason
    assert words in bad.reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        ('{\n"model_config_list": [],\n}', r"line [23], column \d+: not valid JSON.*remove the comma"),
        ('{\n// models\n"model_config_list": []}', "line 2, column 1.*JSON has no comments"),
        ("{'model_config_list': []}", "straight double quotes"),
        ('{"model_config_list": [', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "expected `object`, got `array`"),
        ('{"model_config_lst": []}', "is 'model_config_lst' a misspelling"),
        (json.dumps({"model_config_list": [MODEL]}), r"at model_config_list\[0\].*wrap the entry"),
        (config_text({"Name": "m"}), "line 4.*missing required field `name`; is 'Name' a misspelling"),
        (config_text(MODEL | {"nireq": "4"}), r"line 7, at .*\.nireq: expected `int`.*without quotes"),
        (config_text(MODEL | {"nireq": 100_001}), "<= 100000"),
        (config_text(MODEL | {"shape": [1, 3]}), r'write it as text, like "\(1,3\)"'),
        (config_text(MODEL | {"batching": "on"}), 'expected "auto" or "off"'),
        (config_text(MODEL | {"plugin_config": {"A": []}}), r"line 7, at .*\.plugin_config: expected"),
        (config_text({"name": "\ud800"}), "not valid Unicode"),
        (config_text(pipeline_config_list=[PIPELINE | {"inputs": [1]}]), r"list\[0\].inputs\[0\]"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_file_against_the_schema_is_refused_with_place_and_fix(file, text, words):
    with pytest.raises(ConfigError, match=words):
        ConfigFile(write(file, text), DEFAULTS).specs()


def test_a_missing_or_undecodable_file_is_named(file):
    with pytest.raises(ConfigError, match=r"config\.json': No such file"):
        ConfigFile(file, DEFAULTS).specs()
    with pytest.raises(ConfigError, match="line 2: this is not UTF-8"):
        ConfigFile(write(file, b'{\n"caf\xe9": 1}'), DEFAULTS).specs()


def test_a_file_saved_on_windows_reads_the_same(file):
    clean = read(file, EVERY_KEY)
    write(file, config_text(EVERY_KEY).replace("\n", "\r\n").encode("utf-8-sig"))
    assert ConfigFile(file, DEFAULTS).specs() == clean


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("maen", "mean"),
        ("Scale", "scale"),
        ("scales", "scale"),
        ("colour_format", "color_format"),
        ("Layuot", "layout"),
        ("statefull", "stateful"),
    ],
)
def test_a_misspelled_key_that_would_change_the_numbers_fails_its_entry(file, key, meant):
    spared = MODEL | {"name": "spared", f"_{meant}": 1, "meta": 1}
    failed, served = ConfigFile(write_config(file, MODEL | {key: 255}, spared), DEFAULTS).specs()
    assert f"config.{key}: this key is unknown; write {meant!r}" in failed.reason
    assert not isinstance(served, Invalid)


def test_an_unknown_key_warns_once_with_its_place(file, caplog):
    pipeline = PIPELINE | {"outputs": [{"y": {"node_name": "n", "data_item": "y", "note": 1}}]}
    source = ConfigFile(write_config(file, MODEL | {"Thraeds": 2}, pipeline_config_list=[pipeline]), DEFAULTS)
    for _ in range(3):
        assert source.specs()[0].threads is None
    first, second = caplog.messages
    assert "line 7, at model_config_list[0].config.Thraeds" in first
    assert first.endswith("did you mean 'threads'?")
    assert "pipeline_config_list[0].outputs[0].y.note" in second


def test_of_two_names_or_keys_the_first_wins(file, caplog):
    models = (MODEL, MODEL | {"base_path": "other"})
    text = config_text(*models, pipeline_config_list=[PIPELINE | {"name": "m"}])
    write(file, text.replace('"base_path": "m"', '"base_path": "m", "base_path": "again"'))
    [spec] = ConfigFile(file, DEFAULTS).specs()
    assert spec.location == str(file.parent / "m")
    assert "'base_path' twice" in caplog.text
    assert "several entries are named 'm'" in caplog.text


def test_a_graphs_subconfig_is_followed_and_outlives_a_bad_edit(file):
    write(file.parent / "g/graph.pbtxt", "")
    subconfig = write_config(file.parent / "g/subconfig.json", MODEL)
    source = ConfigFile(write_config(file, {"name": "g"}), DEFAULTS)
    graph, model = source.specs()
    assert (type(graph).__name__, model.location) == ("GraphSpec", str(file.parent / "g/m"))
    assert subconfig_specs(subconfig, DEFAULTS) == [model]

    write_config(subconfig, MODEL | {"nireq": 2})
    edited = source.specs()[1]
    assert edited.slots == 2

    write(subconfig, "{")
    broken, kept = source.specs()
    assert "subconfig.json', line 1" in broken.reason
    assert kept == edited

    write_config(file)
    assert source.specs() == []


def test_a_listed_graph_needs_its_file_and_never_takes_the_main_config_as_its_own(file, caplog):
    graphs = [{"name": "g", "base_path": "."}]
    assert "there is no 'graph.pbtxt'" in read(file, mediapipe_config_list=graphs)[0].reason
    write(file.parent / "graph.pbtxt", "")
    assert [spec.name for spec in read(file, MODEL, mediapipe_config_list=graphs)] == ["m", "g"]
    assert not caplog.messages


def test_a_graph_warns_of_the_model_keys_that_it_ignores(file, caplog):
    write(file.parent / "m/1/graph.pbtxt", "")
    [spec] = read(file, MODEL | {"shape": "auto", "isolation": "process"})
    assert (type(spec).__name__, spec.isolation) == ("GraphSpec", "process")
    assert caplog.messages == ["'m' is a graph, which ignores shape"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\,:]} \n', max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('ab":', max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(JSON, st.sampled_from([None, 0, 2]))
def test_the_span_of_every_value_holds_that_value(value, indent):
    document = Document(f" {json.dumps(value, indent=indent)}\n", "")
    pending = [((), value)]
    for place, inner in pending:
        span = document.span(place)
        assert json.loads(document.text[span.value : span.end]) == inner
        if isinstance(inner, dict | list):
            members = inner.items() if isinstance(inner, dict) else enumerate(inner)
            pending += [((*place, step), member) for step, member in members]


@given(st.sampled_from(sorted(EVERY_KEY)), JSON)
def test_the_server_and_the_schema_agree_on_any_value_of_any_key(tmp_path_factory, key, value):
    file = write_config(tmp_path_factory.getbasetemp() / "any.json", EVERY_KEY | {key: value})
    errors = jsonschema.Draft202012Validator(json_schema()).iter_errors(json.loads(file.read_text()))
    # The schema also refuses unknown keys, at which the server only warns.
    if not any(errors):
        assert len(ConfigFile(file, DEFAULTS).specs()) == 1
    elif not isinstance(value, dict):
        with pytest.raises(ConfigError, match=key):
            ConfigFile(file, DEFAULTS).specs()


def test_the_published_schema_is_current():
    published = json.loads((Path(__file__).parents[2] / "docs/config.schema.json").read_text())
    assert published == json_schema(), "run `make schema`"
    jsonschema.validate(json.loads(config_text(EVERY_KEY, pipeline_config_list=[PIPELINE])), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(config_text(MODEL | {"layuot": "NC"})), published)
