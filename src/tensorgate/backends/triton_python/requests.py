"""`InferenceRequest`: one that a model is given, or one that it makes of another model."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from operator import index
from typing import Any, NamedTuple

from tensorgate.backends.triton_python import bls
from tensorgate.backends.triton_python.exchanges import Exchange
from tensorgate.backends.triton_python.host import Host, TritonModelException, as_text
from tensorgate.backends.triton_python.responses import InferenceResponse, checked_parameters, parameters_json
from tensorgate.backends.triton_python.tensors import Tensor, listed, received, to_send
from tensorgate.core.servable import Call, Parameter, SequenceStep, Timeout, Via
from tensorgate.errors import Internal

SEQUENCE_START, SEQUENCE_END = 1, 2
COMPLETE_FINAL = 1
RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

_BLS = Via("Python", "in-process", "BLS")
_RESERVED = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end", "binary_data_output")


class InferenceTrace(NamedTuple):
    """Passed on to a request, it puts that in the same trace."""

    context: tuple[str, str] | None = None

    def get_context(self) -> str | None:
        if self.context is None:
            return None
        return json.dumps(dict(zip(("traceparent", "tracestate"), self.context, strict=True)))


class PreferredMemory(NamedTuple):
    """A wish that is never granted for a GPU, as `Tensor.is_cpu` shows."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int | str = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Parameter] | None = None,
    ) -> None:
        """`timeout` is in microseconds."""
        is_text = isinstance(correlation_id, str | bytes)
        self._id = as_text(request_id, "request_id")
        self._correlation_id = as_text(correlation_id, "") if is_text else index(correlation_id)  # type: ignore[arg-type]
        self._inputs = listed(inputs, "the inputs of a request")
        self._outputs: Iterable[str] = [as_text(name, "an output's name") for name in requested_output_names]
        self._model = as_text(model_name, "model_name"), version_number(model_version)
        self._flags = index(flags)
        self._timeout = index(timeout)
        self._trace = trace.context if trace else None
        self._parameters: Mapping[str, Parameter] = checked_parameters(parameters) if parameters else {}

    def inputs(self) -> list[Tensor]:
        return self._inputs.copy()

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = index(flags)

    def timeout(self) -> int:
        return self._timeout

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace)

    def parameters(self) -> str:
        own = (key for key in self._parameters if key not in _RESERVED and not key.startswith("triton_"))
        return parameters_json({key: self._parameters[key] for key in own})

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> "InferenceResponseSender":
        raise TritonModelException("only a request that `execute` was given has a response sender")

    def exec(self, decoupled: bool = False) -> "InferenceResponse | bls.ResponseIterator":
        if not decoupled:
            return bls.execute_blocking(self._bls_request())
        (responses := bls.ResponseIterator(self._bls_request())).begun.result()
        return responses

    def async_exec(self, decoupled: bool = False) -> "asyncio.Task[Any]":
        """It is sent whether or not the result is awaited."""
        return asyncio.create_task((bls.execute_stream if decoupled else bls.execute)(self._bls_request()))

    def _bls_request(self) -> bls.Request:
        call = Call(_BLS, trace=self._trace, parameters=self._parameters or None, id=self._id)
        call.timeout = Timeout(self._timeout / 1e6, None) if self._timeout else None
        call.outputs, call.caller = tuple(dict.fromkeys(self._outputs)) or None, Host.current.caller()
        if self._correlation_id or self._flags:
            start, end = bool(self._flags & SEQUENCE_START), bool(self._flags & SEQUENCE_END)
            call.sequence = SequenceStep(self._correlation_id or 0, start, end)
        return bls.Request(*self._model, to_send(self._inputs), call)


class Received(InferenceRequest):
    """A request for this model. If the model lets go of it unanswered, the client is told."""

    def __init__(self, exchange: Exchange, outputs: Iterable[str]) -> None:
        """`outputs` are all that the model has."""
        self.exchange, call = exchange, exchange.call
        self.rescheduled = False
        self._id = call.id
        self._inputs = received(exchange.inputs)
        self._outputs = call.outputs or outputs
        self._trace = call.trace
        self._parameters = call.parameters or {}
        self._correlation_id = self._flags = 0
        if step := call.sequence:
            self._correlation_id = step.id
            self._flags = SEQUENCE_START * step.start | SEQUENCE_END * step.end

    @property
    def _model(self) -> tuple[str, int | None]:  # type: ignore[override]
        return Host.current.name, Host.current.version

    @property
    def _timeout(self) -> int:  # type: ignore[override]
        return round(timeout.seconds * 1e6) if (timeout := self.exchange.call.timeout) else 0

    def is_cancelled(self) -> bool:
        return self.exchange.cancelled

    def get_response_sender(self) -> "InferenceResponseSender":
        return InferenceResponseSender(self)

    def set_release_flags(self, flags: int) -> None:
        self.rescheduled = flags == RELEASE_RESCHEDULE

    def restart(self, controls: Mapping[str, Any]) -> None:
        """Make it the next step of its sequence. `controls` gives some inputs new values."""
        self.rescheduled = False
        self._flags &= ~SEQUENCE_START
        for tensor in self._inputs:
            if tensor.name() in controls:
                tensor._array = tensor._array.copy()
                tensor._array.fill(controls[tensor.name()])

    def __del__(self) -> None:
        if not self.exchange.closed:
            self.exchange.fail(
                Internal(
                    f"model {Host.current.name!r} dropped a request before its final response; return a "
                    "response from `execute`, or send TRITONSERVER_RESPONSE_COMPLETE_FINAL"
                )
            )


class InferenceResponseSender:
    """Any thread may use it, during `execute` or afterwards."""

    __slots__ = ("_request",)

    def __init__(self, request: Received) -> None:
        self._request = request

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if not (isinstance(response, InferenceResponse) or (response is None and flags)) or flags >> 1:
            raise TritonModelException(
                "`send` takes an InferenceResponse, flags=TRITONSERVER_RESPONSE_COMPLETE_FINAL, or both"
            )
        self._request.exchange.send(response, bool(flags))

    def is_cancelled(self) -> bool:
        return self._request.is_cancelled()


def version_number(version: int | str) -> int | None:
    """None for the default version."""
    try:
        number = int(version or -1)
    except ValueError:
        raise TritonModelException(f"the model version is {version!r}; expected a number") from None
    return None if number < 0 else number
