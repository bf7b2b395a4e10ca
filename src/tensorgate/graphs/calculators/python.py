"""Runs a user's `OvmsPythonModel`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError
from tensorgate.graphs import pyovms
from tensorgate.graphs.calculator import TENSOR, Calculator, Context, Host
from tensorgate.graphs.flow import FIRST
from tensorgate.graphs.wiring import Node

log = logging.getLogger(__name__)

LOOPBACK = "LOOPBACK"
_LOOPBACK_RECIPE = (
    'LOOPBACK:loopback as an input_stream and an output_stream, input_stream_info { tag_index: "LOOPBACK:0" '
    "back_edge: true }, and a SyncSetInputStreamHandler with a sync_set of LOOPBACK:0 alone"
)
_END = object()


class PythonExecutorCalculatorOptions(Struct):
    handler_path: str


@dataclass(slots=True)
class _Loop:
    items: Iterator[Any] | None = None
    clock: int = FIRST
    """The lowest timestamp left. A generator's items may have used up that of the next input."""


class PythonExecutor(Calculator):
    """The node that calls a user's handler.

    A generator takes one step each time that its loopback wakes it, so full queues stop it between items.
    """

    Options = PythonExecutorCalculatorOptions
    supplied = ("PYTHON_NODE_RESOURCES",)
    keeps_time = False

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self._inputs = sorted((port, name) for port, name in node.inputs.items() if port != LOOPBACK)
        self._ports = {name: port for port, name in node.outputs.items() if port != LOOPBACK}
        self._loops = LOOPBACK in node.inputs or LOOPBACK in node.outputs
        if not self._inputs or not self._ports:
            raise ConfigError("a Python node needs at least one input_stream and one output_stream")
        if self._loops and not (
            node.inputs.get(LOOPBACK) == node.outputs.get(LOOPBACK)
            and LOOPBACK in node.back_edges
            and (LOOPBACK,) in node.groups()
        ):
            raise ConfigError(f"its loopback is incomplete; it needs {_LOOPBACK_RECIPE}")
        self.takes = {port: TENSOR for port, _ in self._inputs}
        self.gives = dict.fromkeys(self._ports.values(), TENSOR)
        with ExitStack() as resources:
            self._load(UserCode(host.folder / node.options.handler_path, {"pyovms": pyovms}), resources)
            self._resources = resources.pop_all()

    def process(self, context: Context) -> None:
        inputs = context.inputs
        if LOOPBACK in inputs:
            self._step(context)
            return
        result = self._handler.execute(
            [pyovms.as_tensor(name, inputs[port]) for port, name in self._inputs if port in inputs]
        )
        if self._loops and context.state is None:
            context.state = _Loop()
        if not isinstance(result, Iterator):
            self._emit(context, result)
        elif self._loops:
            context.state.items = result
            self._step(context)
        else:
            raise TypeError(f"execute is a generator, so its node needs {_LOOPBACK_RECIPE}")

    def finish(self, context: Context) -> None:
        if close := getattr(context.state.items, "close", None):
            close()

    def close(self) -> None:
        self._resources.close()

    def _load(self, code: UserCode, resources: ExitStack) -> None:
        resources.enter_context(code)
        kind = getattr(code.module, "OvmsPythonModel", None)
        if not callable(getattr(kind, "execute", None)):
            raise ConfigError(f"{str(code.file)!r} needs a class OvmsPythonModel with a method execute")
        with code.loading():
            self._handler = code.module.OvmsPythonModel()
            resources.callback(self._finalize)
            if initialize := getattr(self._handler, "initialize", None):
                initialize(
                    {
                        "node_name": self.node.name,
                        "input_names": list(self.node.inputs.values()),
                        "output_names": list(self.node.outputs.values()),
                        "base_path": str(code.file.parent),
                    }
                )

    def _finalize(self) -> None:
        try:
            if finalize := getattr(self._handler, "finalize", None):
                finalize()
        except (Exception, SystemExit):
            log.exception("node %r: finalize failed", self.node.name)

    def _step(self, context: Context) -> None:
        if (item := next(context.state.items, _END)) is _END:
            context.state.items = None
        else:
            context.emit(LOOPBACK, True, self._emit(context, item))

    def _emit(self, context: Context, tensors: Any) -> int:
        """Returns the timestamp that they left at."""
        timestamp = context.timestamp
        if loop := context.state:
            timestamp = max(timestamp, loop.clock)
            loop.clock = timestamp + 1
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"execute gave {type(tensors).__name__}; expected a list of pyovms.Tensor")
        unused = self._ports.copy()
        for tensor in tensors:
            if not isinstance(tensor, pyovms.Tensor):
                raise TypeError(f"execute gave a list with {type(tensor).__name__}; expected pyovms.Tensor")
            if (port := unused.pop(tensor.name, None)) is None:
                raise ValueError(
                    f"execute gave {tensor.name!r}; expected at most one each of {list(self._ports)}"
                )
            context.emit(port, tensor.detached(), timestamp)
        return timestamp
