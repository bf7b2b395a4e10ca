"""What a calculator is: the code behind a node. Packages add their own through an entry point."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from tensorgate.core.servable import NOTHING, Call, Leaser
from tensorgate.errors import ConfigError
from tensorgate.graphs.wiring import Node

TENSOR = "a tensor"
"""An array, an image or a `pyovms.Tensor`. Read it with `tensorgate.graphs.pyovms.as_array`."""
TENSORS = "a list of tensors"


class Host(NamedTuple):
    """What the server lends to a calculator."""

    folder: Path
    """What paths in its options are relative to."""
    lease: Leaser


class Context:
    """One node in one request or stream."""

    __slots__ = ("_pause", "call", "emitted", "inputs", "node", "side", "state", "timestamp")

    def __init__(
        self, node: int, call: Call, pause: Callable[["Context"], Awaitable[None]] | None = None
    ) -> None:
        self.node = node
        self.call = call
        self.side: Mapping[str, Any] = NOTHING
        """Its input side packets, by port."""
        self.state: Any = None
        """For the calculator to keep anything between firings."""
        self.inputs: Mapping[str, Any] = NOTHING
        """The packets of this firing, by port. Empty inputs are left out."""
        self.timestamp = 0
        self.emitted: list[tuple[str, int, Any]] = []
        self._pause = pause

    def emit(self, port: str, value: Any, timestamp: int | None = None) -> None:
        """Send a packet when this firing ends. Nothing may write to `value` afterwards."""
        self.emitted.append((port, self.timestamp if timestamp is None else timestamp, value))

    async def flush(self) -> None:
        """For an `async def process`: send what has been emitted, and wait for room for more."""
        if self._pause:
            await self._pause(self)


class Calculator:
    """The code behind one node of a graph. A subclass must define `process`.

    It is built once when the graph loads, and shared by all of its requests, which may run at the same time.
    What belongs to one request goes in `Context.state`.
    """

    Options: ClassVar[type[Struct] | None] = None
    """Its options. A graph names them `mediapipe.` and the name of this class."""
    supplied: ClassVar[Collection[str]] = ()
    """Ports of side packets that a graph may connect, and that nothing has to produce."""
    keeps_time: ClassVar[bool] = True
    """It emits only at the timestamp of its inputs, so no node need wait for it when it emits nothing."""
    quick: ClassVar[bool] = False
    """`process` takes microseconds whatever the input, and needs no thread."""

    takes: Mapping[str, str] = NOTHING
    """By port, what its input streams carry, like `gives`. Ports that are left out match anything."""
    gives: Mapping[str, str] = NOTHING
    member: tuple[str, int | None] | None = None
    """The name and version of a servable that it calls, without which the graph is not ready."""

    def __init__(self, node: Node, host: Host) -> None:
        """Raises `ConfigError` if the node cannot work as it is written."""
        self.node = node

    def open(self, context: Context) -> Mapping[str, Any]:
        """Begin a request or stream, without blocking. Returns its output side packets, by port."""
        return NOTHING

    def process(self, context: Context) -> Awaitable[None] | None:
        """One firing. A plain method runs on a thread. An `async` one runs on the loop, until cancelled."""
        raise NotImplementedError

    def finish(self, context: Context) -> None:
        """The request or stream has ended, in whatever way. Called on a thread, if there is a `state`."""

    def close(self) -> None:
        """The graph is being unloaded."""

    def expect(
        self,
        takes: Mapping[str, str] = NOTHING,
        gives: Mapping[str, str] = NOTHING,
        side_inputs: Collection[str] = (),
        side_outputs: Collection[str] = (),
    ) -> None:
        """Declare exactly the ports that the node must connect."""
        self.takes, self.gives = takes, gives
        for field, ports, wanted in (
            ("input_stream", self.node.inputs, takes),
            ("output_stream", self.node.outputs, gives),
            ("input_side_packet", self.node.side_inputs, side_inputs),
            ("output_side_packet", self.node.side_outputs, side_outputs),
        ):
            if set(ports) != set(wanted):
                raise ConfigError(f"its {field} tags are {list(ports)}; expected {list(wanted)}")
