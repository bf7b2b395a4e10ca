"""Pulling, against a stand-in for the Hub. Real conversions are those of `hub_models.pulled`."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

from tensorgate.backends.huggingface import ModelConfig, task_of
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository.pulling import PullOptions, pull
from tests.support.hub import COMMIT, stand_in_hub
from tests.support.hub_models import FIRST_PULL_S, converter_variables
from tests.support.server import COMMAND, eventually, run

URL = "hf://org/repo"
WEIGHTS = bytes(range(256)) * 1000


def config(architecture):
    return json.dumps({"architectures": [architecture]}).encode()


READY = {"config.json": config("BertModel"), "tokenizer.json": b"{}", "onnx/model.onnx": WEIGHTS}
PYTORCH = {"config.json": config("LlamaForCausalLM"), "tokenizer.json": b"{}", "model.safetensors": WEIGHTS}
IR = [f"openvino_{part}.{kind}" for part in ("detokenizer", "model", "tokenizer") for kind in ("bin", "xml")]
CONVERTS = f'mkdir "$out"; cd "$out"; touch {" ".join(IR)}; '


@pytest.fixture
def remote(monkeypatch, tmp_path):
    monkeypatch.delenv("TENSORGATE_EXPORT_PYTHON", raising=False)
    with stand_in_hub(monkeypatch, tmp_path) as server:
        server.files = dict(READY)
        yield server


@pytest.fixture
def converter(monkeypatch, tmp_path):
    """Sets the shell commands that stand in for a conversion, whose output folder is $out."""

    def use(commands):
        script = tmp_path / "python"
        script.write_text(
            f'#!/bin/sh\n[ "$3" = check ] && echo ready && exit\nfor out; do :; done\n{commands}\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("TENSORGATE_EXPORT_PYTHON", str(script))

    return use


def as_json(value):
    return json.dumps(value).encode()


def modules(**folders):
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in folders.items()
    ]
    return {"modules.json": as_json(listed)}


def shards(*names):
    index = {"weight_map": {f"layer{number}": name for number, name in enumerate(names)}}
    return without(PYTORCH, "model.safetensors") | {"model.safetensors.index.json": as_json(index)}


def without(files, name):
    return {other: content for other, content in files.items() if other != name}


def scattered(top, branch, function, default):
    """The files of a model that sums 1, 2, 4 and 8, which lie at these locations."""
    files = {}

    def external(name, location, value):
        tensor = numpy_helper.from_array(np.array([value], np.float32), name)
        files[f"onnx/{os.path.normpath(location)}"] = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
        return tensor

    def graph(nodes, *weights):
        port = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [1])
        return helper.make_graph(nodes, "g", [], [port], weights)

    node, opsets = helper.make_node, [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    inner = graph([node("Identity", ["two"], ["inner"])], external("two", branch, 2))
    given = node("Constant", [], ["eight"])
    given.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    given.attribute[0].ref_attr_name = "value"
    body = [node("Constant", [], ["four"], value=external("", function, 4)), given]
    body.append(node("Add", ["four", "eight"], ["twelve"]))
    defaults = [helper.make_attribute("value", external("", default, 8))]
    nodes = [
        node("Cast", ["one"], ["yes"], to=TensorProto.BOOL),
        node("If", ["yes"], ["chosen"], then_branch=inner, else_branch=inner),
        node("Twelve", [], ["made"], domain="own"),
        node("Sum", ["one", "chosen", "made"], ["y"]),
    ]
    functions = [helper.make_function("own", "Twelve", [], ["twelve"], body, opsets, [], defaults)]
    whole = graph(nodes, external("one", top, 1))
    model = helper.make_model(whole, ir_version=9, opset_imports=opsets, functions=functions)
    return READY | files | {"onnx/model.onnx": model.SerializeToString()}


def contents(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("name", "settings", "files", "task"),
    [
        ("SmolLM2", {"architectures": ["LlamaForCausalLM"]}, "", "text_generation"),
        ("gpt2", {"architectures": ["GPT2LMHeadModel"]}, "", "text_generation"),
        ("Qwen3-Embedding", {"architectures": ["Qwen3ForCausalLM"]}, "", "embeddings"),
        ("mpnet", {"architectures": ["MPNetForMaskedLM"]}, "modules.json", "embeddings"),
        ("bge", {"architectures": ["BertModel"]}, "", "embeddings"),
        ("marco", {"architectures": ["BertForSequenceClassification"], "id2label": {"0": ""}}, "", "rerank"),
        (
            "sst",
            {"architectures": ["BertForSequenceClassification"], "id2label": {"0": 0, "1": 1}},
            "",
            "text_classification",
        ),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "", None),
        ("clip", {"architectures": ["CLIPModel"], "vision_config": {"size": 1}}, "", None),
        ("whisper", {"model_type": "whisper"}, "", "speech2text"),
    ],
)
def test_the_task_is_recognised(name, settings, files, task):
    assert task_of(ModelConfig(**settings), name, ["tokenizer.json", *files.split()], read=None) == task


def test_only_the_plain_model_and_its_settings_are_fetched(remote, tmp_path):
    unwanted = "subconfig.json a.py graph.pbtxt model.safetensors onnx/model_quantized.onnx ../up.json"
    remote.files |= dict.fromkeys([*unwanted.split(), "1_Pooling/config.json"], b"{}")
    done = run("pull", URL, "--to", folder := tmp_path / "models/m")
    assert (done.returncode, done.stdout) == (0, f"{folder}\n")
    expected = ["1_Pooling/config.json", "config.json", "model.onnx", "tensorgate.json", "tokenizer.json"]
    assert contents(folder) == expected
    assert set(remote.fetched).isdisjoint(unwanted.split())
    receipt = {"source": URL, "commit": COMMIT, "task": "embeddings", "weight_format": None}
    assert json.loads((folder / "tensorgate.json").read_text()) == receipt


@pytest.mark.parametrize("source", [URL, f"{URL}/onnx/model.onnx"])
def test_external_data_comes_along_whatever_its_name_and_wherever_it_is_used(remote, tmp_path, source):
    remote.files = scattered("weights", "./parts/Constant_7_attr__value", "123", ".é") | {"onnx/stray": b""}
    model = pull(source, PullOptions(), tmp_path / "m").path / "model.onnx"
    assert onnxruntime.InferenceSession(model).run(None, {})[0].tolist() == [15]
    assert "onnx/stray" not in remote.fetched


@pytest.mark.parametrize("source", [URL, f"{URL}/onnx/model.onnx"])
@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent", "needs 'onnx/absent', which is missing"),
        ("../tokenizer.json", "outside its folder"),
        ("/weights", "outside its folder"),
        ("graph.pbtxt", "a server would take for its own"),
        ("1/model.onnx", "a server would take for its own"),
        ("handler.py", "a server would take for its own"),
    ],
)
def test_external_data_that_cannot_come_along_fails_the_pull(remote, tmp_path, source, location, message):
    remote.files = without(scattered("a", location, "c", "d"), "onnx/absent")
    with pytest.raises(ConfigError, match=message):
        pull(source, PullOptions(), tmp_path / "m")
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("files", "weights"),
    [
        (shards("a.safetensors", "parts/b.safetensors"), "a.safetensors model.safetensors.index.json parts"),
        (shards("a.safetensors") | PYTORCH, "model.safetensors"),
        (
            PYTORCH
            | {
                "config.json": as_json(
                    {"architectures": ["ForCausalLM"], "transformers_weights": "a.safetensors"}
                )
            },
            "a.safetensors",
        ),
    ],
)
def test_the_converter_gets_the_weights_that_transformers_would_load(remote, converter, files, weights):
    remote.files = files | dict.fromkeys(["a.safetensors", "parts/b.safetensors", "unused.safetensors"], b"w")
    converter(CONVERTS + 'ls "$6" > seen')
    seen = (pull(URL, PullOptions()).path / "seen").read_text().split()
    assert set(seen) == {"config.json", "tokenizer.json", *weights.split()}


@pytest.mark.parametrize("model", [READY, PYTORCH])
def test_settings_templates_and_modules_are_kept_with_or_without_a_conversion(remote, converter, model):
    kept = (
        "config_sentence_transformers.json additional_chat_templates/tool_use.jinja pool/config.json "
        "heads/dense/config.json heads/dense/model.safetensors"
    )
    remote.files = model | modules(
        Transformer="", Pooling="pool/", Dense="heads/dense", Normalize="3_Normalize"
    )
    remote.files |= dict.fromkeys([*kept.split(), "heads/dense/pytorch_model.bin", "pool/x.py"], b"{}")
    converter(CONVERTS + "echo converted > tokenizer.json")
    folder = pull(URL, PullOptions()).path
    graphs = IR if model is PYTORCH else ["model.onnx"]
    usual = ["config.json", "modules.json", "tensorgate.json", "tokenizer.json"]
    assert contents(folder) == sorted([*usual, *graphs, *kept.split()])
    assert (folder / "tokenizer.json").read_text() == ("converted\n" if model is PYTORCH else "{}")


def test_an_export_in_a_subfolder_takes_the_tokenizer_at_the_top(remote):
    remote.files = PYTORCH | {("openvino/" if "model" in name else "") + name: b"x" for name in IR}
    assert contents(pull(URL, PullOptions()).path) == [
        "config.json",
        *IR,
        "tensorgate.json",
        "tokenizer.json",
    ]


def test_a_folder_that_an_earlier_release_pulled_is_reused_only_if_it_is_whole(remote, tmp_path):
    for name, content in scattered("a", "b", "c", "d").items():
        (file := tmp_path / "m" / name.removeprefix("onnx/")).parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    receipt = {"source": URL, "commit": COMMIT, "task": "embeddings", "weight_format": None}
    (tmp_path / "m/tensorgate.json").write_bytes(as_json(receipt))
    assert pull(URL, PullOptions(), tmp_path / "m") == (tmp_path / "m", "embeddings")
    (tmp_path / "m/b").unlink()
    done = run("pull", URL, "--to", tmp_path / "m")
    assert done.returncode == 1
    assert "is not whole: 'model.onnx' needs 'b', which is missing" in done.stderr
    assert not remote.fetched


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
        (scattered("a", "b", "c", "d")["onnx/model.onnx"][:100], "is cut short"),
    ],
    ids=["pointer", "half"],
)
def test_a_file_that_only_has_the_name_of_a_model_is_refused(remote, content, message):
    remote.files["onnx/model.onnx"] = content
    with pytest.raises(ConfigError, match=f"'model.onnx' {message}"):
        pull(URL, PullOptions())


def test_a_pulled_model_needs_no_network(remote):
    first = pull(URL, PullOptions())
    remote.outage = 403
    assert pull(URL, PullOptions()) == first
    assert first.task == "embeddings"


def test_an_outage_never_turns_a_generative_model_into_a_tensor_model(remote):
    for file in READY:
        hf_hub_download("org/repo", file)
    remote.outage = 503
    with pytest.raises(Unavailable, match="HTTP 503"):
        pull(URL, PullOptions())


def test_a_named_file_stays_a_tensor_model(remote, tmp_path):
    assert pull(f"{URL}/onnx/model.onnx", PullOptions()).task is None
    assert pull(f"{URL}/onnx/model.onnx", PullOptions(), tmp_path / "m").task is None
    assert contents(tmp_path / "m") == ["model.onnx", "tensorgate.json"]


def test_a_failed_download_leaves_no_model_and_keeps_the_files_that_arrived(remote, tmp_path):
    remote.files["vocab.txt"] = None
    with pytest.raises(ConfigError, match="HTTP 403"):
        pull(URL, PullOptions(), folder := tmp_path / "m")
    assert not folder.exists()
    remote.files["vocab.txt"], remote.fetched = b"word", []
    pull(URL, PullOptions(), folder)
    assert remote.fetched == ["vocab.txt"]
    assert (folder / "model.onnx").read_bytes() == WEIGHTS
    assert not list(tmp_path.glob(".*.partial"))


def test_a_damaged_download_is_thrown_away(remote, tmp_path):
    whole = remote.in_transit
    remote.in_transit = lambda name, content: content[::-1] if name.endswith("onnx") else content
    with pytest.raises(Unavailable, match="arrived damaged"):
        pull(URL, PullOptions(), tmp_path / "m")
    remote.in_transit = whole
    assert (pull(URL, PullOptions(), tmp_path / "m").path / "model.onnx").read_bytes() == WEIGHTS


def test_pulls_at_the_same_time_download_once(remote, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: pull(URL, PullOptions(), tmp_path / "m"), range(4)))) == 1
    assert remote.fetched.count("onnx/model.onnx") == 1


def test_only_a_pulled_folder_is_overwritten_and_only_on_success(remote, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "cat.jpg").touch()
    with pytest.raises(ConfigError, match="holds other files"):
        pull(URL, PullOptions(), folder, overwrite=True)
    pull(URL, PullOptions(), folder := tmp_path / "m")
    with pytest.raises(ConfigError, match="already holds 'hf://org/repo'"):
        pull("hf://org/other", PullOptions(), folder)
    remote.files["onnx/model.onnx"] = None
    with pytest.raises(ConfigError, match="HTTP 403"):
        pull(URL, PullOptions(), folder, overwrite=True)
    assert (folder / "model.onnx").read_bytes() == WEIGHTS
    remote.files["onnx/model.onnx"] = b"new"
    assert (pull(URL, PullOptions(), folder, overwrite=True).path / "model.onnx").read_bytes() == b"new"


@pytest.mark.skipif(bool(find_spec("optimum")), reason="the export extra is installed")
@pytest.mark.parametrize("command", [("pull",), ("serve", "--port", 0)])
def test_the_install_command_is_named_before_weights_are_downloaded(remote, command):
    remote.files = PYTORCH
    done = run(*command, URL)
    assert done.returncode == 1
    assert "pip install 'tensorgate[export]'" in done.stderr
    assert remote.fetched == ["config.json"]


@pytest.mark.system
@pytest.mark.timeout(FIRST_PULL_S)
def test_a_model_that_needs_its_own_code_is_refused_before_it_is_downloaded(remote, monkeypatch):
    for name, value in converter_variables().items():
        monkeypatch.setenv(name, value)
    remote.files = PYTORCH | {"config.json": config("HomeMadeForCausalLM"), "modeling.py": b"1 / 0"}
    with pytest.raises(ConfigError, match=r"does not know 'HomeMadeForCausalLM'.*never run"):
        pull(URL, PullOptions())
    assert remote.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"config.json": config("SpeechT5ForTextToSpeech")}, PullOptions(), "optimum-cli export openvino"),
        ({"pytorch_model.bin": b""}, PullOptions("text_generation"), "pickled weights are not read"),
        (READY | {"config.json": b'{"model_config_list": []}'}, PullOptions("rerank"), "configures a server"),
        (READY, PullOptions(weight_format="int8"), "no PyTorch weights to convert"),
        (PYTORCH, PullOptions("rerank"), "no weights for a reranker's classifier"),
        (shards("a.safetensors"), PullOptions(), "needs 'a.safetensors', which is missing"),
        (shards("a.bin") | {"a.bin": b""}, PullOptions(), "'a.bin' is not a safetensors file"),
        (READY | modules(Pooling="pool"), PullOptions(), "needs the folder 'pool', which is missing"),
        (READY | modules(Dense="d") | {"d/config.json": b"{}"}, PullOptions(), "'d' has no safetensors"),
        (dict.fromkeys(IR[1:], b""), PullOptions("text_generation"), "neither openvino_detokenizer.bin, nor"),
        (PYTORCH, PullOptions(export_arguments=("--trust-rem",)), "never run"),
    ],
)
def test_what_cannot_be_pulled_is_refused_by_name(remote, converter, files, options, message):
    converter("")
    remote.files = files
    with pytest.raises(ConfigError, match=message):
        pull(URL, options)
    assert set(remote.fetched) <= {"config.json", "modules.json", "model.safetensors.index.json"}


def test_a_failed_conversion_leaves_no_model_and_keeps_its_downloads(remote, converter, tmp_path):
    remote.files = PYTORCH
    converter('mkdir "$out"; touch "$out/openvino_model.xml" "$out/half"; echo No space left; exit 1')
    with pytest.raises(ConfigError, match="conversion failed: No space left; its log is"):
        pull(URL, PullOptions(), folder := tmp_path / "m")
    assert not folder.exists()
    converter(CONVERTS + 'echo "$@" > openvino_model.xml')
    assert pull(URL, PullOptions(), folder).task == "text_generation"
    assert contents(folder) == ["config.json", *IR, "tensorgate.json", "tokenizer.json"]
    assert "--weight-format int8" in (folder / "openvino_model.xml").read_text()
    assert remote.fetched.count("model.safetensors") == 1


def test_the_converter_ends_with_its_parent(remote, tmp_path):
    remote.files = PYTORCH
    (tmp_path / "optimum/commands").mkdir(parents=True)
    for module in ("optimum/__init__", "optimum/intel", "torch", "nncf", "transformers"):
        (tmp_path / f"{module}.py").write_text("LlamaForCausalLM = None")
    (tmp_path / "optimum/commands/optimum_cli.py").write_text("import threading; threading.Event().wait()")
    with subprocess.Popen([*COMMAND, "pull", URL], env=os.environ | {"PYTHONPATH": str(tmp_path)}) as parent:
        eventually(lambda: list(tmp_path.rglob("convert.log")))
        [child] = eventually(psutil.Process(parent.pid).children)
        parent.kill()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(ended)


def test_a_local_pytorch_folder_is_told_how_to_be_converted(converter, tmp_path):
    (source := tmp_path / "tuned").mkdir()
    for name, content in PYTORCH.items():
        (source / name).write_bytes(content)
    assert f"tensorgate pull {source} --to FOLDER" in run("check", source).stdout
    converter(CONVERTS)
    assert pull(str(source), PullOptions(), tmp_path / "m") == (tmp_path / "m", "text_generation")
    assert contents(source) == sorted(PYTORCH)
