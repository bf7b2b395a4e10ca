"""The two walks over a graph, and the checks that hold for every operator."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from tensorgate.backends.analysis.graph import SCRAMBLED, Declared, Graph, Node, Refusal, Step, Value
from tensorgate.backends.analysis.operators import OPERATORS, UNKNOWN
from tensorgate.backends.analysis.sizes import BATCH, LEAKED, Dim, batched, unknown
from tensorgate.core.servable import Traits


def analyse(read: Callable[[Any], Graph], model: Any) -> Traits:
    """`read` translates the model from its format. If it cannot, nothing is proved."""
    try:
        graph = read(model)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        return Traits(mixes_rows=f"the graph cannot be analysed: {str(error)!r}", fixed_work=False)
    return Traits(mixes_rows=_mixes_rows(graph), fixed_work=_fixed_work(graph))


def _fixed_work(graph: Graph) -> bool:
    """No input value reaches an operand that sets a size, so every shape follows from the input shapes."""
    varying: set[Hashable] = {*graph.inputs, *graph.overridable}
    for node in graph.nodes:
        operator = OPERATORS.get(node.op, UNKNOWN)
        positions = [position for position, key in enumerate(node.inputs) if key in varying]
        if not operator.fixed_work or any(position in operator.sizing for position in positions):
            return False
        if operator.random or (positions and operator.reads_values):
            varying.update(key for key in node.outputs if key is not None)
    return not graph.has_strings


def _mixes_rows(graph: Graph) -> str | None:
    if not graph.inputs:
        return "the model has no inputs"
    values = dict(graph.constants)
    for key, (name, shape) in graph.inputs.items():
        if not shape or shape[0] is not None:
            return f"input {name!r} has no free first dimension"
        values[key] = Value((BATCH, *(unknown() if dim is None else dim for dim in shape[1:])), outer=1)
    for node in graph.nodes:
        try:
            results = _apply(node, [None if key is None else values[key] for key in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        except Refusal as refusal:
            return f"{node.label} {refusal}"
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # Rules trust ranks, axes and attributes to be valid. If they are not, nothing is proved.
            return f"{node.label} has operands that the analysis cannot follow"
    for name, key in graph.outputs:
        if key not in values or values[key].shape[:1] != (BATCH,):
            return f"output {name!r} does not have the batch as its first dimension"
        if values[key].holds_row_numbers:
            return f"output {name!r} depends on the place of each row in the batch"
    return None


def _apply(node: Node, operands: list[Value | None]) -> list[Value]:
    operator = OPERATORS.get(node.op, UNKNOWN)
    result = operator.rule(Step(operands, node.attributes, len(node.outputs)))
    results = result[: len(node.outputs)] if isinstance(result, list) else [result] * len(node.outputs)
    if not operator.reads_values:
        return results
    followed = all(value.items is not None for value in results)
    folds = set()
    for position, operand in enumerate(operands):
        if operand is None:
            continue
        if operand.holds_batch_size and not followed and position not in operator.takes_batch_size:
            raise Refusal("lets the batch size into values")
        if operand.holds_row_numbers and position not in operator.takes_row_numbers:
            results = [
                value if value.holds_row_numbers else replace(value, index=SCRAMBLED) for value in results
            ]
        if (axis := operand.batch_axis) is not None:
            if position in operator.sizing and not operator.per_row_sizes:
                raise Refusal("takes a size from the values in the batch")
            folds.add((operand.shape[axis], operand.outer))
    if node.declared is not None:
        results[0] = _refined(results[0], node.declared)
    return [_checked(value, folds) for value in results]


def _refined(value: Value, declared: Declared) -> Value:
    """Adds the sizes that the runtime has inferred. Any disagreement with it voids the analysis."""
    pairs = list(zip(value.shape, declared, strict=True))
    if any(size not in (None, dim) and (isinstance(dim, int) or batched(dim)) for dim, size in pairs):
        raise Refusal("has a fixed size that the analysis does not expect")
    return replace(value, shape=tuple(dim if size is None else size for dim, size in pairs))


def _checked(value: Value, folds: set[tuple[Dim, Dim | None]]) -> Value:
    """A result has the batch on one axis at most, and on exactly one if an operand has it."""
    dims = [dim for dim in value.shape if batched(dim)]
    if len(dims) > 1:
        raise Refusal("pairs each row with the other rows")
    if LEAKED in dims:
        raise Refusal("has a size that is not a multiple of the batch size")
    if not folds:
        return replace(value, outer=1) if dims else value
    if value.outer is not None:
        return value
    if len(folds) > 1:
        raise Refusal("combines tensors whose rows are laid out differently")
    ((dim, outer),) = folds
    if dims != [dim]:
        raise Refusal("works along the batch axis")
    return replace(value, outer=outer)
