"""Nodes that only hand packets on."""

from msgspec import Struct

from tensorgate.errors import ConfigError
from tensorgate.graphs.calculator import TENSOR, Calculator, Context, Host
from tensorgate.graphs.pyovms import as_array, as_tensor
from tensorgate.graphs.wiring import Node

_ARRAY, _PYTHON = "OVTENSOR", "OVMS_PY_TENSOR"


class PassThrough(Calculator):
    quick = True

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        if node.inputs.keys() != node.outputs.keys() or node.side_outputs.keys() - node.side_inputs.keys():
            raise ConfigError("its inputs and outputs need the same tags, in the same numbers")

    def open(self, context: Context) -> dict[str, object]:
        return dict(context.side)

    def process(self, context: Context) -> None:
        for port, value in context.inputs.items():
            context.emit(port, value)


class PyTensorOvTensorConverterCalculatorOptions(Struct):
    tag_to_output_tensor_names: dict[str, str] = {}


class TensorConverter(Calculator):
    """Both kinds of tensor are views of the same memory, so nothing is copied."""

    Options = PyTensorOvTensorConverterCalculatorOptions
    quick = True

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        source, target = (_PYTHON, _ARRAY) if _PYTHON in node.inputs else (_ARRAY, _PYTHON)
        self.expect({source: TENSOR}, {target: TENSOR})
        self._name = node.options.tag_to_output_tensor_names.get(_PYTHON, node.outputs[target])

    def process(self, context: Context) -> None:
        if _PYTHON in context.inputs:
            context.emit(_ARRAY, as_array(context.inputs[_PYTHON]))
        else:
            context.emit(_PYTHON, as_tensor(self._name, as_array(context.inputs[_ARRAY])))
