"""The experiment that automatic batching waits for: do merged answers agree, and does merging pay?"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorgate.core.scheduling import rows
from tensorgate.core.servable import Call, Runner, Signature
from tensorgate.core.tensors import BYTES, Array, Tensors, TensorSpec, is_float, nearest_size
from tensorgate.errors import Unavailable

MAX_ROWS = 64
MAX_BATCH_S = 0.25
"""Batches are kept this short, because every request in one waits for all of it."""
HANDOFF_S = 100e-6
"""What each run costs beside the model's own time: waking a thread, and waking the caller."""
TIMING_ROUNDS = 5
TIMING_LIMIT_S = 2.0

_MADE_UP_LENGTHS = (16, 224)
_MADE_UP_ROWS = 4
_MADE_UP_ELEMENTS = 2**22


class Verdict(NamedTuple):
    max_rows: int
    """1 means that requests must run alone."""
    reason: str
    agrees: bool = False
    """Whether merged answers matched solo ones, even if merging does not pay."""


def probe(runner: Runner, requests: Sequence[Tensors], call: Call) -> Verdict | None:
    """None when these requests prove nothing: they fail alone, or all get the same answer."""
    try:
        return _probe(runner, requests, call)
    except Unavailable:  # the model's process has ended, perhaps by a neighbour's fault
        return None


def _probe(runner: Runner, requests: Sequence[Tensors], call: Call) -> Verdict | None:
    counts = [rows.row_count(request) or 0 for request in requests]
    try:
        alone = [runner.run(request, call) for request in requests]
    except Exception:
        return None
    if not any(rows.difference(alone[0], other, runner.tolerance) for other in alone[1:]):
        return None
    try:
        merged = rows.part(runner.run(rows.join(requests), call), counts)
    except Unavailable:
        raise
    except Exception as error:
        return Verdict(1, f"requests that work alone failed when merged: {str(error)[:200]!r}")
    for together, apart in zip(merged, alone, strict=True):
        if name := rows.difference(together, apart, runner.tolerance):
            return Verdict(1, f"output {name!r} differed between merged and solo runs")
    return _time_merging(runner, requests, call, sum(counts))


def _time_merging(runner: Runner, requests: Sequence[Tensors], call: Call, count: int) -> Verdict:
    alone_s = merged_s = math.inf
    give_up = time.perf_counter() + TIMING_LIMIT_S
    for attempt in range(TIMING_ROUNDS):  # a busy machine may spoil a round, so a loss is tried again
        start = time.perf_counter()
        for request in requests:
            runner.run(request, call)
        middle = time.perf_counter()
        runner.run(rows.join(requests), call)
        end = time.perf_counter()
        alone_s = min(alone_s, middle - start + len(requests) * HANDOFF_S)
        merged_s = min(merged_s, end - middle + HANDOFF_S)
        if merged_s < alone_s:
            max_rows = max(count, min(MAX_ROWS, int(MAX_BATCH_S * count / merged_s)))
            return Verdict(max_rows, "merged and solo answers agree", agrees=True)
        if attempt and end > give_up:
            break
    return Verdict(1, "merged answers agree with solo ones, but merging is no faster", agrees=True)


def made_up_requests(signature: Signature) -> Iterator[list[Tensors]]:
    """Sets of one-row requests to probe with at load. A model may well refuse some of them."""
    if signature.table:
        yield from signature.table.made_up()
        return
    random = np.random.default_rng(0)
    tried = []
    for length in _MADE_UP_LENGTHS:
        shapes = {name: _shape(spec, length) for name, spec in signature.inputs.items()}
        if shapes in tried or sum(map(math.prod, shapes.values())) > _MADE_UP_ELEMENTS:
            continue
        tried.append(shapes)
        yield [
            {name: _values(signature.inputs[name], shape, row, random) for name, shape in shapes.items()}
            for row in range(_MADE_UP_ROWS)
        ]


def _shape(spec: TensorSpec, length: int) -> tuple[int, ...]:
    return (1, length) if spec.shape is None else (1, *(nearest_size(dim, length) for dim in spec.shape[1:]))


def _values(spec: TensorSpec, shape: tuple[int, ...], row: int, random: np.random.Generator) -> Array:
    if spec.dtype == BYTES:
        return np.full(shape, b"probe %d" % row, BYTES)
    if is_float(spec.dtype):
        return random.random(shape).astype(spec.dtype)
    # 0 and 1 are valid as token ids, masks and type ids alike. Bytes are usually pixels.
    return random.integers(256 if spec.dtype == np.uint8 else 2, size=shape).astype(spec.dtype)
