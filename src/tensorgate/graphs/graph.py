"""A graph as a servable: one run for each request or stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorgate.config.graphs import TIMESTAMP
from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    NOTHING,
    Call,
    Description,
    Diagram,
    Message,
    Servable,
    Signature,
)
from tensorgate.core.tensors import Array, Tensors, TensorSpec
from tensorgate.errors import Error, InvalidArgument, Overloaded, brief
from tensorgate.graphs.boundary import Converter, http_request
from tensorgate.graphs.flow import FIRST, LAST
from tensorgate.graphs.loaded import LoadedGraph
from tensorgate.graphs.pyovms import Tensor, for_client
from tensorgate.graphs.run import GraphRun, SingleFiring

MAX_RUNS = 10_000
"""Requests and streams that one graph has open."""

_UNTYPED = TensorSpec(np.dtype(np.void), ())


class Graph(Servable):
    """A servable that gives each request or stream a run of its own through the graph's nodes.

    At most `MAX_RUNS` are open at once. The graph owns `resources`, and closes them with itself.
    """

    def __init__(
        self,
        loaded: LoadedGraph,
        inputs: Mapping[str, Converter],
        diagram: Diagram,
        stats: Stats,
        resources: ExitStack,
    ) -> None:
        self._loaded = loaded
        self._inputs = inputs
        self._outputs = sorted(loaded.layout.public)
        self._stats = stats
        self._resources = resources
        self._open = 0
        signature = Signature(
            dict.fromkeys(inputs, _UNTYPED), dict.fromkeys(self._outputs, _UNTYPED), strict=False, typed=False
        )
        members = tuple(each.member for each in loaded.calculators if each.member)
        self._description = Description(
            {DEFAULT_SIGNATURE: signature},
            "graph",
            sessions=True,
            takes_http=http_request in inputs.values(),
            members=members,
            diagram=diagram,
        )

    @property
    def description(self) -> Description:
        return self._description

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        """The first packet of each output, once the graph has run to its end."""
        first: dict[Any, Any] = {}
        run = (SingleFiring if self._loaded.fires_once else GraphRun)(self._loaded, call)
        began = self._begin(run, call, inputs)
        try:
            while output := await run.receive():
                first.setdefault(output[0], output)
            if len(first) < len(self._outputs):
                missing = [name for name in self._outputs if name not in first]
                run.fail(error := InvalidArgument(f"the graph ended without producing {missing}"))
                raise error
            call.reply = {TIMESTAMP: first[self._outputs[-1]][1]}
            outputs = dict([_output(name, first[name][2]) for name in self._outputs])
            if len(outputs) < len(self._outputs):  # one tensor reached two streams, or two share a name
                outputs = {name: for_client(first[name][2]) for name in self._outputs}
            self._count("responses", call)
            return outputs
        finally:
            self._end(run, call, began)

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        """Every packet that one request leads to."""
        began = self._begin(run := GraphRun(self._loaded, call), call, inputs)
        try:
            while output := await run.receive():
                call.reply = {TIMESTAMP: output[1]}
                yield self._response(output, call).tensors
        finally:
            self._end(run, call, began)

    async def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        began = self._begin(run := GraphRun(self._loaded, call), call)
        feeder = asyncio.create_task(self._feed(run, messages, call))
        try:
            while output := await run.receive():
                yield output[2] if output[0] is None else self._response(output, call)
        finally:
            feeder.cancel()
            self._end(run, call, began)

    def outage(self) -> str | None:
        return self._loaded.runs.outage()

    def close(self) -> None:
        self._resources.close()

    async def _feed(self, run: GraphRun, messages: AsyncIterator[Message | Error], call: Call) -> None:
        latest = FIRST
        try:
            async for message in messages:
                try:
                    if isinstance(message, Error):
                        raise message
                    timestamp = _timestamp(message.timestamp, latest)
                    run.feed(self._packets(message.tensors), timestamp)
                except Overloaded:
                    raise
                except Error as error:
                    self._count("rejected", call)
                    # Its tracebacks would hold the whole message for as long as the client does not read.
                    error.__context__ = error.__cause__ = None
                    run.notify(error.with_traceback(None))
                else:
                    self._count("accepted", call)
                    latest = max(latest, timestamp)
                del message  # an idle stream must not hold its last frame
                await run.room()
        except Exception as error:
            run.fail(error)
        else:
            run.close_inputs()

    def _begin(self, run: GraphRun | SingleFiring, call: Call, inputs: Tensors | None = None) -> float:
        """With `inputs`, they are all that the run will get. Returns the time."""
        began, parameters = time.monotonic(), call.parameters or NOTHING
        try:
            if self._open >= MAX_RUNS:
                raise Overloaded(f"the graph has {MAX_RUNS} requests and streams open; try again later")
            run.open(parameters)
            if inputs is not None:
                packets = self._packets(inputs)
                if len(packets) < len(self._inputs):
                    missing = next(name for name in self._inputs if name not in packets)
                    raise InvalidArgument(f"input {missing!r} is missing; expected {list(self._inputs)}")
                run.feed(packets, _timestamp(parameters.get(TIMESTAMP)), last=True)
        except BaseException:
            run.end()
            self._count("rejected", call)
            raise
        with self._stats.lock:
            self._open += 1
            self._stats.counts[OPEN_RUNS] += 1
            self._stats.counts["accepted", call.via] += inputs is not None
        return began

    def _end(self, run: GraphRun | SingleFiring, call: Call, began: float) -> None:
        run.end()
        with self._stats.lock:
            self._open -= 1
            self._stats.counts[OPEN_RUNS] -= 1
            if run.error:
                self._stats.counts["graph_error", call.via] += 1
            else:
                self._stats.histograms["graph_processing", call.via].add(time.monotonic() - began)

    def _packets(self, tensors: Tensors) -> dict[str, Any]:
        packets = {}
        for name, array in tensors.items():
            if (convert := self._inputs.get(name)) is None:
                raise InvalidArgument(f"there is no input {brief(name)}; expected {list(self._inputs)}")
            try:
                packets[name] = convert(name, array)
            except InvalidArgument as error:
                raise InvalidArgument(f"input {name!r}: {error}") from None
        return packets

    def _response(self, output: tuple[Any, int, Any], call: Call) -> Message:
        stream, timestamp, value = output
        self._count("responses", call)
        return Message(dict([_output(stream, value)]), timestamp)

    def _count(self, what: str, call: Call) -> None:
        with self._stats.lock:
            self._stats.counts[what, call.via] += 1


def _output(stream: str, value: Any) -> tuple[str, Array]:
    return value.name if isinstance(value, Tensor) else stream, for_client(value)


def _timestamp(given: object, after: int = FIRST) -> int:
    if given is None:
        return max(time.time_ns() // 1000, after + 1)
    if type(given) is not int or not FIRST <= given <= LAST:
        raise InvalidArgument(f"{TIMESTAMP} is {brief(given)}; expected an integer from {FIRST} to {LAST}")
    return given
