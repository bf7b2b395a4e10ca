"""Times words by where Whisper's decoder attends in the sound as it writes each token."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import openvino.opset13 as ops
from numpy.lib.stride_tricks import sliding_window_view

from tensorgate.core.tensors import Array

_WITHOUT_SPACES = ("zh", "ja", "th", "lo", "my", "yue")


def expose_attention(decoder: Any, heads: Sequence[tuple[int, int]]) -> bool:
    """Add an output with the cross-attention of these heads, each given as a layer and a place in it."""
    nodes = (op for op in decoder.get_ordered_ops() if op.get_type_name() == "ScaledDotProductAttention")
    layers = [node for node in nodes if "encoder_attn" in node.get_friendly_name()]
    if not heads or max(heads)[0] >= len(layers):  # a distilled model may still list its teacher's
        return False
    scores = []
    for layer, head in heads:
        query, key, *rest = layers[layer].input_values()
        product = ops.matmul(ops.gather(query, [head], 1), ops.gather(key, [head], 1), False, True)
        scale = rest[2] if len(rest) > 2 else np.float32(64**-0.5)  # every Whisper's heads have that size
        scores.append(ops.multiply(product, scale))
    decoder.add_results([ops.result(ops.softmax(ops.concat(scores, 1), -1))])
    return True


def words(
    spelled: list[bytes], attention: list[Array], frames: int, filter_width: int, language: str
) -> Iterator[tuple[str, int, int]]:
    """Each word with its first and last frame. A token that is not text is spelled as nothing."""
    if not (places := [place for place, data in enumerate(spelled) if data]):
        return
    rows = [attention[min(place, len(attention) - 1)] for place in [*places, places[-1] + 1]]
    weights = np.stack(rows, axis=1)[..., : max(frames // 2, 1)]
    weights = (weights - weights.mean(1, keepdims=True)) / (weights.std(1, keepdims=True) + 1e-20)
    padded = np.pad(weights, ((0, 0), (0, 0), (filter_width // 2,) * 2), "reflect")
    smooth = [np.median(sliding_window_view(head, filter_width | 1, axis=1), axis=-1) for head in padded]
    starts = _cheapest_path(-np.array(smooth, np.float64).mean(axis=0))
    texts = [spelled[place] for place in places]

    def begins_a_word(data: bytes) -> bool:
        return data[0] & 0xC0 != 0x80 if language in _WITHOUT_SPACES else data.startswith(b" ")

    edges = [0, *(place for place, data in enumerate(texts) if place and begins_a_word(data)), len(texts)]
    for first, after in pairwise(edges):
        if word := b"".join(texts[first:after]).decode(errors="replace").strip():
            yield word, 2 * starts[first], 2 * starts[after]


def _cheapest_path(costs: Array) -> list[int]:
    """Dynamic time warping: the column at which the cheapest path from corner to corner enters each row."""
    totals = np.full((costs.shape[0] + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, (cost, sums) in enumerate(zip(costs, costs.cumsum(axis=1), strict=True)):
        entering = np.minimum(totals[row, :-1], totals[row, 1:]) + cost
        totals[row + 1, 1:] = sums + np.minimum.accumulate(entering - sums)
    starts, (row, column) = [0] * len(costs), costs.shape
    while row:
        starts[row - 1] = column - 1
        steps = ((row - 1, column - 1), (row - 1, column), (row, column - 1))
        row, column = min(steps, key=lambda step: totals[step])
    return starts
