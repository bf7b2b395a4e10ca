"""What the engine calls in place of a model that lives in runner processes."""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from typing import Any

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.direct import MAX_SHAPES, shapes_of
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.steps import Steps, run_to_end
from tensorgate.core.servable import Call, Description, Message, Runner, Servable
from tensorgate.core.tensors import Tensors, size_in_bytes
from tensorgate.errors import Aborted, Error, ProcessLost, Unavailable
from tensorgate.isolation.pool import RunnerPool
from tensorgate.isolation.remote import RemoteServable, RemoteState, Report, without_defaults
from tensorgate.isolation.runner_host import RUNNER_FACTS
from tensorgate.isolation.runner_process import HostedModel, RunnerProcess

LIST_S = 0.01
"""Requests that cannot be merged still cross together, as many as are likely to run in this time."""
MAX_LIST = 64
MAX_IDLE_CROSSINGS = 8
"""How often a request may come back unstarted, which it would do for ever if its arrival were deadly."""
MAX_LOCAL_BYTES = 16 * 2**20
"""The most memory that a run inside the server may touch."""


class Copies:
    """A model's copies in runner processes, of which most models have one."""

    def __init__(self, pool: RunnerPool, models: Sequence[HostedModel], resources: ExitStack) -> None:
        """It blocks until all are loaded. It takes over `resources`, and closes them after the copies."""
        self.pool = pool
        self.models = models
        with resources:
            for model in models:
                resources.callback(pool.remove, model)
            wait(loads := [pool.add(model) for model in models])
            self.loaded = [load.result() for load in loads]
            self.close = resources.pop_all().close

    def outage(self) -> str | None:
        return self.models[0].outage if all(model.outage for model in self.models) else None

    def notes(self) -> Mapping[str, str]:
        if len(self.models) > 1:
            return {"isolation": f"{len(self.models)} processes of its own"}
        runner = self.models[0].runner
        shared = runner.done() and not runner.exception() and len(runner.result().models) > 1
        return {"isolation": "a shared process" if shared else "a process of its own"}

    def choose(self, call: Call) -> HostedModel:
        models = self.models
        if len(models) == 1:
            return models[0]
        if call.process is not None:
            return models[call.process]
        if call.sequence:
            return models[hash(call.sequence.id) % len(models)]
        return min(models, key=lambda model: (not model.runner.done(), len(model.calls)))

    @contextmanager
    def runner_for(self, model: HostedModel, call: Call) -> Iterator[Future[RunnerProcess]]:
        """Where the call is to run, for as long as the block lasts."""
        suspect = call.suspect  # which ends when its caller leaves
        runner = self.pool.borrow(model) if suspect else self.pool.runner_of(model)
        model.calls.append(runner)
        try:
            yield runner
        finally:
            model.calls.remove(runner)
            if suspect:
                self.pool.give_back(runner)


class RemoteRunner(Runner):
    """A runner in another process. Its queue and its batcher are in this one, so a batch crosses once."""

    def __init__(self, copies: Copies) -> None:
        facts = copies.loaded[0]
        assert isinstance(facts, dict)
        vars(self).update(facts)
        self._copies = copies
        self._choosing = threading.Lock()
        # With more slots, requests may be meant to wait side by side.
        self._makes_lists = self.takes_lists == 1 and self.slots == 1 and len(copies.models) == 1
        self._request_s = LIST_S
        self._reports: dict[int, Report] = {}
        for model in copies.models:
            model.on_report = partial(self._reports.__setitem__, model.key)
        self.slots *= len(copies.models)
        self.lanes *= len(copies.models)
        self.streams = self.streams and self.streams * len(copies.models)

    def run(self, request: Any, call: Call) -> Any:
        [outcome] = self.run_each([(request, call)])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run_each(self, requests: Sequence[tuple[Any, Call]]) -> list[Any]:
        return run_to_end(self.steps(requests))

    def steps(self, requests: Sequence[tuple[Any, Call]]) -> Steps[list[Any]]:
        """Those that a process had not started when it was lost go to the next."""
        requests = [(without_defaults(self.description, content, call), call) for content, call in requests]
        outcomes: list[Any] = []
        idle = 0
        while rest := requests[len(outcomes) :]:
            try:
                outcomes += (started := (yield from self._cross(rest)))
                if (idle := 0 if started else idle + 1) == MAX_IDLE_CROSSINGS:
                    raise Unavailable("the model's process keeps ending before it can start this request")
            except Error as error:
                outcomes += [error] * len(rest)
        if self._makes_lists and requests[0][1].via.infers:
            seconds = self._copies.models[0].request_s
            self._request_s += (min(seconds, 10 * LIST_S) - self._request_s) / 8
            self.takes_lists = max(1, min(MAX_LIST, int(LIST_S / self._request_s)))
        return outcomes

    def outage(self) -> str | None:
        own = (report.outage for report in self._reports.copy().values() if report.outage)
        return self._copies.outage() or next(own, None)

    def notes(self) -> Mapping[str, str]:
        return self._copies.notes()

    def close(self) -> None:
        self._copies.close()

    def _cross(self, requests: Sequence[tuple[Any, Call]]) -> Steps[list[Any]]:
        call = requests[0][1]
        with ExitStack() as held:
            with self._choosing:
                model = self._copies.choose(call)
                runner = held.enter_context(self._copies.runner_for(model, call))
            if not runner.done():
                yield None
                if not wait([runner], model.kind.hang_s).done:
                    raise Unavailable(f"the process of {model} is still restarting; retry later")
            if call.abandoned:
                return [Aborted("nobody waits for this call any more")]
            return (yield from runner.result().run(model, requests, self.in_lanes))


