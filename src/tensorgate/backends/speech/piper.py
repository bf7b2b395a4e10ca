"""Piper's voices: an ONNX network from phonemes to samples, with its settings in `FILE.onnx.json`.

The package `piper-tts` makes the phonemes. It is under the GPL, so this is the only module that imports it,
and only a voice's own runner process loads this module. The network runs on our ONNX Runtime backend.
"""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tensorgate.backends import Context, onnx_runtime
from tensorgate.backends.speech.synthesizer import Synthesizer, cut
from tensorgate.config.files import prefixed, read_json
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, Error

MAX_PHONEMES = 400
"""In one run, whose memory grows with their square. They take about 25 seconds to say."""

_MARKS = ("^", "_", "$")
"""A sentence's start, the gap after each phoneme, and its end."""
_UNIT = re.compile(r"\[\[.*?\]\]|.|\n")
"""What cannot be divided: a character, or the phonemes that a text spells out in double brackets."""
_LONG_WORD = re.compile(r"[\d.,]{24}(?=[\d.,]{2})|\w{32}(?=\w)|[^\w\s]{16}(?=[^\w\s])")
"""eSpeak NG silently drops the end of a word that is much longer, so a space goes after each match."""
_AS_TENSORS = "to serve its network as a plain ONNX model, set the runtime to onnxruntime"

_Id = Annotated[int, Meta(ge=0)]
_Noise = Annotated[float, Meta(ge=0, le=10)]


class _Audio(Struct):
    sample_rate: Annotated[int, Meta(ge=4000, le=192_000)]


class _Espeak(Struct, forbid_unknown_fields=True):
    voice: str = ""


class _Inference(Struct, forbid_unknown_fields=True):
    noise_scale: _Noise = 0.667
    length_scale: Annotated[float, Meta(gt=0, le=10)] = 1.0
    noise_w: _Noise = 0.8


class _Language(Struct):
    code: str = ""


class VoiceConfig(Struct, kw_only=True):
    """A voice's JSON file, with Piper's defaults."""

    audio: _Audio
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)
    inference: _Inference = msgspec.field(default_factory=_Inference)
    language: _Language = msgspec.field(default_factory=_Language)
    dataset: str = ""
    phoneme_type: Literal["espeak", "text", "hebrew"] = "espeak"
    """Piper's other kinds need packages of their own, and one downloads a model when it is first used."""
    phoneme_map: dict[str, list[str]] = {}
    phoneme_id_map: dict[str, list[_Id]]
    vowel_clusters: list[list[str]] | None = None
    num_symbols: int
    num_speakers: int
    speaker_id_map: dict[str, _Id] = {}
    default_speaker_id: _Id = 0

    def __post_init__(self) -> None:
        if missing := [mark for mark in _MARKS if mark not in self.phoneme_id_map]:
            raise ValueError(f"phoneme_id_map lacks {missing[0]!r}")
        if any(number >= self.num_symbols for ids in self.phoneme_id_map.values() for number in ids):
            raise ValueError("phoneme_id_map has an id that is not below num_symbols")
        if max(self.default_speaker_id, 0, *self.speaker_id_map.values()) >= max(self.num_speakers, 1):
            raise ValueError("speaker_id_map or default_speaker_id has an id that is not below num_speakers")

    def speakers(self) -> dict[str, int]:
        """By name. One that has none goes by its number, or if it is the only one, by its data set."""
        if self.num_speakers <= 1:
            return self.speaker_id_map or ({self.dataset: 0} if self.dataset else {})
        unnamed = sorted(set(range(self.num_speakers)) - set(self.speaker_id_map.values()))
        return {str(number): number for number in unnamed} | self.speaker_id_map


