"""Copies of recent requests. They live in memory only, within a bound for each model and one for all."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from tensorgate.config.rollouts import MAX_SAMPLE_BYTES, RolloutSettings
from tensorgate.core.servable import Call, Parameter
from tensorgate.core.tensors import BYTES, Tensors, size_in_bytes

_ARRAY_OVERHEAD = 400
_STRING_OVERHEAD = 40
MAX_SAMPLED_STRINGS = 2**14
"""Sizing more would hold up the request that is being copied."""


class Sample(NamedTuple):
    """A copy of one request, to replay on a new version."""

    inputs: Tensors
    signature: str
    outputs: tuple[str, ...] | None
    parameters: Mapping[str, Parameter] | None
    size: int


def take_sample(inputs: Tensors, call: Call, max_bytes: int) -> Sample | None:
    """None if it is too large. Inputs are views of memory that their caller will reuse, so it is a copy."""
    strings = sum(array.size for array in inputs.values() if array.dtype == BYTES)
    if strings > MAX_SAMPLED_STRINGS:
        return None
    size = size_in_bytes(inputs) + strings * _STRING_OVERHEAD + max(1, len(inputs)) * _ARRAY_OVERHEAD
    parameters = dict(call.parameters) if call.parameters else None
    size += sum(
        len(key) + len(str(value)) + 2 * _STRING_OVERHEAD for key, value in (parameters or {}).items()
    )
    if size > max_bytes:
        return None
    copies = {name: array.copy() for name, array in inputs.items()}
    return Sample(copies, call.signature, call.outputs, parameters, size)


class Samples:
    """The samples of one process, by name. When it is full, the model that holds the most gives way."""

    def __init__(self, max_bytes: int = MAX_SAMPLE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._kept: dict[str, deque[Sample]] = {}
        self._sizes: dict[str, int] = {}
        self._total = 0

    def add(self, name: str, sample: Sample, settings: RolloutSettings) -> bool:
        """Whether there was room without dropping an older one."""
        with self._lock:
            kept = self._kept.setdefault(name, deque())
            kept.append(sample)
            self._sizes[name] = self._sizes.get(name, 0) + sample.size
            self._total += sample.size
            before = self._total
            while len(kept) > settings.samples or self._sizes[name] > settings.sample_bytes:
                self._drop_oldest(name)
            while self._total > self._max_bytes:
                self._drop_oldest(max(self._sizes, key=self._sizes.__getitem__))
            return self._total == before

    def of(self, name: str) -> list[Sample]:
        """Oldest first."""
        with self._lock:
            return list(self._kept.get(name, ()))

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {name: len(kept) for name, kept in self._kept.items()}

    def forget(self, name: str) -> None:
        with self._lock:
            self._total -= self._sizes.pop(name, 0)
            self._kept.pop(name, None)

    def _drop_oldest(self, name: str) -> None:
        size = self._kept[name].popleft().size
        self._sizes[name] -= size
        self._total -= size
