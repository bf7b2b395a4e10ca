"""A model that writes speech down, in its own process."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from tensorgate.backends import Context
from tensorgate.backends.devices import openvino_properties
from tensorgate.backends.failures import one_line
from tensorgate.backends.huggingface import ENCODER_GRAPH
from tensorgate.backends.speech.whisper import Whisper
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks.speech import TRANSCRIBE, Recording, Transcript
from tensorgate.errors import ConfigError


class Transcriber(Servable):
    """A Whisper model with a queue. It takes one recording at a time, in the order of arrival.

    It must be called on one event loop. A stream has the pieces of the text, and then the whole transcript.
    Closing it stops the work at the next token.
    """

    description = Description.of_tasks(TRANSCRIBE.name, TRANSCRIBE)

    def __init__(self, path: Path, context: Context) -> None:
        spec, stats, threads = context.spec, context.stats, context.threads
        if not (path / ENCODER_GRAPH).is_file():
            raise ConfigError(f"{str(path)!r} has no {ENCODER_GRAPH}; `tensorgate pull` makes one")
        try:
            words = context.options.enable_word_timestamps
            self._whisper = Whisper(path, spec.device, openvino_properties(spec, threads), words)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"OpenVINO cannot load {str(path)!r}: {one_line(error)}") from None
        self._admission = Admission(stats, spec.queue, slots=1)
        self._slot = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._busy_since: float | None = None

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._busy_since) else 0.0

    async def infer(self, recording: Recording, call: Call) -> str | Transcript:
        return [each async for each in self.stream(recording, call)][-1]

    async def stream(self, recording: Recording, call: Call) -> AsyncGenerator[str | Transcript]:
        self._whisper.check(recording)
        pieces: asyncio.Queue[str | Transcript | None] = asyncio.Queue()
        with self._admission.admit(recording, call) as ticket:
            # A task of its own, so that a client that reads slowly holds up no other.
            work = asyncio.create_task(self._run(recording, ticket.running, pieces.put_nowait))
            work.add_done_callback(lambda _: pieces.put_nowait(None))
            try:
                while (piece := await pieces.get()) is not None:
                    yield piece
                work.result()
            finally:
                work.cancel()

    async def _run(
        self, recording: Recording, running: Callable[[], None], emit: Callable[[str | Transcript], None]
    ) -> None:
        steps, begun = self._whisper.transcribe(recording), False
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def step() -> bytes | Transcript:
            self._busy_since = monotonic()
            try:
                return next(steps)
            finally:
                self._busy_since = None

        async with self._slot:
            running()
            while isinstance(found := await asyncio.wrap_future(self._thread.submit(step)), bytes):
                text = decoder.decode(found)
                if text := text if begun else text.lstrip():
                    begun = True
                    emit(text)
            running()
            emit(found)
