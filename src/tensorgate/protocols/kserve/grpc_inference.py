"""ModelInfer and ModelStreamInfer."""

import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from tensorgate.config.graphs import TIMESTAMP
from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.servable import FAILED, FINAL, NOTHING, Call, Description, Message, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Buffer, Tensors
from tensorgate.engine import Lease, ServerCore
from tensorgate.engine.validation import encoded_inputs
from tensorgate.errors import Error, InvalidArgument, brief
from tensorgate.protocols.endpoints import LARGE_BYTES, Parts, sized
from tensorgate.protocols.failures import disclose
from tensorgate.protocols.kserve import grpc_codec
from tensorgate.protocols.kserve.grpc_layouts import LayoutCache
from tensorgate.protocols.kserve.grpc_stream import Turn, in_order
from tensorgate.protocols.kserve.parameters import (
    WANTS_FINAL,
    Parameters,
    apply_parameters,
    parse_version,
    present,
    reply_parameters,
    reply_size,
    wanted_outputs,
)
from tensorgate.protocols.kserve.regions import Regions

INFER = Via("KServe", "gRPC", "ModelInfer")
STREAM_INFER = Via("KServe", "gRPC", "ModelInferStream")
_STREAM_PATH = b"/inference.GRPCInferenceService/ModelStreamInfer"


