"""Whisper, against Transformers with the same samples and settings."""

import io
import wave
import zlib

import numpy as np
import pytest
from openai.types.audio import TranscriptionVerbose

from tensorgate.backends.speech import sound
from tests.support.hub_models import FIRST_PULL_S, WHISPER, openai_client, pulled
from tests.support.server import serve
from tests.support.sounds import SAMPLES
from tests.support.transformers_folders import ask_transformers, variant

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

PAUSE = np.zeros(3 * sound.RATE, np.float32)
SOUNDS = {
    "short": SAMPLES,
    "long": np.concatenate([PAUSE[:8000], *[SAMPLES, PAUSE, SAMPLES[30_000:] / 2, PAUSE] * 3, SAMPLES]),
    "silence": PAUSE,
    "tiny": SAMPLES[9000:9100],
}
CONFIG = "generation_config.json"
FOLDERS = {
    "plain": {},
    "tuned": {CONFIG: {"language": "italian", "max_new_tokens": 14, "repetition_penalty": 1.2}},
    "forced": {
        CONFIG: {
            "forced_decoder_ids": [[1, 50267], [2, 50359]],
            "suppress_tokens": [13],
            "return_timestamps": True,
        }
        | {"no_speech_threshold": 0.6, "logprob_threshold": 0.0}
    },
}
TEXTS = [
    *(("plain", name, {}) for name in SOUNDS),
    ("plain", "short", {"language": "fr"}),
    ("plain", "short", {"task": "translate"}),
    ("plain", "short", {"prompt": "Buenos días, señora."}),
    ("tuned", "short", {}),
    ("forced", "short", {}),
    ("forced", "silence", {}),
]


def pcm(name):
    return (SOUNDS[name] * 32767).astype("<i2")


def wav(name):
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 2, sound.RATE, 0, "NONE", ""))
        output.writeframes(pcm(name).tobytes())
    return file.getvalue()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = tmp_path_factory.mktemp("oracle")
    for name in SOUNDS:
        np.save(root / name, pcm(name) / np.float32(32768))
    for name, changes in FOLDERS.items():
        variant(pulled(WHISPER), root / name, changes)

    thresholds = {"temperature": 0, "logprob_threshold": 0.0}  # it cannot run with them only in the folder

    def heard(folder, name, options):
        more = thresholds if folder == "forced" else {}
        return "listen", {
            "name": WHISPER,
            "folder": root / folder,
            "samples": root / f"{name}.npy",
        } | options | more

    scored = dict.fromkeys(("return_timestamps", "return_dict_in_generate", "output_scores"), True)
    cases = {str(number): heard(*case) for number, case in enumerate(TEXTS)}
    cases |= {name: heard("plain", name, scored) for name in ("short", "long")}
    cases["words"] = heard("plain", "short", {"return_token_timestamps": True})
    return ask_transformers(cases, root)


@pytest.fixture(scope="module")
def api(expected, tmp_path_factory):
    """The changed files are in UTF-16."""
    root = tmp_path_factory.mktemp("served")
    folders = [
        f"{name}={variant(pulled(WHISPER), root / name, each, 'utf-16')}" for name, each in FOLDERS.items()
    ]
    with serve(*folders) as server, openai_client(server) as client:
        yield client


@pytest.mark.parametrize("number", range(len(TEXTS)))
def test_a_text_is_what_transformers_hears(api, expected, number):
    model, name, options = TEXTS[number]
    wanted = "".join(each["text"] for each in expected[str(number)]["segments"]).lstrip()
    if "task" in options:
        assert api.audio.translations.create(model=model, file=wav(name)).text == wanted
    else:
        *pieces, done = api.audio.transcriptions.create(model=model, file=wav(name), stream=True, **options)
        assert "".join(piece.delta for piece in pieces) == done.text == wanted


@pytest.mark.parametrize("name", ["short", "long"])
def test_segments_have_transformers_times_and_scores(api, expected, name):
    reply = api.audio.transcriptions.create(model="plain", file=wav(name), response_format="verbose_json")
    found, wanted = TranscriptionVerbose.model_validate(reply.to_dict(), strict=True), expected[name]
    for ours, theirs in zip(found.segments, wanted["segments"], strict=True):
        assert ours.text == theirs["text"]
        assert [ours.start, ours.end] == pytest.approx(np.minimum(theirs["times"], found.duration), abs=0.011)
        assert ours.avg_logprob == pytest.approx(theirs["avg_logprob"], abs=2e-3)
        assert ours.seek <= 100 * ours.start + 0.5 <= ours.seek + 3000
    assert found.segments[0].no_speech_prob == pytest.approx(wanted["no_speech_prob"], rel=0.01)
    if name == "short":
        text = found.text.encode()
        assert found.segments[0].compression_ratio == len(text) / len(zlib.compress(text))


def test_words_end_where_transformers_says(api, expected):
    found = api.audio.transcriptions.create(
        model="plain", file=wav("short"), response_format="verbose_json", timestamp_granularities=["word"]
    )
    [segment] = expected["words"]["segments"]
    pieces = segment["pieces"]
    ends = [end for end, after in zip(segment["ends"], pieces[1:], strict=False) if after.startswith(" ")]
    assert [word.word for word in found.words] == segment["text"].split()
    # Transformers ends the first token at 0, whatever the sound.
    assert [word.end for word in found.words[1:-1]] == pytest.approx(ends[1:], abs=0.15)
    assert found.words[0].start < found.words[0].end <= found.words[1].start
