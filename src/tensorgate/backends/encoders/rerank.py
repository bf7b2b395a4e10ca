"""Cross-encoders, which score how well each document answers a query."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.encoders.encoder import Encoder, Head, token_output
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.encoders.messages import MessageReader
from tensorgate.backends.encoders.modules import SCORES, TOKENS, activation, load_module, sigmoid
from tensorgate.backends.encoders.network import read_texts
from tensorgate.backends.huggingface.tokenizer import Row
from tensorgate.config.generative import RerankOptions
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import (
    RERANK,
    RerankRequest,
    Scores,
    TextSettings,
    TokenizeRequest,
    Tokens,
)
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument

_IRRELEVANT = re.compile(r"(?:not?|non|false)(?:$|[ _-])|irrelevant|unrelated|negative", re.IGNORECASE)


class Reranker(Encoder):
    """A cross-encoder. Its scores are those of `CrossEncoder.predict`, or of OVMS in its graphs.

    The library cuts a long pair, and OVMS scores a long document in chunks. A model with two classes
    scores by the probability of the relevant one.
    """

    task = RERANK

    def __init__(self, path: Path, context: Context) -> None:
        self._options: RerankOptions = context.options
        folder = Folder(path, self._options.as_ovms)
        if folder.is_causal or any(module.kind == "LogitScore" for module in folder.modules):
            raise ConfigError(
                "a causal cross-encoder, which scores by the logits of words (LogitScore), is not supported; "
                "use a version of it that was converted to a sequence classifier"
            )
        older = folder.config.sbert_ce_default_activation_function
        stated = folder.library.activation_fn or folder.config.sentence_transformers.get(
            "activation_fn", older
        )
        # The identity asks for logits. Those are `raw_scores`, since this route's clients expect 0 to 1.
        obeyed = stated and not folder.as_ovms and not str(stated).endswith("Identity")
        self._activation = activation(str(stated)) if obeyed else sigmoid
        self._limit = self._options.max_position_embeddings or folder.max_length
        super().__init__(folder, context)

    async def _answer(self, request: RerankRequest, call: Call) -> Scores:
        """A template reads the prompt and the query again for each document."""
        repeats = len(request.documents) if self._template else 1
        texts = [*request.documents, *[self._prompt(request.text), request.query] * repeats]
        chunks = await read_texts(texts, call, lambda: self._chunks(request))
        rows = [row for rows in chunks for row in rows]
        starts = np.cumsum([0, *map(len, chunks[:-1])])
        scores = np.maximum.reduceat(self._logits(await self._vectors(rows, call)), starts)
        if not request.raw_scores:
            scores = (self._activation if request.raw_scores is None and self.width == 1 else sigmoid)(scores)
        return Scores(scores.tolist(), sum(len(row.ids) for row in rows))

    def _logits(self, classes: Array) -> Array:
        """One for each row, whose sigmoid is the probability that the document is relevant."""
        classes, config = classes.astype(float), self._folder.config
        if self.width == 1:
            return classes[:, 0]
        relevant = 0 if _IRRELEVANT.match(str((config.id2label or {}).get("1"))) else 1
        if config.problem_type == "multi_label_classification":
            return classes[:, relevant]
        logits: Array = classes[:, relevant] - np.logaddexp.reduce(np.delete(classes, relevant, 1), axis=1)
        return logits

    def _chunks(self, request: RerankRequest) -> list[list[Row]]:
        """The rows of each document."""
        settings, tokenizer = request.text, self._tokenizer
        limit, side = min(self._limit, settings.max_tokens or self._limit), settings.truncation_side
        prompt, cut = self._prompt(settings), self._truncates(settings)
        self._check_count(len(request.documents))
        if template := self._template:
            if request.max_query_tokens or request.max_document_tokens or request.max_chunks:
                raise InvalidArgument(
                    "this model reads pairs through a chat template, so max_tokens_per_query, "
                    "max_tokens_per_doc and max_chunks_per_doc cannot apply; shorten the texts"
                )
            pairs = ({"query": request.query, "document": each} for each in request.documents)
            chunks = [[template.row(prompt, pair, limit if cut else None, side)] for pair in pairs]
        else:
            query, *documents = tokenizer.encode([prompt + request.query, *request.documents])
            query = tokenizer.cut(query, request.max_query_tokens, side)
            documents = [tokenizer.cut(each, request.max_document_tokens, side) for each in documents]
            if request.max_chunks or self._options.as_ovms:
                chunks = self._split(query, documents, limit, request)
            else:
                chunks = [
                    [self._pair(place, query, each, limit, settings)] for place, each in enumerate(documents)
                ]
        for place, rows in enumerate(chunks):
            _check_length(place, len(rows[0].ids), limit)
        return chunks

    def _pair(
        self, place: int, query: list[int], document: list[int], limit: int, settings: TextSettings
    ) -> Row:
        tokenizer, side = self._tokenizer, settings.truncation_side
        room = tokenizer.pair.room(limit, 2)
        if not self._truncates(settings):
            _check_length(place, len(query) + len(document) + tokenizer.pair.size, limit)
        return tokenizer.pair.around(*tokenizer.cut_pair(query, document, room, side))

    def _split(
        self, query: list[int], documents: list[list[int]], limit: int, request: RerankRequest
    ) -> list[list[Row]]:
        frame, settings = self._tokenizer.pair, request.text
        most = min(limit // 2, frame.room(limit, 2) - 1)
        kept = self._tokenizer.cut(query, most, settings.truncation_side)
        room = limit - frame.size - len(kept)
        starts = [range(0, max(1, len(each)), room)[: request.max_chunks] for each in documents]
        self._check_count(sum(map(len, starts)))
        for place, document in enumerate(documents):
            if settings.truncate is False and (kept != query or len(document) > room * len(starts[place])):
                raise InvalidArgument(f"the query or document {place} does not fit in the chunks; shorten it")
        return [
            [frame.around(kept, document[at : at + room]) for at in places]
            for document, places in zip(documents, starts, strict=True)
        ]

    def _check_count(self, count: int) -> None:
        if count > (limit := self._options.max_allowed_chunks):
            raise InvalidArgument(
                f"the documents make {count} chunks, and the limit is {limit}; send fewer at a time"
            )

    def _tokenize(self, request: TokenizeRequest) -> Tokens:
        """OVMS never adds special tokens for a reranker."""
        special = request.add_special_tokens and not self._options.as_ovms
        return super()._tokenize(request._replace(add_special_tokens=special))

    def _sample_rows(self, texts: Sequence[str]) -> list[Row]:
        if self._template and not _reads_pairs(self._template):
            if self._folder.modules:
                raise ConfigError(
                    "the chat template does not show the messages of the roles query and document"
                )
            self._template = None  # a language model's, which a classifier made from it has kept
        request = RerankRequest("Why?", texts, text=TextSettings(truncate=True))
        return [rows[0] for rows in self._chunks(request)]

    def _choose_head(self, outputs: Mapping[str, TensorSpec]) -> Head:
        folder, least = self._folder, 2 * self._tokenizer.pair.size + 2
        most = folder.positions if folder.stated_positions else self._limit
        if self._options.max_position_embeddings and not least <= self._limit <= most:
            raise ConfigError(f"max_position_embeddings is {self._limit}; expected {least} to {most}")
        modules = folder.modules[1:] if folder.library.model_type == "CrossEncoder" else []
        steps = [load_module(folder.path, module) for module in modules]
        if steps and folder.transformer.transformer_task == "feature-extraction":
            return Head(token_output(outputs), TOKENS, steps, SCORES)
        name = "logits" if "logits" in outputs else next(iter(outputs))
        if len(shape := outputs[name].shape or (0, 0)) != 2:
            raise ConfigError(f"output {name!r} is not one score for each row; export a sequence classifier")
        classes = max(len(folder.config.id2label or ()), shape[1] if isinstance(shape[1], int) else 0)
        if classes > 2 and not (steps or folder.as_ovms):
            raise ConfigError(f"the model has {classes} classes; a reranker has one, or two for no and yes")
        return Head(name, SCORES, steps, SCORES)


def _reads_pairs(template: MessageReader) -> bool:
    """Whether both the query and the document show in what the template makes."""
    try:
        found = [template.encode("", {"query": a, "document": b}) for a, b in ("ab", "cb", "ac")]
    except InvalidArgument:
        return False
    return found[0] not in found[1:]


def _check_length(place: int, length: int, limit: int) -> None:
    if length > limit:
        raise InvalidArgument(
            f"document {place} has {length} tokens with the query, and the limit is {limit}; "
            'shorten it, or send "truncate": true'
        )
    if not length:
        raise InvalidArgument(f"the query and document {place} have no tokens")
