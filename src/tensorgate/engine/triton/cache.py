"""`response_cache`: one version's recent answers, by the content of their requests."""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.core.metrics.stats import CACHE_HITS, CACHE_MISSES, Stats
from tensorgate.core.servable import NOTHING, Call, Parameter, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import BYTES, Tensors, pack_strings, size_in_bytes, to_buffer
from tensorgate.engine.triton.layers import Layer

LOOP_HASH_BYTES = 2**20
"""A larger request would hold the event loop for about a millisecond, so it is hashed on a thread."""
_TENSOR_BYTES = 512
"""What an entry costs for each tensor, beside its elements."""
_ABOUT_DELIVERY = ("priority", "timeout", "binary_data_output", "triton_enable_empty_final_response")


class _Entry(NamedTuple):
    outputs: Tensors
    reply: Mapping[str, Parameter] | None
    size: int


class Cached(Layer):
    """Answers a repeated request from memory. Beyond `limit` bytes, the longest unused answers go."""

    def __init__(self, inner: Servable, limit: int, stats: Stats) -> None:
        super().__init__(inner)
        self._room = self._limit = limit
        self._stats = stats
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    async def infer(self, request: Any, call: Call, /) -> Any:
        if call.task is not TENSORS or call.sequence or not call.via.infers:
            return await self._model.infer(request, call)
        began = monotonic()
        on_thread = not call.blocking and size_in_bytes(request) > LOOP_HASH_BYTES
        key = await asyncio.to_thread(_key, request, call) if on_thread else _key(request, call)
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
        with self._stats.lock:
            self._stats.histograms[CACHE_HITS if entry else CACHE_MISSES].add(monotonic() - began)
        if entry:
            call.reply = entry.reply
            return _copies(entry.outputs)
        outputs = await self._model.infer(request, call)
        self._keep(key, outputs, call.reply)
        return outputs

    def close(self) -> None:
        self._entries.clear()
        super().close()

    def _keep(self, key: bytes, outputs: Tensors, reply: Mapping[str, Parameter] | None) -> None:
        size = size_in_bytes(outputs) + _TENSOR_BYTES * (len(outputs) + 1) + len(repr(reply))
        if size > self._limit:
            return
        entry = _Entry(_copies(outputs), reply, size)
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._room -= size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].size


def _key(inputs: Tensors, call: Call) -> bytes:
    """Unlike Triton's, it covers the parameters, since a model may answer by them."""
    parameters = [
        pair for pair in sorted((call.parameters or NOTHING).items()) if pair[0] not in _ABOUT_DELIVERY
    ]
    tensors = sorted(inputs.items())
    outline = call.signature, call.outputs, parameters, [(name, a.dtype.name, a.shape) for name, a in tensors]
    digest = hashlib.sha256(ascii(outline).encode())
    for _, array in tensors:
        digest.update(pack_strings(array.flat) if array.dtype == BYTES else to_buffer(array))
    return digest.digest()


def _copies(tensors: Tensors) -> Tensors:
    return {name: array.copy() for name, array in tensors.items()}
