"""Embedding models, pooled and normalised as their sentence-transformers files say."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from tensorgate.backends.encoders import files
from tensorgate.backends.encoders.encoder import Encoder
from tensorgate.backends.encoders.network import Head
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import EMBED, Embeddings, EmbedRequest
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument

log = logging.getLogger(__name__)

POOLINGS: dict[str, Callable[[Array], Array]] = {
    "CLS": lambda tokens: tokens[0],
    "LAST": lambda tokens: tokens[-1],
    "MEAN": lambda tokens: tokens.mean(axis=0),
    "MAX": lambda tokens: tokens.max(axis=0),
}
_POOLING_BY_MODE = {"cls": "CLS", "lasttoken": "LAST", "mean": "MEAN", "max": "MAX"}
_POOLED_OUTPUT = "sentence_embedding"
"""A model that has it does its own pooling, and whatever follows that."""


class _Module(Struct):
    type: str
    path: str = ""


class _TextSettings(Struct):
    do_lower_case: bool = False


class Embedder(Encoder):
    task = EMBED

    def __init__(self, spec: GenerativeSpec, folder: Path, stats: Stats, pool: ThreadPool) -> None:
        self._name, self._folder, self._options = spec.name, folder, spec.embeddings
        listed = files.read(folder / "modules.json", list[_Module]) or []
        self._modules = {module.type.rpartition(".")[2]: module.path for module in listed}
        self._normalize = self._options.normalize
        if self._normalize is None:
            self._normalize = "Normalize" in self._modules or not self._modules
        text = files.read(folder / "sentence_bert_config.json", _TextSettings) or _TextSettings()
        self._lower_case = text.do_lower_case
        super().__init__(spec, folder, stats, pool)

    async def _answer(self, request: EmbedRequest, call: Call) -> Embeddings:
        inputs, dimensions, truncate = request
        if dimensions and dimensions > self.width:
            raise InvalidArgument(f"dimensions is {dimensions}, but this model has only {self.width}")
        cut = self._options.truncate if truncate is None else truncate
        rows = await self._reading(inputs, lambda: self._rows(inputs, cut))
        vectors = (await self._scheduler.run(rows, call))[:, :dimensions]
        if self._normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Embeddings(np.ascontiguousarray(vectors), sum(row.shape[1] for row in rows))

    def _rows(self, inputs: Sequence[str | list[int]], truncate: bool) -> list[Array]:
        frame, limit = self._tokenizer.single, self._config.positions
        texts = [each.lower() if self._lower_case else each for each in inputs if isinstance(each, str)]
        encoded = iter(self._tokenizer.encode(texts))
        rows = []
        for place, given in enumerate(inputs):
            if is_text := isinstance(given, str):
                row = frame.around(next(encoded)[: limit - frame.size if truncate else None])
            else:
                row = self._row_of_ids(place, given)
            if (length := row.shape[1]) > limit:
                advice = 'shorten it, or send "truncate": true' if is_text else "shorten it"
                raise InvalidArgument(
                    f"input {place} has {length} tokens, and the limit is {limit}; {advice}"
                )
            if not length:
                raise InvalidArgument(f"input {place} has no tokens")
            rows.append(row)
        return rows

    def _row_of_ids(self, place: int, ids: Any) -> Array:
        size = self._config.vocab_size or self._tokenizer.size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidArgument(
                f"input {place} has a token outside this model's vocabulary, 0 to {size - 1}; send text"
            )
        return np.array([ids, [0] * len(ids)], np.int32)

    def _sample(self, tokens: list[int]) -> Array:
        return self._tokenizer.single.around(tokens)

    def _head(self, outputs: Mapping[str, TensorSpec]) -> Head:
        if _POOLED_OUTPUT in outputs and not self._options.pooling:
            self._notes["pooling"] = "the model's own"
            return _POOLED_OUTPUT, lambda vector: vector
        # OVMS pools whatever else a model's modules do, and its users' stored vectors were made so.
        others = sorted(self._modules.keys() - {"Transformer", "Pooling", "Normalize"})
        if others and not (self._options.pooling or self._options.unstated_pooling):
            raise ConfigError(
                f"modules.json lists {', '.join(others)}, which the model's file lacks; "
                f"export it with sentence-transformers as the library, so that it has {_POOLED_OUTPUT!r}"
            )
        by_token = [name for name, spec in outputs.items() if len(spec.shape or ()) == 3 and name != "logits"]
        if not by_token:
            raise ConfigError(f"none of the outputs, {', '.join(outputs)}, has a vector for each token")
        pooling = self._options.pooling or self._stated_pooling() or self._guessed_pooling()
        self._notes["pooling"] = pooling
        return "last_hidden_state" if "last_hidden_state" in by_token else by_token[0], POOLINGS[pooling]

    def _stated_pooling(self) -> str | None:
        file = self._folder / self._modules.get("Pooling", "1_Pooling") / "config.json"
        if (settings := files.read(file, dict[str, Any])) is None:
            return None
        stated = settings.get("pooling_mode") or [
            key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for key, value in settings.items()
            if key.startswith("pooling_mode_") and value
        ]
        mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
        if mode not in _POOLING_BY_MODE:
            raise ConfigError(
                f"{str(file)!r} pools by {mode!r}; expected one of {', '.join(_POOLING_BY_MODE)}"
            )
        return _POOLING_BY_MODE[mode]

    def _guessed_pooling(self) -> str:
        causal = any(name.endswith("ForCausalLM") for name in self._config.architectures or ())
        guess = self._options.unstated_pooling or ("LAST" if causal else "MEAN")
        log.warning(
            "model %r does not say how it pools, so %s is used; if the original model has "
            "1_Pooling/config.json, copy that into %r",
            *(self._name, guess, str(self._folder)),
        )
        return guess


load = Embedder
