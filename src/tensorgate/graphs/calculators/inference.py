"""The pair of nodes that calls another servable: a model in any runtime, a pipeline or a graph."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Struct

from tensorgate.core.servable import Call, NotDescribed, lease_described
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError, FailedPrecondition, InvalidArgument, NotFound
from tensorgate.graphs.calculator import TENSOR, TENSORS, Calculator, Context, Host
from tensorgate.graphs.pyovms import as_array
from tensorgate.graphs.wiring import Node, tag_of

_SESSION = "SESSION"
_LIST_TAGS = ("OVTENSORS", "TENSORS", "TFLITE_TENSORS")

MAX_DEPTH = 16
"""Graphs within graphs. It stops one that calls itself."""
_depth = ContextVar("depth", default=0)


class _Target(NamedTuple):
    name: str
    version: int | None
    depth: int


class OpenVINOModelServerSessionCalculatorOptions(Struct):
    servable_name: str
    servable_version: str = ""
    service_url: str = ""
    server_config: str = ""


class ModelSession(Calculator):
    """The node that names a servable. It pins no version, so a long stream follows the model's updates."""

    Options = OpenVINOModelServerSessionCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect(side_outputs=[_SESSION])
        version = node.options.servable_version.strip()
        self._model = node.options.servable_name, (int(version) if version.isdecimal() else 0) or None
        self.member = self._model
        self._lease = host.lease

    def open(self, context: Context) -> dict[str, _Target]:
        if (depth := _depth.get()) >= MAX_DEPTH:
            raise FailedPrecondition(f"graphs call each other more than {MAX_DEPTH} deep; is there a cycle?")
        try:
            with suppress(NotDescribed), self._lease(*self._model):
                pass
        except NotFound as error:
            raise FailedPrecondition(f"the graph needs a model that is not being served: {error}") from None
        return {_SESSION: _Target(*self._model, depth)}


class OpenVINOInferenceCalculatorOptions(Struct):
    tag_to_input_tensor_names: dict[str, str] = {}
    tag_to_output_tensor_names: dict[str, str] = {}
    input_order_list: list[str] = []
    output_order_list: list[str] = []


class Inference(Calculator):
    """The node that calls a session's servable, once for each timestamp, with the graph's deadline."""

    Options = OpenVINOInferenceCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        options = node.options
        if not node.inputs or not node.outputs:
            raise ConfigError("it needs at least one input_stream and one output_stream")
        self.expect(_kinds(node.inputs), _kinds(node.outputs), side_inputs=[_SESSION])
        self._inputs = _names(
            "input", self.takes, options.tag_to_input_tensor_names, options.input_order_list
        )
        self._outputs = _names(
            "output", self.gives, options.tag_to_output_tensor_names, options.output_order_list
        )
        self._lease = host.lease

    def open(self, context: Context) -> dict[str, object]:
        if not isinstance(context.side[_SESSION], _Target):
            raise FailedPrecondition(f"the SESSION of node {self.node.name!r} must come from a session node")
        return {}

    async def process(self, context: Context) -> None:
        outer = context.call
        call = Call(deadline=outer.deadline, trace=outer.trace, priority=outer.priority)
        name, version, depth = context.side[_SESSION]
        _depth.set(depth + 1)
        with await lease_described(self._lease, name, version, call) as model:
            outputs = await model.infer(self._gather(context, list(model.description.signature().inputs)))
        for port, names in self._outputs.items():
            if unknown := [each for each in names if each not in outputs]:
                raise InvalidArgument(f"model {name!r} has no output {unknown[0]!r}; it has {list(outputs)}")
            if not names and len(outputs) > 1:
                raise InvalidArgument(
                    f"model {name!r} has outputs {list(outputs)}; give an output_order_list"
                )
            arrays = [outputs[each] for each in names or outputs]
            context.emit(port, arrays if self.gives[port] == TENSORS else arrays[0])

    def _gather(self, context: Context, declared: list[str]) -> Tensors:
        inputs: Tensors = {}
        for port, names in self._inputs.items():
            if (value := context.inputs.get(port)) is None:
                raise InvalidArgument(
                    f"stream {self.node.inputs[port]!r} has no packet at {context.timestamp}"
                )
            values = value if self.takes[port] == TENSORS else [value]
            if not names and len(declared) > 1:
                raise InvalidArgument(f"the model has inputs {declared}; give an input_order_list")
            if len(values) != len(names := names or declared):
                raise InvalidArgument(f"it got a list of {len(values)} tensors for the inputs {names}")
            inputs.update(zip(names, map(as_array, values), strict=True))
        return inputs


def _kinds(ports: Mapping[str, str]) -> dict[str, str]:
    return {port: TENSORS if port.startswith(_LIST_TAGS) else TENSOR for port in ports}


def _names(
    side: str, kinds: Mapping[str, str], by_tag: Mapping[str, str], order: list[str]
) -> dict[str, list[str]]:
    """The model's tensors behind each port. An empty list stands for the model's only one."""
    if by_tag and order:
        raise ConfigError(f"it has both tag_to_{side}_tensor_names and {side}_order_list; keep one")
    names = {}
    for port, kind in kinds.items():
        tag = tag_of(port)
        names[port] = order if kind == TENSORS and tag not in by_tag else [by_tag.get(tag, tag)]
    return names
