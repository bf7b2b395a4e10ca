"""What splitting, stacking and sharing a tensor do to its description."""

from collections.abc import Sequence

from tensorgate.core.tensors import Dim, Span, TensorSpec


def common_dim(first: Dim, second: Dim) -> Dim | None:
    """The sizes that both allow, or None if there is none."""
    spans = [Span(dim, dim) if isinstance(dim, int) else dim for dim in (first, second)]
    low = max(span.low for span in spans)
    high = min((span.high for span in spans if span.high is not None), default=None)
    if high is not None and high <= low:
        return low if high == low else None
    return first if first == Span(low, high) else Span(low, high)


def common_spec(first: TensorSpec, second: TensorSpec) -> TensorSpec | None:
    """The tensors that fit both, or None if there is none. Layouts only describe, and are not compared."""
    if first.dtype != second.dtype:
        return None
    layout = first.layout if _is_complete(first.layout) else second.layout or first.layout
    if first.shape is None or second.shape is None:
        return TensorSpec(first.dtype, second.shape if first.shape is None else first.shape, layout)
    if len(first.shape) != len(second.shape):
        return None
    dims = tuple(dim for dim in map(common_dim, first.shape, second.shape) if dim is not None)
    return TensorSpec(first.dtype, dims, layout) if len(dims) == len(first.shape) else None


def layouts_clash(first: TensorSpec, second: TensorSpec) -> bool:
    return _is_complete(first.layout) and _is_complete(second.layout) and first.layout != second.layout


def stacked(shard: TensorSpec, counts: Sequence[Dim]) -> TensorSpec:
    """Shards under one new leading dimension for each count."""
    if not counts:
        return shard
    # The new first dimension takes over as the batch, which is where a request's images go.
    layout = shard.layout and "N" + "?" * (len(counts) - 1) + shard.layout.replace("N", "?")
    return TensorSpec(shard.dtype, None if shard.shape is None else (*counts, *shard.shape), layout)


def one_shard(whole: TensorSpec, count: Dim) -> TensorSpec | None:
    """What remains without the first dimension, or None if that cannot be `count`."""
    if whole.shape is None:
        return TensorSpec(whole.dtype, None)
    if not whole.shape or common_dim(whole.shape[0], count) is None:
        return None
    return TensorSpec(whole.dtype, whole.shape[1:])


def _is_complete(layout: str | None) -> bool:
    return layout is not None and layout.isalpha()
