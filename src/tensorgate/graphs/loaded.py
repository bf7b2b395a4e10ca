"""A loaded graph: its queue layout, its calculators and their threads."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from inspect import iscoroutinefunction

from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.scheduling.watchdog import ActiveRuns
from tensorgate.errors import (
    DeadlineExceeded,
    Error,
    Internal,
    InvalidArgument,
    Overloaded,
    TooLarge,
    Unavailable,
)
from tensorgate.graphs.calculator import Calculator, Context
from tensorgate.graphs.flow import QueueLayout
from tensorgate.graphs.wiring import Wiring

log = logging.getLogger(__name__)

_KEEP_THEIR_CODE = (DeadlineExceeded, Overloaded, TooLarge, Unavailable)
"""These tell a client whether to try again. Any other failure of a node is INVALID_ARGUMENT, as in OVMS."""


class LoadedGraph:
    """The calculators, threads and queue layout of one graph, which all of its runs share.

    Its methods may be called from any thread. They turn whatever a calculator raises into an error that a
    client may see, or into a line in the log.
    """

    def __init__(
        self, name: str, wiring: Wiring, calculators: Sequence[Calculator], pool: ThreadPool, hang_s: float
    ) -> None:
        def where(test: Callable[[Calculator], object]) -> list[int]:
            return [index for index, calculator in enumerate(calculators) if test(calculator)]

        self.name = name
        self.calculators = calculators
        self.pool = pool
        self.runs = ActiveRuns(f"graph {name!r}", hang_s, pool.watchdog)
        self.layout = QueueLayout(wiring, set(where(lambda each: each.keeps_time)))
        self.on_loop = frozenset(where(lambda each: iscoroutinefunction(each.process)))
        self.opening = where(
            lambda each: (
                type(each).open is not Calculator.open or set(each.node.side_inputs) - set(each.supplied)
            )
        )
        self.fires_once = (
            len(calculators) == 1
            and not (self.on_loop or self.opening or self.layout.back_edges)
            and len(wiring.nodes[0].groups()) == 1
            and self.layout.public.isdisjoint(wiring.inputs)
        )
        """Whether a request with every input is just one firing of one node."""

    def process(self, context: Context) -> Error | None:
        try:
            with self.runs, self.pool.working_for([context.call]):
                self.calculators[context.node].process(context)
        except BaseException as error:  # a handler's sys.exit() too
            return self.client_error(context, error)
        return None

    def client_error(self, context: Context, error: BaseException) -> Error:
        """What the client is told. Only our own errors are written for it; the rest go to the log."""
        name = self.calculators[context.node].node.name
        if isinstance(error, Error) and not isinstance(error, Internal):
            kind = next((kind for kind in _KEEP_THEIR_CODE if isinstance(error, kind)), InvalidArgument)
            public: Error = kind(f"node {name!r} failed: {error}")
        else:
            incident = request_id(context.call).decode()
            log.error("graph %r: node %r failed (%s)", self.name, name, incident, exc_info=error)
            public = InvalidArgument(
                f"node {name!r} failed; the server's log has the details under the id {incident}"
            )
        public.__cause__ = error
        return public

    def finish(self, context: Context) -> None:
        """Let a node clean up after a run, on a thread."""
        if context.state is not None:
            self.pool.submit(partial(self._finish, context))

    def _finish(self, context: Context) -> bool:
        calculator = self.calculators[context.node]
        try:
            calculator.finish(context)
        except BaseException:
            log.exception("graph %r: node %r did not end cleanly", self.name, calculator.node.name)
        return False
