"""ModelInfer and ModelStreamInfer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorgate.engine import Engine
from tensorgate.protocols.endpoints import LARGE_BYTES, Parts, sized
from tensorgate.protocols.failures import disclose
from tensorgate.protocols.kserve import grpc_codec
from tensorgate.protocols.kserve.options import apply_parameters, parse_version
from tensorgate.protocols.kserve.outputs import present, reply_parameters, reply_size
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.servable import NOTHING, Call, Via
from tensorgate.tensors import Buffer

INFER = Via("KServe", "gRPC", "ModelInfer")
STREAM_INFER = Via("KServe", "gRPC", "ModelInferStream")

STREAM_WINDOW = 64
"""Requests of one stream that may be unanswered. Past it, the client is held back by flow control."""
STREAM_WINDOW_BYTES = 64 * 2**20


class Inference:
    def __init__(self, engine: Engine, regions: Regions) -> None:
        self._engine = engine
        self._regions = regions

    async def unary(self, message: Buffer, call: Call) -> Parts:
        call.via = INFER
        request, raw = grpc_codec.parse_request(message)
        return await self._infer(request, raw, len(message), call)

    async def stream(self, messages: AsyncIterator[Buffer], call: Call) -> AsyncGenerator[Parts]:
        """Requests run side by side, so that they can share batches, and are answered in order."""
        call.via = STREAM_INFER
        replies: asyncio.Queue[tuple[asyncio.Task[Parts], int] | None] = asyncio.Queue()
        window = _Window()
        running: set[asyncio.Task[Any]] = set()

        async def read() -> None:
            try:
                async for message in messages:
                    admitted = asyncio.Event()
                    reply = asyncio.create_task(self._stream_reply(message, replace(call), admitted))
                    running.add(reply)
                    replies.put_nowait((reply, len(message)))
                    await admitted.wait()  # or a short step of a sequence could overtake a long one
                    await window.add(len(message))
            finally:
                replies.put_nowait(None)

        running.add(reader := asyncio.create_task(read()))
        try:
            while item := await replies.get():
                yield await item[0]
                running.discard(item[0])
                window.remove(item[1])
            await reader
        finally:
            for task in running:
                task.cancel()

    async def _stream_reply(self, message: Buffer, call: Call, admitted: asyncio.Event) -> Parts:
        request_id = ""
        try:
            request, raw = grpc_codec.parse_request(message)
            request_id = request.id
            reply = await self._infer(request, raw, len(message), call, admitted.set)
            if call.parameters and call.parameters.get("triton_enable_empty_final_response"):
                reply = [*reply, grpc_codec.FINAL_RESPONSE]
            return grpc_codec.stream_reply(reply)
        except Exception as error:
            return grpc_codec.stream_error(str(disclose(error)), request_id)
        finally:
            admitted.set()

    async def _infer(
        self,
        request: Any,
        raw: Sequence[Buffer],
        size: int,
        call: Call,
        decoded: Callable[[], None] | None = None,
    ) -> Parts:
        name = request.model_name
        if request.parameters:
            apply_parameters(grpc_codec.decode_parameters(request.parameters), call)
        with await self._engine.lease_when_loaded(name, parse_version(request.model_version), call) as model:
            wanted = NOTHING
            if request.outputs:
                call.outputs, wanted = grpc_codec.wanted_outputs(request)
            if size <= LARGE_BYTES or grpc_codec.only_views(request, raw):
                inputs = grpc_codec.decode_inputs(request, raw, self._regions)
            else:
                inputs = await asyncio.to_thread(grpc_codec.decode_inputs, request, raw, self._regions)
            if decoded:
                decoded()
            outputs = await model.infer(inputs)

            def encode() -> Parts:
                shown = present(outputs, wanted, model.description)
                return grpc_codec.encode_response(
                    name, model.version, request.id, shown, wanted, self._regions, reply_parameters(call)
                )

            if any(wanted.values()) or any(array.dtype.hasobject for array in outputs.values()):
                return await sized(reply_size(outputs), encode)
            return encode()  # only views


class _Window:
    """The requests of a stream that have been read and not yet answered."""

    def __init__(self) -> None:
        self._count = self._bytes = 0
        self._changed = asyncio.Event()

    async def add(self, size: int) -> None:
        self._count += 1
        self._bytes += size
        while self._count >= STREAM_WINDOW or self._bytes >= STREAM_WINDOW_BYTES:
            self._changed.clear()
            await self._changed.wait()

    def remove(self, size: int) -> None:
        self._count -= 1
        self._bytes -= size
        self._changed.set()
