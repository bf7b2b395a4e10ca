"""A `llama_context`: the KV cache that sequences share, and the runs of the model on it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorgate.backends.llama_cpp.library import llama, take_errors
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.core.tensors import Array
from tensorgate.errors import Internal

GRAIN = 256
"""llama.cpp rounds a cache up to a multiple of this many tokens."""
_F32 = _NO_FLASH_ATTENTION = 0
_ALL = -1


class Span(NamedTuple):
    """Tokens that continue the sequence in one slot."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int
    """For how many of the last tokens the model's output is wanted."""


class LlamaContext:
    """Holds up to `slots` sequences, which have `capacity` tokens between them. One thread may use it."""

    def __init__(
        self,
        model: Model,
        *,
        slots: int,
        batch_tokens: int,
        threads: int,
        in_f32: bool,
        max_outputs: int = 0,
        pooling: int | None = None,
        capacity: int = GRAIN,
    ) -> None:
        """With a `pooling`, it gives embeddings. `in_f32` keeps attention from rounding to 16 bits."""
        self.model, self.slots, self.batch_tokens = model, slots, batch_tokens
        self._params = params = llama.llama_context_default_params()
        params.n_seq_max, params.n_outputs_max = slots, max_outputs
        params.n_batch = params.n_ubatch = batch_tokens
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = params.swa_full = True
        params.offload_kqv = params.op_offload = model.on_gpu
        if in_f32:
            params.type_k = params.type_v = _F32
            params.flash_attn_type = _NO_FLASH_ATTENTION
        if pooling is not None:
            params.embeddings, params.pooling_type = True, pooling
        self._batch = llama.llama_batch_init(batch_tokens, 0, 1)
        self._open(capacity)

    def close(self) -> None:
        llama.llama_free(self.handle)
        llama.llama_batch_free(self._batch)

    def resize(self, capacity: int, kept: Iterable[int] = ()) -> None:
        """Make the cache anew, with the sequences in the `kept` slots. If that fails, it stays as it was."""
        states, before = {slot: self.save(slot) for slot in kept}, self.capacity
        llama.llama_free(self.handle)
        try:
            self._open(capacity)
        except MemoryError:
            self._open(before)
            raise
        finally:
            if not all(self.restore(slot, state) for slot, state in states.items()):
                raise Internal(f"llama.cpp lost its cache: {take_errors()}")

    def decode(self, spans: Iterable[Span]) -> list[range]:
        """Run the model. For each span, the rows at which `logits` has its outputs, until the next run."""
        batch, row, rows = self._batch, 0, []
        tokens, positions, counts, slots, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for span in spans:
            end = row + len(span.tokens)
            if end > self.batch_tokens:
                raise ValueError("the spans do not fit the batch")
            rows.append(outputs := range(end - span.outputs, end))
            for position, token in enumerate(span.tokens, span.position):
                tokens[row], positions[row], wanted[row] = token, position, row in outputs
                counts[row], slots[row][0] = 1, span.slot
                row += 1
        batch.n_tokens = row
        if status := llama.llama_decode(self.handle, batch):
            raise Internal(f"llama.cpp failed with status {status}: {take_errors()}")
        return rows

    def logits(self, row: int, size: int) -> Array:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self.handle, row), (size,))

    def embedding(self, slot: int, size: int) -> Array:
        return np.ctypeslib.as_array(llama.llama_get_embeddings_seq(self.handle, slot), (size,)).copy()

    def clear(self, slot: int) -> None:
        llama.llama_memory_seq_rm(self._memory, slot, _ALL, _ALL)

    def share(self, source: int, slot: int) -> None:
        """Give an empty slot the sequence of another, without copying it."""
        llama.llama_memory_seq_cp(self._memory, source, slot, _ALL, _ALL)

    def rewind(self, slot: int, position: int) -> bool:
        """Cut a sequence so that it can go on from `position`, or else clear it and return False.

        A recurrent state cannot go back at all, and a sliding window no further than it has kept.
        """
        memory, needed = self._memory, max(0, position - self.model.window)
        if llama.llama_memory_seq_rm(memory, slot, position, _ALL):
            first, last = (
                llama.llama_memory_seq_pos_min(memory, slot),
                llama.llama_memory_seq_pos_max(memory, slot),
            )
            if 0 <= first <= needed and last == position - 1:
                return True
        self.clear(slot)
        return False

    def state_bytes(self, slot: int) -> int:
        return int(llama.llama_state_seq_get_size(self.handle, slot))

    def save(self, slot: int) -> Array:
        state = np.empty(self.state_bytes(slot), np.uint8)
        return state[: llama.llama_state_seq_get_data(self.handle, state.ctypes.data, len(state), slot)]

    def restore(self, slot: int, state: Array) -> bool:
        """False if the cache has no room for it."""
        if not (read := llama.llama_state_seq_set_data(self.handle, state.ctypes.data, len(state), slot)):
            self.clear(slot)
        return bool(read)

    def _open(self, capacity: int) -> None:
        self._params.n_ctx = capacity
        self.handle = llama.llama_init_from_model(self.model.handle, self._params)
        if not self.handle:
            raise MemoryError(f"llama.cpp cannot make a cache of {capacity} tokens: {take_errors()}")
        self.capacity, self._memory = capacity, llama.llama_get_memory(self.handle)
