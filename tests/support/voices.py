"""Piper voices: a real one from the Hub, and a toy whose samples depend on all of its inputs."""

import io
import json
import wave
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

REPOSITORY, FILE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LJSPEECH = f"hf://{REPOSITORY}/{FILE}"

TOY_SETTINGS = {
    "audio": {"sample_rate": 16_000},
    "espeak": {"voice": "en-us"},
    "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    "num_symbols": 256,
    "num_speakers": 3,
    "speaker_id_map": {"ada": 0, "bob": 2},
}
_TOY = """
<ir_version: 8, opset_import: ["": 17]>
toy (int64[1, n] input, int64[1] input_lengths, float[3] scales, int64[1] sid) => (float[1, n, 200] output) {
    rows = Gather(symbols, input)
    speaker = Gather(speakers, sid)
    tilt = MatMul(scales, weights)
    mixed = Sum(rows, speaker, tilt)
    output = Sin(mixed)
}
"""


def write_toy(file, encoding="utf-8", **settings):
    model, random = onnx.parser.parse_model(_TOY), np.random.default_rng(0)
    for name, rows in {"symbols": 256, "speakers": 3, "weights": 3}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random((rows, 200), "f"), name))
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file)
    Path(f"{file}.json").write_text(json.dumps(TOY_SETTINGS | settings, ensure_ascii=False), encoding)
    return file


def write_noiseless(file):
    """The real voice, which then says a text the same way each time."""
    file.symlink_to(hf_hub_download(REPOSITORY, FILE))
    settings = json.loads(Path(hf_hub_download(REPOSITORY, f"{FILE}.json")).read_bytes())
    settings["inference"] |= {"noise_scale": 0, "noise_w": 0}
    Path(f"{file}.json").write_text(json.dumps(settings))
    return file


def said_by_piper(file, text, *config):
    return np.concatenate(
        [each.audio_int16_array.ravel() for each in PiperVoice.load(file).synthesize(text, *config)]
    )


def samples_of(wav):
    with wave.open(io.BytesIO(wav)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")
