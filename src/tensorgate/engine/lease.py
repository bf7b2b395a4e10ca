"""The one request path: lease, validate, admit, run, record."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from functools import partial
from random import random
from time import monotonic
from typing import Any, Self, TypeVar

from tensorgate.core.metrics.tracing import Observer
from tensorgate.core.servable import Call, Description, Message, Signature, run_blocking
from tensorgate.core.tasks import TENSORS, Request, Result, Task
from tensorgate.core.tensors import Tensors
from tensorgate.engine import validation
from tensorgate.errors import Code, DeadlineExceeded, Error, InvalidArgument, Overloaded, code_of
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.rollouts.comparison import outputs_with_nan
from tensorgate.repository.rollouts.trial import Trial
from tensorgate.repository.versions import Loaded

T = TypeVar("T")
_OK = Code.OK
_END: Any = object()


class Lease:
    """One version of a servable, pinned until the `with` block ends, when the call's outcome is recorded.

    Protocols decode and encode inside the block, so that their time and their failures count too.
    A lease on the default version may move to a canary in `infer`, so a reply reads `version` after that.
    """

    __slots__ = ("_call", "_catalog", "_ended", "_loaded", "_named", "description", "servable", "version")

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
        self._named = version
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

    async def infer(self, inputs: Tensors, attended: bool = False) -> Tensors:
        call = self._call or Call()
        if call.began > self._loaded.attend_at and not attended:
            return await self._attend(inputs, call)
        signature = self._admit(call)
        if not validation.fits_as_it_is(signature, inputs):
            fitting = self._fitted(signature, inputs, call)
            inputs = await (fitting if call.blocking else self._by(call.deadline, fitting))
        buffers = validation.take_buffers(self.description, inputs, call) if call.out else None
        work = self.servable.infer(inputs, call)
        outputs: Tensors = await (work if call.blocking else self._by(call.deadline, work))
        outputs = validation.checked_outputs(signature, outputs, call)
        if buffers:
            validation.fill_buffers(buffers, outputs)
        return outputs

    async def run(self, task: Task[Request, Result], request: Request) -> Result:
        """The one result of any task. `infer` is the same for tensors."""
        call = self._call or Call()
        call.task = task
        self._admit(call)
        work: Awaitable[Result] = self.servable.infer(request, call)
        return await (work if call.blocking else self._by(call.deadline, work))

    async def stream(self, task: Task[Request, Result], request: Request) -> AsyncGenerator[Result]:
        """Every result of one request. A model that does not stream has one."""
        call = self._call or Call()
        call.task = task
        signature = self._admit(call)
        given: Any = request
        if task is TENSORS:
            given = await self._fitted(signature, given, call)
        async with aclosing(self.servable.stream(given, call)) as answers:
            while (result := await self._by(call.deadline, anext(answers, _END))) is not _END:
                if task is TENSORS:
                    result = validation.checked_outputs(signature, result, call)
                yield result

    async def session(self, messages: AsyncIterator[Message | Error]) -> AsyncGenerator[Message | Error]:
        call = self._call or Call()
        self._admit(call)
        async with aclosing(self.servable.session(messages, call)) as replies:
            while (reply := await self._by(call.deadline, anext(replies, None))) is not None:
                yield reply

    async def _attend(self, inputs: Tensors, call: Call) -> Tensors:
        """The way of a call that a rollout wants as a sample, or that may take part in a trial."""
        loaded = self._loaded
        if (rollout := loaded.rollout) is None:
            return await self.infer(inputs, attended=True)
        trial, named = rollout.trial, self._named or self._named == self.version  # an absent 0 names none
        self._named = self.version  # one request's further runs stay where its first one went
        if named or trial is None or trial.baseline is not loaded:
            outputs = await self.infer(inputs, attended=True)
        else:
            outputs = await self._take_part(trial, inputs, call)
        rollout.answered(loaded, inputs, call)
        return outputs

    async def _take_part(self, trial: Trial, inputs: Tensors, call: Call) -> Tensors:
        percent, shadow = trial.traffic
        chosen = random() * 100 < percent
        # A pipeline must not mix versions, and a canary's result must not land in the caller's own arrays.
        free = not (call.via.origin or call.out)
        if chosen and free and self._catalog.pin(trial.candidate):
            self._move_to(trial.candidate)
            try:
                return await self._canary(trial, inputs)
            finally:
                self._catalog.release(trial.baseline if self._loaded is trial.candidate else trial.candidate)
        try:
            outputs = await self.infer(inputs, attended=True)
        except Exception as error:
            trial.count_baseline(error)
            raise
        trial.count_baseline(None)
        if chosen or shadow:
            trial.shadow(inputs, call)
        return outputs

    async def _canary(self, trial: Trial, inputs: Tensors) -> Tensors:
        """Where it is safe, the baseline answers what the candidate cannot, which shows who is at fault."""
        answer: Tensors | Exception
        try:
            answer = await self.infer(inputs, attended=True)
        except Overloaded:
            self._move_to(trial.baseline)
            return await self.infer(inputs, attended=True)
        except Exception as error:
            if isinstance(error, DeadlineExceeded) or not trial.replays:
                trial.count_unproven(error)
                raise
            answer = error
        if not isinstance(answer, Exception) and not (trial.replays and outputs_with_nan(answer)):
            trial.count("answered")
            return answer
        self._move_to(trial.baseline)
        expected = await self.infer(inputs, attended=True)
        trial.weigh(answer, expected)
        return expected

    def _move_to(self, loaded: Loaded) -> None:
        self._loaded, self.version = loaded, loaded.stats.version
        self.servable, self.description = loaded.servable, loaded.servable.description

    def _admit(self, call: Call) -> Signature:
        signature = self.description.signature(call.signature)
        if call.task not in self.description.tasks:
            raise wrong_task(self._loaded.stats.name, self.description)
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
            from tensorgate.core.decoding import decode_bytes

            decode = partial(
                decode_bytes, name, inputs[name], signature.inputs[name], self._loaded.recipe.spec.ovms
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


def wrong_task(name: str, description: Description) -> InvalidArgument:
    task = description.tasks[0]
    does = f"model {name!r} takes tensors" if task is TENSORS else f"this model's task is {task.name}"
    return InvalidArgument(f"{does}; call it at {task.url_path(name)}")


def rehearse(loaded: Loaded, inputs: Tensors, call: Call) -> Tensors:
    """Run a call on a copy that need not be serving. It blocks, and nothing is recorded."""
    lease = Lease.__new__(Lease)
    lease._call = call
    lease._move_to(loaded)
    call.blocking = loaded.servable.can_block
    work = lease.infer(inputs, attended=True)
    return run_blocking(work) if call.blocking else asyncio.run(work)
