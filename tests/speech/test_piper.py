"""Piper's voices in this process, on a toy network. Piper itself says what is right."""

import io
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from piper import SynthesisConfig

from tensorgate.backends import registry
from tensorgate.backends.speech import audio_file, sound
from tensorgate.backends.speech.audio_file import AudioFile
from tensorgate.backends.speech.piper import MAX_PHONEMES
from tensorgate.backends.speech.synthesizer import cut
from tensorgate.config.specs import ModelSpec, TritonOptions
from tensorgate.core.servable import Call
from tensorgate.core.tasks.speech import Utterance
from tensorgate.errors import ConfigError, InvalidArgument, TooLarge
from tensorgate.repository import hub
from tensorgate.repository.pulling import PullOptions, pull
from tests.support.hub import stand_in_hub
from tests.support.voices import TOY_SETTINGS, said_by_piper, samples_of, write_toy

TEXT = "Dr. Lee paid $3.50, didn't she? Yes: in [[ kæʃ ]], at a café!\nGood night"
IDS = TOY_SETTINGS["phoneme_id_map"]


def load(file, **spec):
    return registry.load_runner(file, ModelSpec(name="toy", location=str(file), **spec), 1)


def say(model, text=TEXT, **fields):
    pieces = model.run(Utterance(text, format="wav", **fields), Call())
    return samples_of(b"".join(piece.data for piece in pieces))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return load(write_toy(tmp_path_factory.mktemp("toy") / "toy.onnx"))


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"espeak": {"voice": "de"}},
        {"inference": {"noise_scale": 0.1}},
        {"inference": {"length_scale": 1.5, "noise_w": 0.2}},
        {"phoneme_type": "text"},
        {"default_speaker_id": 2},
        {"vowel_clusters": [["e", "\u026a"]]},
        {"phoneme_id_map": IDS | {"n": [7, 9]}},
        {"phoneme_id_map": {key: ids for key, ids in IDS.items() if key != "n"}},
    ],
    ids=lambda changed: str(changed)[:50],
)
def test_each_setting_has_the_effect_that_it_has_in_piper(tmp_path, toy, changed):
    file, text = write_toy(tmp_path / "toy.onnx", **changed), TEXT.replace("\n", " ")
    said = say(load(file), text)
    np.testing.assert_array_equal(said, said_by_piper(file, text))
    assert np.array_equal(said, say(toy, text)) == (not changed)


def test_a_phoneme_map_replaces_phonemes(tmp_path, toy):
    voice = load(write_toy(tmp_path / "toy.onnx", phoneme_map={"k": ["t", "s"]}))
    np.testing.assert_array_equal(say(voice, "[[ak]]"), say(toy, "[[ats]]"))


