"""Whisper models, which transcribe speech or translate it into English.

Audio decoders and OpenVINO GenAI run in a supervised child, `resident`: the first read whatever clients send,
and the second holds the interpreter's lock while it copies a recording.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path

from tensorgate.backends.huggingface import require_genai
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks.speech import TRANSCRIBE, Recording, Transcript
from tensorgate.errors import ConfigError
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Resident
from tensorgate.isolation.supervisor import Supervisor


class SpeechModel(Servable):
    can_block = True
    description = Description.of_tasks(TRANSCRIBE.name, TRANSCRIBE)

    def __init__(self, spec: GenerativeSpec, path: Path, stats: Stats, pool: ThreadPool) -> None:
        require_genai()
        if not (path / "openvino_encoder_model.xml").is_file():
            raise ConfigError(f"{str(path)!r} has no openvino_encoder_model.xml; `tensorgate pull` makes one")
        self._lock = stats.lock
        self._queue = JobQueue(spec.name, spec.queue)
        build = partial(_resident, spec, path, pool.budget)
        self._supervisor = Supervisor(f"model {spec.name!r}", build, spec.give_up_s)

    async def infer(self, recording: Recording, call: Call) -> str | Transcript:
        return [each async for each in self.stream(recording, call)][-1]

    async def stream(self, recording: Recording, call: Call) -> AsyncGenerator[str | Transcript]:
        """The pieces of the text, and then the whole. Closing the generator stops the work."""
        job = Job({}, call, size=len(recording.audio))
        with self._lock:
            self._queue.add(job)
        try:
            async with aclosing(self._supervisor.link.stream("transcribe", recording)) as news:
                async for each in news:
                    yield each
        finally:
            with self._lock:
                self._queue.discard(job)

    def outage(self) -> str | None:
        return self._supervisor.link.broken

    def close(self) -> None:
        self._supervisor.close()


load = SpeechModel


def _resident(spec: GenerativeSpec, path: Path, threads: int, link: Link) -> Resident:
    from tensorgate.backends.speech.resident import SpeechResident

    return SpeechResident(spec, path, threads)
