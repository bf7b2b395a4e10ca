"""SpeechT5, as optimum-intel exports it with its vocoder, on OpenVINO GenAI."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from tensorgate.backends import Context
from tensorgate.backends.devices import openvino_properties
from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import MODEL_FILES
from tensorgate.backends.speech.synthesizer import Synthesizer, cut
from tensorgate.config.files import read_bytes
from tensorgate.core.servable import Call
from tensorgate.core.tasks.speech import SPEAK
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError

RATE = 16_000
MAX_CHARACTERS = 300
"""In one run. The model has 600 positions, one for each character, and loses its place well before that."""

_NO_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!\bMrs\.)"
_SENTENCE_END = re.compile(rf"(?<=[.!?]){_NO_ABBREVIATION}\s+(?![a-z\s])|\n\s*\n")


class SpeechT5Synthesizer(Synthesizer[Array | None, str]):
    """A speaker is an embedding. None is the one that GenAI has built in."""

    def __init__(self, folder: Path, context: Context) -> None:
        if not (folder / (needed := MODEL_FILES[SPEAK.name][0])).is_file():
            raise ConfigError(
                f"{str(folder)!r} has no {needed}, so it is not an export of SpeechT5; "
                "a Piper voice is recognised by itself, with no task or graph"
            )
        try:
            self._pipeline: Any = openvino_genai.Text2SpeechPipeline(
                folder, context.spec.device, **openvino_properties(context.spec, context.threads)
            )
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"OpenVINO cannot load {str(folder)!r}: {one_line(error)}") from None
        self.threads = context.threads
        shape = tuple(self._pipeline.get_speaker_embedding_shape())
        files = {file.stem: file for file in sorted(folder.glob("voices/*.bin"))} | context.options.voices
        voices = {name: _embedding(folder / file, shape) for name, file in files.items()}
        super().__init__(context, RATE, voices, voices.get("default"), "en")

    def sentences(self, text: str) -> list[str]:
        whole = (" ".join(sentence.split()) for sentence in _SENTENCE_END.split(text))
        parts = (part.strip() for sentence in whole for part in cut(sentence, MAX_CHARACTERS))
        return [part for part in parts if any(map(str.isalnum, part))]

    def speak(self, sentence: str, speaker: Array | None, call: Call) -> Array:
        spoken = self._pipeline.generate(sentence, None if speaker is None else openvino.Tensor(speaker))
        return np.array(spoken.speeches[0].data, np.float32).ravel()  # the next run overwrites the original


def _embedding(file: Path, shape: tuple[int, ...]) -> Array:
    data, size = read_bytes(file), math.prod(shape)
    if len(data) != 4 * size or not np.isfinite(values := np.frombuffer(data, "<f4")).all():
        raise ConfigError(f"the voice {str(file)!r} must hold {size} finite 32-bit floats, and nothing else")
    return values.reshape(shape).copy()
