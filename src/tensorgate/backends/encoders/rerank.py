"""Cross-encoders, which score how well each document answers a query."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorgate.backends.encoders.encoder import Encoder
from tensorgate.backends.encoders.network import Head
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import RERANK, RerankRequest, Scores, Tokens
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument


class Reranker(Encoder):
    task = RERANK

    def __init__(self, spec: GenerativeSpec, folder: Path, stats: Stats, pool: ThreadPool) -> None:
        self._options = spec.rerank
        super().__init__(spec, folder, stats, pool)

    async def _answer(self, request: RerankRequest, call: Call) -> Scores:
        """A long document is scored in chunks, and gets the score of its best."""
        texts = [request.query, *request.documents]
        rows, starts = await self._reading(texts, lambda: self._rows(texts))
        logits = np.maximum.reduceat((await self._scheduler.run(rows, call))[:, 0], starts)
        relevance = np.exp(-np.logaddexp(0, -logits.astype(float)))  # the sigmoid, without overflow
        return Scores(relevance.tolist(), sum(row.shape[1] for row in rows))

    async def _tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> Tokens:
        """As in OVMS, with no special tokens, since those belong to a pair."""
        return await super()._tokenize(texts, False)

    @property
    def _limit(self) -> int:
        return self._options.max_position_embeddings or self._config.positions

    def _rows(self, texts: list[str]) -> tuple[list[Array], list[int]]:
        """The rows, and where those of each document start."""
        query, *documents = self._tokenizer.encode(texts)
        frame, query = self._tokenizer.pair, query[: self._limit // 2]
        room = self._limit - len(query) - frame.size
        chunks = [range(0, max(1, len(document)), room) for document in documents]
        if (count := sum(map(len, chunks))) > self._options.max_allowed_chunks:
            raise InvalidArgument(
                f"the documents make {count} chunks, and the limit is {self._options.max_allowed_chunks}; "
                "send fewer at a time"
            )
        rows: list[Array] = []
        starts = []
        for document, places in zip(documents, chunks, strict=True):
            starts.append(len(rows))
            rows += (frame.around(query, document[at : at + room]) for at in places)
        if not all(row.size for row in rows):
            raise InvalidArgument("the query and a document are both without tokens")
        return rows, starts

    def _sample(self, tokens: list[int]) -> Array:
        return self._tokenizer.pair.around(tokens[:3], tokens)

    def _head(self, outputs: Mapping[str, TensorSpec]) -> Head:
        least = 2 * self._tokenizer.pair.size + 2
        most = self._config.positions if self._config.max_position_embeddings else self._limit
        if not least <= self._limit <= most:
            raise ConfigError(f"max_position_embeddings is {self._limit}; expected {least} to {most}")
        name = "logits" if "logits" in outputs else next(iter(outputs))
        if len(outputs[name].shape or (0, 0)) != 2:
            raise ConfigError(f"output {name!r} is not one score for each row; export a sequence classifier")
        return name, lambda logits: logits[:2][-1:]  # of several classes, the second means relevant


load = Reranker