class InferenceApi:
    """The handlers of the two gRPC methods that run a servable."""

    def __init__(self, engine: ServerCore, regions: Regions) -> None:
        self._engine = engine
        self._regions = regions
        self._layouts = LayoutCache()

    async def unary(self, message: Buffer, call: Call) -> Parts:
        call.via = INFER
        if (layout := self._layouts.find(message)) is None:
            return await self._parsed_in_full(message, call)
        with await self._engine.lease_when_loaded(layout.model, layout.version, call) as model:
            call.outputs = layout.outputs
            outputs = await model.infer(layout.inputs(message))
            reply = None if call.reply else grpc_codec.plain_response(layout.model, model.version, outputs)
            return reply or await self._encode(
                layout.model, "", model, outputs, NOTHING, call.reply or NOTHING
            )

    async def _parsed_in_full(self, message: Buffer, call: Call) -> Parts:
        request, raw = grpc_codec.parse_request(message)
        with await self._engine.lease_when_loaded(*_target(request, call), call) as model:
            wanted = _wanted(request, call)
            inputs = await self._decode(request, raw, len(message), model)
            if not (wanted and model.description.sessions):  # only `present` picks a graph's outputs
                self._layouts.learn(message, request, inputs)
            outputs = await model.infer(inputs)
            return await self._encode(
                request.model_name, request.id, model, outputs, wanted, reply_parameters(call)
            )

    def stream(
        self, messages: AsyncIterator[Buffer], call: Call, survives_errors: bool = True
    ) -> AsyncGenerator[Parts]:
        """A request's failure is one more response if it `survives_errors`, and else the stream's status."""
        call.via, call.survives_errors = STREAM_INFER, survives_errors
        messages = aiter(messages)
        return in_order(messages, partial(self._answers, messages, call, itertools.count(1)))

    async def _answers(
        self, rest: AsyncIterator[Buffer], stream: Call, numbers: Iterator[int], message: Buffer, turn: Turn
    ) -> AsyncGenerator[Parts]:
        """The responses to one request. One for a graph takes the rest of the stream with it."""
        call = replace(stream, began=monotonic(), survives_errors=False)
        call.request_id = b"%b-%d" % (request_id(stream), next(numbers))
        try:
            request, raw = grpc_codec.parse_request(message)
            if request.id:
                call.request_id = b""
            model = await self._engine.lease_when_loaded(*_target(request, call), call)
        except Exception as error:
            reply = self._failure(error, call, stream)
            turn.admit()
            yield _last(reply, call)
            return
        if model.description.sessions:
            call.deadline = stream.deadline  # the first message's own timeout is not the whole stream's
            call.request_id = request_id(stream)
            first = grpc_codec.without_inputs(request)
            answers = self._session(first, model, self._messages(first, model, message, rest), stream, turn)
        else:
            answers = self._responses(request, raw, len(message), model, call, stream, turn)
        del request, raw, message  # a stream may last for days
        if _is_independent(call, model.description):
            turn.send_out_of_order(answers)
            return
        async with aclosing(answers):
            async for answer in answers:
                yield answer

    async def _responses(
        self,
        request: Any,
        raw: Sequence[Buffer],
        size: int,
        model: Lease,
        call: Call,
        stream: Call,
        turn: Turn,
    ) -> AsyncGenerator[Parts]:
        encode = partial(self._encode, request.model_name, request.id, model)
        try:
            with model:
                wanted = _wanted(request, call)
                inputs = await self._decode(request, raw, size, model)
                if not _must_not_be_overtaken(call, inputs, model.description):
                    turn.admit()
                if model.description.streams:
                    call.survives_errors, final = stream.survives_errors, False
                    async with aclosing(model.stream(TENSORS, inputs)) as items:
                        async for outputs in items:
                            turn.admit()
                            parameters = {FINAL: False, **reply_parameters(call)}
                            final = bool(parameters[FINAL])
                            if FAILED in parameters:
                                yield grpc_codec.stream_error(str(parameters[FAILED]), request.id)
                            else:
                                yield grpc_codec.stream_reply(await encode(outputs, wanted, parameters))
                    last = await encode({}, NOTHING, NOTHING) if _wants_final(call) and not final else None
                else:
                    last = await encode(await model.infer(inputs), wanted, reply_parameters(call))
            reply = last and grpc_codec.stream_reply(last)
        except Exception as error:
            reply = self._failure(error, call, stream)
        except BaseException:
            self._engine.requests.ended(call, "gRPC", _STREAM_PATH, streamed=True)
            raise
        else:
            self._engine.requests.ended(call, "gRPC", _STREAM_PATH, streamed=True)
        turn.admit()
        if reply:
            yield _last(reply, call)

    def _failure(self, error: Exception, call: Call, stream: Call) -> Parts:
        if not stream.survives_errors:
            raise error
        shown = disclose(error, call)
        self._engine.requests.ended(call, "gRPC", _STREAM_PATH, error=shown, streamed=True)
        return grpc_codec.stream_error(str(shown), call.id)

    async def _session(
        self, first: Any, graph: Lease, messages: AsyncIterator[Message | Error], stream: Call, turn: Turn
    ) -> AsyncGenerator[Parts]:
        """A bad message gets a response, but a graph's failure ends the call."""
        with graph, _blamed(stream, first.model_name, graph):
            wanted = _wanted(first, Call())
            unwanted = graph.description.signature().outputs.keys() - wanted.keys() if wanted else set()
            async with aclosing(graph.session(messages)) as answers:
                async for answer in answers:
                    if isinstance(answer, Error):
                        if not stream.survives_errors:
                            raise answer
                        yield grpc_codec.stream_error(str(disclose(answer, stream)), "")
                    elif not unwanted.issuperset(answer.tensors):
                        stamp = {TIMESTAMP: answer.timestamp or 0}
                        yield grpc_codec.stream_reply(
                            await self._encode(first.model_name, "", graph, answer.tensors, wanted, stamp)
                        )
        turn.admit()

    async def _messages(
        self, first: Any, graph: Lease, message: Buffer | None, rest: AsyncIterator[Buffer]
    ) -> AsyncGenerator[Message | Error]:
        while message is not None:
            yield await self._message(first, graph, message)
            del message
            message = await anext(rest, None)

    async def _message(self, first: Any, graph: Lease, message: Buffer) -> Message | Error:
        try:
            request, raw = grpc_codec.parse_request(message)
            parameters = grpc_codec.decode_parameters(request.parameters) if request.parameters else {}
            timestamp: Any = parameters.pop(TIMESTAMP, None)  # the graph checks its type
            _check_same_session(request, parameters, first, graph.version)
            return Message(await self._decode(request, raw, len(message), graph), timestamp)
        except Error as error:
            return error

    async def _decode(self, request: Any, raw: Sequence[Buffer], size: int, model: Lease) -> Tensors:
        typed = not model.description.sessions
        if size <= LARGE_BYTES or grpc_codec.only_views(request, raw):
            return grpc_codec.decode_inputs(request, raw, self._regions, typed)
        return await sized(size, grpc_codec.decode_inputs, request, raw, self._regions, typed)

    async def _encode(
        self,
        name: str,
        own_id: str,
        model: Lease,
        outputs: Tensors,
        wanted: Mapping[str, Parameters],
        parameters: Parameters,
    ) -> Parts:
        def encode() -> Parts:
            shown = present(outputs, wanted, model.description)
            return grpc_codec.encode_response(
                name, model.version, own_id, shown, wanted, self._regions, parameters
            )

        size = reply_size(outputs)
        if size > LARGE_BYTES and (any(wanted.values()) or any(a.dtype.hasobject for a in outputs.values())):
            return await sized(size, encode)
        return encode()  # little, or only views


