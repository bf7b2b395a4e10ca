"""The one request path: lease, validate, admit, run, record."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

from tensorgate.engine import validation
from tensorgate.engine.buffers import fill_buffers, take_buffers
from tensorgate.errors import Code, DeadlineExceeded, Error, InvalidArgument, code_of
from tensorgate.metrics.tracing import Observer
from tensorgate.repository.catalog import Catalog
from tensorgate.servable import Call, Message, Signature
from tensorgate.tensors import Tensors

T = TypeVar("T")
_OK = Code.OK


class Lease:
    """One version of a servable, pinned until the `with` block ends, when the call's outcome is recorded.

    Protocols decode and encode inside the block, so that their time and their failures count too.
    """

    __slots__ = ("_call", "_catalog", "_ended", "_loaded", "description", "servable", "version")

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        version: int | str | None,
        call: Call | None,
        observer: Observer | None,
    ) -> None:
        self._loaded = loaded = catalog.acquire(name, version)
        self._catalog = catalog
        self._call = call
        self._ended = observer(loaded.stats, call) if observer and call else None
        self.version = loaded.stats.version
        self.servable = loaded.servable
        self.description = loaded.servable.description

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._catalog.release(self._loaded)
        if (call := self._call) is not None:
            self._loaded.stats.record(call, _OK if error is None else code_of(error))
            if self._ended:
                self._ended(error)

    async def infer(self, inputs: Tensors) -> Tensors:
        call = self._call or Call()
        signature = self._admit(call)
        if not validation.fits_as_it_is(signature, inputs):
            fitting = self._fitted(signature, inputs, call)
            inputs = await (fitting if call.blocking else self._by(call.deadline, fitting))
        buffers = take_buffers(self.description, inputs, call) if call.out else None
        work = self.servable.infer(inputs, call)
        outputs = await (work if call.blocking else self._by(call.deadline, work))
        outputs = validation.checked_outputs(self.description, signature, outputs, call)
        if buffers:
            fill_buffers(buffers, outputs)
        return outputs

    async def stream(self, inputs: Tensors) -> AsyncGenerator[Tensors]:
        """Every answer to one request. An ordinary model has one."""
        call = self._call or Call()
        signature = self._admit(call)
        inputs = await self._fitted(signature, inputs, call)
        async with aclosing(self.servable.stream(inputs, call)) as answers:
            while (outputs := await self._by(call.deadline, anext(answers, None))) is not None:
                yield validation.checked_outputs(self.description, signature, outputs, call)

    async def session(self, messages: AsyncIterator[Message | Error]) -> AsyncGenerator[Message | Error]:
        call = self._call or Call()
        self._admit(call)
        async with aclosing(self.servable.session(messages, call)) as replies:
            while (reply := await self._by(call.deadline, anext(replies, None))) is not None:
                yield reply

    def _admit(self, call: Call) -> Signature:
        signature = self.description.signature(call.signature)
        if call.sequence is not None and not (self.description.stateful or self.description.sessions):
            raise InvalidArgument(
                "this model is not stateful, so a request to it cannot be part of a sequence"
            )
        if (call.outputs or call.out) and signature.typed:
            validation.check_wanted_outputs(signature, call)
        if call.deadline is not None and call.deadline <= monotonic():
            raise DeadlineExceeded("the deadline had passed before the request could be queued")
        return signature

    async def _fitted(self, signature: Signature, inputs: Tensors, call: Call) -> Tensors:
        if not signature.typed:
            return inputs
        for name in validation.encoded_inputs(signature, inputs):
            from tensorgate.decoding import decode_bytes

            decode = partial(decode_bytes, name, inputs[name], signature.inputs[name])
            inputs = {**inputs, name: decode() if call.blocking else await asyncio.to_thread(decode)}
        return validation.checked_inputs(self.description, signature, inputs)

    def _by(self, deadline: float | None, work: Awaitable[T]) -> Awaitable[T]:
        return work if deadline is None else self._timed(deadline, work)

    async def _timed(self, deadline: float, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(deadline - monotonic()) as timeout:
                return await work
        except TimeoutError:
            if not timeout.expired():
                raise
            name = self._loaded.stats.name
            raise DeadlineExceeded(f"the deadline passed before model {name!r} answered") from None
