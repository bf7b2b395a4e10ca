"""Rules for operators that calculate: which axes each one combines, and the shape that results."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import permutations
from typing import Any

import numpy as np

from tensorgate.backends.analysis import sizes
from tensorgate.backends.analysis.graph import ROW, Index, Refusal, Step, Value, known, small
from tensorgate.backends.analysis.layout import agree, broadcast
from tensorgate.backends.analysis.sizes import Dim, Item, as_dim, batched, unknown


def elementwise(step: Step, calculate: Callable[..., Item] = sizes.opaque) -> Value:
    operands = step.given()
    shape = broadcast(*(operand.shape for operand in operands))
    if not small(shape) or all(operand.items is None for operand in operands):
        return Value(shape)
    arrays: list[Any] = [operand.items for operand in operands]
    items = np.frompyfunc(calculate, len(arrays), 1)(*arrays)
    return known(np.broadcast_to(np.asarray(items, dtype=object), np.array(shape, dtype=int)))


def add(step: Step) -> Value:
    y = elementwise(step, sizes.add)
    for rows, offsets in permutations(operand.moved_index for operand in step.given()):
        if rows and offsets and rows.span == 1 and offsets.stride == 0:
            return replace(y, index=Index(rows.stride, offsets.span))
    return y


def multiply(step: Step) -> Value:
    y = elementwise(step, sizes.multiply)
    for rows, factor in permutations(step.given()):
        if rows.index == ROW and factor.items is not None and factor.items.size == 1:
            stride = sizes.multiply(1, factor.elements[0])
            if isinstance(stride, int | sizes.Size):
                return replace(y, index=Index(stride, 1))
    return y


def cast(step: Step) -> Value:
    y = elementwise(step, partial(sizes.convert, to=step.get("to")))
    return replace(y, index=step[0].index) if step.get("to") in ("i32", "i64") else y


def dropout(step: Step) -> Value:
    if step.items("training_mode", 2) not in ([], [0]):
        raise Refusal("is random")
    return Value(step[0].shape)


def along(step: Step, position: int = 1) -> Value:
    """Softmax, scans and the like: the shape stays, and elements meet along some axes."""
    x = step[0]
    step.weights(1)
    x.across(step.integers("axis", position) or [-1])
    return Value(x.shape)


def trailing(step: Step, default: int = -1) -> Value:
    """Normalisations over every axis from `axis` on, whose parameters broadcast."""
    x = step[0]
    x.across(range(x.axis(step.get("axis", default)), len(x.shape)))
    return Value(broadcast(*(operand.shape for operand in step.given())))


def layer_norm(step: Step) -> list[Value]:
    y = trailing(step)
    statistics = y.resized(dict.fromkeys(range(y.axis(step.get("axis", -1)), len(y.shape)), 1))
    return [y, statistics, statistics]


def skip_layer_norm(step: Step) -> list[Value]:
    y, mean, deviation = layer_norm(step)
    return [y, mean, deviation, y]


def per_sample(step: Step) -> Value:
    """Operators on [sample, channel, ...] that may combine anything within a sample."""
    x = step[0]
    x.across(range(1, len(x.shape)) or [0])
    step.weights(1)
    return Value(x.shape)


def per_sample_resized(step: Step) -> Value:
    if step.outputs > 1:
        raise Refusal("numbers elements across the batch")
    x = per_sample(step)
    return x.resized({axis: unknown() for axis in range(1, len(x.shape))})


def transposed_convolution(step: Step) -> Value:
    return per_sample_resized(step).resized({1: step[1].shape[1] * step.get("group", 1)})


def scores(step: Step) -> list[Value]:
    """Classical models, which map [sample, feature] to labels, if they classify, and to scores."""
    rows, _ = per_sample(step).shape
    return [Value((rows,)), Value((rows, unknown()))][-step.outputs :]


def linear_scores(step: Step) -> list[Value]:
    """The width of the scores is given only if the coefficients fit the features, which a kernel assumes."""
    *labels, y = scores(step)
    columns = step.get("targets") or len(step.get("intercepts", ())) or 1
    if step[0].shape[1] * columns != step.get("coefficients"):
        return [*labels, y]
    return [*labels, y.resized({1: max(columns, 2) if labels else columns})]  # one class implies the other


def batch_norm(step: Step) -> Value:
    if step.get("training_mode") or step.outputs > 1:
        raise Refusal("uses the statistics of the batch")
    return per_sample(step)


def global_pool(step: Step) -> Value:
    x = per_sample(step)
    spatial = range(1, len(x.shape) - 1) if step.get("channels_last") else range(2, len(x.shape))
    return x.resized(dict.fromkeys(spatial, 1))


def _windows(step: Step, channels: Dim, kernel: Sequence[Dim]) -> Value:
    x, rank = per_sample_resized(step), len(kernel)
    pads, mode = step.get("pads") or [0] * 2 * rank, step.get("auto_pad", "NOTSET")
    strides, dilations = step.get("strides") or [1] * rank, step.get("dilations") or [1] * rank
    ceil = step.get("ceil_mode")

    def positions(axis: int, dim: Dim, width: Dim) -> Dim:
        if not isinstance(dim, int) or not isinstance(width, int) or (ceil and mode != "NOTSET"):
            return unknown()
        if mode.startswith("SAME"):
            return int(-(-dim // strides[axis])) if dilations[axis] == 1 else unknown()
        before, after = (0, 0) if mode == "VALID" else pads[axis::rank]
        room = dim + before + after - dilations[axis] * (width - 1) - 1
        last = -(-room // strides[axis]) if ceil else room // strides[axis]
        # Runtimes disagree on a rounded-up last window that starts in the padding.
        return unknown() if room < 0 or (ceil and last * strides[axis] >= dim + before) else int(last + 1)

    return Value((x.shape[0], channels, *map(positions, range(rank), step[0].shape[2:], kernel)))


def convolution(step: Step, weights: int = 1) -> Value:
    return _windows(step, step[weights].shape[0], step[weights].shape[2:])


def pool(step: Step) -> Value:
    return _windows(step, step[0].shape[1], step.get("kernel_shape"))


def resize(step: Step) -> Value:
    x = step[0]
    # Even at scale 1, these modes shift an axis, or add a neighbour with weight 0, which lets a NaN through.
    if step.get("coordinate_transformation_mode", "").startswith("tf_"):
        raise Refusal("may shift the batch axis")
    scales, targets = step.items("scales", 2), step.items("sizes", 3)
    axes = [x.axis(axis) for axis in step.integers("axes", 4)] or range(len(x.shape))
    if step.get("mode", "nearest") != "nearest" and (len(x.shape) < 4 or x.batch_axis != 0):
        x.across(axes)
    if step.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        targets = [sizes.opaque(*targets)] * len(targets)
    if not targets:
        factors = [
            int(scale) if isinstance(scale, float) and scale.is_integer() else None for scale in scales
        ]
        targets = [sizes.multiply(x.shape[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
    dims = {axis: as_dim(size) for axis, size in zip(axes, targets, strict=True) if size != x.shape[axis]}
    x.across(dims)
    if any(map(batched, dims.values())):
        raise Refusal("lets the batch size into values")
    return x.resized(dims)


def _reduced(step: Step, axes: Sequence[int]) -> Value:
    x = step[0]
    axes = x.across(axes)
    if step.get("keepdims", 1):
        return x.resized(dict.fromkeys(axes, 1))
    return Value(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


def reduction(step: Step) -> Value:
    everything = range(0 if step.get("noop_with_empty_axes") else len(step[0].shape))
    return _reduced(step, step.integers("axes", 1) or everything)


def product(step: Step) -> Value:
    y = reduction(step)
    if step[0].items is None or any(dim != 1 for dim in y.shape):
        return y
    return known(np.full([1] * len(y.shape), reduce(sizes.multiply, [1, *step[0].elements]), dtype=object))


def arg_extreme(step: Step) -> Value:
    axis = step.get("axis", 0)
    return replace(_reduced(step, [axis]), index=Index(0, step[0].shape[axis]))


def top_k(step: Step) -> Value:
    x, (k,) = step[0], step.items("k", 1)
    (axis,) = x.across([step.get("axis", -1)])
    dim = x.shape[axis]  # OpenVINO returns fewer than k from a short axis
    return x.resized({axis: min(k, dim) if isinstance(k, int) and isinstance(dim, int) else unknown()})


def triangle(step: Step) -> Value:
    step.weights(1)
    step[0].across([-2, -1])
    return Value(step[0].shape)


def quantize(step: Step) -> Value:
    step.weights(1)
    if any(dim != 1 for dim in step[1].shape):
        step[0].across(range(len(step[0].shape)) if step.get("block_size") else [step.get("axis", 1)])
    return Value(step[0].shape)


def _contract(*dims: Dim) -> None:
    if any(map(batched, dims)):
        raise Refusal("sums along the batch axis")


def matmul(step: Step) -> Value:
    a, b = (
        (*shape[:-2], shape[-1], shape[-2]) if step.get(flag) and len(shape) > 1 else shape
        for shape, flag in ((step[0].shape, "transA"), (step[1].shape, "transB"))
    )
    if step.get("transBatchA") or step.get("transBatchB"):
        raise Refusal("moves its leading axes")
    _contract(a[-1], b[-2:][0])
    shape = (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    return Value(broadcast(shape, *(bias.shape for bias in step.given(2))))


def packed_matmul(step: Step) -> Value:
    step.weights(1)
    _contract(step[0].shape[-1])
    return Value((*step[0].shape[:-1], step.get("N")))


def einsum(step: Step) -> Value:
    left, arrow, right = step.get("equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        if left != left.lower():
            raise Refusal("leaves the order of its output axes to the runtime")
        once = (label for label in left if label != "," and left.count(label) == 1)
        right = "".join(sorted({".", *once}))
    seen: dict[str, list[Sequence[Dim]]] = defaultdict(list)
    for term, operand in zip(left.split(","), step.given(), strict=True):
        axis = 0
        for label in term:
            width = len(operand.shape) - len(term) + 1 if label == "." else 1
            seen[label].append(operand.shape[axis : axis + width])
            axis += width
    dims = {label: broadcast(*seen[label]) for label in {*seen, *right}}
    _contract(*(dim for label in dims if label not in right for dim in dims[label]))
    return Value(tuple(dim for label in right for dim in dims[label]))


def recurrent(step: Step) -> list[Value]:
    """ONNX's RNN, GRU and LSTM: operands X, W, R, B, lengths, two initial states, and peepholes."""
    if step.get("layout"):
        raise Refusal("has a layout that is not analysed")
    step[0].across([0, 2])
    replace(step, operands=[step.optional(position) for position in (1, 2, 3, 7)]).weights(0)
    starts = [(step.optional(position), axis) for position, axis in ((0, 1), (4, 0), (5, 1), (6, 1))]
    rows = agree([operand.shape[axis] for operand, axis in starts if operand is not None])
    directions, _, hidden = step[2].shape
    state = Value((directions, rows, hidden))
    return [Value((step[0].shape[0], *state.shape)), state, state]


