"""The base of the tasks that read texts."""

from abc import abstractmethod
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.encoders.network import SAMPLES, TextNetwork, opening, read_texts
from tensorgate.backends.huggingface.tokenizer import Row, Tokenizer
from tensorgate.backends.predictors.predictor import STRINGS, Predictor, check_outputs, on_thread_if_large
from tensorgate.core.servable import Call
from tensorgate.core.tasks.prediction import PredictRequest
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument, TooLarge

MAX_ROWS = 10_000
"""In one request. A text has a row for each of its windows or candidate labels."""
MAX_TOKENS = 2**21
"""In those rows. Windows and labels repeat a text, so a small request can make many."""
_RESULT_BYTES = 256
"""About what the result for one token or class takes."""


class Reading(NamedTuple):
    """One input, as the model reads it."""

    rows: list[Row]
    places: Any = None
    """Where the rows' tokens lie in the text, for a task that answers with spans."""


class TextPredictor(Predictor):
    """Makes rows of tokens from each input, runs them in batches by length, and reads the logits."""

    inputs = {"text": STRINGS}
    logits: ClassVar[tuple[str, ...]] = ("logits",)
    """The model's outputs. Several are stacked along a new last axis."""
    per_token: ClassVar[bool] = False

    def __init__(self, path: Path, context: Context) -> None:
        super().__init__(path, context)
        self._folder = folder = Folder(path, as_ovms=False)
        self._tokenizer = tokenizer = Tokenizer(folder.base / "tokenizer.json")
        samples = [tokenizer.single.around(tokens) for tokens in tokenizer.encode(SAMPLES)]
        with opening(context, path) as runner:
            self._network = TextNetwork(runner, folder)
            check_outputs(self._network.outputs, self.logits)
            self._model, sample = self._network.scheduled(self._run, samples, context)
            self._prepare(sample.shape[-1])

    def _prepare(self, classes: int) -> None:
        self._name_classes(classes)

    @abstractmethod
    def _read(self, item: Any, parameters: Any) -> Reading: ...

    @abstractmethod
    def _result(self, item: Any, reading: Reading, logits: Array, parameters: Any) -> Any:
        """`logits` has an entry for each of the reading's rows."""

    def _texts(self, items: list[Any], parameters: Any) -> Sequence[Sized]:
        """All that will be tokenized."""
        return items

    async def _answer(self, items: list[Any], parameters: Any, call: Call) -> list[Any]:
        if not items:
            return []
        check_rows(len(items))
        texts = self._texts(items, parameters)
        readings = await read_texts(texts, call, lambda: self._read_all(items, parameters))
        logits: Array = await self._model.infer([row for each in readings for row in each.rows], call)

        def results() -> list[Any]:
            self._check_finite(logits if self.per_token else [logits])
            end = 0
            return [
                self._result(item, reading, logits[end : (end := end + len(reading.rows))], parameters)
                for item, reading in zip(items, readings, strict=True)
            ]

        count = sum(map(len, logits)) if self.per_token else logits.size
        return await on_thread_if_large(count * _RESULT_BYTES, call, results)

    def _read_all(self, items: list[Any], parameters: Any) -> list[Reading]:
        readings, count, tokens = [], 0, 0
        for place, item in enumerate(items):
            try:
                readings.append(reading := self._read(item, parameters))
                if not all(row.ids for row in reading.rows):
                    raise InvalidArgument("the text has no tokens")
            except InvalidArgument as error:
                raise InvalidArgument(f"input {place}: {error}") from None
            tokens += sum(len(row.ids) for row in reading.rows)
            check_rows(count := count + len(reading.rows), tokens)
        return readings

    def _run(self, rows: Sequence[Row]) -> Array:
        outputs = self._network.run(rows, *self.logits)
        if not self.per_token:
            return np.stack([logits for (logits,) in outputs])
        cut = (np.column_stack(each)[: len(row.ids)] for row, each in zip(rows, outputs, strict=True))
        return np.fromiter(cut, object, len(rows))

    def _windows(self, count: int, room: int, overlap: int, beside: int = 0) -> list[range]:
        """The stretches of at most `room` tokens in which a text of `count` is read, `beside` others."""
        if count <= room:
            return [range(count)]
        if overlap >= room:
            raise InvalidArgument(f"a row has room for {room} tokens of the text, so the stride must be less")
        starts = range(0, count - overlap, room - overlap)
        check_rows(len(starts), (len(starts) - 1) * (room + beside))
        if self._tokenizer.truncation_side == "left":
            return [range(max(0, count - start - room), count - start) for start in starts]
        return [range(start, min(start + room, count)) for start in starts]

    def _checked_limit(self, name: str, limit: int) -> int:
        if limit > self._folder.positions:
            raise InvalidArgument(f"{name} is {limit}, and this model takes {self._folder.positions} tokens")
        return limit

    def _from_columns(self, columns: dict[str, list[bytes]]) -> list[Any]:
        return decoded(columns["text"])

    def _bare(self, request: PredictRequest) -> Any:
        if request.media_type != "text/plain":
            raise InvalidArgument('expected JSON, as in {"inputs": ...}, or a body of the type text/plain')
        return decoded([request.body])[0].removeprefix("\ufeff")


def check_rows(count: int, tokens: int = 0) -> None:
    if count > MAX_ROWS:
        raise TooLarge(f"the texts make {count} rows or more; the limit for one request is {MAX_ROWS}")
    if tokens > MAX_TOKENS:
        raise TooLarge(f"the rows have {tokens} tokens or more; the limit for one request is {MAX_TOKENS}")


def decoded(strings: list[bytes]) -> list[str]:
    try:
        return [each.decode() for each in strings]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"a text is not UTF-8: {error.reason} at byte {error.start}") from None