@pytest.mark.parametrize(("name", "number"), [("bob", 2), ("1", 1), ("alloy", 0), ("default", 0), ("toy", 0)])
def test_a_voice_chooses_a_speaker(tmp_path, toy, name, number):
    expected = said_by_piper(write_toy(tmp_path / "toy.onnx"), TEXT, SynthesisConfig(speaker_id=number))
    np.testing.assert_array_equal(say(toy, voice=name), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"voice": "eve"}, "no voice 'eve'; expected one of default, 1, ada, bob"),
        ({"speed": 0.2}, "expected 0.25 to 4"),
        ({"speed": float("nan")}, "expected 0.25 to 4"),
        ({"language": "de"}, "this model's is en-us"),
    ],
)
def test_what_a_voice_cannot_do_is_refused(toy, fields, message):
    with pytest.raises(InvalidArgument, match=message):
        say(toy, **fields)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"phoneme_type": "pinyin"}, "phoneme_type"),
        ({"inference": {"phoneme_silence": {",": 0.2}}}, "phoneme_silence"),
        ({"inference": {"length_scale": 0}}, "length_scale"),
        ({"espeak": {"voice": "nowhere"}}, "espeak.voice 'nowhere'"),
        ({"audio": {}}, "sample_rate"),
        ({"num_symbols": 100}, "num_symbols"),
        ({"default_speaker_id": 3}, "num_speakers"),
        ({"num_speakers": 1, "speaker_id_map": {}}, "takes input, input_lengths, scales, sid"),
        ({"num_speakers": 4}, "does not fit"),
        ({"phoneme_id_map": {"a": [1]}}, "lacks '\\^'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_setting_that_cannot_be_obeyed_fails_the_load(tmp_path, changed, message):
    with pytest.raises(ConfigError, match=message):
        load(write_toy(tmp_path / "toy.onnx", **changed))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_may_be_saved_by_any_editor(tmp_path, toy, encoding):
    np.testing.assert_array_equal(say(load(write_toy(tmp_path / "toy.onnx", encoding))), say(toy))


def test_a_voice_can_stay_a_plain_model(tmp_path):
    file = write_toy(tmp_path / "toy.onnx")

    def backend(path=file, **spec):
        return registry.choose(path, ModelSpec(name="toy", **spec)).backend.name

    assert backend() == backend(tmp_path) == "piper"
    assert backend(runtime="onnxruntime") == backend(triton=TritonOptions(config=b"")) == "onnxruntime"
    assert backend(runtime="openvino") == "openvino"
    Path(f"{file}.json").write_text('{"labels": []}')
    assert backend() == "onnxruntime"


def test_without_the_extra_the_error_names_both_ways_on(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(ConfigError, match=r"GPL.*tensorgate\[piper\].*runtime to onnxruntime"):
        load(write_toy(tmp_path / "toy.onnx"))


def test_a_voice_from_the_hub_brings_its_settings(tmp_path, monkeypatch, toy):
    file = write_toy(tmp_path / "source/toy.onnx")
    with stand_in_hub(monkeypatch, tmp_path) as remote:
        remote.files = {f"en/{each.name}": each.read_bytes() for each in file.parent.iterdir()}
        url = "hf://org/repo/en/toy.onnx"
        for path in (hub.download(url), pull(url, PullOptions(), tmp_path / "pulled").path):
            np.testing.assert_array_equal(say(load(path)), say(toy))


@pytest.mark.parametrize("text", [" \n", "...", "?!", "—", "\x00\x01", "[[]]"])
def test_a_text_with_nothing_to_say_gives_a_short_silence(toy, text):
    np.testing.assert_array_equal(say(toy, text), np.zeros(4000))


def test_control_characters_are_spaces_and_emoji_have_names(toy):
    np.testing.assert_array_equal(
        say(toy, "\ufeffone\x00two\x0180S th\xadree"), say(toy, "one two 80S three")
    )
    assert toy.sentences("\N{DOG FACE}") == toy.sentences("dog face")


@pytest.mark.parametrize("word", ["seven ", "seven, ", "777777 ", "\N{DOG FACE}", "x"])
def test_an_endless_sentence_is_said_in_parts_with_no_word_lost(toy, word):
    def sounds(text):
        return sum(each in "sdvf" for part in toy.sentences(text) for each in part)

    count = 4096 // len(word)
    assert max(map(len, toy.sentences(word * count))) <= MAX_PHONEMES
    assert sounds(word * count) == sounds(word) * count


@given(st.text("ab ,", max_size=200), st.integers(1, 30))
@settings(derandomize=True, max_examples=100, deadline=None)
def test_the_parts_of_a_sentence_are_short_and_join_to_it(sentence, most):
    parts = list(cut(sentence, most))
    assert "".join(parts) == sentence
    assert all(most // 2 < len(part) for part in parts[:-1])
    assert all(len(part) <= most for part in parts)


def tone(seconds, rate):
    return 0.5 * np.sin(2 * np.pi * 440 / rate * np.arange(int(seconds * rate))).astype(np.float32)


@pytest.mark.parametrize("kind", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
@pytest.mark.parametrize(("rate", "speed"), [(22_050, 1), (16_000, 0.25), (20_000, 1.3), (44_100, 4)])
@pytest.mark.parametrize("streamed", [True, False])
def test_pieces_join_to_one_file_of_the_right_length_and_pitch(kind, rate, speed, streamed):
    file = AudioFile(kind, rate, speed, streamed, floats=False)
    pieces = [*map(file.add, np.split(tone(3 * speed, rate), 2)), file.finish()]
    if kind == "pcm":
        samples, rate = np.frombuffer(b"".join(pieces), "<i2"), 24_000
    else:
        samples, rate = sound.decode(b"".join(pieces)), sound.RATE
    assert len(samples) / rate == pytest.approx(3, abs=0.25)
    assert abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=5)
    if streamed:
        assert len(pieces[0]) > sum(map(len, pieces)) / 4
    elif kind != "pcm":
        with av.open(io.BytesIO(pieces[-1])) as whole:
            assert whole.duration / av.time_base == pytest.approx(3, abs=0.5)


def test_a_whole_file_has_a_limit(monkeypatch, toy):
    monkeypatch.setattr(audio_file, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(TooLarge, match="stream it"):
        say(toy, streamed=False)
