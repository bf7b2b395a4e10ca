"""Extractive question answering, which finds the answer as a span of the context."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.lib.stride_tricks import sliding_window_view

from tensorgate.backends.predictors.predictor import STRINGS, Json, Parameters, softmax
from tensorgate.backends.predictors.texts import Reading, TextPredictor, decoded
from tensorgate.config.generative import Count
from tensorgate.core.tasks.prediction import PredictRequest
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, InvalidArgument

USUAL_LENGTH = 384
USUAL_STRIDE = 128


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    question: str
    context: str

    def __len__(self) -> int:
        return len(self.question) + len(self.context)


class AnswerParameters(Parameters, frozen=True):
    top_k: Annotated[int, Meta(ge=1, le=100)] = 1
    doc_stride: Annotated[int, Meta(ge=0)] | None = None
    max_seq_len: Count | None = None
    max_answer_len: Count = 15
    max_question_len: Count | None = None
    """The pipeline ignores it, so a longer question is refused rather than cut."""
    handle_impossible_answer: bool = False
    align_to_words: bool = True
    padding: bool | Literal["longest", "max_length", "do_not_pad"] | None = None
    """It changes no answer."""


class _Places(NamedTuple):
    offsets: list[tuple[int, int]]
    words: list[int]
    windows: list[range]
    first: int
    """Where the context begins in each row."""


class QuestionAnswerer(TextPredictor):
    """Answers as the pipeline of Transformers 4.57 does, which is the last to have this task.

    A long context is read in windows that overlap. Spans with the same text are one answer, with the sum
    of their scores.
    """

    inputs_type = Question | list[Question]
    parameters_type = AnswerParameters
    inputs = {"question": STRINGS, "context": STRINGS}
    logits = ("start_logits", "end_logits")
    per_token = True

    def _prepare(self, classes: int) -> None:
        if self._tokenizer.padding_side == "left":
            raise ConfigError("this model reads the context before the question, which is not supported")
        # Old folders name no tokens, and leave them to the tokenizer's class.
        named = self._tokenizer.named_id("cls_token")
        self._class_token = named if named >= 0 else next(iter(self._tokenizer.pair.parts[0].ids), -1)

    def _read(self, item: Question, parameters: AnswerParameters) -> Reading:
        if not (item.question and item.context):
            raise InvalidArgument("neither the question nor the context may be empty")
        usual = min(self._folder.max_length, USUAL_LENGTH)
        limit = self._checked_limit("max_seq_len", parameters.max_seq_len or usual)
        overlap = min(limit // 2, USUAL_STRIDE) if parameters.doc_stride is None else parameters.doc_stride
        [question], context = self._tokenizer.encode([item.question]), self._tokenizer.locate(item.context)
        frame, ids = self._tokenizer.pair, context.ids
        room = frame.room(limit, 2)
        if len(question) > (most := min(room - 1, parameters.max_question_len or room)):
            raise InvalidArgument(
                f"the question has {len(question)} tokens; max_seq_len and max_question_len allow {most}"
            )
        windows = self._windows(len(ids), room - len(question), overlap, len(question))
        rows = [frame.around(question, ids[window.start : window.stop]) for window in windows]
        first = len(frame.parts[0].ids) + len(question) + len(frame.parts[1].ids)
        return Reading(rows, _Places(context.offsets, context.word_ids, windows, first))

    def _result(self, item: Question, reading: Reading, logits: Array, parameters: AnswerParameters) -> Any:
        places: _Places = reading.places
        answers: dict[str, Json] = {}
        no_answer = 1.0
        for row, window, scores in zip(reading.rows, places.windows, logits, strict=True):
            context = slice(places.first, places.first + len(window))
            allowed = np.equal(row.ids, self._class_token)
            allowed[context] = True
            starts, ends = softmax(np.where(allowed, scores.T, -1e4))
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            for first, last, score in _best_spans(starts[context], ends[context], parameters):
                start, end = _characters(places, window, first, last, parameters.align_to_words)
                text = item.context[start:end]
                new = {"score": 0.0, "start": start, "end": end, "answer": text}
                answers.setdefault(text.lower(), new)["score"] += score
        # A context of blanks has no tokens, and so no span.
        found = list(answers.values()) or [{"score": 0.0, "start": 0, "end": 0, "answer": ""}]
        if parameters.handle_impossible_answer:
            found.append({"score": no_answer, "start": 0, "end": 0, "answer": ""})
        best = sorted(found, key=lambda answer: -answer["score"])[: parameters.top_k]
        return best[0] if len(best) == 1 else best

    def _reply(self, inputs: Any, parameters: Any, results: list[Any]) -> Any:
        return results[0] if len(results) == 1 else results

    def _from_columns(self, columns: dict[str, list[bytes]]) -> list[Any]:
        return list(map(Question, decoded(columns["question"]), decoded(columns["context"])))

    def _bare(self, request: PredictRequest) -> Any:
        raise InvalidArgument('expected JSON, as in {"inputs": {"question": ..., "context": ...}}')


def _best_spans(starts: Array, ends: Array, parameters: AnswerParameters) -> Iterator[tuple[int, int, float]]:
    """The first token, the last and the score. It takes more than `top_k`, as some may turn out the same."""
    if not (longest := min(parameters.max_answer_len, len(starts))):
        return
    scores = (starts[:, None] * sliding_window_view(np.pad(ends, (0, longest - 1)), longest)).ravel()
    count = min(2 * parameters.top_k + 10 if parameters.align_to_words else parameters.top_k, len(scores))
    best = np.argpartition(-scores, count - 1)[:count]
    for index in best[np.argsort(-scores[best])].tolist():
        first, more = divmod(index, longest)
        if first + more < len(starts):
            yield first, first + more, float(scores[index])


def _characters(places: _Places, window: range, first: int, last: int, whole_words: bool) -> tuple[int, int]:
    """Where a span of a window's tokens lies in the context."""
    first, last, words = window[first], window[last], places.words
    while whole_words and first - 1 in window and words[first - 1] == words[first]:
        first -= 1
    while whole_words and last + 1 in window and words[last + 1] == words[last]:
        last += 1
    return places.offsets[first][0], places.offsets[last][1]