def _target(request: Any, call: Call) -> tuple[str, int | str | None]:
    """The name and version that a request is for. Its parameters, which may set a deadline, go in `call`."""
    call.id = request.id
    if request.parameters:
        apply_parameters(grpc_codec.decode_parameters(request.parameters), call)
    return request.model_name, parse_version(request.model_version)


def _wanted(request: Any, call: Call) -> Mapping[str, Parameters]:
    if not request.outputs:
        return NOTHING
    return wanted_outputs(
        ((each.name, grpc_codec.decode_parameters(each.parameters)) for each in request.outputs), call
    )


def _check_same_session(request: Any, parameters: Parameters, first: Any, version: int) -> None:
    """The first message of a graph's stream chooses all but the inputs. The others may only repeat that."""
    if request.model_name != first.model_name:
        raise InvalidArgument(
            f"this stream belongs to graph {first.model_name!r}; open another for {brief(request.model_name)}"
        )
    changed = [
        key
        for key in parameters
        if not key.startswith("sequence_") and request.parameters[key] != first.parameters.get(key)
    ]
    if request.model_version not in ("", "0", str(version), first.model_version):
        changed.append("model_version")
    if request.outputs and request.outputs != first.outputs:
        changed.append("outputs")
    if changed:
        raise InvalidArgument(
            f"the first message of a stream fixes {brief(changed[0])}; open another to change it"
        )


@contextmanager
def _blamed(stream: Call, name: str, graph: Lease) -> Iterator[None]:
    """A stream that a graph's run ends is logged as a call to that graph."""
    entered = monotonic()
    try:
        yield
    except BaseException:
        stream.model, stream.version, stream.entered = name, graph.version, entered
        raise


def _last(reply: Parts, call: Call) -> Parts:
    """Mark a request's last response, if the client asked. Protobuf merges a field that comes twice."""
    return [*reply, *grpc_codec.stream_reply([grpc_codec.FINAL_RESPONSE])] if _wants_final(call) else reply


def _wants_final(call: Call) -> bool:
    return bool(call.parameters and call.parameters.get(WANTS_FINAL))


def _is_independent(call: Call, description: Description) -> bool:
    """Whether later answers may overtake its own. A step in a backlog waits for later requests."""
    return description.decoupled or bool(
        call.sequence and description.stateful and description.reads_sequences
    )


def _must_not_be_overtaken(call: Call, inputs: Tensors, description: Description) -> bool:
    """A step that has pictures to decode before it takes its place, or whose id is free only once it ends."""
    if (step := call.sequence) is None:
        return False
    return (step.end and not description.reads_sequences) or bool(
        encoded_inputs(description.main_signature, inputs)
    )
