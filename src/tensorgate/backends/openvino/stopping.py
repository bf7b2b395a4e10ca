"""Stops a run that nobody waits for.

OpenVINO looks for a cancellation only between the nodes of the outermost graph, so never inside a loop. Each
long loop is therefore made to read, at every turn, one switch in a constant whose memory we can write to. An
extra input gives the run's switch and its ticket, and the loop ends once the one holds the other. Tickets do
not recur, so a copy that OpenVINO may take of the constant never stops a later run.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op

from tensorgate.backends.failures import raise_if_abandoned
from tensorgate.backends.openvino.ranges import all_nodes, bodies
from tensorgate.core.servable import Call

SWITCHES = 1024
"""Runs at the same time beyond these cannot be stopped."""
INT32_MAX = 2**31 - 1
SHORT_LOOP = 2**16


class Stopper:
    """The runs in progress of one model. It edits the model, and so is made before that is compiled."""

    def __init__(self, model: Any) -> None:
        self._switches = ov.Tensor(ov.Type.i32, [SWITCHES])
        self._switches.data[:] = 0
        self._free = list(range(1, SWITCHES))
        self._runs: dict[int, tuple[Any, int, int]] = {}
        self._ticket = 0
        self._lock = threading.Lock()
        self._input = len(model.inputs)
        self.has_loops = any(map(_may_loop, model.get_ordered_ops()))
        if self.has_loops:
            self._wire(model)

    @contextmanager
    def watching(self, call: Call, request: Any, feed: dict[int, Any]) -> Iterator[None]:
        """Around a run. It adds the extra input, if there is one, to `feed`."""
        with self._lock:
            switch = self._free.pop() if self.has_loops and self._free else 0
            self._ticket = ticket = self._ticket % INT32_MAX + 1
            self._runs[id(call)] = request, switch, ticket
        if self.has_loops:
            feed[self._input] = ov.Tensor(np.array([switch, ticket], np.int32))
        try:
            raise_if_abandoned(call)
            yield
            raise_if_abandoned(call)  # a loop that was cut short has left a wrong answer
        finally:
            with self._lock:
                del self._runs[id(call)]
                if switch:
                    self._free.append(switch)

    def stop(self, call: Call, *, cancel: bool) -> None:
        with self._lock:  # or the request could by now be another call's
            request, switch, ticket = self._runs.get(id(call), (None, 0, 0))
            if switch:
                self._switches.data[switch] = ticket
            elif request and cancel:
                request.cancel()

    def _wire(self, model: Any) -> Any:
        """Gives a graph, and its loops, the switch and the ticket. Returns the parameter that takes them."""
        number = op.parameter([2], np.int32, name="tensorgate/switch")
        for node in filter(_may_loop, model.get_ordered_ops()):
            inner = [self._wire(body) for body in bodies(node)]
            if node.get_type_name() == "If":
                node.set_input(number.output(0), *inner)
            else:
                node.set_invariant_input(inner[0], number.output(0))
            if _is_long(node):
                switch, ticket = (op.gather(inner[0], place, 0) for place in (0, 1))
                written = op.gather(ov.op.Constant(self._switches, shared_memory=True), switch, 0)
                goes_on = op.not_equal(op.bitwise_xor(written, ticket), np.int32(0))
                condition = node.get_function().get_results()[node.get_special_body_ports()[1]]
                both = op.logical_and(condition.input_value(0), goes_on)
                condition.input(0).replace_source_output(both.output(0))
        model.add_parameters([number])
        model.validate_nodes_and_infer_types()
        return number


def _is_long(node: Any) -> bool:
    return node.get_type_name() == "Loop" and not 0 <= node.get_num_iterations() <= SHORT_LOOP


def _may_loop(node: Any) -> bool:
    return _is_long(node) or any(_is_long(each) for body in bodies(node) for each in all_nodes(body))