def recurrent_batch_first(step: Step, per_row: int) -> list[Value]:
    """OpenVINO's: X, the initial states and the lengths come first, then W, R and B."""
    step.weights(per_row)
    rows = agree([operand.shape[0] for operand in step.given()[:per_row]])
    step[0].across([1, 2])
    _, directions, hidden = step[1].shape
    state = Value((rows, directions, hidden))
    return [Value((rows, directions, step[0].shape[1], hidden)), state, state]


def attention(step: Step) -> Value:
    """Query, key and value as [..., position, feature], then a mask that broadcasts against the scores."""
    query, value = step[0], step[2]
    step.weights(4)
    for operand in step.given()[:4]:
        operand.across(range(len(operand.shape))[-2:])
    leading = broadcast(*(operand.shape[:-2] for operand in step.given()))
    return Value((*leading, query.shape[-2], value.shape[-1]))


def fused_attention(
    step: Step, per_row: Container[int], masks: Container[int], shared: Container[int]
) -> Value:
    """The batch comes first in each operand, and `masks` may broadcast. Unlisted operands are caches."""
    query, rows = step[0], step[0].shape[0]
    for position, operand in enumerate(step.operands):
        if operand is None:
            continue
        if position in per_row:
            agree([rows, operand.shape[0]])
        elif position in masks and len(operand.shape) == 4:
            broadcast([rows], operand.shape[:1])
        elif not (position in shared or position in masks) or operand.batch_axis is not None:
            raise Refusal("has an operand that is not analysed")
        operand.across(range(1, len(operand.shape)))
    if step.outputs > 1 or len(query.shape) > 4:
        raise Refusal("has a form that is not analysed")
    return query.resized({len(query.shape) - 1: unknown()})


def embed_layer_norm(step: Step) -> list[Value]:
    """Token ids, segment ids, five tables, then a mask and position ids."""
    replace(step, operands=step.operands[2:7]).weights(0)
    ids = [operand.shape for position in (0, 1, 7, 8) if (operand := step.optional(position))]
    rows, length = per_sample(Step([Value(broadcast(*ids))], {}, 1)).shape
    y = Value((rows, length, step[2].shape[1]))
    return [y, Value((rows,)), y]
