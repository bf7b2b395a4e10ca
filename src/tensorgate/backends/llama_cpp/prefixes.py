"""Keeps the work done on ended sequences, for later prompts that begin alike."""

from typing import NamedTuple

import numpy as np

from tensorgate.core.tensors import Array

MAX_PREFIXES = 256
_MAX_WASTE = 32
"""A state is restored whole, so not for the sake of less than one part in this many."""


class Prefix(NamedTuple):
    tokens: Array
    state: Array


class PrefixCache:
    """The saved states of sequences. The one that was used longest ago goes first.

    They stay out of the KV cache, because every token that is in there slows the attention of all sequences.
    """

    def __init__(self) -> None:
        self._prefixes: list[Prefix] = []

    @property
    def bytes(self) -> int:
        return sum(len(each.state) for each in self._prefixes)

    def add(self, prefix: Prefix) -> None:
        """It replaces those that it continues."""
        others = (each for each in self._prefixes if in_common(each.tokens, prefix.tokens) < len(each.tokens))
        self._prefixes = [*others, prefix][-MAX_PREFIXES:]

    def shrink(self, limit: int) -> None:
        excess = self.bytes - limit
        while excess > 0 and self._prefixes:
            excess -= len(self._prefixes.pop(0).state)

    def find(self, tokens: Array) -> tuple[int, Array] | None:
        """The longest start of `tokens` that is worth restoring, and the state that has it."""
        useful = [
            (length, -len(each.tokens), place)
            for place, each in enumerate(self._prefixes)
            if (length := in_common(each.tokens, tokens)) >= len(each.tokens) / _MAX_WASTE
        ]
        if not useful:
            return None
        length, _, place = max(useful)
        self._prefixes.append(found := self._prefixes.pop(place))
        return length, found.state


def in_common(one: Array, other: Array) -> int:
    """How many tokens the two begin with alike."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
