"""Every dependency does its job in another environment: that of `make test-floors` or `make test-python`."""

import io
import json
import os
import ssl
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
import trustme
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from PIL import Image

from tensorgate.backends.speech import sound
from tests.support import buckets, ir_models, models
from tests.support.gguf_files import write_tiny
from tests.support.hub import stand_in_hub
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, SMOLLM2, WHISPER, openai_client, pulled
from tests.support.server import COMMAND, infer, run, serve
from tests.support.voices import write_toy

pytestmark = [
    pytest.mark.skipif("TEST_SERVER_PYTHON" not in os.environ, reason="run `make test-floors`"),
    pytest.mark.system,
    pytest.mark.timeout(FIRST_PULL_S),
]

ROOT = Path(__file__).parents[1]
X = np.float32([1, 2])
PYTHON_MODEL = """
from typing import TypedDict
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.float32]) -> TypedDict("Sum", {"y": NDArray[np.float32]}):
    return {"y": x + 1}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tests.support import tf_models

    folder = tmp_path_factory.mktemp("floors")
    models.write(folder / "onnx.onnx", models.add(1, ["n"]))
    models.write(folder / "picture.onnx", models.identity(models.FLOAT, [1, 2, 2, 3]))
    ir_models.save(folder, ir_models.add([-1]), "openvino.xml")
    models.write(folder / "python/model.py", PYTHON_MODEL)
    tf_models.plus(folder / "tensorflow/1", 1)
    tf_models.with_tflite(both := tmp_path_factory.mktemp("both"))
    (both / "model.tflite").rename(folder / "litert.tflite")
    write_tiny(folder / "tiny.gguf")
    write_toy(folder / "voice.onnx")
    tasks = {"chat": SMOLLM2, "embed": MINILM_ONNX, "speech": WHISPER}
    sources = [f"{name}={pulled(model)}" for name, model in tasks.items()]
    with serve(folder, *sources, env=os.environ | {"OTEL_TRACES_EXPORTER": "console"}) as started:
        yield started


def test_each_dependency_is_installed_at_its_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tested = extras.keys() - {"all", "dev", "export", "quantize", "ray", "torch", "tabular"}
    declared = {*project["dependencies"], *(each for name in tested for each in extras[name])}
    floors = {
        canonicalize_name(each.name): Version(bound.version)
        for each in map(Requirement, declared)
        for bound in each.specifier
        if bound.operator in (">=", "==")
    }
    script = "import importlib.metadata as m\nfor each in m.distributions(): print(each.name, each.version)"
    lines = subprocess.check_output([COMMAND[0], "-c", script], text=True).splitlines()
    installed = {canonicalize_name(name): Version(version) for name, version in map(str.split, lines)}
    assert len(floors) == len(declared)
    assert {name: installed[name] for name in floors} == floors


@pytest.mark.parametrize("model", ["onnx", "openvino", "python", "tensorflow"])
def test_each_runtime_answers_over_kserve(client, model):
    assert infer(client, model, {"x": X}).as_numpy("y").tolist() == [2, 3]


def test_litert_answers_over_the_rest_api_of_tensorflow_serving(server):
    reply = server.http.post("/v1/models/litert:predict", json={"inputs": {"a": [2], "b": [3]}})
    assert reply.json() == {"outputs": {"product": [6], "sum": [5]}}


def test_the_grpc_api_of_tensorflow_serving_answers(server):
    import ovmsclient

    assert ovmsclient.make_grpc_client(server.grpc_address).predict({"x": X}, "tensorflow").tolist() == [2, 3]


@pytest.mark.parametrize("count", [2, 100_000])
def test_small_and_large_json_tensors_are_read(server, count):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [count], "data": [0.5] * count}]
    reply = server.http.post("/v2/models/onnx/infer", json={"inputs": inputs})
    assert reply.json()["outputs"][0]["data"] == [1.5] * count


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "PAM"])
def test_a_picture_is_decoded_by_pillow_or_opencv(server, kind):
    file = io.BytesIO(b"P7\nWIDTH 2\nHEIGHT 2\nDEPTH 3\nMAXVAL 255\nTUPLTYPE RGB\nENDHDR\n" + b"\x09" * 12)
    if kind != "PAM":
        Image.new("RGB", (2, 2), (9, 9, 9)).save(file := io.BytesIO(), kind, quality=100)
    with server.client() as client:
        pixels = infer(client, "picture", {"x": np.array([file.getvalue()], object)}).as_numpy("y")
    assert pixels.ravel().tolist() == [9] * 12


def test_the_routes_of_openai_answer(server):
    client = openai_client(server)
    schema = {
        "type": "object",
        "properties": {"ok": {"const": 1}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    chat = client.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": "Hello"}],
        temperature=0,
        max_tokens=30,
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    )
    assert json.loads(chat.choices[0].message.content) == {"ok": 1}
    embedded = client.embeddings.create(model="embed", input=["a cat", "a kitten", "tax law"])
    cat, kitten, law = (np.array(each.embedding) for each in embedded.data)
    assert cat @ kitten > 2 * cat @ law
    heard = client.audio.transcriptions.create(model="speech", file=ROOT / "tests/speech/spanish.mp3")
    assert "tengo una casa" in heard.text.lower()


def test_a_gguf_file_follows_a_grammar(server):
    body = {"model": "tiny", "prompt": "a", "response_format": {"type": "regex", "pattern": "yes"}}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "yes"


@pytest.mark.parametrize("kind", ["mp3", "opus", "aac", "flac", "wav"])
def test_a_voice_speaks_in_each_format(server, kind):
    body = {"model": "voice", "input": "Good morning. How are you?", "response_format": kind, "speed": 0.5}
    reply = server.http.post("/v1/audio/speech", json=body).raise_for_status()
    assert 1 < len(sound.decode(reply.content)) / sound.RATE < 2


def test_workers_answer(tmp_path):
    with serve(models.write(tmp_path / "m.onnx", models.add(1, ["n"])), "--workers", 2) as server:
        assert server.http.post("/v1/models/m:predict", json={"inputs": [1]}).json() == {"outputs": [2]}


def test_calls_are_counted_and_traced(server):
    server.http.post("/v1/models/onnx:predict", json={"inputs": [1]})
    assert 'tensorgate_model_available{model="onnx",version="1"} 1.0' in server.http.get("/metrics").text
    assert server.wait_for('"tensorgate.model.name": "onnx"')


def test_a_model_is_pulled_and_a_missing_one_is_explained(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {
            "config.json": b'{"architectures": ["BertModel"]}',
            "tokenizer.json": b"{}",
            "onnx/model.onnx": models.add(),
        }
        for name, source in (("task", "hf://org/repo"), ("tensors", "hf://org/repo/onnx")):
            done = run("pull", source, "--to", tmp_path / name)
            assert done.returncode == 0, done.stderr
            assert (tmp_path / name / "model.onnx").read_bytes() == models.add()
        assert "the Hub has no model" in run("pull", "hf://org/absent").stderr


def test_a_model_in_a_bucket_is_served_over_tls_to_a_private_authority(tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity = authority.issue_cert("127.0.0.1")
    identity.configure_cert(tls)
    bundle = models.write(tmp_path / "ca.pem", authority.cert_pem.bytes())
    own = models.write(tmp_path / "own.pem", identity.private_key_and_cert_chain_pem.bytes())
    with buckets.moto() as port, closing(buckets.Relay(port, tls)) as relay:
        buckets.S3(port, "models").put("m/1/model.onnx", models.add(1, ["n"]), public=False)
        profile = (
            "[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
            f"endpoint_url = https://{relay.address}\nca_bundle = {bundle}\n"
        )
        env = buckets.environment(AWS_CONFIG_FILE=models.write(tmp_path / "aws", profile))
        with serve("s3://models/m", "--tls-cert", own, "--tls-key", own, env=env) as server:
            url, trust = (
                f"https://{server.address}/v1/models/m:predict",
                ssl.create_default_context(cafile=bundle),
            )
            assert httpx.post(url, json={"inputs": [1]}, verify=trust, trust_env=False).json() == {
                "outputs": [2]
            }
