"""Text classification, and zero-shot classification by a model that tells entailment from contradiction."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import cached_property
from string import Formatter
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from tensorgate.backends.predictors.predictor import (
    RANKING,
    STRINGS,
    FunctionName,
    Json,
    Parameters,
    ranking_tensors,
    softmax,
)
from tensorgate.backends.predictors.texts import Reading, TextPredictor, check_rows, decoded
from tensorgate.config.generative import Count
from tensorgate.core.tensors import Array, Tensors
from tensorgate.errors import InvalidArgument, brief


class Pair(Struct, frozen=True, forbid_unknown_fields=True):
    text: str
    text_pair: str | None = None

    def __len__(self) -> int:
        return len(self.text) + len(self.text_pair or "")


class ClassifierParameters(Parameters, frozen=True):
    top_k: Count | UnsetType | None = UNSET
    """None for every class. Left out, the best one comes without a list around it."""
    function_to_apply: FunctionName | None = None
    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None = None
    max_length: Count | None = None
    padding: bool | Literal["longest", "max_length", "do_not_pad"] | None = None
    """As in the pipeline, `max_length` is then a length to pad to, and cuts only with `truncation`."""


class TextClassifier(TextPredictor):
    """Classifies texts or pairs of them. By default, one that is too long for the model is cut."""

    inputs_type = str | Pair | list[str | Pair]
    parameters_type: ClassVar[type[Parameters]] = ClassifierParameters
    inputs = {"text": STRINGS, "text_pair": replace(STRINGS, optional=True)}
    outputs = RANKING

    def _read(self, item: str | Pair, parameters: ClassifierParameters) -> Reading:
        texts = [item] if isinstance(item, str) else [item.text, *filter(None, [item.text_pair])]
        tokenizer, folder, strategy = self._tokenizer, self._folder, parameters.truncation
        tokens, frame = tokenizer.encode(texts), tokenizer.pair if len(texts) > 1 else tokenizer.single
        length = sum(map(len, tokens)) + frame.size
        if strategy in (False, "do_not_truncate"):
            if length > folder.positions:
                raise InvalidArgument(
                    f"it has {length} tokens, and the limit is {folder.positions}; allow truncation"
                )
        elif strategy or (parameters.max_length and not parameters.padding) or length > folder.positions:
            limit = parameters.max_length or folder.max_length
            self._checked_limit("max_length", min(limit, length))
            tokens = self._cut(tokens, frame.room(limit, len(tokens)), strategy)
        return Reading([frame.around(*tokens)])

    def _cut(self, tokens: list[list[int]], room: int, strategy: bool | str | None) -> list[list[int]]:
        if (excess := sum(map(len, tokens)) - room) <= 0:
            return tokens
        if len(tokens) > 1 and strategy not in ("only_first", "only_second"):
            return list(self._tokenizer.cut_pair(tokens[0], tokens[1], room))
        place = int(strategy == "only_second")
        if place == len(tokens) or len(tokens[place]) <= excess:
            raise InvalidArgument(f"it is {excess} tokens too long, which {strategy} cannot make up for")
        kept = self._tokenizer.cut(tokens[place], len(tokens[place]) - excess)
        return [kept if at == place else each for at, each in enumerate(tokens)]

    def _result(self, item: str | Pair, reading: Reading, logits: Array, parameters: Any) -> list[Json]:
        top_k = 1 if parameters.top_k is UNSET else parameters.top_k
        return self._ranked(logits[0], parameters.function_to_apply, top_k)

    def _reply(self, inputs: Any, parameters: Any, results: list[Any]) -> Any:
        if parameters.top_k is UNSET and not isinstance(inputs, str):
            results = [best for [best] in results]
        return super()._reply(inputs, parameters, results)

    def _from_columns(self, columns: dict[str, list[bytes]]) -> list[Any]:
        texts = decoded(columns["text"])
        return list(map(Pair, texts, decoded(columns["text_pair"]))) if "text_pair" in columns else texts

    def _to_tensors(self, results: list[Any]) -> Tensors:
        return ranking_tensors(results)


class ZeroShotParameters(ClassifierParameters, dict=True, frozen=True):
    candidate_labels: str | list[str] | None = None
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False

    def __post_init__(self) -> None:
        """Each way of calling has its own parameters, and those of the other are refused."""
        usual, classifies = ZeroShotParameters.__struct_defaults__, ClassifierParameters.__struct_fields__
        for name, default in zip(self.__struct_fields__, usual, strict=True):
            belongs = (name in classifies) != bool(self.labels) or name == "candidate_labels"
            if getattr(self, name) != default and not belongs:
                raise ValueError(
                    f"{name} does not go {'with' if self.labels else 'without'} candidate_labels"
                )
        # A template with attributes or widths could read or fill the server's memory.
        fields = [each[1:] for each in Formatter().parse(self.hypothesis_template) if each[1] is not None]
        if fields not in ([("", "", None)], [("0", "", None)]):
            raise ValueError(
                f"hypothesis_template is {brief(self.hypothesis_template)}; expected one {{}} in it"
            )

    @cached_property
    def labels(self) -> list[str]:
        if isinstance(given := self.candidate_labels, str):
            return [label.strip() for label in given.split(",") if label.strip()]
        return given or []


class ZeroShotClassifier(TextClassifier):
    """Scores labels that the caller chooses, by whether the text entails a sentence about each.

    Pairs of texts, with no candidate labels, are classified as by any other model.
    """

    parameters_type = ZeroShotParameters

    def _prepare(self, classes: int) -> None:
        super()._prepare(classes)
        names = self._config.label2id or {label: index for index, label in enumerate(self._labels)}
        entailing = (int(index) for label, index in names.items() if label.lower().startswith("entail"))
        self._entailment = next(entailing, -1)
        self._contradiction = 0 if self._entailment else -1

    def _texts(self, items: list[Any], parameters: Any) -> Sequence[Sized]:
        if any(isinstance(item, Pair) == bool(parameters.labels) for item in items):
            raise InvalidArgument(
                "send texts with the parameter candidate_labels, or pairs of text and text_pair without it"
            )
        if not parameters.labels:
            return items
        check_rows(rows := len(items) * len(parameters.labels))
        return [*items, *parameters.labels * len(items), *[parameters.hypothesis_template] * rows]

    def _read(self, item: str | Pair, parameters: Any) -> Reading:
        if isinstance(item, Pair):
            return super()._read(item, parameters)
        hypotheses = map(parameters.hypothesis_template.format, parameters.labels)
        text, *others = self._tokenizer.encode([item, *hypotheses])
        frame = self._tokenizer.pair
        room = frame.room(self._folder.max_length)
        if max(map(len, others)) >= room:
            raise InvalidArgument(f"a label with its template must have fewer than {room} tokens")
        check_rows(len(others), sum(min(len(text) + len(each), room) for each in others))
        return Reading([frame.around(*self._cut([text, each], room, "only_first")) for each in others])

    def _result(self, item: str | Pair, reading: Reading, logits: Array, parameters: Any) -> list[Json]:
        if isinstance(item, Pair):
            return super()._result(item, reading, logits, parameters)
        if parameters.multi_label or len(logits) == 1:
            scores = softmax(logits[:, [self._contradiction, self._entailment]])[:, 1]
        else:
            scores = softmax(logits[:, self._entailment])
        best = np.argsort(scores, kind="stable")[::-1].tolist()
        return [{"label": parameters.labels[index], "score": float(scores[index])} for index in best]

    def _reply(self, inputs: Any, parameters: Any, results: list[Any]) -> Any:
        if not parameters.labels:
            return super()._reply(inputs, parameters, results)
        replies = [
            {
                "sequence": text,
                "labels": [each["label"] for each in ranking],
                "scores": [each["score"] for each in ranking],
            }
            for text, ranking in zip(self._listed(inputs, parameters), results, strict=True)
        ]
        return replies if isinstance(inputs, list) else replies[0]
