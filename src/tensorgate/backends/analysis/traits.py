"""The two walks over a graph, and the checks that hold for every operator."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from tensorgate.backends.analysis import hazards
from tensorgate.backends.analysis.graph import SCRAMBLED, Graph, Node, Refusal, Step, Value
from tensorgate.backends.analysis.operators import OPERATORS, UNKNOWN
from tensorgate.backends.analysis.sizes import BATCH, LEAKED, Dim, batched, unknown
from tensorgate.core.servable import Traits


def unproved(reason: str) -> Traits:
    return Traits(mixes_rows=reason, fixed_work=False, hazard=reason)


def analyse(read: Callable[[Any], Graph], model: Any) -> Traits:
    """`read` translates the model from its format. If it cannot, nothing is proved."""
    try:
        graph = read(model)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        return unproved(f"the graph cannot be analysed: {str(error)!r}")
    varying: set[Hashable] = {*graph.inputs, *graph.overridable}
    unfixed = _unfixed_work(graph, varying)
    hazard = unfixed or hazards.hazard(graph, varying)
    return Traits(_mixes_rows(graph), not unfixed, hazard, None if hazard else partial(hazards.cost, graph))


def _unfixed_work(graph: Graph, varying: set[Hashable]) -> str | None:
    """Why the work does not follow from the input shapes. Adds to `varying` all that is made from it."""
    for node in graph.nodes:
        operator = OPERATORS.get(node.op, UNKNOWN)
        positions = [position for position, key in enumerate(node.inputs) if key in varying]
        if operator is UNKNOWN:
            return f"{node.label} is not an operator that the analysis knows"
        if not operator.fixed_work or any(position in operator.sizing for position in positions):
            return f"{node.label} does work that depends on values"
        if operator.random or (positions and operator.reads_values):
            varying.update(key for key in node.outputs if key is not None)
    return "it takes strings, sequences or maps" if graph.has_strings else None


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
    results = operator.results(Step(operands, node.attributes, len(node.outputs)))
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
        results[0] = results[0].refined(node.declared)
    return [_checked(value, folds) for value in results]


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
