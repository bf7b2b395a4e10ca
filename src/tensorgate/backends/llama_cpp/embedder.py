"""A GGUF embedding model."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.llama_cpp.context import LlamaContext, Span
from tensorgate.backends.llama_cpp.library import llama
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.backends.llama_cpp.vocabulary import Vocabulary
from tensorgate.config.generative import EmbeddingOptions
from tensorgate.core.servable import Call, Description, Runner
from tensorgate.core.tasks.encoding import EMBED, TOKENIZE, Embeddings, EmbedRequest, TextSettings
from tensorgate.core.tensors import Array
from tensorgate.errors import Aborted, ConfigError, Internal, InvalidArgument, Overloaded, brief

POOLINGS = {"MEAN": 1, "CLS": 2, "LAST": 3}
"""With llama.cpp's numbers for them."""
_BATCH_TOKENS = 512
_BATCH_ROWS = 32


class Embedder(Runner):
    """An embedding model on llama.cpp. It must be made on `thread`, which goes on to run the model."""

    def __init__(self, model: Model, context: Context, thread: Executor, in_f32: bool) -> None:
        self._options: EmbeddingOptions = context.options
        if not (pooling := self._options.pooling or stated_pooling(model)):
            raise ConfigError(
                f"{model.file.name!r} does not say how it pools; if it is an embedding model, set the option "
                "pooling. A reranker is served from the model that it was made from"
            )
        self._model, self._vocabulary, self._thread = model, Vocabulary(model), thread
        self._width: int = llama.llama_model_n_embd_out(model.handle)
        self._in_parts = model.causal and pooling == "LAST"
        """Whether a long row may be read over several runs. Any other must fit one."""
        self.threads = context.threads
        self._new_context = partial(
            LlamaContext,
            model,
            slots=_BATCH_ROWS,
            threads=self.threads,
            in_f32=in_f32,
            pooling=POOLINGS[pooling],
        )
        self._context = self._new_context(batch_tokens=_BATCH_TOKENS, capacity=_BATCH_TOKENS)
        notes = {"engine": "llama.cpp", "pooling": pooling.lower()}
        self.description = replace(Description.of_tasks(EMBED.name, EMBED, TOKENIZE), notes=notes)
        self._embed(EmbedRequest(["A sample."], text=TextSettings(truncate=True)), Call())

    def run(self, request: Any, call: Call) -> Any:
        if call.task == TOKENIZE:
            return self._vocabulary.tokenize(request)
        return self._thread.submit(self._embed, request, call).result()

    def _embed(self, request: EmbedRequest, call: Call) -> Embeddings:
        if request.dimensions and request.dimensions > self._width:
            raise InvalidArgument(
                f"dimensions is {request.dimensions}, but this model has only {self._width}"
            )
        if (name := request.text.prompt_name) not in (None, "query", "document"):
            raise InvalidArgument(
                f"a GGUF file has no prompts, so none named {brief(name or '')}; send prompt"
            )
        rows = [self._row(place, each, request.text) for place, each in enumerate(request.inputs)]
        found: list[Array] = []
        for batch in _batches(rows):
            if call.abandoned:
                raise Aborted("nobody waits for the answer")
            found += self._run(batch)
        vectors = np.stack(found)[:, : request.dimensions]
        if not np.isfinite(vectors).all():
            raise Internal("the model gave numbers that are not finite")
        if (self._options.normalize if request.normalize is None else request.normalize) is not False:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Embeddings(np.ascontiguousarray(vectors), sum(map(len, rows)))

    def _row(self, place: int, given: str | list[int], settings: TextSettings) -> list[int]:
        vocabulary, limit = self._vocabulary, self._model.context_length
        limit, left = min(limit, settings.max_tokens or limit), settings.truncation_side == "left"
        if isinstance(given, str):
            cuts = self._options.truncate if settings.truncate is None else settings.truncate
            before, after = vocabulary.frame
            tokens = vocabulary.encode_some((settings.prompt or "") + given, limit, left)
        elif settings.prompt or settings.prompt_name:
            raise InvalidArgument("token ids cannot be sent with a prompt; send texts")
        else:
            vocabulary.check(given, f"input {place}")
            cuts, before, after, tokens = limit == settings.max_tokens, [], [], given
        if len(tokens) > (room := limit - len(before) - len(after)):
            if not cuts or room < 1:
                advice = ', or send "truncate": true' if isinstance(given, str) and not cuts else ""
                raise InvalidArgument(f"input {place} has over {limit} tokens; shorten it{advice}")
            tokens = tokens[-room:] if left else tokens[:room]
        if not (row := before + tokens + after):
            raise InvalidArgument(f"input {place} has no tokens")
        return row

    def _run(self, rows: list[list[int]]) -> list[Array]:
        context, longest = self._context, max(map(len, rows))
        if longest > context.capacity:
            size = 1 << (longest - 1).bit_length()
            try:
                self._context = self._new_context(
                    batch_tokens=_BATCH_TOKENS if self._in_parts else size, capacity=size
                )
            except MemoryError:
                raise Overloaded(
                    f"the server has too little free memory for a text of {longest} tokens"
                ) from None
            context.close()
            context = self._context
        try:
            for start in range(0, longest, context.batch_tokens):
                parts = [row[start : start + context.batch_tokens] for row in rows]
                context.decode(Span(slot, start, part, len(part)) for slot, part in enumerate(parts))
            return [context.embedding(slot, self._width) for slot in range(len(rows))]
        finally:
            for slot in range(len(rows)):
                context.clear(slot)


def stated_pooling(model: Model) -> str | None:
    stated = model.metadata(f"{model.architecture}.pooling_type")
    return next((name for name, number in POOLINGS.items() if str(number) == stated), None)


def _batches(rows: list[list[int]]) -> Iterator[list[list[int]]]:
    """Short rows share a run, and a long one has its own."""
    batch: list[list[int]] = []
    for row in rows:
        if batch and (len(batch) == _BATCH_ROWS or sum(map(len, batch)) + len(row) > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(row)
    yield batch
