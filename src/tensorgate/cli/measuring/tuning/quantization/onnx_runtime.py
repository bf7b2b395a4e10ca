"""INT8 models for ONNX Runtime: calibrated scales for convolutions, and a scale for each row otherwise."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper, version_converter
from onnxruntime import quantization

from tensorgate.cli.measuring.tuning.quantization.quantizer import (
    INPUT_LIMIT,
    WEIGHT_LIMIT,
    Quantizer,
    check_layers,
)
from tensorgate.core.tensors import Array, Tensors

OPSET = 13
"""The first with a scale for each channel."""
MAX_COARSENING = 4.0
"""How many times a usual row's own step a fixed step may be, where a layer can have either."""
_AXES_AS_INPUT = 18
_PRODUCT = "MatMulIntegerToFloat"
_QUANTIZED = ("Quantize", "QLinear", "Integer", "NBits")
"""Parts of the names of operators."""


def quantizers(file: Path, feeds: Sequence[Tensors]) -> list[Quantizer]:
    """Fixed scales let one convolution pass INT8 to the next. A transformer's outliers spoil them."""
    model = onnx.load(file)
    if _opset(model) < OPSET:
        model = version_converter.convert_version(model, OPSET)
    names = set()
    for place, node in enumerate(model.graph.node):  # layers are told apart by name, which is optional
        if not node.name or node.name in names:
            node.name = f"{node.name or node.op_type}#{place}"
        names.add(node.name)
    layers = _layers(model.graph)
    check_layers(layers, any(part in node.op_type for node in model.graph.node for part in _QUANTIZED))
    convolutions = {node.name for node in model.graph.node if node.op_type == "Conv"} & layers.keys()
    if 2 * len(convolutions) >= len(layers):
        return [StaticQuantizer(model, layers, feeds)]
    products = {name: weights for name, weights in layers.items() if name not in convolutions}
    return [MixedQuantizer(model, products, feeds), RowQuantizer(model, products, feeds)]


def _opset(model: Any) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=OPSET)


def _layers(graph: Any) -> dict[str, Array]:
    constants = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    layers = {}
    for node in graph.node:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in constants:
            continue
        weights = numpy_helper.to_array(constants[node.input[1]])
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        if node.op_type == "Conv":
            layers[node.name] = weights.reshape(len(weights), -1)
        elif weights.ndim == 2 and plain:
            layers[node.name] = weights if given.get("transB") else weights.T
    return layers


class OnnxQuantizer(Quantizer):
    runtime = "onnxruntime"
    file_name = "model.onnx"
    layers: dict[str, Array]

    def __init__(self, model: Any, layers: dict[str, Array], feeds: Sequence[Tensors]) -> None:
        super().__init__(feeds)
        self._model, self.layers = model, layers

    def _copy(self) -> Any:
        (model := onnx.ModelProto()).CopyFrom(self._model)
        return model

    def _sums_by_batch_size(self, layers: Collection[str]) -> bool:
        """A product with a single row has a kernel of its own."""
        [inputs] = self._layer_inputs(self._feeds[:1])
        return any(inputs[name].ndim < 3 or inputs[name].shape[1:-1] == (1,) for name in layers)

    def _layer_inputs(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        model = self._copy()
        sources = {node.name: node.input[0] for node in model.graph.node if node.name in self.layers}
        names = sorted(set(sources.values()))
        del model.graph.output[:]
        model.graph.output.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
        )
        options = ort.SessionOptions()
        options.log_severity_level = 4
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        for feed in feeds:
            values = dict(zip(names, session.run(names, feed), strict=True))
            yield {layer: values[source] for layer, source in sources.items()}


class StaticQuantizer(OnnxQuantizer):
    """ONNX Runtime's own quantiser, which fixes each tensor's scale from the calibration inputs."""

    name = "static"

    def write(self, file: Path, keep: Collection[str]) -> Collection[str]:
        excluded = self._with_producers(keep)
        quantization.quantize_static(
            self._copy(),
            file,
            _Feeds(self._feeds),
            per_channel=True,
            reduce_range=True,  # see WEIGHT_LIMIT
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=list(excluded),
        )
        return excluded & self.layers.keys()

    def _with_producers(self, layers: Collection[str]) -> set[str]:
        """A layer's input is exact only if the node before it is left out too.

        Besides, ONNX Runtime quantises a lone layer between two quantised ones by itself, at the load.
        """
        nodes = self._model.graph.node
        producers = {name: node for node in nodes for name in node.output}
        excluded = set(layers)
        for layer in (node for node in nodes if node.name in layers):
            node = layer
            while node := producers.get(node.input[0]):
                excluded.add(node.name)
                if node.op_type not in ("Relu", "Clip"):
                    break
        return excluded


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Tensors]) -> None:
        self._left = iter(feeds)

    def get_next(self) -> Tensors | None:
        return next(self._left, None)


class Scale(NamedTuple):
    step: float
    zero: int
    """The byte that stands for 0."""


