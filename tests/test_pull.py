"""Pulling, against a stand-in for the Hub. Real conversions are those of `hub_models.pulled`."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import psutil
import pytest
from huggingface_hub import hf_hub_download

from tensorgate.config.tasks import ModelConfig, task_of
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository.pulling import Wishes, pull
from tests.support.hub import COMMIT, stand_in_hub
from tests.support.hub_models import FIRST_PULL_S, converter_variables
from tests.support.server import COMMAND, eventually, run

URL = "hf://org/repo"
WEIGHTS = bytes(range(256)) * 1000


def config(architecture):
    return json.dumps({"architectures": [architecture]}).encode()


READY = {"config.json": config("BertModel"), "tokenizer.json": b"{}", "onnx/model.onnx": WEIGHTS}
PYTORCH = {"config.json": config("LlamaForCausalLM"), "tokenizer.json": b"{}", "model.safetensors": WEIGHTS}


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
        ("sst", {"architectures": ["BertForSequenceClassification"], "id2label": {"0": 0, "1": 1}}, "", None),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "", None),
        ("clip", {"architectures": ["CLIPModel"], "vision_config": {"size": 1}}, "", None),
        ("whisper", {"model_type": "whisper"}, "", "speech2text"),
    ],
)
def test_the_task_is_recognised(name, settings, files, task):
    assert task_of(ModelConfig(**settings), name, ["tokenizer.json", *files.split()]) == task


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


def test_a_pulled_model_needs_no_network(remote):
    first = pull(URL, Wishes())
    remote.outage = 403
    assert pull(URL, Wishes()) == first
    assert first.task == "embeddings"


def test_an_outage_never_turns_a_generative_model_into_a_tensor_model(remote):
    for file in READY:
        hf_hub_download("org/repo", file)
    remote.outage = 503
    with pytest.raises(Unavailable, match="HTTP 503"):
        pull(URL, Wishes())


def test_a_named_file_stays_a_tensor_model(remote, tmp_path):
    assert pull(f"{URL}/onnx/model.onnx", Wishes()).task is None
    assert pull(f"{URL}/onnx/model.onnx", Wishes(), tmp_path / "m").task is None
    assert contents(tmp_path / "m") == ["model.onnx", "tensorgate.json"]


def test_an_interrupted_download_leaves_no_model_and_resumes(remote, tmp_path):
    whole, remote.in_transit = remote.in_transit, lambda name, content: content[:100_000]
    with pytest.raises(Unavailable):
        pull(URL, Wishes(), folder := tmp_path / "m")
    assert not folder.exists()
    remote.in_transit, remote.fetched = whole, []
    pull(URL, Wishes(), folder)
    assert remote.fetched == ["onnx/model.onnx from 100000"]
    assert (folder / "model.onnx").read_bytes() == WEIGHTS
    assert not list(tmp_path.glob(".*.partial"))


def test_a_damaged_download_is_thrown_away(remote, tmp_path):
    whole = remote.in_transit
    remote.in_transit = lambda name, content: content[::-1] if name.endswith("onnx") else content
    with pytest.raises(Unavailable, match="arrived damaged"):
        pull(URL, Wishes(), tmp_path / "m")
    remote.in_transit = whole
    assert (pull(URL, Wishes(), tmp_path / "m").path / "model.onnx").read_bytes() == WEIGHTS


def test_pulls_at_the_same_time_download_once(remote, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: pull(URL, Wishes(), tmp_path / "m"), range(4)))) == 1
    assert remote.fetched.count("onnx/model.onnx") == 1


def test_only_a_pulled_folder_is_overwritten_and_only_on_success(remote, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "cat.jpg").touch()
    with pytest.raises(ConfigError, match="holds other files"):
        pull(URL, Wishes(), folder, overwrite=True)
    pull(URL, Wishes(), folder := tmp_path / "m")
    with pytest.raises(ConfigError, match="already holds 'hf://org/repo'"):
        pull("hf://org/other", Wishes(), folder)
    remote.files["onnx/model.onnx"] = None
    with pytest.raises(ConfigError, match="HTTP 403"):
        pull(URL, Wishes(), folder, overwrite=True)
    assert (folder / "model.onnx").read_bytes() == WEIGHTS
    remote.files["onnx/model.onnx"] = b"new"
    assert (pull(URL, Wishes(), folder, overwrite=True).path / "model.onnx").read_bytes() == b"new"


@pytest.mark.skipif(bool(find_spec("optimum")), reason="the export extra is installed")
@pytest.mark.parametrize("command", [("pull",), ("serve", "--port", 0)])
def test_the_install_command_is_named_before_weights_are_downloaded(remote, command):
    remote.files = PYTORCH
    done = run(*command, URL)
    assert done.returncode == 1
    assert "pip install 'tensorgate[export]'" in done.stderr
    assert remote.fetched == ["config.json"]


@pytest.mark.timeout(FIRST_PULL_S)
def test_a_model_that_needs_its_own_code_is_refused_before_it_is_downloaded(remote, monkeypatch):
    for name, value in converter_variables().items():
        monkeypatch.setenv(name, value)
    remote.files = PYTORCH | {"config.json": config("HomeMadeForCausalLM"), "modeling.py": b"1 / 0"}
    with pytest.raises(ConfigError, match=r"does not know 'HomeMadeForCausalLM'.*never run"):
        pull(URL, Wishes())
    assert remote.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("files", "wishes", "message"),
    [
        ({"model_index.json": b"{}"}, Wishes(), "task image_generation, which is not supported"),
        ({"config.json": config("SpeechT5ForTextToSpeech")}, Wishes(), "task text2speech, which is not"),
        ({"pytorch_model.bin": b""}, Wishes("text_generation"), "pickled weights are not read"),
        (READY | {"config.json": b'{"model_config_list": []}'}, Wishes("rerank"), "configures a server"),
        (READY, Wishes(weight_format="int8"), "no PyTorch weights to convert"),
        (PYTORCH, Wishes(export_arguments=("--trust-rem",)), "never run"),
    ],
)
def test_what_cannot_be_pulled_is_refused_by_name(remote, converter, files, wishes, message):
    converter("")
    remote.files = files
    with pytest.raises(ConfigError, match=message):
        pull(URL, wishes)
    assert set(remote.fetched) <= {"config.json"}


def test_a_failed_conversion_leaves_no_model_and_keeps_its_downloads(remote, converter, tmp_path):
    remote.files = PYTORCH
    converter('mkdir "$out"; touch "$out/openvino_model.xml" "$out/half"; echo No space left; exit 1')
    with pytest.raises(ConfigError, match="conversion failed: No space left; its log is"):
        pull(URL, Wishes(), folder := tmp_path / "m")
    assert not folder.exists()
    converter('mkdir "$out"; cd "$out"; touch openvino_detokenizer.xml; echo "$@" > openvino_model.xml')
    assert pull(URL, Wishes(), folder).task == "text_generation"
    assert contents(folder) == ["openvino_detokenizer.xml", "openvino_model.xml", "tensorgate.json"]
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
    converter('mkdir "$out"; cd "$out"; touch openvino_detokenizer.xml openvino_model.xml')
    assert pull(str(source), Wishes(), tmp_path / "m") == (tmp_path / "m", "text_generation")
    assert contents(source) == sorted(PYTORCH)
