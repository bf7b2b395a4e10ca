"""The limit of a KV cache that has no `cache_size`, and what fits within it."""

import math
import re
from pathlib import Path
from time import monotonic

from tensorgate.backends.text_generation.serving import Generation
from tensorgate.core import footprint
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import Overloaded

ANSWER_TOKENS = 1024
"""The room that is kept for an answer which may be longer."""
PICTURE_TOKENS = 1024
"""A guess, since GenAI counts them only at the end."""
_BLOCK_TOKENS = 32
_FRESH_S = 0.1
"""For how long a reading of the free memory is used."""
_NUMBER_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
_QUANTIZED_BYTES = 1.25
"""With its share of the scales."""


def cache_limit(allocated: int, written: int) -> int:
    """The bytes that a cache may have, given those that it has allocated and those that it has written to."""
    addresses = (allocated + footprint.addressable_bytes()) // 2  # growing needs them twice, for a moment
    return int(min(written + footprint.available_bytes(), addresses) * footprint.SHARE_OF_FREE_MEMORY)


class CacheBudget:
    """Decides which generations GenAI's cache has room for, since on a CPU GenAI grows it without end.

    A fixed size would not do: GenAI uses the blocks in turn, so even light work would come to take it all.
    """

    def __init__(self, graph: Path, properties: Json) -> None:
        states = [each.split(b",") for each in re.findall(rb'variable_shape="([?\d,]+)"', graph.read_bytes())]
        growing = [shape for shape in states if shape.count(b"?") == 2]  # with the rows, and with the tokens
        numbers = sum(math.prod(int(side) for side in shape if side != b"?") for shape in growing)
        precision = str(properties.get("KV_CACHE_PRECISION")).lower()
        self._token_bytes = numbers * _NUMBER_BYTES.get(precision, _QUANTIZED_BYTES)
        self._idle_bytes = self._limit = 0
        self._read_at = -math.inf

    def limit(self, allocated: int) -> int:
        """In bytes. What GenAI has `allocated` takes memory only once it is written to."""
        if (now := monotonic()) > self._read_at + _FRESH_S:
            resident = footprint.resident_bytes()
            self._idle_bytes = self._idle_bytes or resident
            self._limit = cache_limit(allocated, min(allocated, max(0, resident - self._idle_bytes)))
            self._read_at = now
        return self._limit

    def need(self, generation: Generation, pictures: int, answer: int = ANSWER_TOKENS) -> float:
        """In bytes. As a prompt arrives, GenAI allocates room for an answer as long as that."""
        prompt, decoding = len(generation.prompt) + pictures * PICTURE_TOKENS, generation.decoding
        tokens = prompt + min(decoding.max_new_tokens or 0, max(prompt, answer, generation.counted))
        return math.ceil(tokens / _BLOCK_TOKENS) * _BLOCK_TOKENS * decoding.num_beams * self._token_bytes

    def refusal(self) -> Overloaded:
        return Overloaded(
            f"the request does not fit the {self._limit // 2**20} MiB that the free memory leaves for the "
            "model's KV cache; shorten it, lower max_tokens, or retry later"
        )
