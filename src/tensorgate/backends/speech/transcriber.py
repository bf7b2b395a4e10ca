"""A model that writes speech down, in its own process."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorgate.backends import Context
from tensorgate.backends.devices import openvino_properties
from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import ENCODER_GRAPH
from tensorgate.backends.serial import SerialModel
from tensorgate.backends.speech.whisper import Whisper
from tensorgate.core.servable import Description
from tensorgate.core.tasks.speech import TRANSCRIBE, Recording, Transcript
from tensorgate.errors import ConfigError


class Transcriber(SerialModel[Recording, str | Transcript]):
    """A Whisper model with a queue. A stream has the pieces of the text, and then the whole transcript."""

    description = Description.of_tasks(TRANSCRIBE.name, TRANSCRIBE)

    def __init__(self, path: Path, context: Context) -> None:
        super().__init__(context)
        spec, threads = context.spec, context.threads
        if not (path / ENCODER_GRAPH).is_file():
            raise ConfigError(f"{str(path)!r} has no {ENCODER_GRAPH}; `tensorgate pull` makes one")
        try:
            words = context.options.enable_word_timestamps
            self._whisper = Whisper(path, spec.device, openvino_properties(spec, threads), words)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"OpenVINO cannot load {str(path)!r}: {one_line(error)}") from None

    def check(self, recording: Recording) -> None:
        self._whisper.check(recording)

    def steps(self, recording: Recording, stops: Callable[[], bool]) -> Iterator[str | Transcript | None]:
        decoder, begun = codecs.getincrementaldecoder("utf-8")("replace"), False
        for found in self._whisper.transcribe(recording):
            if isinstance(found, bytes):
                text = decoder.decode(found) if begun else decoder.decode(found).lstrip()
                begun = begun or bool(text)
                yield text or None
            else:
                yield found
