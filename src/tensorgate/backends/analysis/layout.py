"""Rules for operators that move elements or make tensors. They also follow the elements of shape tensors."""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from math import prod
from typing import Any

import numpy as np

from tensorgate.backends.analysis import sizes
from tensorgate.backends.analysis.graph import (
    ROW,
    ROW_FIRST,
    Index,
    Refusal,
    Step,
    Value,
    constant,
    known,
    small,
)
from tensorgate.backends.analysis.sizes import BATCH, Dim, Item, as_dim, batched, quotient, unknown

TO_THE_END = 2**31 - 1


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(agree([dim for dim in column if dim != 1] or [1]) for column in columns)[::-1]


def agree(dims: Sequence[Dim]) -> Dim:
    """The size of an axis that several operands share."""
    if all(dim == dims[0] for dim in dims):
        return dims[0]
    if any(map(batched, dims)):
        raise Refusal("pairs the batch axis with another axis")
    return next((dim for dim in dims if isinstance(dim, int)), unknown())


def _array(value: Value) -> Any:
    return np.array(value.elements, dtype=object).reshape(np.array(value.shape, dtype=int))


def _viewed(x: Value, shape: Sequence[Dim], outer: Dim | None = None) -> Value:
    """The same elements in the same order."""
    items = x.items.reshape(np.array(shape, dtype=int)) if x.items is not None and small(shape) else None
    return Value(tuple(shape), items, outer, x.moved_index)


def identity(step: Step) -> Value:
    return step[0]


def _refolded(x: Value, shape: Sequence[Dim]) -> Value:
    """In memory a tensor is [before, batch, after]. The new shape must keep `batch` within one axis."""
    old, new = x.batch_axis, Value(tuple(shape)).batch_axis
    if old is None and new is None:
        return _viewed(x, shape)
    if old is not None and new is not None:
        outer = quotient(prod(x.shape[:old]) * (x.outer or 1), prod(shape[:new]))
        if outer is not None and quotient(shape[new], outer * BATCH) is not None:
            return _viewed(x, shape, outer)
    raise Refusal("does not keep the rows of the batch apart")


def reshape(step: Step) -> Value:
    x, target = step[0], step[1].elements
    if not step.get("allowzero"):
        target = [x.shape[axis] if item == 0 else item for axis, item in enumerate(target)]
    shape = [1 if item == -1 else as_dim(item) for item in target]
    if -1 in target:
        shape[target.index(-1)] = as_dim(quotient(prod(x.shape), prod(shape)))
    return _refolded(x, shape)