class PiperSynthesizer(Synthesizer[int, list[str]]):
    """One voice. A sentence gets the samples that Piper's own `synthesize` gives it."""

    def __init__(self, file: Path, context: Context) -> None:
        settings = file.with_name(f"{file.name}.json")
        self._config = config = read_json(settings, VoiceConfig)
        self._phonemizer = _phonemizer(file, config)
        language = config.language.code or config.espeak.voice
        super().__init__(
            context, config.audio.sample_rate, config.speakers(), config.default_speaker_id, language
        )
        self._network = onnx_runtime.load(file, context)
        self.slots, self.threads = self._network.slots, self._network.threads
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._try_out(file.name, settings.name)
            on_failure.pop_all()

    def sentences(self, text: str) -> list[list[str]]:
        config = self._config
        if config.phoneme_type == "espeak":
            text = _LONG_WORD.sub(r"\g<0> ", text)
        found: list[list[str]] = []
        for sentence in self._phonemize(text):
            mapped = (each for phoneme in sentence for each in config.phoneme_map.get(phoneme, [phoneme]))
            # Piper leaves out the unknown ones too, but writes each to the log.
            found += cut([each for each in mapped if each in config.phoneme_id_map], MAX_PHONEMES)
        # Punctuation alone makes a faint noise, which would be raised to full volume.
        return [part for part in found if any(map(str.isalnum, "".join(part)))]

    def speak(self, sentence: list[str], speaker: int, call: Call) -> Array:
        inputs = self._inputs(self._phonemizer.phonemes_to_ids(sentence), speaker)
        samples: Array = next(iter(self._network.run(inputs, call).values())).ravel().astype(np.float32)
        peak = float(abs(samples).max())
        return np.zeros_like(samples) if peak < 1e-8 else samples / peak

    def interrupt(self, call: Call) -> None:
        self._network.interrupt(call)

    def close(self) -> None:
        self._network.close()

    def _phonemize(self, text: str) -> list[list[str]]:
        """eSpeak NG silently drops the end of a long clause, so a text that has one is read in parts."""
        found: list[list[str]] = self._phonemizer.phonemize(text)
        if all(len(sentence) <= MAX_PHONEMES for sentence in found) or len(units := _UNIT.findall(text)) < 2:
            return found
        parts = cut(units, 2 * len(units) // 3)
        return [sentence for part in parts for sentence in self._phonemize("".join(part))]

    def _inputs(self, ids: list[int], speaker: int) -> dict[str, Array]:
        scales = self._config.inference
        inputs: dict[str, Array] = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([scales.noise_scale, scales.length_scale, scales.noise_w], np.float32),
        }
        return inputs | {"sid": np.array([speaker], np.int64)} if self._config.num_speakers > 1 else inputs

    def _try_out(self, network: str, settings: str) -> None:
        """So that settings which do not fit fail the load, and not some later request."""
        config = self._config
        highest = max(number for ids in config.phoneme_id_map.values() for number in ids)
        inputs = self._inputs([highest], config.num_speakers - 1)
        if (takes := self._network.description.signature().inputs.keys()) != inputs.keys():
            raise ConfigError(
                f"{network!r} takes {', '.join(takes)}, but a Piper voice with the num_speakers of "
                f"{settings!r} takes {', '.join(inputs)}; {_AS_TENSORS}"
            )
        with prefixed(f"{settings!r} does not fit {network!r}", Error):
            self._network.run(inputs, Call())
        with prefixed(f"{settings!r}: espeak.voice {config.espeak.voice!r} cannot be used", RuntimeError):
            self.sentences("a")


def _phonemizer(file: Path, config: VoiceConfig) -> Any:
    """Piper's voice with no network."""
    try:
        from piper import PiperConfig, PiperVoice
    except ModuleNotFoundError:
        raise ConfigError(
            f"{file.name!r} is a Piper voice, whose phonemizer is under the GPL and is installed apart, "
            f"with: pip install 'tensorgate[piper]'; {_AS_TENSORS}"
        ) from None
    return PiperVoice(None, PiperConfig.from_dict(msgspec.to_builtins(config)))
