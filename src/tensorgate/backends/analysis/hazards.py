"""Whether a model is safe to run inside the server, and how much memory a run may take."""

from collections.abc import Hashable, Mapping, Set
from math import prod

from tensorgate.backends.analysis.graph import Graph, Node, Refusal, Step, Value
from tensorgate.backends.analysis.operators import OPERATORS, UNKNOWN
from tensorgate.backends.analysis.sizes import Dim

ELEMENT_BYTES = 8
"""That of the widest type, since types are not followed."""
MAX_LOAD_BYTES = 64 * 2**20
"""Of weights, and again of the tensors that a runtime may compute or allocate while it loads a model."""
TRIAL_SIZES = (1, 64)
"""For the free dimensions after the first. A convolution may find no room in the smaller."""

# Operators that the table knows, but whose kernels trust values or sizes that a request can set.
_UNCHECKED = """Attention GatherElements GatherND GRU LSTM OneHot RNN ml.SVMClassifier ml.SVMRegressor
    ml.TreeEnsembleClassifier ml.TreeEnsembleRegressor ms.Attention ms.BiasAdd ms.EmbedLayerNormalization
    ms.MatMulNBits ms.MultiHeadAttention tg.GRUSequence tg.LSTMSequence tg.Roll
    tg.ScaledDotProductAttention""".split()  # noqa: SIM905
_WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "ms.FusedConv": 1, "QLinearConv": 3}


def hazard(graph: Graph, varying: Set[Hashable]) -> str | None:
    """For a graph whose work is fixed. `varying` holds the tensors whose values a request sets."""
    if graph.hazard:
        return graph.hazard
    for node in graph.nodes:
        if node.op in _UNCHECKED:
            return f"{node.label} trusts values that a request may set"
        if node.op in ("Div", "Mod", "ReduceMean") and graph.floats.isdisjoint(node.inputs):
            key = node.inputs[-1]
            divisor = None if key in varying or node.op == "ReduceMean" else graph.constants.get(key)
            if divisor is None or divisor.items is None or {0, -1} & set(divisor.elements):
                return f"{node.label} divides integers, which can trap"
    if sum(_elements(*value.shape) for value in graph.constants.values()) * ELEMENT_BYTES > MAX_LOAD_BYTES:
        return "its weights are large"
    # What a runtime folds into constants is the same for all shapes, so the cost of any one bounds it.
    for size in TRIAL_SIZES:
        shapes = {
            name: tuple((size if axis else 1) if dim is None else dim for axis, dim in enumerate(shape or ()))
            for name, shape in graph.inputs.values()
        }
        if (least := cost(graph, shapes)) is not None:
            return None if least <= MAX_LOAD_BYTES else "its tensors are large, whatever the request"
    return "the sizes of its tensors cannot be worked out"


def cost(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """At most how many bytes the tensors of a run take together, or None if that is unknown.

    It is also None where a tensor is empty, since kernels divide by sizes.
    """
    if len(shapes) != len(graph.inputs) or not all(map(all, shapes.values())):
        return None
    try:
        values = graph.constants | {
            key: Value(tuple(shapes[name])) for key, (name, _) in graph.inputs.items()
        }
        total = 0
        for node in graph.nodes:
            operands = [None if key is None else values[key] for key in node.inputs]
            step = Step(operands, node.attributes, len(node.outputs))
            results = OPERATORS.get(node.op, UNKNOWN).results(step)
            if node.declared is not None:
                results[0] = results[0].refined(node.declared)
            if any(0 in value.shape and value.items is None for value in results):
                return None
            values.update(zip(node.outputs, results, strict=True))
            total += _scratch(node, step, results[0])
            total += sum(_elements(*value.shape) for value in results)
        return ELEMENT_BYTES * (total + sum(_elements(*values[key].shape) for _, key in graph.outputs))
    except (Refusal, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _scratch(node: Node, step: Step, result: Value) -> int:
    """The elements that a kernel goes through on its way, where those can far outnumber its result's."""
    if node.op == "Einsum":
        return prod(_elements(*operand.shape) for operand in step.given())
    if node.op in _WEIGHTS_AT:
        window = step[_WEIGHTS_AT[node.op]].shape[2:]
    elif node.op == "tg.PerSampleResized" and step.optional(1):  # OpenVINO's convolutions
        window = step[1].shape[2 - len(result.shape) :]
    elif not (window := step.get("kernel_shape") or step.get("kernel")):
        return 0
    return _elements(*step[0].shape[:2], *result.shape[2:], *window)


def _elements(*dims: Dim) -> int:
    if not isinstance(count := prod(dims), int):
        raise Refusal("has a size that is not known")
    return count
