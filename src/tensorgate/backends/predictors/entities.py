"""Token classification, which finds named entities and parts of speech."""

from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from tensorgate.backends.predictors.predictor import Json, Parameters, softmax
from tensorgate.backends.predictors.texts import Reading, TextPredictor
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument

Strategy = Annotated[str, Meta(pattern="^(?i:none|simple|first|average|max)$")]

_WORD_SCORES: dict[str, Callable[[list[Array]], Array]] = {
    "first": lambda tokens: tokens[0],
    "max": lambda tokens: max(tokens, key=np.max),
    "average": lambda tokens: np.mean(tokens, axis=0),
}
"""By strategy, how a word gets its scores from those of its tokens."""


class EntityParameters(Parameters, frozen=True):
    aggregation_strategy: Strategy | None = None
    ignore_labels: frozenset[str] | None = None
    stride: Annotated[int, Meta(ge=0)] | None = None
    """If given, a long text is read in windows that overlap by this many tokens. If not, it is cut."""
    is_split_into_words: bool = False
    delimiter: Annotated[str, Meta(max_length=16)] | None = None


class _Places(NamedTuple):
    text: str
    ids: list[int]
    offsets: list[tuple[int, int]]
    windows: list[range]


class _Piece(NamedTuple):
    """A token, or a word."""

    word: str
    scores: Array
    start: int
    end: int
    continues: bool = False
    """Whether it belongs to the word before it."""


class TokenClassifier(TextPredictor):
    """Labels each token, and on request joins tokens into words and words into entities."""

    inputs_type = str | list[str | list[str]]
    parameters_type = EntityParameters
    per_token = True

    def _listed(self, inputs: Any, parameters: EntityParameters) -> list[Any]:
        is_one_text = parameters.is_split_into_words and not all(isinstance(each, list) for each in inputs)
        return [inputs] if is_one_text else super()._listed(inputs, parameters)

    def _texts(self, items: list[Any], parameters: EntityParameters) -> Sequence[Sized]:
        if not parameters.is_split_into_words:
            if all(isinstance(item, str) for item in items):
                return items
        elif all(isinstance(item, list) and all(isinstance(each, str) for each in item) for item in items):
            return [" ".join(item) for item in items]
        raise InvalidArgument("send texts, or lists of words with the parameter is_split_into_words")

    def _read(self, item: str | list[str], parameters: EntityParameters) -> Reading:
        tokens, frame = self._tokenizer.locate(item), self._tokenizer.single
        text, ids, offsets = item, tokens.ids, tokens.offsets
        if not isinstance(text, str):
            delimiter = " " if parameters.delimiter is None else parameters.delimiter
            starts = [0, *accumulate(len(word) + len(delimiter) for word in text)]
            words = zip(tokens.word_ids, offsets, strict=True)
            text, offsets = delimiter.join(text), [(starts[at] + a, starts[at] + b) for at, (a, b) in words]
        room = frame.room(self._folder.max_length)
        if parameters.stride is None:
            ids, offsets = self._tokenizer.cut(ids, room), self._tokenizer.cut(offsets, room)
        windows = self._windows(len(ids), room, parameters.stride or 0)
        rows = [frame.around(ids[window.start : window.stop]) for window in windows]
        return Reading(rows, _Places(text, ids, offsets, windows))

    def _result(self, item: Any, reading: Reading, logits: Array, parameters: EntityParameters) -> list[Json]:
        strategy = (parameters.aggregation_strategy or "none").lower()
        ignored = {"O"} if parameters.ignore_labels is None else parameters.ignore_labels
        first, found = len(self._tokenizer.single.parts[0].ids), []
        for window, scores in zip(reading.places.windows, map(softmax, logits), strict=True):
            pieces = list(self._tokens(reading.places, window, scores[first:]))
            if strategy == "none":
                tokens = (self._entity(piece, index) for index, piece in enumerate(pieces, first))
                found += [each for each in tokens if each["entity"] not in ignored]
                continue
            if strategy != "simple":
                pieces = self._words(pieces, _WORD_SCORES[strategy])
            found += [each for each in self._groups(pieces) if each["entity_group"] not in ignored]
        return _without_overlaps(found) if len(logits) > 1 else found

    def _tokens(self, places: _Places, window: range, scores: Array) -> Iterator[_Piece]:
        tokenizer, text = self._tokenizer, places.text
        for at, own in zip(window, scores, strict=False):
            word, (start, end) = tokenizer.token(places.ids[at]), places.offsets[at]
            if word == tokenizer.unknown_token:
                yield _Piece(text[start:end], own, start, end)
            elif tokenizer.marks_subwords:
                yield _Piece(word, own, start, end, len(word) != end - start)
            else:
                yield _Piece(word, own, start, end, start > 0 and " " not in text[start - 1 : start + 1])

    def _entity(self, token: _Piece, index: int) -> Json:
        label, score = self._best(token)
        place = {"word": token.word, "start": token.start, "end": token.end}
        return {"entity": label, "score": score, "index": index, **place}

    def _best(self, piece: _Piece) -> tuple[str, float]:
        best = piece.scores.argmax()
        return self._labels[best], float(piece.scores[best])

    def _words(self, tokens: list[_Piece], combine: Callable[[list[Array]], Array]) -> list[_Piece]:
        words: list[list[_Piece]] = []
        for token in tokens:
            if not (words and token.continues):
                words.append([])
            words[-1].append(token)
        return [
            _Piece(self._join(word), combine([each.scores for each in word]), word[0].start, word[-1].end)
            for word in words
        ]

    def _groups(self, pieces: list[_Piece]) -> Iterator[Json]:
        """Neighbours with one tag are one entity, until a label with B- begins another."""
        groups: list[tuple[str, list[_Piece], list[float]]] = []
        last_tag = None
        for piece in pieces:
            label, score = self._best(piece)
            tag = label[2:] if label.startswith(("B-", "I-")) else label
            if tag != last_tag or label.startswith("B-"):
                groups.append((label.split("-", 1)[-1], [], []))
            groups[-1][1].append(piece)
            groups[-1][2].append(score)
            last_tag = tag
        for name, members, scores in groups:
            place = {"word": self._join(members), "start": members[0].start, "end": members[-1].end}
            yield {"entity_group": name, "score": sum(scores) / len(scores), **place}

    def _join(self, pieces: list[_Piece]) -> str:
        return self._tokenizer.join([piece.word for piece in pieces])


def _without_overlaps(entities: list[Json]) -> list[Json]:
    """Of those that neighbouring windows found at one place, the longest stays, and then the surest."""
    kept: list[Json] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept
