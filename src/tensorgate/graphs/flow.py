"""The scheduler's rules: when a node fires, when it must wait, and when a graph is done. No I/O, no threads.

Each stream has a bound, the lowest timestamp that it may still carry. A node that waits for all of its inputs
fires at a timestamp once every input either has a packet there or has a bound above it.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from tensorgate.errors import FailedPrecondition, Overloaded
from tensorgate.graphs.wiring import Wiring

FIRST, LAST = -(2**63) + 3, 2**63 - 4
"""The range of timestamps, which is MediaPipe's."""
_CLOSED = 2**63

FULL_BYTES = 64 * 2**20
"""A queue that holds this much is full, however few its packets."""
MAX_PACKETS, MAX_BYTES = 100_000, 2**30
"""A full queue grows only to avoid a deadlock, and never past these."""


class Firing(NamedTuple):
    node: int
    timestamp: int
    inputs: dict[str, Any] | None
    """By port. None lets a paused node go on."""


class _NodeQueues(NamedTuple):
    """One node, with its inputs as numbers of queues."""

    inputs: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    waits: bool
    keeps_time: bool
    outputs: tuple[str, ...]
    fills: tuple[int, ...]
    """The queues that hold the node back when they are full."""


class QueueLayout:
    """A graph's wiring as numbered queues, one for each input of a node, which all of its flows share.

    The last queue is the client's, for all public outputs.
    """

    def __init__(self, wiring: Wiring, keeps_time: Collection[int]) -> None:
        """The nodes in `keeps_time` emit only at the timestamp of their inputs, so bounds pass through."""
        edges = [(index, port) for index, node in enumerate(wiring.nodes) for port in node.inputs]
        number = {edge: queue for queue, edge in enumerate(edges)}
        self.owners = [index for index, _ in edges]
        self.ports = [port for _, port in edges]
        self.back_edges = [q for q, (i, port) in enumerate(edges) if port in wiring.nodes[i].back_edges]
        self.inputs = tuple(wiring.inputs)
        self.public = frozenset(wiring.outputs)
        self.limit = min(wiring.max_queue or MAX_PACKETS, MAX_PACKETS)
        streams = [*wiring.inputs, *(name for node in wiring.nodes for name in node.outputs.values())]
        self.readers: dict[str, list[int]] = {name: [] for name in streams}
        for queue, (index, port) in enumerate(edges):
            self.readers[wiring.nodes[index].inputs[port]].append(queue)
        back = frozenset(self.back_edges)

        def fills(names: Collection[str]) -> tuple[int, ...]:
            forward = [queue for name in names for queue in self.readers[name] if queue not in back]
            return tuple(forward if self.public.isdisjoint(names) else [*forward, len(edges)])

        self.fed = tuple({*fills(self.inputs), len(edges)})
        """The queues that hold the client back. Its own is one, since refusals go there too."""
        self.steps = []
        for index, node in enumerate(wiring.nodes):
            groups = [tuple(number[index, port] for port in group) for group in node.groups()]
            groups.sort(key=lambda group: not back.issuperset(group))
            inputs = tuple(number[index, port] for port in node.inputs)
            outputs = tuple(node.outputs.values())
            self.steps.append(
                _NodeQueues(
                    inputs, tuple(groups), not node.immediate, index in keeps_time, outputs, fills(outputs)
                )
            )
        self.loops = back
        self.sources = [index for index, step in enumerate(self.steps) if step.outputs and not step.inputs]


