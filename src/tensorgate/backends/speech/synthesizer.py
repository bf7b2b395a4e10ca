"""What every model that speaks has in common: the checks of a request, and its stream of audio."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.speech.audio_file import AudioFile
from tensorgate.config.generative import SynthesisOptions
from tensorgate.core.servable import Call, Description, Runner
from tensorgate.core.tasks.speech import SPEAK, Audio, Utterance
from tensorgate.core.tensors import Array
from tensorgate.errors import Internal, InvalidArgument, brief

Speaker = TypeVar("Speaker")
Symbols = TypeVar("Symbols", bound=Sequence[str])

OPENAI_VOICES = (
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer",
    "verse",
)  # fmt: skip
"""OpenAI's clients must name a voice, and many name one of these. Each stands for a model's default."""
SILENCE_S = 0.25
"""The answer to a text that has nothing to say aloud."""

_SHOWN_VOICES = 20
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
"""A NUL ends a text in C, and eSpeak NG takes others for commands."""
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_PAUSES = [
    re.compile(each) for each in (r"[.!?]\s|[\u3002\uff01\uff1f]", r"[,;:]\s|[\u2014\u3001\uff0c]", r"\s")
]
"""Where to cut a text, the best places first."""


class Synthesizer(Runner, Generic[Speaker, Symbols]):
    """A model that speaks. A subclass divides a text into sentences, and makes the samples of one.

    Each sentence is one run in the model's queue. So requests take turns, and a client that reads slowly or
    has left costs no more work. `Symbols` are a sentence's characters or phonemes.
    """

    def __init__(
        self, context: Context, rate: int, voices: Mapping[str, Speaker], default: Speaker, language: str
    ) -> None:
        """`language` is the code of the one that it speaks, or empty if the model does not say."""
        self._options: SynthesisOptions = context.options
        self._rate, self._voices, self._default, self._language = rate, voices, default, language
        self._default_names = ("default", context.spec.name, *OPENAI_VOICES)
        info = {"voices": dict.fromkeys(voices, ""), "sample_rate": str(rate)}
        self.description = replace(Description.of_tasks(SPEAK.name, SPEAK), info=info)

    @abstractmethod
    def sentences(self, text: str) -> list[Symbols]:
        """Those with something to say, each short enough for one run."""

    @abstractmethod
    def speak(self, sentence: Symbols, speaker: Speaker, call: Call) -> Array:
        """One row of float32."""

    def run(self, utterance: Utterance, call: Call) -> Iterator[Audio]:
        self._check(utterance)
        speaker, as_ovms = self._speaker(utterance.voice), self._options.as_ovms
        sentences = self.sentences(_CONTROLS.sub(" ", _INVISIBLE.sub("", utterance.text)))
        kind = utterance.format or ("wav" if as_ovms else "mp3")
        streamed = (not as_ovms if utterance.streamed is None else utterance.streamed) and len(sentences) > 1
        with closing(AudioFile(kind, self._rate, utterance.speed, streamed, floats=as_ovms)) as file:
            for sentence in sentences:
                samples = self.speak(sentence, speaker, call)
                if not np.isfinite(samples).all():
                    raise Internal("the model made samples that are not finite")
                yield Audio(file.add(samples), kind)
            if not sentences:
                file.add(np.zeros(round(SILENCE_S * self._rate), np.float32))
            yield Audio(file.finish(), kind)

    def _check(self, utterance: Utterance) -> None:
        slowest, fastest = self._options.speed_min, self._options.speed_max
        if not slowest <= utterance.speed <= fastest:
            raise InvalidArgument(f"speed is {utterance.speed:g}; expected {slowest:g} to {fastest:g}")
        if utterance.language and _family(utterance.language) != _family(self._language):
            own = self._language or "not stated"
            raise InvalidArgument(f"language is {brief(utterance.language)}, but this model's is {own}")

    def _speaker(self, voice: str | None) -> Speaker:
        if voice is not None and voice in self._voices:
            return self._voices[voice]
        if voice is None or voice in self._default_names:
            return self._default
        names = ["default", *self._voices]
        more = f" and {len(names) - _SHOWN_VOICES} more" if len(names) > _SHOWN_VOICES else ""
        raise InvalidArgument(
            f"there is no voice {brief(voice)}; expected one of {', '.join(names[:_SHOWN_VOICES])}{more}"
        )


def cut(sentence: Symbols, most: int) -> Iterator[Symbols]:
    """A sentence in parts of at most `most` symbols, which end with a clause or a word where they can."""
    start = 0
    while len(sentence) - start > most:
        places = range(start + most, start + most // 2, -1)
        pauses = (
            end for pause in _PAUSES for end in places if pause.match(sentence[end - 1] + sentence[end])
        )
        yield sentence[start : (start := next(pauses, start + most))]  # type: ignore[misc]
    yield sentence[start:]  # type: ignore[misc]


def _family(language: str) -> str:
    return re.split("[-_]", language.lower())[0]
