"""Reads torch.export's `.pt2` files, which state the type and the range of sizes of every tensor."""

import collections
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tensorgate.backends.pytorch.files import GRAPH_MEMBERS
from tensorgate.backends.pytorch.rows import mixes_rows, named_arguments
from tensorgate.backends.pytorch.runner import SINGLE, Input, Program, flat_name, numpy_type
from tensorgate.core.servable import Traits
from tensorgate.core.tensors import ANY, Dim, Span, TensorSpec
from tensorgate.errors import ConfigError

_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def read(file: Path, device: Any) -> Program:
    input_names, output_names = _names(file)
    with file.open("rb") as stream:  # given a path, it insists on the suffix
        program = torch.export.load(stream)
    if device.type != "cpu":
        program = move_to_device_pass(program, device)
    module, ranges = program.module(), program.range_constraints
    _copy_state_in_each_run(module)

    placeholders = module.graph.find_nodes(op="placeholder")
    examples = dict(zip(input_names, (node.meta.get("val") for node in placeholders), strict=True))
    inputs = {
        name: Input(_spec(name, value, ranges), _SYMBOLS.get(type(value), torch.Tensor))
        for name, value in examples.items()
        if isinstance(value, (torch.Tensor, *_SYMBOLS))
    }
    # Any other argument was fixed by the export, and must be given again just so.
    fixed = {name: None if name in inputs else value for name, value in examples.items()}
    (last,) = module.graph.find_nodes(op="output")
    results = [node.meta["val"] if isinstance(node, torch.fx.Node) else node for node in last.args[0]]
    outputs = {
        name: _spec(name, value, ranges)
        for name, value in zip(output_names, results, strict=True)
        if value is not None
    }
    structure = program.call_spec.in_spec

    def forward(values: dict[str, Any]) -> dict[str, Any]:
        arguments, keywords = pytree.tree_unflatten((fixed | values).values(), structure)
        leaves = pytree.tree_leaves(module(*arguments, **keywords))
        return {name: leaf for name, leaf in zip(output_names, leaves, strict=True) if name in outputs}

    traits = Traits(mixes_rows(module.graph), fixed_work=False)
    return Program(forward, inputs, outputs, "pytorch_export", traits, _in_training(module))


def _spec(name: str, value: Any, ranges: Any) -> TensorSpec:
    if not isinstance(value, torch.Tensor):
        return SINGLE[_SYMBOLS.get(type(value), type(value))]
    return TensorSpec(numpy_type(name, value.dtype), tuple(_dim(size, ranges) for size in value.shape))


def _dim(size: Any, ranges: Any) -> Dim:
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    if (bounds := ranges.get(size.node.expr)) is None:
        return ANY
    # An export reasons as if no size were 0 or 1, so it records a least size of 2 that it does not enforce.
    low = int(bounds.lower) if bounds.lower > 2 else 0
    return Span(low, int(bounds.upper) if bounds.upper < 2**31 else None)


def _names(file: Path) -> tuple[list[str], list[str]]:
    """Of the inputs and of the outputs, in the order in which PyTorch flattens them."""
    with zipfile.ZipFile(file) as archive:
        member = next(name for name in archive.namelist() if name.endswith(GRAPH_MEMBERS))
        document = json.loads(archive.read(member))["graph_module"]
    signature = document["module_call_graph"][0]["signature"]
    tuples = {name: each["field_names"] for name, each in document["treespec_namedtuple_fields"].items()}
    takes, gives = (list(_leaves(json.loads(signature[key])[1], tuples)) for key in ("in_spec", "out_spec"))
    positional = signature.get("forward_arg_names") or [f"input_{index}" for index in range(len(takes))]
    inputs = [flat_name((key if by_name else positional[key], *rest)) for by_name, key, *rest in takes]
    outputs = [flat_name(path) for path in gives]
    for names in (inputs, outputs):
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise ConfigError(f"two of the model's tensors would be named {twice[0]!r}; rename one")
    return inputs, outputs


def _leaves(node: dict[str, Any], tuples: dict[str, list[str]]) -> Iterator[tuple[Any, ...]]:
    """The path to each value in a saved structure. Meanwhile, each class in it that is unknown here, such as
    Transformers' outputs, gets a stand-in, without which PyTorch would refuse the file."""
    kind, context, children = node["type"], node["context"], node["children_spec"]
    if kind is None:
        yield ()
        return
    keys: Any
    if kind == "collections.namedtuple":
        keys = tuples[context]
        stand_in = collections.namedtuple("StandIn", keys, rename=True)  # type: ignore[misc]
        if pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(context, stand_in).__name__ == "StandIn":
            pytree._register_namedtuple(stand_in, serialized_type_name=context)
    else:
        if kind not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(kind)
        keys = json.loads(context) if isinstance(context, str) else None
        if keys and isinstance(keys, list) and isinstance(keys[0], list):
            keys = keys[0]  # a dataclass lists its fields, and then those that are None
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = list(range(len(children)))
    for key, child in zip(keys, children, strict=True):
        yield from ((key, *path) for path in _leaves(child, tuples))


def _register_stand_in(name: str) -> None:
    class StandIn:
        def __init__(self, values: Any, context: Any) -> None:
            self.parts = list(values), context

    pytree.register_pytree_node(StandIn, lambda each: each.parts, StandIn, serialized_type_name=name)


def _copy_state_in_each_run(module: Any) -> None:
    """Makes the graph work on a copy of each buffer or weight that it writes to."""
    sources: dict[Any, set[Any]] = collections.defaultdict(set)
    written = set()
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(node.meta.get("val"), torch.Tensor):
            sources[node] = {node}
        elif schema := getattr(node.target, "_schema", None):
            given = named_arguments(node)
            for argument in schema.arguments:
                statistics = argument.name.startswith("running_") and given.get("training")
                if argument.alias_info or statistics:
                    operands = [each for each in pytree.tree_leaves(given[argument.name]) if each in sources]
                    reached = {source for each in operands for source in sources[each]}
                    sources[node] |= reached
                    if statistics or argument.alias_info.is_write:
                        written |= reached
        elif node.op == "call_function":  # it takes a tuple apart, or runs a graph of its own
            sources[node] = {source for each in node.all_input_nodes for source in sources[each]}
            inner = [
                getattr(module, each.target, None) for each in node.all_input_nodes if each.op == "get_attr"
            ]
            if any(_writes(each) for each in inner if isinstance(each, torch.fx.GraphModule)):
                written |= sources[node]
    for node in written:
        with module.graph.inserting_after(node):
            clone = module.graph.call_function(torch.ops.aten.clone.default, (node,))
        node.replace_all_uses_with(clone, propagate_meta=True)
        clone.args = (node,)
    module.recompile()


def _operators(module: Any) -> Iterator[Any]:
    """The nodes of a graph, and of those within it, that call an operator."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            yield from (node for node in each.graph.nodes if hasattr(node.target, "_schema"))


def _writes(module: Any) -> bool:
    return any(node.target._schema.is_mutable for node in _operators(module))


def _in_training(module: Any) -> str | None:
    for node in _operators(module):
        given = named_arguments(node)
        matters = any(given.get(name) for name in ("p", "dropout", "running_mean"))
        if ((given.get("train") or given.get("training")) and matters) or given.get("dropout_p"):
            return str(node.target._schema.name)
    return None
