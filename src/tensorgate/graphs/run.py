"""Runs one flow: its nodes on threads or on the event loop, and its client on the loop.

Whoever changes the flow also starts what that made ready. So a thread that finishes one firing goes on
to the next, and the loop hears only of outputs. An idle run holds no thread and no task.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from tensorgate.core.servable import NOTHING, Call
from tensorgate.errors import FailedPrecondition
from tensorgate.graphs.calculator import Context
from tensorgate.graphs.flow import Flow
from tensorgate.graphs.loaded import LoadedGraph


class GraphRun:
    """One request or stream on its way through a graph.

    Call `open`, then `feed` it packets and `receive` its outputs, and call `end` last of all, whatever has
    happened. These methods belong to the event loop; the firings that they start may run on threads.
    """

    def __init__(self, loaded: LoadedGraph, call: Call) -> None:
        self._loaded = loaded
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._flow = Flow(loaded.layout)
        self._contexts = [Context(node, call, self._pause) for node in range(len(loaded.calculators))]
        self._jobs: deque[Context] = deque()
        self._busy: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._paused: dict[int, asyncio.Future[None]] = {}
        self._reader: asyncio.Future[None] | None = None
        self._feeder: asyncio.Future[None] | None = None
        self._stopped = self._ended = False
        self.error: BaseException | None = None

    def open(self, side_packets: Mapping[str, Any]) -> None:
        if not self._loaded.opening:
            return
        known = dict(side_packets)
        for index in self._loaded.opening:
            calculator, context = self._loaded.calculators[index], self._contexts[index]
            node = calculator.node
            wanted = {
                port: name for port, name in node.side_inputs.items() if port not in calculator.supplied
            }
            if missing := [name for name in wanted.values() if name not in known]:
                raise FailedPrecondition(
                    f"node {node.name!r} needs the side packet {missing[0]!r}; send it as a request parameter"
                )
            context.side = {port: known[name] for port, name in wanted.items()}
            made = calculator.open(context)
            known |= {name: made[port] for port, name in node.side_outputs.items()}

    def feed(self, values: Mapping[str, Any], timestamp: int, last: bool = False) -> None:
        with self._lock:
            self._flow.feed(values, timestamp)
            if last:
                self._flow.close_inputs()
            self._advance()

    def notify(self, notice: Any) -> None:
        """`receive` will give this, with no stream, after the outputs so far."""
        with self._lock:
            self._flow.notify(notice)
            self._advance()

    def close_inputs(self) -> None:
        with self._lock:
            self._flow.close_inputs()
            self._advance()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._stop(error)
            self._advance()

    async def room(self) -> None:
        """Wait until the graph wants more input. Once it has failed, that is never."""
        with self._lock:
            if self._flow.has_room and not self._stopped:
                return
            self._feeder = waiter = self._loop.create_future()
        await waiter

    async def receive(self) -> tuple[str | None, int, Any] | None:
        """The next output, or None after the last. A failure is raised after the outputs that preceded it."""
        flow = self._flow
        while True:
            with self._lock:
                if flow.outputs:
                    output = flow.take()
                    self._advance()
                    return output
                if self.error:
                    raise self.error
                if flow.done:
                    return None
                self._reader = waiter = self._loop.create_future()
            await waiter

    def end(self) -> None:
        """Nothing more will start. A node that is at work on a thread is cleaned up when it returns."""
        with self._lock:
            self._stopped = self._ended = True
            self._reader = self._feeder = None
            for context in self._contexts:
                if context.node not in self._busy:
                    self._clean_up(context)
        for task in self._tasks:
            self._loop.call_soon(task.cancel)  # once it has begun, or it would skip its clean-up

    def _work(self) -> bool:
        """On a thread: make one firing, and say whether another is waiting for this thread."""
        context = self._jobs.popleft()
        error = None if self._stopped else self._loaded.process(context)
        with self._lock:
            self._complete(context, error)
            return self._advance(spare_thread=True)

    def _start_task(self, context: Context) -> None:
        self._tasks.add(task := self._loop.create_task(self._process_on_loop(context)))
        task.add_done_callback(self._tasks.discard)

    async def _process_on_loop(self, context: Context) -> None:
        error = None
        try:
            if not self._stopped:
                await self._loaded.calculators[context.node].process(context)  # type: ignore[misc]
        except (Exception, asyncio.CancelledError) as raised:
            error = None if self._ended else self._loaded.client_error(context, raised)
        with self._lock:
            self._complete(context, error)
            self._advance()

    async def _pause(self, context: Context) -> None:
        with self._lock:
            self._paused[context.node] = waiter = self._loop.create_future()
            if self._deliver(context):
                self._flow.pause(context.node)
            self._advance()
        await waiter

    # The rest are called with the lock held.

    def _advance(self, spare_thread: bool = False) -> bool:
        """Start what is ready, and wake who can go on. Returns whether the spare thread got a job."""
        flow, loaded, used = self._flow, self._loaded, False
        while not self._stopped and (firing := flow.next()):
            node, timestamp, inputs = firing
            if inputs is None:
                self._on_loop(_wake, self._paused.pop(node))
                continue
            context = self._contexts[node]
            context.timestamp, context.inputs = timestamp, inputs
            self._busy.add(node)
            if node in loaded.on_loop:
                self._on_loop(self._start_task, context)
            elif loaded.calculators[node].quick:
                self._complete(context, loaded.process(context))
            else:
                self._jobs.append(context)
                if spare_thread and not used:
                    used = True
                else:
                    loaded.pool.submit(self._work)
        if self._reader and (flow.outputs or self.error or flow.done):
            self._on_loop(_wake, self._reader)
            self._reader = None
        if self._feeder and not self._stopped and flow.has_room:
            self._on_loop(_wake, self._feeder)
            self._feeder = None
        return used

    def _complete(self, context: Context, error: BaseException | None) -> None:
        self._busy.remove(context.node)
        context.inputs = NOTHING
        if self._ended:
            self._clean_up(context)
        elif error:
            self._stop(error)
        elif self._deliver(context):
            self._flow.finish(context.node)

    def _deliver(self, context: Context) -> bool:
        if not self._stopped:
            streams = self._loaded.calculators[context.node].node.outputs
            try:
                for port, timestamp, value in context.emitted:
                    self._flow.send(streams[port], timestamp, value)
            except Exception as error:
                self._stop(self._loaded.client_error(context, error))
        context.emitted.clear()
        return not self._stopped

    def _stop(self, error: BaseException) -> None:
        self._stopped = True
        self.error = self.error or error

    def _clean_up(self, context: Context) -> None:
        context._pause = None  # a cycle, which would keep the run's packets until a garbage collection
        self._loaded.finish(context)

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, argument)


class SingleFiring:
    """A unary call to a graph of one node, which is the commonest call and needs no scheduler.

    It is used as a `GraphRun` is, but is fed only once, and only where `LoadedGraph.fires_once`.
    """

    def __init__(self, loaded: LoadedGraph, call: Call) -> None:
        self._loaded = loaded
        self._node = loaded.calculators[0].node
        self._context = Context(0, call)
        self._loop = asyncio.get_running_loop()
        self._fired: asyncio.Future[None] = self._loop.create_future()
        self._ended = False
        self.error: BaseException | None = None

    def open(self, side_packets: Mapping[str, Any]) -> None:
        pass

    def feed(self, values: Mapping[str, Any], timestamp: int, last: bool) -> None:
        self._context.timestamp = timestamp
        self._context.inputs = {port: values[stream] for port, stream in self._node.inputs.items()}
        self._loaded.pool.submit(self._work)

    async def receive(self) -> tuple[str | None, int, Any] | None:
        await self._fired
        if self.error:
            raise self.error
        while self._context.emitted:
            port, timestamp, value = self._context.emitted.pop(0)
            if (stream := self._node.outputs[port]) in self._loaded.layout.public:
                return stream, timestamp, value
        return None

    def fail(self, error: BaseException) -> None:
        self.error = error

    def end(self) -> None:
        self._ended = True

    def _work(self) -> bool:
        if not self._ended:
            self.error = self._loaded.process(self._context)
            self._loaded.finish(self._context)
        if not self._ended:
            self._loop.call_soon_threadsafe(_wake, self._fired)
        return False


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
