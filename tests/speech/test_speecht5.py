"""SpeechT5 in OVMS's graphs and on its own, on a tiny random model. Transformers says what is right."""

import hashlib
import io
import os
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import openai
import pytest

from tensorgate.backends import registry
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tensorgate.repository.pulling import PullOptions, pull
from tests.support.environments import CACHE, locked
from tests.support.hub_models import FIRST_PULL_S, converter_variables, openai_client
from tests.support.ovms import ovms
from tests.support.server import serve
from tests.support.voices import samples_of

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TEXT = "Good morning. How are you?"
GRAPH = """
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {
  calculator: "T2sCalculator"
  input_side_packet: "TTS_NODE_RESOURCES:t2s_servable"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  node_options: {
    [type.googleapis.com / mediapipe.T2sCalculatorOptions]: {
      models_path: "../model", plugin_config: '{"NUM_STREAMS": "1"}', speed_max: 2
      voices: [{name: "near", path: "../model/voices/bob.bin"}, {name: "far", path: "far.bin"}]
    }
  }
}
"""


@pytest.fixture(scope="module")
def export():
    script = Path(__file__).with_name("tiny_speecht5.py")
    folder = CACHE / "models" / f"speecht5-{hashlib.sha256(script.read_bytes()).hexdigest()[:8]}"
    with locked(folder.name):
        if not (folder / "openvino_detokenizer.xml").exists():
            shutil.rmtree(folder, ignore_errors=True)
            variables = converter_variables() | {"HF_HUB_OFFLINE": "1"}
            command = [variables["TENSORGATE_EXPORT_PYTHON"], "-P", script, folder]
            subprocess.run(command, check=True, env=os.environ | variables)
    return folder


@pytest.fixture(scope="module")
def api(export, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    pull(str(export), PullOptions(), root / "model")
    (root / "graph").mkdir()
    (root / "graph/graph.pbtxt").write_text(GRAPH)
    shutil.copy(export / "voices/ada.bin", root / "graph/far.bin")
    with serve(root) as server, openai_client(server, "v3") as client:
        yield client


def floats_of(wav):
    with av.open(io.BytesIO(wav)) as file:
        stream = file.streams.audio[0]
        assert (stream.codec_context.name, stream.rate) == ("pcm_f32le", 16_000)
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(stream)])


@pytest.mark.parametrize(("voice", "speaker"), [("ada", "ada"), ("near", "bob"), ("far", "ada")])
def test_a_graph_answers_with_transformers_samples_in_ovms_format(api, export, voice, speaker):
    wav = api.audio.speech.create(model="graph", input=TEXT, voice=voice).content
    assert int.from_bytes(wav[4:8], "little") == len(wav) - 8
    np.testing.assert_allclose(floats_of(wav), np.load(export / f"{speaker}.npy"), atol=1e-4)
    assert abs(np.load(export / "ada.npy") - np.load(export / "bob.npy")).mean() > 0.01


def test_a_folder_is_recognised_and_answers_as_openai_does(api, export):
    reply = api.audio.speech.create(model="model", input=TEXT, voice="bob", response_format="wav")
    np.testing.assert_allclose(samples_of(reply.content), np.load(export / "bob.npy") * 32767, atol=4)
    reply = api.audio.speech.create(model="model", input="Hi.", voice="alloy")
    assert reply.response.headers["content-type"] == "audio/mpeg"


def test_a_graph_sets_the_range_of_speed(api):
    with pytest.raises(openai.BadRequestError, match=r"expected 0\.25 to 2"):
        api.audio.speech.create(model="graph", input=TEXT, voice="ada", speed=3)


def test_the_task_flag_serves_a_folder(export):
    flags = ["--model_name", "tts", "--model_path", export, "--task", "text2speech"]
    with ovms(*flags) as server:
        reply = server.http.post("/v3/audio/speech", json={"model": "tts", "input": TEXT})
    assert len(floats_of(reply.content)) == len(np.load(export / "ada.npy"))


def test_a_text_is_divided_at_its_sentences_and_an_endless_one_at_its_words(export):
    model = registry.load_runner(export, ModelSpec(name="tts", task="text2speech"), 1)
    text = "Dr. J. Lee paid 3.50, i.e. little. Why?\n...\n\nA title\n\nThe\nend"
    assert model.sentences(text) == ["Dr. J. Lee paid 3.50, i.e. little.", "Why?", "A title", "The end"]
    assert [len(part.split()) for part in model.sentences("word " * 130)] == [60, 60, 10]


def test_an_embedding_of_another_size_fails_the_load(export, tmp_path):
    (short := tmp_path / "short.bin").write_bytes(bytes(100))
    spec = ModelSpec(name="tts", task="text2speech", options={"voices": {"short": str(short)}})
    with pytest.raises(ConfigError, match=r"short\.bin' must hold 512"):
        registry.load_runner(export, spec, 1)
