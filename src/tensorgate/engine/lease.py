"""The one request path: lease, validate, admit, run, record."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.sampling import Observer
from tensorgate.core.servable import Call, Description, Message, Signature, run_blocking
from tensorgate.core.tasks import TENSORS, Request, Result, Task
from tensorgate.core.tensors import Tensors
from tensorgate.engine import validation
from tensorgate.errors import Code, DeadlineExceeded, Error, InvalidArgument, code_of
from tensorgate.repository.catalog import Loaded

T = TypeVar("T")
_OK = Code.OK
_CELLS_ON_LOOP = 2**14
_END: Any = object()


class Lease:
    """One version of a servable, pinned until the `with` block ends, when the call's outcome is recorded.

    Protocols decode and encode inside the block, so that their time and their failures count too.
    A rollout may move a lease on the default version to a canary when it is first run, so a reply reads
    `version` after that. Later runs of the same lease stay where the first one went.
    """

    __slots__ = (
        "_call",
        "_ended",
        "_loaded",
        "_named",
        "_other",
        "description",
        "servable",
        "version",
    )

    def __init__(
        self, loaded: Loaded, named: int | str | None, call: Call | None, observer: Observer | None
    ) -> None:
        """It takes over a pin on `loaded`. `named` is the version or label that the call asked for."""
        self._loaded = loaded
        self._other: Loaded | None = None
        """With a canary it holds two copies, and this is the one that did not answer last."""
        self._call = call
        self._named = named
        self._ended = observer(loaded.stats, call) if observer and call else None
        self.version = loaded.stats.version
        self.servable = loaded.servable
        self.description = loaded.servable.description

    @property
    def spec(self) -> Spec:
        """What this version was loaded with."""
        return self._loaded.copy.recipe.spec

    @property
    def can_block(self) -> bool:
        return self.servable.can_block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._loaded.release()
        if self._other:
            self._other.release()
        if (call := self._call) is not None:
            stats = self._loaded.stats
            call.model, call.version = stats.name, stats.version
            if error is None:
                stats.record(call, _OK)
            else:
                call.code = _outcome(error, call)
                call.nodes = call.nodes or (error.nodes if isinstance(error, Error) else None)
                stats.record(call, call.code)
            if self._ended:
                self._ended(error)

    async def infer(self, inputs: Tensors, routed: bool = False) -> Tensors:
        call = self._call or Call()
        if call.began > self._loaded.route_after and not routed and (router := self._loaded.router):
            routed_outputs: Tensors = await router.run(self, inputs, call, self._stays())
            return routed_outputs
        try:
            signature, fitted = self._admit(call, inputs), inputs
            if not validation.fits_as_it_is(signature, inputs):
                fitting = self._fitted(signature, inputs, call)
                fitted = await (fitting if call.blocking else self._by(call.deadline, fitting))
            buffers = validation.take_buffers(self.description, fitted, call) if call.out else None
            call.entered, work = monotonic(), self.servable.infer(fitted, call)
            if call.deadline is not None and not call.blocking:
                work = self._timed(call.deadline, work)
            outputs: Tensors = await work
            if not call.cheap:
                call.left = monotonic()
            outputs = validation.checked_outputs(signature, outputs, call)
        except Exception as error:
            if routed or not (router := self._loaded.router):
                raise
            return await router.recover(self, inputs, call, self._stays(), error)
        if buffers:
            validation.fill_buffers(buffers, outputs)
        return outputs

    async def run(self, task: Task[Request, Result], request: Request) -> Result:
        """The one result of any task. `infer` is the same for tensors."""
        call = self._call or Call()
        call.task = task
        work: Awaitable[Result]
        if call.began > self._loaded.route_after and (router := self._loaded.router):
            work = router.run(self, request, call, self._stays())
        else:
            work = self.run_on(self._loaded, request, call)
        return await work

    def stream(self, task: Task[Request, Result], request: Request) -> AsyncGenerator[Result]:
        """Every result of one request. A model that does not stream has one."""
        call = self._call or Call()
        call.task = task
        if call.began > self._loaded.route_after and (router := self._loaded.router):
            return router.stream(self, request, call, self._stays())
        return self.stream_on(self._loaded, request, call)

    async def session(self, messages: AsyncIterator[Message | Error]) -> AsyncGenerator[Message | Error]:
        call = self._call or Call()
        self._admit(call)
        call.entered = monotonic()
        async with aclosing(self.servable.session(messages, call)) as replies:
            while (reply := await self._by(call.deadline, anext(replies, None))) is not None:
                call.first_answer = call.first_answer or monotonic()
                yield reply

    def pin(self, loaded: Loaded) -> bool:
        """This and the next three are for a rollout's router, which `Routable` describes."""
        if loaded is self._loaded or loaded is self._other:
            return True
        if not loaded.pin():
            return False
        if self._other:
            self._other.release()
        self._other = loaded
        return True

    def move_to(self, loaded: Loaded) -> None:
        if loaded is not self._loaded:
            self._other, self._loaded, self.version = self._loaded, loaded, loaded.stats.version
        self.servable, self.description = loaded.servable, loaded.servable.description

    async def run_on(self, loaded: Loaded, request: Any, call: Call) -> Any:
        self.move_to(loaded)
        if call.task is TENSORS:
            return await self.infer(request, routed=True)
        self._admit(call)
        call.entered, work = monotonic(), self.servable.infer(request, call)
        result = await (work if call.blocking else self._by(call.deadline, work))
        call.left = monotonic()
        return result

    async def stream_on(self, loaded: Loaded, request: Any, call: Call) -> AsyncGenerator[Any]:
        self.move_to(loaded)
        signature, takes_tensors = self._admit(call, request), call.task is TENSORS
        if takes_tensors:
            request = await self._fitted(signature, request, call)
        call.entered = monotonic()
        async with aclosing(loaded.servable.stream(request, call)) as answers:
            while (result := await self._by(call.deadline, anext(answers, _END))) is not _END:
                call.first_answer = call.first_answer or monotonic()
                yield validation.checked_outputs(signature, result, call) if takes_tensors else result
        call.left = monotonic()

    def _stays(self) -> bool:
        """Whether the version is settled, by the request or by an earlier run. An absent 0 names none."""
        named, self._named = self._named, self.version
        return bool(named) or named == self.version

    def _admit(self, call: Call, request: Any = ()) -> Signature:
        if self.description.second_signature and call.task is TENSORS:
            call.signature = self.description.signature_for(request, call.signature)
        signature = self.description.signature(call.signature)
        if call.task not in self.description.tasks:
            raise wrong_task(self._loaded.stats.name, self.description)
        if call.sequence is not None and not (call.caller or _takes_sequences(self.description)):
            raise InvalidArgument(
                "this model is not stateful, so a request to it cannot be part of a sequence"
            )
        if (call.outputs or call.out) and signature.typed:
            validation.check_wanted_outputs(signature, call)
        if call.timeout and self.description.queue_timeouts:
            call.deadline = call.timeout.deadline
        if call.deadline is not None and call.deadline <= monotonic():
            raise DeadlineExceeded("the deadline had passed before the request could be queued")
        return signature

    async def _fitted(self, signature: Signature, inputs: Tensors, call: Call) -> Tensors:
        if table := signature.table:
            if call.blocking or sum(array.size for array in inputs.values()) <= _CELLS_ON_LOOP:
                return table.fitted(inputs)
            return await asyncio.to_thread(table.fitted, inputs)
        if not signature.typed:
            return inputs
        for name in validation.encoded_inputs(signature, inputs):
            from tensorgate.core.decoding import decode_bytes

            decode = partial(
                decode_bytes, name, inputs[name], signature.inputs[name], self._loaded.copy.recipe.spec.ovms
            )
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


def _takes_sequences(description: Description) -> bool:
    return description.stateful or description.sessions or description.reads_sequences


def _outcome(error: BaseException, call: Call) -> Code:
    """A gRPC client cancels at its deadline, and ours is a little later: it came rounded up, by up to 1%."""
    code, now = code_of(error), monotonic()
    if code is Code.CANCELLED and call.deadline and call.deadline - now < 0.02 + (now - call.began) / 100:
        return Code.DEADLINE_EXCEEDED
    return code


def wrong_task(name: str, description: Description) -> InvalidArgument:
    task, routes = description.tasks[0], " or ".join(description.url_paths(name))
    takes = "an HTTP request" if description.takes_http else "tensors"
    does = f"model {name!r} takes {takes}" if task is TENSORS else f"this model's task is {task.name}"
    return InvalidArgument(f"{does}; call it at {routes}")


def run_unrecorded(loaded: Loaded, inputs: Tensors, call: Call) -> Tensors:
    """Run a call on a copy that the caller keeps open. It blocks, and the lease is never ended or counted."""
    call.blocking = loaded.servable.can_block
    work = Lease(loaded, loaded.copy.version, call, None).infer(inputs, routed=True)
    return run_blocking(work) if call.blocking else asyncio.run(work)
