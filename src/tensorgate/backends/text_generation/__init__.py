"""Language models, on OpenVINO GenAI's continuous batching.

Its steps hold the interpreter's lock, so it runs in a supervised child: `resident` and what that imports.
This module is the server's side.
"""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from tensorgate.backends.huggingface import require_genai
from tensorgate.backends.text_generation import files, limits
from tensorgate.backends.text_generation.tally import Report
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks.encoding import (
    TOKENIZE,
    TokenizeRequest,
    Tokens,
)
from tensorgate.core.tasks.generation import GENERATE, Job, Update
from tensorgate.errors import InvalidArgument, Overloaded
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Resident
from tensorgate.isolation.supervisor import Supervisor

MAX_TOKENIZED_CHARACTERS = 2**20


def load(spec: GenerativeSpec, path: Path, stats: Stats, pool: ThreadPool) -> Servable:
    require_genai()
    return TextModel(
        replace(spec, text=limits.workable(spec.name, spec.text)), files.model_in(path), stats, pool.budget
    )


class TextModel(Servable):
    can_block = True
    description = Description.of_tasks(GENERATE.name, GENERATE, TOKENIZE)

    def __init__(self, spec: GenerativeSpec, path: Path, stats: Stats, threads: int) -> None:
        self._name = spec.name
        self._limit = spec.text.max_requests
        self._stats = stats
        self._sequences = 0
        build = partial(_resident, spec, path, threads)
        self._supervisor = Supervisor(f"model {spec.name!r}", build, spec.give_up_s, on_report=self._absorb)

    async def stream(self, job: Job, call: Call) -> AsyncGenerator[Update]:
        """Closing the generator stops the work and frees its cache."""
        if job.sequences > self._limit:
            raise InvalidArgument(
                f"the request asks for {job.sequences} sequences; the limit is {self._limit}"
            )
        with self._stats.lock:
            if self._sequences + job.sequences > self._limit:
                raise Overloaded(f"the queue of model {self._name!r} is full, at {self._limit}; retry later")
            self._sequences += job.sequences
        try:
            async with aclosing(self._supervisor.link.stream("generate", job, monotonic())) as updates:
                async for update in updates:
                    yield update
        finally:
            with self._stats.lock:
                self._sequences -= job.sequences

    async def infer(self, request: TokenizeRequest, call: Call) -> Tokens:
        texts, add_special_tokens = request.texts, request.add_special_tokens
        if (size := sum(map(len, texts))) > MAX_TOKENIZED_CHARACTERS:
            raise InvalidArgument(f"the text has {size} characters; the limit is {MAX_TOKENIZED_CHARACTERS}")
        rows: list[list[int]] = await self._supervisor.link.call("tokenize", texts, add_special_tokens)
        return Tokens(rows, self.pad_token)

    def notes(self) -> Mapping[str, str]:
        return self._notes

    def outage(self) -> str | None:
        return self._supervisor.link.broken

    def close(self) -> None:
        self._supervisor.close()

    def _absorb(self, report: Report) -> None:
        self._notes, self.pad_token = report.notes, report.pad_token
        report.tally.add_to(self._stats, report.gauges)


def _resident(spec: GenerativeSpec, path: Path, threads: int, link: Link) -> Resident:
    from tensorgate.backends.text_generation.resident import TextResident

    return TextResident(spec, path, threads)
