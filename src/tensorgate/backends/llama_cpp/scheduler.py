"""Continuous batching on llama.cpp: which sequences are in the KV cache, and what each step reads."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from tensorgate.backends.llama_cpp.context import GRAIN, LlamaContext, Span
from tensorgate.backends.llama_cpp.prefixes import Prefix, PrefixCache, in_common
from tensorgate.backends.llama_cpp.sequence import Sequence
from tensorgate.backends.text_generation.cache_budget import cache_limit
from tensorgate.core.headroom import headroom
from tensorgate.errors import Error, Overloaded, TooLarge

MAX_OUTPUTS = 128
"""Rows of logits in one step. Each is as long as the vocabulary."""
MIN_PREFIX_BYTES = 2**29
"""With no limit given, saved prefixes take no more than this, or than the KV cache if that is more."""
_NO_MEMORY = (MemoryError, Overloaded, TooLarge)


class Scheduler:
    """Runs sequences in the order of their arrival, as many together as fit. One thread may use it.

    llama.cpp fills a cache with zeros as it makes it, so the cache starts small, and is made anew when it
    must grow. If it cannot, the youngest sequence gives up its room and waits.
    """

    def __init__(
        self, context: LlamaContext, vocabulary: int, step_tokens: int, max_bytes: int, reuses: bool
    ) -> None:
        """`max_bytes` is for the KV cache and the saved prefixes, in equal parts. 0 is `cache_limit`."""
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._context, self._vocabulary, self._step_tokens = context, vocabulary, step_tokens
        self._prefixes = PrefixCache() if reuses else None
        self._max_bytes, self._parts = max_bytes, 1 + reuses
        self._token_bytes = self._measure_token()

    @property
    def use(self) -> float:
        return self._tokens_held() / self._context.capacity

    @property
    def bytes(self) -> int:
        return self._context.capacity * self._token_bytes + (self._prefixes.bytes if self._prefixes else 0)

    def step(self, arrivals: Iterable[Sequence]) -> None:
        """Drop the sequences that have ended, let others in, and run the model once."""
        for sequence in [each for each in self.running if each.ended]:
            self._release(sequence)
        self.waiting = deque(each for each in (*self.waiting, *arrivals) if not each.ended)
        while not self._has_room(0):
            self._release(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
        self._admit()
        self._read_a_picture()
        if spans := self._plan():
            for (sequence, span), rows in zip(
                spans.items(), self._context.decode(spans.values()), strict=True
            ):
                sequence.read += len(span.tokens)
                for row in rows:
                    sequence.see(self._context.logits(row, self._vocabulary))

    def _admit(self) -> None:
        """Only while this step has room, so that a prompt can share what an earlier one is still reading."""
        while self.waiting and len(self.running) < self._context.slots:
            if sum(len(each.tokens) - each.read for each in self.running) >= self._step_tokens:
                return
            if self._has_room(len(self.waiting[0].tokens)):
                self._start(self.waiting.popleft())
            elif self.running:
                return
            else:
                self.waiting.popleft().fail(
                    Overloaded(
                        "the request does not fit the model's KV cache; shorten it, or raise cache_size"
                    )
                )

    def _start(self, sequence: Sequence) -> None:
        sequence.slot = min({*range(self._context.slots)} - {each.slot for each in self.running})
        sequence.read = self._reuse(sequence, self._prefixes) if self._prefixes else 0
        sequence.cached = sequence.read if sequence.cached is None else sequence.cached
        self.running.append(sequence)

    def _reuse(self, sequence: Sequence, prefixes: PrefixCache) -> int:
        """Fill its slot from a running or a saved sequence. Returns how many tokens that spares it."""
        context, tokens = self._context, np.array(sequence.tokens[: sequence.first_wanted], np.int64)
        alike = [
            (in_common(np.array(each.tokens[: min(each.read, len(tokens))], np.int64), tokens), each.slot)
            for each in self.running
        ]
        length, source = max(alike, default=(0, 0))
        if (
            (saved := prefixes.find(tokens))
            and saved[0] > length
            and context.restore(sequence.slot, saved[1])
        ):
            length = saved[0]
        elif length:
            context.share(source, sequence.slot)
        else:
            return 0
        return length if context.rewind(sequence.slot, sequence.position(length)) else 0

    def _release(self, sequence: Sequence) -> None:
        context, prefixes = self._context, self._prefixes
        if prefixes and sequence.read and not sequence.error:
            usual = self._max_bytes or max(MIN_PREFIX_BYTES, context.capacity * self._token_bytes)
            limit = min(usual, self._share())
            if (size := context.state_bytes(sequence.slot)) <= limit:
                prefixes.shrink(limit - size)
                with suppress(*_NO_MEMORY), headroom.claim(size):
                    tokens = np.array(sequence.tokens[: sequence.read], np.int64)
                    prefixes.add(Prefix(tokens, context.save(sequence.slot)))
        context.clear(sequence.slot)
        self.running.remove(sequence)

    def _has_room(self, more: int) -> bool:
        """For all that the running sequences have, and `more` tokens. It grows the cache if it must."""
        held, context = self._tokens_held(), self._context
        if (needed := held + more) <= context.capacity:
            return True
        most = self._share() // self._token_bytes // GRAIN * GRAIN
        for wanted in (1 << needed.bit_length(), (needed + needed // 8) // GRAIN * GRAIN + GRAIN):
            if (capacity := min(wanted, most)) >= needed:
                with (
                    suppress(*_NO_MEMORY),
                    headroom.claim((capacity - context.capacity + held) * self._token_bytes),
                ):
                    context.resize(capacity, [each.slot for each in self.running])
                    return True
        return False

    def _share(self) -> int:
        """The bytes that the KV cache may have now, and the saved prefixes likewise."""
        return (self._max_bytes or cache_limit(self.bytes, self.bytes)) // self._parts

    def _tokens_held(self) -> int:
        """Tokens that sequences share count for each, since saving and restoring parts them."""
        return sum(len(each.tokens) for each in self.running)

    def _read_a_picture(self) -> None:
        """One chunk in a step, so that the other sequences keep moving."""
        if sequence := next((each for each in self.running if each.read in each.pictures), None):
            chunk = sequence.pictures[sequence.read]
            try:
                chunk.read(self._context, sequence.slot, sequence.position(sequence.read))
                sequence.read += chunk.tokens
            except Error as error:
                sequence.fail(error)

    def _plan(self) -> dict[Sequence, Span]:
        """Each sequence that is answering gets its token, and prompts share what is left of the step."""
        spans, room, outputs = {}, self._step_tokens, MAX_OUTPUTS
        for sequence in sorted(self.running, key=lambda each: len(each.tokens) - each.read > 1):
            start, wanted = sequence.read, sequence.first_wanted
            pictures = (at for at in sequence.pictures if at >= start)
            end = min(len(sequence.tokens), start + room, wanted + outputs, *pictures)
            if end > start and not sequence.ended:
                tokens, count = sequence.tokens[start:end], max(0, end - wanted)
                spans[sequence] = Span(sequence.slot, sequence.position(start), tokens, count)
                room, outputs = room - len(tokens), outputs - count
        return spans

    def _measure_token(self) -> int:
        """The bytes that a token takes in the cache. This also shows that the model runs."""
        sizes = []
        for position in range(2):
            [[row]] = self._context.decode([Span(0, position, [0], 1)])
            if not np.isfinite(self._context.logits(row, self._vocabulary).max()):
                raise ArithmeticError("the model gives numbers that are not finite")
            sizes.append(self._context.state_bytes(0))
        self._context.clear(0)
        return max(1, sizes[1] - sizes[0])
