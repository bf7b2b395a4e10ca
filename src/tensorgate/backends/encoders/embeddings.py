"""Embedding models."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.encoders.encoder import Encoder, Head, token_output
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.encoders.modules import SENTENCE, TOKENS, Layer, Pooling, load_module, normalized
from tensorgate.backends.encoders.network import read_texts
from tensorgate.backends.huggingface.tokenizer import Row
from tensorgate.config.generative import EmbeddingOptions
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import EMBED, Embeddings, EmbedRequest, TextSettings
from tensorgate.core.tensors import TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument

log = logging.getLogger(__name__)

_OVMS_POOLINGS = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


class Embedder(Encoder):
    """An embedding model. Its vectors are those of `SentenceTransformer.encode`, or of OVMS in its graphs."""

    task = EMBED

    def __init__(self, path: Path, context: Context) -> None:
        options: EmbeddingOptions = context.options
        self._options = options
        folder = Folder(path, options.as_ovms)
        if (kind := folder.library.model_type) != "SentenceTransformer":
            raise ConfigError(f"this model is a {kind}, and only a SentenceTransformer can serve embeddings")
        if (task := folder.transformer.transformer_task) != "feature-extraction":
            raise ConfigError(f"the transformer_task is {task!r}; an embedder's is 'feature-extraction'")
        # A closing Normalize is left until a request has chosen its dimensions.
        closing = bool(folder.modules) and folder.modules[-1].kind == "Normalize"
        self._modules = folder.modules[1 : len(folder.modules) - closing]
        self._normalize = (closing or not folder.modules) if options.normalize is None else options.normalize
        super().__init__(folder, context)

    async def _answer(self, request: EmbedRequest, call: Call) -> Embeddings:
        if request.dimensions and request.dimensions > self.width:
            raise InvalidArgument(f"dimensions is {request.dimensions}, but this model has only {self.width}")
        if request.normalize is False and self._normalize and self._head.feature == SENTENCE:
            raise InvalidArgument("this model's file does its own pooling, so normalising cannot be left out")
        prompts = [self._role_and_prompt(request)[1]] * len(request.inputs)
        rows = await read_texts([*request.inputs, *prompts], call, lambda: self._rows(request))
        vectors = await self._vectors(rows, call)
        dimensions = request.dimensions or self._folder.library.truncate_dim
        if request.dimensions or request.normalize is not None:
            vectors = vectors[:, :dimensions]
        if self._normalize if request.normalize is None else request.normalize:
            vectors = normalized(vectors)  # the library applies truncate_dim after this
        return Embeddings(np.ascontiguousarray(vectors[:, :dimensions]), sum(len(row.ids) for row in rows))

    def _rows(self, request: EmbedRequest) -> list[Row]:
        if not isinstance(request.inputs[0], str):
            return [self._row_of_ids(place, ids, request.text) for place, ids in enumerate(request.inputs)]
        tokenizer, folder, settings = self._tokenizer, self._folder, request.text
        role, prompt = self._role_and_prompt(request)
        lengths = {"query": folder.transformer.query_length, "document": folder.transformer.document_length}
        limit = folder.transformer.processing_kwargs.text.max_length or lengths.get(role or "")
        limit = min(limit or folder.max_length, folder.positions, settings.max_tokens or folder.positions)
        cut, side = self._truncates(settings, self._options.truncate), settings.truncation_side
        texts = map(str, request.inputs)
        if template := self._template:
            rows = [
                template.row(prompt, {"user": text}, limit if cut else None, side, role) for text in texts
            ]
        else:
            room = tokenizer.single.room(limit) if cut else None
            encoded = tokenizer.encode([prompt + text for text in texts])
            rows = [tokenizer.single.around(tokenizer.cut(tokens, room, side)) for tokens in encoded]
            if prompt and (ids := tokenizer.single.around(*tokenizer.encode([prompt])).ids):
                rows = [row._replace(unpooled=len(ids) - (ids[-1] in tokenizer.special_ids)) for row in rows]
        for place, row in enumerate(rows):
            _check_length(place, row.ids, limit, 'shorten it, or send "truncate": true')
        return rows

    def _role_and_prompt(self, request: EmbedRequest) -> tuple[str | None, str]:
        kind = request.input_type
        role = ("query" if kind.endswith("query") else "document") if kind else None
        return role, self._prompt(request.text, kind if kind in self._prompts else role)

    def _row_of_ids(self, place: int, given: str | list[int], settings: TextSettings) -> Row:
        if isinstance(given, str) or settings.prompt or settings.prompt_name:
            raise InvalidArgument("token ids cannot be sent with texts or a prompt; send texts alone")
        ids = self._tokenizer.cut(given, settings.max_tokens, settings.truncation_side)
        _check_length(place, ids, self._folder.positions, "shorten it")
        size = self._folder.config.vocab_size or self._tokenizer.size
        if not 0 <= min(ids) <= max(ids) < size:
            raise InvalidArgument(
                f"input {place} has a token outside this model's vocabulary, 0 to {size - 1}; send text"
            )
        return Row(ids, [0] * len(ids))

    def _sample_rows(self, texts: Sequence[str]) -> list[Row]:
        return self._rows(EmbedRequest(texts, text=TextSettings(truncate=True)))

    def _choose_head(self, outputs: Mapping[str, TensorSpec]) -> Head:
        folder, options = self._folder, self._options
        pooling = Pooling([_OVMS_POOLINGS[options.pooling]]) if options.pooling else self._stated_pooling()
        # A model's own pooling cannot know where a prompt ends.
        if SENTENCE in outputs and not options.pooling and (not pooling or pooling.include_prompt):
            self._notes["pooling"] = "the model's own"
            return Head(SENTENCE, SENTENCE, (), SENTENCE)
        output, pooling = token_output(outputs), pooling or self._guessed_pooling()
        self._notes["pooling"] = " and ".join(pooling.modes)
        steps: list[Layer] = [pooling]
        if folder.modules and not options.as_ovms:
            steps = [load_module(folder.path, module) for module in self._modules]
        return Head(output, TOKENS, steps, SENTENCE)

    def _stated_pooling(self) -> Pooling | None:
        path = next((module.path for module in self._modules if module.kind == "Pooling"), "1_Pooling")
        folder = self._folder.path / path
        return Pooling.read(folder) if (folder / "config.json").is_file() else None

    def _guessed_pooling(self) -> Pooling:
        causal = self._folder.is_causal and self._folder.config.is_causal
        guess = "cls" if self._options.as_ovms else "lasttoken" if causal else "mean"
        log.warning(
            "model %r does not say how it pools, so %s is used; if the original model has modules.json, "
            "sentence_bert_config.json and 1_Pooling/config.json, copy those into %r",
            *(self._name, guess, str(self._folder.path)),
        )
        return Pooling([guess])


def _check_length(place: int, ids: list[int], limit: int, advice: str) -> None:
    if len(ids) > limit:
        raise InvalidArgument(f"input {place} has {len(ids)} tokens, and the limit is {limit}; {advice}")
    if not ids:
        raise InvalidArgument(f"input {place} has no tokens")
