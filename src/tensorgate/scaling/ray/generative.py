"""Stand-ins for generative servables. Each is of its task's class, by which OpenAI's routes know it."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

import msgspec

from tensorgate.backends.encoders.embeddings import Embedder, Embeddings
from tensorgate.backends.encoders.rerank import Reranker, Scores
from tensorgate.backends.generative import Generative
from tensorgate.backends.speech import SpeechModel
from tensorgate.backends.speech.jobs import Recording, Transcript
from tensorgate.backends.text_generation import TextModel
from tensorgate.backends.text_generation.jobs import Job, Update
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Tensors
from tensorgate.scaling.ray.remote import Deployed, Remote


class _RemoteGenerative(Remote, Generative):
    can_block = False

    def __init__(self, deployed: Deployed, stats: Stats) -> None:
        super().__init__(deployed, stats)
        self.pad_token = deployed.facts.pad_token

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        raise self.misused()

    async def tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        rows: list[list[int]] = await self._call("tokenize", Call(), _size(texts), texts, add_special_tokens)
        return rows


class _Text(_RemoteGenerative, TextModel):
    def generate(self, job: Job) -> AsyncGenerator[Update]:
        return self._stream("generate", Call(), len(msgspec.json.encode(job.prompts)), job)


class _Embedder(_RemoteGenerative, Embedder):
    async def embed(
        self,
        inputs: Sequence[str | list[int]],
        call: Call,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> Embeddings:
        found: Embeddings = await self._call("embed", call, _size(inputs), inputs, dimensions, truncate)
        return found


class _Reranker(_RemoteGenerative, Reranker):
    async def score(self, query: str, documents: Sequence[str], call: Call) -> Scores:
        found: Scores = await self._call("score", call, _size([query, *documents]), query, documents)
        return found


class _Speech(_RemoteGenerative, SpeechModel):
    def transcribe(self, recording: Recording, call: Call) -> AsyncGenerator[str | Transcript]:
        return self._stream("transcribe", call, len(recording.audio), recording)


STAND_IN_BY_TASK: dict[str, type[Remote]] = {
    kind.task: kind for kind in (_Text, _Embedder, _Reranker, _Speech)
}


def _size(texts: Sequence[Sequence[Any]]) -> int:
    return sum(map(len, texts))