class Flow:
    """The packets and timestamp bounds of one run of a graph, which decide what fires next.

    After any other change, call `next` until it gives None. It has no lock, so its owner must hold one.
    """

    def __init__(self, layout: QueueLayout) -> None:
        count = len(layout.owners) + 1
        self._layout = layout
        self._queues: list[deque[tuple[int, Any, int]]] = [deque() for _ in range(count)]
        self._bytes = [0] * count
        self._queue_bounds = [FIRST] * count
        self._bounds = dict.fromkeys(layout.readers, FIRST)
        self._awake = set(layout.sources)
        """The nodes whose inputs have changed since they were last looked at."""
        self._held: set[int] = set()
        """Those that would run if there were room for their outputs."""
        self._running: set[int] = set()
        self._paused: set[int] = set()
        self._loops_closed = 0
        self._inputs_closed = False
        self.outputs = self._queues[-1]

    @property
    def has_room(self) -> bool:
        """Whether the client's next message should be taken."""
        return not self._full(self._layout.fed) or (self._stalled() and not self._held)

    @property
    def done(self) -> bool:
        return self._inputs_closed and not (self._running or self._held or self._awake)

    def feed(self, values: Mapping[str, Any], timestamp: int) -> None:
        """Send all of a client's packets or, if the timestamp is too old for any, none."""
        for stream in values:
            self._check(stream, timestamp)
        for stream, value in values.items():
            self.send(stream, timestamp, value)

    def send(self, stream: str, timestamp: int, value: Any) -> None:
        self._check(stream, timestamp)
        self._bounds[stream] = bound = timestamp + 1
        size = _size(value)
        layout = self._layout
        for queue in layout.readers[stream]:
            if self._queue_bounds[queue] != _CLOSED:  # else a back edge, whose loop has been ended
                self._put(queue, stream, (timestamp, value, size))
                self._queue_bounds[queue] = bound
                self._awake.add(layout.owners[queue])
        if stream in layout.public:
            self._put(-1, stream, (timestamp, (stream, value), size))

    def notify(self, notice: Any) -> None:
        """Queue something for the client that belongs to no stream."""
        self.outputs.append((0, (None, notice), 0))

    def take(self) -> tuple[str | None, int, Any]:
        """The oldest of `outputs`: its stream, timestamp and value."""
        timestamp, (stream, value), size = self.outputs.popleft()
        self._bytes[-1] -= size
        self._release()
        return stream, timestamp, value

    def close_inputs(self) -> None:
        self._inputs_closed = True
        self._raise_bounds(self._layout.inputs, _CLOSED)

    def finish(self, node: int) -> None:
        self._running.discard(node)
        self._paused.discard(node)
        self._held.discard(node)
        self._awake.add(node)

    def pause(self, node: int) -> None:
        """A node has more to emit in this firing, and waits for room."""
        self.finish(node)
        self._paused.add(node)

    def next(self) -> Firing | None:
        """A node to run now. It runs until `finish` or `pause`."""
        while True:
            while self._awake:
                if (node := self._awake.pop()) not in self._running and (firing := self._try(node)):
                    return firing
            if self._held:
                if not self._stalled():
                    return None
                # Every node waits for another, so one queue has to grow: the shortest, to be fair.
                return self._try(min(self._held, key=self._backlog), force=True)
            if self._running or not self._inputs_closed or not self._end_a_loop():
                return None

    def _try(self, node: int, force: bool = False) -> Firing | None:
        step = self._layout.steps[node]
        timestamp = 0
        group: tuple[int, ...] = ()
        if node not in self._paused:
            self._pass_bounds(step)
            if not (ready := self._ready(step)):
                return None
            timestamp, group = ready
        if not force and self._full(step.fills):
            self._held.add(node)
            return None
        self._held.discard(node)
        self._paused.discard(node)
        self._running.add(node)
        if not group:
            return Firing(node, timestamp, None)
        inputs = {}
        for queue in group:
            if (packets := self._queues[queue]) and packets[0][0] == timestamp:
                _, inputs[self._layout.ports[queue]], size = packets.popleft()
                self._bytes[queue] -= size
        self._release()
        return Firing(node, timestamp, inputs)

    def _ready(self, step: _NodeQueues) -> tuple[int, tuple[int, ...]] | None:
        """The earliest group that can fire. One of back edges comes first, so a loop ends before the next."""
        best = None
        for group in step.groups:
            earliest = unsettled = _CLOSED
            for queue in group:
                if packets := self._queues[queue]:
                    earliest = min(earliest, packets[0][0])
                elif step.waits:
                    unsettled = min(unsettled, self._queue_bounds[queue])
            if earliest < unsettled:
                if self._layout.loops.issuperset(group):
                    return earliest, group
                if best is None or earliest < best[0]:
                    best = earliest, group
        return best

    def _pass_bounds(self, step: _NodeQueues) -> None:
        bound = _CLOSED
        for queue in step.inputs:
            packets = self._queues[queue]
            bound = min(bound, packets[0][0] if packets else self._queue_bounds[queue])
        if step.keeps_time or bound == _CLOSED:
            self._raise_bounds(step.outputs, bound)

    def _raise_bounds(self, streams: Iterable[str], bound: int) -> None:
        for stream in streams:
            if bound > self._bounds[stream]:
                self._bounds[stream] = bound
                for queue in self._layout.readers[stream]:
                    self._queue_bounds[queue] = max(bound, self._queue_bounds[queue])
                    self._awake.add(self._layout.owners[queue])

    def _end_a_loop(self) -> bool:
        """Nothing else will close a back edge. Upstream ones go first, as their end may feed a later loop."""
        if self._loops_closed == len(self._layout.back_edges):
            return False
        queue = self._layout.back_edges[self._loops_closed]
        self._loops_closed += 1
        self._queue_bounds[queue] = _CLOSED
        self._awake.add(self._layout.owners[queue])
        return True

    def _check(self, stream: str, timestamp: int) -> None:
        if not self._bounds[stream] <= timestamp <= LAST:
            raise FailedPrecondition(
                f"stream {stream!r} got timestamp {timestamp}; timestamps must rise, "
                f"and it takes {self._bounds[stream]} to {LAST}"
            )

    def _put(self, queue: int, stream: str, packet: tuple[int, Any, int]) -> None:
        packets = self._queues[queue]
        if len(packets) >= MAX_PACKETS or self._bytes[queue] >= MAX_BYTES:
            raise Overloaded(
                f"{len(packets)} packets ({self._bytes[queue]} bytes) of stream {stream!r} wait for another "
                "input of the same node; send inputs that belong together with the same timestamp"
            )
        packets.append(packet)
        self._bytes[queue] += packet[2]

    def _full(self, queues: Iterable[int]) -> bool:
        for queue in queues:
            if len(self._queues[queue]) >= self._layout.limit or self._bytes[queue] >= FULL_BYTES:
                return True
        return False

    def _stalled(self) -> bool:
        """Whether waiting would change nothing: no node is at work, and the client is not behind."""
        return not self._running and not self._full((-1,))

    def _backlog(self, node: int) -> int:
        return max(len(self._queues[queue]) for queue in self._layout.steps[node].fills)

    def _release(self) -> None:
        if self._held:
            self._awake |= self._held
            self._held.clear()


def _size(value: Any) -> int:
    if isinstance(value, bytes | str):
        return len(value)
    return sum(map(_size, value)) if type(value) is list else getattr(value, "nbytes", 0)
