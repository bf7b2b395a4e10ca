"""Proves from an exported graph that each row of its answer depends only on the same row of its inputs.

The export has worked out every shape in symbols. So it is enough that each tensor computed from the inputs
has the batch as its first dimension and nowhere else, and that no operator works along that dimension.
"""

import operator
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SHAPING = """alias clone contiguous detach expand expand_as flatten full full_like new_full new_ones
new_zeros ones ones_like permute reshape to _to_copy transpose type_as unflatten unsqueeze _unsafe_view view
view_as zeros zeros_like _assert_tensor_metadata"""
_ELEMENTWISE = """__and__ __or__ absolute alpha_dropout divide dropout feature_alpha_dropout feature_dropout
hardswish log_sigmoid masked_fill multiply negative prelu subtract where"""
_ALONG_DIM = """all amax amin any argmax argmin argsort cat chunk concat cumprod cumsum glu linalg_vector_norm
log_softmax _log_softmax logsumexp max mean min prod select slice softmax _softmax sort split
split_with_sizes squeeze stack std sum topk unbind var"""
_ON_LAST_DIMENSIONS = {
    1: """adaptive_avg_pool1d addmm avg_pool1d batch_norm conv1d conv_transpose1d convolution group_norm
    instance_norm layer_norm linear matmul max_pool1d mm _native_batch_norm_legit_no_training
    native_layer_norm rms_norm""",
    2: """adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d bmm conv2d conv_transpose2d max_pool2d
    max_pool2d_with_indices scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d
    upsample_nearest2d""",
    3: "adaptive_avg_pool3d avg_pool3d conv3d max_pool3d pixel_shuffle",
    0: "embedding",
}
_REACH = {name: count for count, names in _ON_LAST_DIMENSIONS.items() for name in names.split()}
"""How many dimensions at the end of a tensor an operator may mix."""
_SHARED = ("weight", "bias", "running_mean", "running_var")


def named_arguments(node: Any) -> dict[str, Any]:
    arguments = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def mixes_rows(graph: Any) -> str | None:
    """Why requests may not be joined, or None if they may."""
    values = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    values = [each for each in values if isinstance(each, torch.Tensor | torch.SymInt | torch.SymFloat)]
    firsts = {_symbol(each.shape[0]) if getattr(each, "ndim", 0) else None for each in values}
    if len(firsts) != 1 or (batch := firsts.pop()) is None:
        return "the inputs were not exported with one dynamic first dimension"
    rows: set[Any] = set()
    for node in graph.nodes:
        if node.op == "output":
            if any(each is not None and each not in rows for each in node.args[0]):
                return "an output does not have the batch as its first dimension"
            continue
        results = pytree.tree_leaves(node.meta.get("val"))
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        name = node.target._schema.name.removeprefix("aten::") if hasattr(node.target, "_schema") else ""
        if name == "_native_batch_norm_legit_no_training":
            del tensors[1:]  # the statistics, which are empty outside training
        reads_rows = not rows.isdisjoint(node.all_input_nodes)
        reads_size = any(_holds(each.meta.get("val"), batch) for each in node.all_input_nodes)
        if node.op == "call_module" or name == "sym_size" or not (tensors or reads_rows):
            # The guards, or arithmetic on sizes, which must not hide the batch size in another symbol.
            if reads_size and node.users and not any(_holds(each, batch) for each in results):
                return f"{node.name!r} depends on the batch size"
        elif reads_rows or reads_size or any(_holds(size, batch) for each in tensors for size in each.shape):
            if not all(_is_in_rows(each, batch) for each in tensors) or (node.users and not tensors):
                return f"{node.name!r} does not keep the batch as its first dimension"
            if reads_size and name not in _SHAPING.split():
                return f"{node.name!r} depends on the batch size"
            if node.op != "placeholder" and not _keeps_rows_apart(node, name, rows, batch):
                return f"{node.name!r} is not known to keep rows apart"
            rows.add(node)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not (
            "dropout" in name or name == "scaled_dot_product_attention"
        ):
            return f"{node.name!r} is random"
        if name and node.target._schema.is_mutable and not rows.issuperset([node, node.args[0]]):
            return f"{node.name!r} writes to a tensor that all rows share"
    return None


def _keeps_rows_apart(node: Any, name: str, rows: set[Any], batch: Any) -> bool:
    if not name:
        return node.target is operator.getitem
    given = named_arguments(node)
    ranks = [each.meta["val"].ndim for each in node.all_input_nodes if each in rows]
    name = name if name.endswith("__") else name.removesuffix("_")  # in place
    if given.get("train") or given.get("training") or given.get("dropout_p"):
        return False
    if name in _SHAPING.split():
        fill = given.get("fill_value")
        return not (isinstance(fill, torch.fx.Node) and _holds(fill.meta["val"], batch))
    if name in _ELEMENTWISE.split() or torch.Tag.pointwise in node.target.tags:
        return True
    if name == "slice" and not given["start"] and given["step"] == 1 and given["end"] in (None, 2**63 - 1):
        return True
    if name == "index":  # columns picked by a list
        indices = given["indices"]
        return indices[0] is None and rows.isdisjoint(indices)
    if name == "hstack":
        return all(rank > 1 for rank in ranks)
    if name in _ALONG_DIM.split():
        dims, rank = pytree.tree_leaves(given.get("dim")), ranks[0] + (name == "stack")
        return bool(dims) and all(isinstance(dim, int) and dim % rank for dim in dims)
    reach = len(given["pad"]) // 2 if name in ("pad", "constant_pad_nd") else _REACH.get(name)
    shared = [given.get(key) for key in _SHARED]
    return reach is not None and min(ranks) > reach and rows.isdisjoint(shared)


def _symbol(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_symbol else None


def _holds(value: Any, batch: Any) -> bool:
    symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return symbolic and batch in value.node.expr.free_symbols


def _is_in_rows(tensor: Any, batch: Any) -> bool:
    sizes = tensor.shape
    return bool(sizes) and _symbol(sizes[0]) == batch and not any(_holds(size, batch) for size in sizes[1:])
