"""INT8 models for OpenVINO, made by NNCF. Its telemetry is off, since `tensorgate.core` bars that module."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino as ov

from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.cli.measuring.tuning.quantization.quantizer import Quantizer, check_layers
from tensorgate.config.specs import ModelSpec
from tensorgate.core.tensors import Array, Tensors

_LAYERS = ("Convolution", "GroupConvolution", "MatMul")


def quantizers(file: Path, feeds: Sequence[Tensors]) -> list[Quantizer]:
    return [NncfQuantizer(file, feeds)]


class NncfQuantizer(Quantizer):
    """Fixes each tensor's scale from the calibration inputs, in a transformer after SmoothQuant."""

    name = "nncf"
    runtime = "openvino"
    file_name = "openvino_model.xml"

    def __init__(self, file: Path, feeds: Sequence[Tensors]) -> None:
        super().__init__(feeds)
        self._model = Compiler(file, ModelSpec(name=file.stem), 1).read()
        nodes = self._model.get_ordered_ops()
        layers = [node for node in nodes if node.get_type_name() in _LAYERS]
        self.layers = {node.friendly_name: _weights(node) for node in layers}
        check_layers(self.layers, any(node.get_type_name() == "FakeQuantize" for node in nodes))
        self._is_transformer = 2 * sum(node.get_type_name() == "MatMul" for node in layers) > len(layers)

    def write(self, file: Path, keep: Collection[str]) -> Collection[str]:
        nncf.disable_logging()
        with redirect_stdout(io.StringIO()):  # its progress bars
            model = nncf.quantize(
                self._model.clone(),
                nncf.Dataset(self._feeds),
                subset_size=len(self._feeds),
                model_type=nncf.ModelType.TRANSFORMER if self._is_transformer else None,
                ignored_scope=nncf.IgnoredScope(names=list(keep), validate=False),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    overflow_fix=nncf.OverflowFix.ENABLE  # see WEIGHT_LIMIT
                ),
            )
        ov.save_model(model, file, compress_to_fp16=False)
        return keep

    def _sums_by_batch_size(self, layers: Collection[str]) -> bool:
        return True  # it compiles a kernel for each shape

    def _layer_inputs(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        model = self._model.clone()
        layers = [node for node in model.get_ordered_ops() if node.friendly_name in self.layers]
        probe = ov.Model([ov.op.Result(node.input_value(0)) for node in layers], model.get_parameters())
        compiled = ov.compile_model(
            probe, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY", "ENABLE_CPU_PINNING": "NO"}
        )
        for feed in feeds:
            yield {node.friendly_name: x for node, x in zip(layers, compiled(feed).to_tuple(), strict=True)}


def _weights(layer: Any) -> Array | None:
    node = layer.input_value(1).get_node()
    if node.get_type_name() == "Convert":  # from FP16
        node = node.input_value(0).get_node()
    if node.get_type_name() != "Constant" or node.data.dtype.kind != "f" or node.data.ndim < 2:
        return None
    weights: Array = node.data
    if layer.get_type_name() == "MatMul" and not layer.get_attributes()["transpose_b"]:
        weights = np.moveaxis(weights, -1, 0)
    return weights.reshape(len(weights), -1)
