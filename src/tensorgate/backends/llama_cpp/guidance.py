"""Holds a sequence to a grammar, with llguidance."""

from collections.abc import Collection
from functools import lru_cache
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tensorgate.backends.llama_cpp.lark import translate
from tensorgate.backends.llama_cpp.vocabulary import Vocabulary
from tensorgate.backends.text_generation.grammars import Grammar
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument

_SPECIAL = b"\xff"
"""llguidance lets no text of a grammar match a token that begins with this."""


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check("the schema cannot be turned into a grammar")

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())

    def forbidden(self) -> Array:
        """For each token, whether it may not come next."""
        allowed = self._matcher.compute_logit_bias()
        self._check("the answer cannot be held to its grammar")
        forbidden: Array = np.frombuffer(allowed, np.uint8) == 0
        return forbidden

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise InvalidArgument(f"{problem}: {self._matcher.get_error().strip().splitlines()[0][:300]}")


class GrammarCompiler:
    """Makes matchers for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = lru_cache(4)(self._make_tokenizer)

    def compile(self, grammar: Grammar, markers: Collection[str]) -> Matcher:
        """Blocks. Of the special tokens, only the `markers` count as their text."""
        vocabulary, shown = self._vocabulary, {marker.encode() for marker in markers}
        hidden = frozenset(token for token in vocabulary.special if vocabulary.pieces[token] not in shown)
        return Matcher(LLMatcher(self._tokenizer(hidden), translate(grammar), log_level=0))

    def _make_tokenizer(self, hidden: frozenset[int]) -> LLTokenizer:
        if not (ends := self._vocabulary.ends):
            raise InvalidArgument("this model has no token that ends an answer, so it can follow no grammar")
        return LLTokenizer(TokenizerWrapper(_Tokens(self._vocabulary, hidden)), eos_token=ends)


class _Tokens:
    """A vocabulary in the form that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, vocabulary.ends[0]
        special = hidden | {*vocabulary.ends}
        self.tokens = [_SPECIAL * (token in special) + data for token, data in enumerate(vocabulary.pieces)]

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data.decode(errors="replace"), False)