def flatten(step: Step) -> Value:
    x, axis = step[0], step.get("axis", 1)
    return _refolded(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def squeeze(step: Step) -> Value:
    x = step[0]
    axes = x.across(step.integers("axes", 1))
    if not axes:
        if not all(isinstance(dim, int) for dim in x.shape):
            raise Refusal("drops any axis of size 1, which the batch axis may be")
        axes = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    return _viewed(x, [dim for axis, dim in enumerate(x.shape) if axis not in axes])


def unsqueeze(step: Step) -> Value:
    x, axes = step[0], step.integers("axes", 1)
    shape = list(x.shape)
    for axis in sorted(axis % (len(x.shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _viewed(x, shape)


def transpose(step: Step) -> Value:
    x = step[0]
    order = step.integers("perm", 1) or range(len(x.shape))[::-1]
    items = None if x.items is None else x.items.transpose(order)
    return Value(tuple(x.shape[axis] for axis in order), items)


def shape_of(step: Step) -> Value:
    return known(step[0].shape[step.get("start") : step.get("end")])


def size_of(step: Step) -> Value:
    return known(prod(step[0].shape))


def expand(step: Step) -> Value:
    x = step[0]
    shape = broadcast(x.shape, [as_dim(item) for item in step[1].elements])
    if x.items is not None and small(shape):
        return Value(shape, np.broadcast_to(x.items, np.array(shape, dtype=int)), index=x.moved_index)
    return Value(shape, index=x.moved_index)


def constant_of_shape(step: Step) -> Value:
    fill = step.get("value", known(0.0))
    return expand(Step([_viewed(fill, ()), step[0]], {}, 1))


def tile(step: Step) -> Value:
    x, repeats = step[0], [as_dim(item) for item in step[1].elements]
    pairs = list(zip_longest(x.shape[::-1], repeats[::-1], fillvalue=1))[::-1]
    if any(batched(dim) and times != 1 for dim, times in pairs):
        raise Refusal("works along the batch axis")
    return Value(tuple(dim * times for dim, times in pairs))


def arange(step: Step) -> Value:
    start, stop, stride = (step[position].elements[0] for position in range(3))
    whole = step.get("to", "i64") in ("i32", "i64")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(stride, int):
        numbers = range(start, stop, stride)
        if whole and small([len(numbers)]):
            return constant(np.array(numbers, dtype=np.int64))
        return Value((len(numbers),), index=Index(0, stop) if whole and 0 <= start < stop else None)
    counts = whole and (start, stride) == (0, 1)
    if counts and isinstance(stop, sizes.Size) and (stop == BATCH or not batched(stop)):
        return Value((stop,), index=ROW if stop == BATCH else Index(0, stop))
    if sizes.opaque(start, stop, stride):
        raise Refusal("lets the batch size into values")
    return Value((unknown(),))


def concat(step: Step) -> Value:
    parts = step.given()
    (axis,) = {part.across([step.get("axis")])[0] for part in parts}
    columns = list(zip(*(part.shape for part in parts), strict=True))
    lengths = [dim for dim in columns[axis] if isinstance(dim, int)]
    length = sum(lengths) if len(lengths) == len(parts) else unknown()
    shape = tuple(length if index == axis else agree(column) for index, column in enumerate(columns))
    if small(shape):
        return known(np.concatenate([_array(part) for part in parts], axis))
    rows_first = parts[0].index == ROW and parts[0].shape[axis:] == (1,)
    if rows_first and not any(part.holds_row_numbers for part in parts[1:]):
        return Value(shape, index=ROW_FIRST)
    return Value(shape)


def split(step: Step) -> list[Value]:
    x = step[0]
    (axis,) = x.across(step.integers("axis", 2) or [0])
    lengths = step.items("split", 1) or [quotient(x.shape[axis], step.outputs)] * step.outputs
    dims = [as_dim(length) for length in lengths]
    if x.items is not None and small(dims):
        return [known(part) for part in np.split(x.items, list(accumulate(np.array(dims)))[:-1], axis)]
    return [x.resized({axis: dim}) for dim in dims]


def _cut(x: Value, axis: int, start: Item, stop: Item, stride: Item) -> Value:
    dim = x.shape[axis]
    if (start, stride) == (0, 1) and (stop == dim or (isinstance(stop, int) and stop >= TO_THE_END)):
        return Value(x.shape, x.items)
    (axis,) = x.across([axis])
    if sizes.opaque(start, stop, stride):
        raise Refusal("cuts at a place that depends on the batch size")
    match dim, start, stop, stride:
        # Going backwards, runtimes differ from Python and from each other on bounds beyond the ends.
        case int(size), int(first), int(last), int(by) if by > 0 or (first >= -size and last < TO_THE_END):
            kept = range(size)[first:last:by]
            return x.resized({axis: len(kept)}) if x.items is None else known(x.items.take(kept, axis))
    return x.resized({axis: unknown()})


def slice_(step: Step) -> Value:
    x, starts, stops = step[0], step.items("starts", 1), step.items("ends", 2)
    axes = step.integers("axes", 3) or range(len(starts))
    for cut in zip(axes, starts, stops, step.items("steps", 4) or [1] * len(starts), strict=True):
        x = _cut(x, *cut)
    return x


def strided_slice(step: Step) -> Value:
    """NumPy's indexing, with masks that mark each entry as a range, an index, a new axis or an ellipsis."""
    x, starts, stops, axis = step[0], step[1].elements, step[2].elements, 0
    strides = step.items("strides", 3) or [1] * len(starts)

    def marked(mask: str, entry: int) -> bool:
        return any(step.get(f"{mask}_mask", ())[entry : entry + 1])

    for entry, (start, stop, stride) in enumerate(zip(starts, stops, strides, strict=True)):
        if marked("ellipsis", entry):
            remaining = range(entry + 1, len(starts))
            axis = len(x.shape) - sum(not marked("new_axis", later) for later in remaining)
        elif marked("new_axis", entry):
            x = _viewed(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            axis += 1
        elif marked("shrink_axis", entry):
            x = _cut(x, axis, 0, 1, 1) if marked("begin", entry) else _cut(x, axis, start, _after(start), 1)
            x = _viewed(x, x.shape[:axis] + x.shape[axis + 1 :])
        else:
            first, last = (0, TO_THE_END) if stride == 1 else (None, None)
            start, stop = first if marked("begin", entry) else start, last if marked("end", entry) else stop
            x = _cut(x, axis, start, stop, stride)
            axis += 1
    return x


def _after(index: Item) -> Item:
    return TO_THE_END if index == -1 else sizes.add(index, 1)


def pad(step: Step) -> Value:
    x, pads = step[0], step.items("pads", 1)
    step.weights(1)
    axes = step.integers("axes", 3) or range(len(x.shape))
    dims = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            dims[x.across([axis])[0]] = as_dim(sizes.add(x.shape[axis], sizes.add(before, after)))
    return x.resized(dims)


def pad_ends(step: Step) -> Value:
    """OpenVINO's Pad, with one operand for the front of each axis and one for the back."""
    return pad(Step([step[0], known(step[1].elements + step[2].elements), step.optional(3)], {}, 1))


def gather(step: Step) -> Value:
    x, indices, shared = step[0], step[1], step.get("batch_dims", 0)
    axis, outer = x.axis(*step.integers("axis", 2) or [0]), None
    if indices.holds_row_numbers:
        outer = _own_rows(x, axis, indices, None if shared else indices.moved_index)
    else:
        x.across([axis])
    fixed = indices.items is not None and all(isinstance(index, int) for index in indices.elements)
    if x.items is not None and fixed and not shared:
        return known(x.items.take(_array(indices).astype(int), axis))
    leading = map(agree, zip(x.shape[:shared], indices.shape[:shared], strict=True))
    shape = (*leading, *x.shape[shared:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    return Value(shape, outer=outer)


def _own_rows(x: Value, axis: int, indices: Value, index: Index | None) -> Dim | None:
    """Checks that `index` picks from its own row along `axis`. The result is laid out like the indices."""
    if index is not None and x.outer == 1 and quotient(x.shape[axis], BATCH) == index.stride:
        span, stride = index.span, index.stride
        if span in (1, stride) or (isinstance(span, int) and isinstance(stride, int) and span < stride):
            return indices.outer
    raise Refusal("picks elements by their place in the batch")


def gather_elements(step: Step) -> Value:
    x, indices = step[0], step[1]
    (axis,) = x.across([step.get("axis", 0)])
    for index, pair in enumerate(zip(x.shape, indices.shape, strict=True)):
        if index != axis:
            agree(pair)
    return Value(indices.shape)


def gather_nd(step: Step) -> Value:
    x, indices, shared = step[0], step[1], step.get("batch_dims", 0)
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise Refusal("has indices of unknown depth")
    outer = None
    if indices.holds_row_numbers:
        outer = _own_rows(x, 0, indices, ROW if indices.index == ROW_FIRST and not shared else None)
    else:
        x.across(range(shared, shared + depth))
    leading = map(agree, zip(x.shape[:shared], indices.shape[:shared], strict=True))
    return Value((*leading, *indices.shape[shared:-1], *x.shape[shared + depth :]), outer=outer)


def one_hot(step: Step) -> Value:
    step.weights(1)
    shape = list(step[0].shape)
    shape.insert(step.get("axis", -1) % (len(shape) + 1), as_dim(step[1].elements[0]))
    return Value(tuple(shape))