class SizeGuard(Runner):
    """A model that cannot trap, which runs in the server for as long as a request's shapes keep it small.

    Larger runs go to a copy in a runner process, which is loaded when the first of them arrives.
    """

    def __init__(self, local: Runner, load_copies: Callable[[], Copies], resources: ExitStack) -> None:
        vars(self).update({name: getattr(local, name) for name in RUNNER_FACTS})
        self._local = local
        self._load_copies = load_copies
        self._resources = resources
        self._remote: RemoteRunner | None = None
        self._loading = threading.Lock()
        self._is_small: dict[Hashable, bool] = {}

    def run(self, inputs: Tensors, call: Call) -> Any:
        if self._is_small.get(shapes := shapes_of(inputs)) or self._check(shapes, inputs):
            self._local.in_lanes = self.in_lanes
            return self._local.run(inputs, call)
        with self._loading:
            self._remote = remote = self._remote or RemoteRunner(self._load_copies())
        try:
            return remote.run(inputs, call)
        except ProcessLost:  # most likely by another model's fault
            call.suspect = True
        try:
            return remote.run(inputs, call)
        except ProcessLost as lost:
            raise Unavailable(f"the process that ran this request {lost}") from None

    def interrupt(self, call: Call) -> None:
        self._local.interrupt(call)

    def notes(self) -> Mapping[str, str]:
        return {"isolation": "in the server, since it is small and cannot trap"}

    def close(self) -> None:
        with self._resources:
            self._local.close()
            if self._remote:
                self._remote.close()

    def _check(self, shapes: Hashable, inputs: Tensors) -> bool:
        if shapes not in self._is_small:
            if len(self._is_small) >= MAX_SHAPES:
                self._is_small.clear()
            cost = self.traits.cost and self.traits.cost({name: x.shape for name, x in inputs.items()})
            self._is_small[shapes] = cost is not None and cost + size_in_bytes(inputs) <= MAX_LOCAL_BYTES
        return self._is_small.get(shapes, False)


class HostedServable(Servable):
    """A servable that schedules its own work in a runner process. Calls wait here while it is reloaded."""

    can_block = True

    def __init__(self, copies: Copies, stats: Stats, waiting: WaitQueue) -> None:
        self._copies = copies
        self._waiting = waiting
        self._states: dict[int, RemoteState] = {}
        for model, report in zip(copies.models, copies.loaded, strict=True):
            assert isinstance(report, Report)
            self._states[model.key] = self._state = state = RemoteState(stats, {})
            state.copies = len(copies.models)
            state.update(report)
            model.on_report = state.update

    @property
    def description(self) -> Description:
        return self._state.description

    def outage(self) -> str | None:
        return self._copies.outage() or self._state.outage

    def notes(self) -> Mapping[str, str]:
        return {**self._state.notes, **self._copies.notes()}

    async def infer(self, request: Any, call: Call) -> Any:
        with self._copies.runner_for(model := self._copies.choose(call), call) as runner:
            return await (await self._reach(model, runner, request, call)).infer(request, call)

    async def stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        with self._copies.runner_for(model := self._copies.choose(call), call) as runner:
            remote = await self._reach(model, runner, request, call)
            async with aclosing(remote.stream(request, call)) as results:
                async for result in results:
                    yield result

    async def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        with self._copies.runner_for(model := self._copies.choose(call), call) as runner:
            remote = await self._reach(model, runner, {}, call)
            async with aclosing(remote.session(messages, call)) as replies:
                async for reply in replies:
                    yield reply

    def close(self) -> None:
        self._copies.close()
        for state in self._states.values():
            state.update()

    async def _reach(
        self, model: HostedModel, runner: Future[RunnerProcess], request: Any, call: Call
    ) -> Servable:
        if not runner.done():
            await self._waiting.until(runner, call.task.size(request), call)
        link = runner.result().link
        return RemoteServable(lambda: link, model.key, self._states[model.key], lambda: None)