class RowQuantizer(OnnxQuantizer):
    """Scales each row of a product's input, such as one token's vector, by its own largest value.

    ONNX Runtime's dynamic quantisation has the same integer kernels, but takes one scale from the whole
    batch, so that each answer would depend on the other callers.
    """

    name = "per-row"
    scales_each_row = True

    def write(self, file: Path, keep: Collection[str]) -> Collection[str]:
        model = self._copy()
        editor, fixed = _ProductEditor(model.graph, _opset(model)), self._fixed_scales()
        for node in self._model.graph.node:
            if node.name in self.layers and node.name not in keep:
                editor.add_product(node, self.layers[node.name], fixed.get(node.name))
            else:
                model.graph.node.append(node)
        editor.finish()
        if all(each.domain != "com.microsoft" for each in model.opset_import):
            model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(model, file)
        return keep

    def _fixed_scales(self) -> dict[str, Scale]:
        return {}


class MixedQuantizer(RowQuantizer):
    """Gives a fixed scale to each layer whose rows are of about one size, which spares it five passes."""

    name = "mixed"

    def _fixed_scales(self) -> dict[str, Scale]:
        lows, highs = dict.fromkeys(self.layers, 0.0), dict.fromkeys(self.layers, 0.0)
        row_sizes: dict[str, list[float]] = {name: [] for name in self.layers}
        for inputs in self._layer_inputs(self._feeds):
            for name, x in inputs.items():
                lows[name], highs[name] = min(lows[name], float(x.min())), max(highs[name], float(x.max()))
                row_sizes[name].append(float(np.median(np.abs(x).max(axis=-1))))
        steps = {name: (highs[name] - lows[name]) / 255 for name in self.layers}
        return {
            name: Scale(step, round(-lows[name] / step))
            for name, step in steps.items()
            if 0 < step <= MAX_COARSENING * np.median(row_sizes[name]) / INPUT_LIMIT
        }


class _QuantizedInput(NamedTuple):
    """Names of tensors."""

    integers: str
    step: str
    zero: str
    row_sizes: str | None = None
    """What each row was divided by first."""


class _ProductEditor:
    """Empties a graph of its nodes, so that they can be put back in order, some as integer products."""

    def __init__(self, graph: Any, opset: int) -> None:
        self._graph, self._opset = graph, opset
        self._replaced: set[str] = set()
        self._inputs: dict[str, _QuantizedInput] = {}
        del graph.node[:]

    def add_product(self, node: Any, weights: Array, fixed: Scale | None) -> None:
        """With no `fixed` scale for its input, each row gets its own."""
        source, replaced, *bias = filter(None, node.input)
        self._replaced.add(replaced)
        if source not in self._inputs:  # attention has three products of one input
            self._inputs[source] = self._quantize(source, fixed) if fixed else self._quantize_rows(source)
        x = self._inputs[source]
        steps = np.maximum(np.abs(weights).max(axis=1) / WEIGHT_LIMIT, 1e-30).astype(np.float32)
        rounded = self._constant(np.rint(weights.T / steps).astype(np.int8))
        operands = x.integers, rounded, x.step, self._constant(steps), x.zero
        result = self._node(_PRODUCT, *operands, domain="com.microsoft")
        if x.row_sizes:
            result = self._node("Mul", result, x.row_sizes)
        if bias:
            self._node("Add", result, *bias)
        self._graph.node[-1].output[0] = node.output[0]

    def finish(self) -> None:
        """Drop the weights that were replaced, and let each product with a fixed scale add its own bias."""
        graph, uses = self._graph, _uses(self._graph)
        for listed in (graph.initializer, graph.input):
            for place in reversed(range(len(listed))):
                if listed[place].name in self._replaced and not uses[listed[place].name]:
                    del listed[place]
        shapes = {each.name: list(each.dims) for each in graph.initializer}
        products = {node.output[0]: node for node in graph.node if node.op_type == _PRODUCT}
        for add in (node for node in graph.node if node.op_type == "Add"):
            result, bias = sorted(add.input, key=lambda name: name not in products)
            product = products.get(result)
            if product and uses[result] == 1 and shapes.get(bias) == shapes[product.input[3]]:
                product.input.extend(["", bias])  # after the weights' zero point, which is 0
                add.op_type, add.input[:] = "Identity", [result]

    def _quantize(self, source: str, scale: Scale) -> _QuantizedInput:
        step, zero = self._constant(np.float32(scale.step)), self._constant(np.uint8(scale.zero))
        return _QuantizedInput(self._node("QuantizeLinear", source, step, zero), step, zero)

    def _quantize_rows(self, source: str) -> _QuantizedInput:
        magnitudes = self._node("Abs", source)
        if self._opset < _AXES_AS_INPUT:
            largest = self._node("ReduceMax", magnitudes, axes=[-1])
        else:
            largest = self._node("ReduceMax", magnitudes, self._constant(np.array([-1])))
        sizes = self._node("Add", largest, self._constant(np.float32(1e-30)))  # a row may be all zeros
        within_one = self._node("Div", source, sizes)
        return self._quantize(within_one, Scale(1 / INPUT_LIMIT, 128))._replace(row_sizes=sizes)

    def _node(self, kind: str, *operands: str, **attributes: Any) -> str:
        name = f"int8/{kind}#{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, operands, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        name = f"int8/constant#{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _uses(graph: Any) -> Counter[str]:
    graphs, uses = [graph], Counter[str]()
    for each in graphs:  # grows as subgraphs are found
        uses.update(
            [*(port.name for port in each.output), *(name for node in each.node for name in node.input)]
        )
        graphs += [
            attribute.g for node in each.node for attribute in node.attribute if attribute.HasField("g")
        ]
    return uses
