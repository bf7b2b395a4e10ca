"""Chooses which rows share a run. No threads and no clock: its owner brings both."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

R = TypeVar("R", bound=Hashable)

PADDING_SHARE = 1 / 16
FREE_PADDING = 16
"""A run's fixed cost, in tokens. A batch may have this much padding, plus that share of its real tokens."""


class Row(NamedTuple, Generic[R]):
    request: R
    place: int
    """Among its request's rows."""


class Backlog(Generic[R]):
    """Requests take turns to start a batch, which fills up with anyone's rows of about the same length."""

    def __init__(self) -> None:
        self._requests: dict[R, dict[int, int]] = {}
        """In turn, with the length of each row that still waits."""
        self._by_length: dict[int, dict[Row[R], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._requests)

    def add(self, request: R, lengths: Sequence[int]) -> None:
        self._requests[request] = dict(enumerate(lengths))
        for place, length in enumerate(lengths):
            self._by_length.setdefault(length, {})[Row(request, place)] = None

    def withdraw(self, request: R) -> None:
        for place in list(self._requests.get(request, ())):
            self._remove(Row(request, place))

    def take(self, max_tokens: int) -> list[Row[R]]:
        """The next batch. With its padding it has at most `max_tokens`, unless it is a single row."""
        if not self._requests:
            return []
        request = next(iter(self._requests))
        self._requests[request] = waiting = self._requests.pop(request)
        place, first = next(iter(waiting.items()))
        batch, real, width = [self._remove(Row(request, place))], first, first
        for length in sorted(self._by_length, key=lambda other: abs(other - first)):
            while length in self._by_length:
                padded = max(width, length) * (len(batch) + 1)
                if padded > min(max_tokens, (real + length) * (1 + PADDING_SHARE) + FREE_PADDING):
                    break
                batch.append(self._remove(next(iter(self._by_length[length]))))
                real, width = real + length, max(width, length)
        return batch

    def _remove(self, row: Row[R]) -> Row[R]:
        length = self._requests[row.request].pop(row.place)
        del self._by_length[length][row]
        if not self._by_length[length]:
            del self._by_length[length]
        if not self._requests[row.request]:
            del self._requests[row.request]
        return row
