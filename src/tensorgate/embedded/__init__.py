"""`tensorgate.Engine`: the engine inside an application's own process."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Mapping, Sequence
from contextlib import aclosing
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from tensorgate import engine
from tensorgate.config.rollouts import state_folder
from tensorgate.config.server import Cors, Keys, ServerSettings, parse_origins
from tensorgate.config.sizes import parse_size
from tensorgate.config.specs import ModelSpec, Source
from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    Call,
    Description,
    Message,
    Parameter,
    SequenceStep,
    run_blocking,
)
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.embedded.arrays import as_tensors
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.repository.stores import Stores

if TYPE_CHECKING:
    from tensorgate.server.app import App

Inputs = Mapping[str, Any]
Version = int | str | None


class Options(TypedDict, total=False):
    """The keyword arguments that every kind of call takes."""

    timeout: float | None
    """In seconds."""
    outputs: Sequence[str] | None
    signature: str
    priority: int
    sequence: SequenceStep | None
    parameters: Mapping[str, Parameter] | None


class Engine:
    """Serves models, pipelines and graphs with versions, reloading and batching, and no sockets.

    Every method may be called from any thread or event loop. Failures are `tensorgate.Error`s.
    """

    def __init__(
        self,
        *sources: str | os.PathLike[str] | Source,
        poll_seconds: float = 1.0,
        threads: int | None = None,
        runtime: str | None = None,
        device: str = "CPU",
        batching: Literal["auto", "off"] | int = "auto",
        memory_budget: int | str | None = None,
        pin: str | Sequence[str] = (),
        allow_remote_code: bool = False,
    ) -> None:
        """Load the sources. The arguments mean what `tensorgate serve`'s flags of those names do."""
        if batching not in ("auto", "off") and not (isinstance(batching, int) and batching > 0):
            raise ConfigError(f"batching is {batching!r}; expected 'auto', 'off' or a number of rows")
        limits = Batching(max_size=batching) if isinstance(batching, int) else batching
        defaults = ModelSpec(
            name="",
            runtime=runtime,
            device=device.upper(),
            batching=limits,
            allow_remote_code=allow_remote_code,
        )
        self._core = engine.ServerCore(
            *sources,
            poll_seconds=poll_seconds,
            threads=threads,
            defaults=defaults,
            stores=Stores(state_folder()),
            memory_budget=None if memory_budget is None else parse_size(memory_budget),
            pinned=[pin] if isinstance(pin, str) else pin,
        )
        self._loop = BackgroundLoop()
        try:
            self._core.start()
            self._core.check_usable()
        except BaseException:
            self.close()
            raise

    def infer(
        self,
        name: str,
        inputs: Inputs,
        version: Version = None,
        out: Tensors | None = None,
        **options: Unpack[Options],
    ) -> Tensors:
        """Run a servable, on this thread if it has a free slot.

        Input arrays are not copied, so leave them alone until the call returns. `version` is a number or a
        label. The outputs named in `out` are written into those arrays; no later call touches the others.
        """
        call = _call(**options) if options else Call()
        call.out = out
        with self._lease(name, version, call) as model:
            work = model.infer(as_tensors(inputs, model.description, call))
            if not model.servable.can_block:
                return self._loop.run(work)
            call.blocking = True
            return run_blocking(work)

    async def infer_async(
        self,
        name: str,
        inputs: Inputs,
        version: Version = None,
        out: Tensors | None = None,
        **options: Unpack[Options],
    ) -> Tensors:
        """Like `infer`. Cancelling withdraws a queued call; one that has begun may still write to `out`."""
        call = _call(**options)
        call.out = out
        with await self._lease_async(name, version, call) as model:
            return await model.infer(as_tensors(inputs, model.description, call))

    def stream(
        self, name: str, inputs: Inputs, version: Version = None, **options: Unpack[Options]
    ) -> Generator[Tensors]:
        """The answers of a generator model or a graph to one request. Closing the iterator cancels it."""
        return self._loop.iterate(self.stream_async(name, inputs, version, **options))

    async def stream_async(
        self, name: str, inputs: Inputs, version: Version = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Tensors]:
        call = _call(**options)
        with await self._lease_async(name, version, call) as model:
            async with aclosing(
                model.stream(TENSORS, as_tensors(inputs, model.description, call))
            ) as answers:
                async for outputs in answers:
                    yield outputs

    async def session(
        self, name: str, messages: AsyncIterable[Message], **options: Unpack[Options]
    ) -> AsyncGenerator[Message]:
        """A two-way stream through a graph. A message that the graph refuses ends it with that error."""
        call = _call(**options)
        with await self._lease_async(name, None, call) as graph:

            async def converted() -> AsyncIterator[Message]:
                async for tensors, timestamp in messages:
                    yield Message(as_tensors(tensors, graph.description, call), timestamp)

            async with aclosing(graph.session(converted())) as replies:
                async for reply in replies:
                    if isinstance(reply, Error):
                        raise reply
                    yield reply

    def models(self) -> dict[str, list[int]]:
        """The versions of each servable that can be called now."""
        entries = sorted(self._core.catalog.entries.items())
        return {name: sorted(entry.serving) for name, entry in entries if entry.serving}

    def metadata(self, name: str, version: Version = None) -> Description:
        """`metadata(name).signature().inputs` maps each input's name to its dtype and shape."""
        with self._lease(name, version, None) as model:
            return model.description

    def reload(self) -> list[Error]:
        """Apply changes to the sources now. Returns what is wrong; whatever served before still does."""
        return self._core.repository.sync(retry=True)

    def asgi_app(
        self, api_key: str | None = None, admin_key: str | None = None, allowed_origins: str = ""
    ) -> "App":
        """Every REST API, to mount in your own server. Calls that change what is served need `admin_key`.

        Pages of other origins than `allowed_origins`, which has commas between them, are refused.
        """
        from tensorgate.server.app import App

        cors = Cors(parse_origins(allowed_origins))
        return App(self._core, ServerSettings(None, keys=Keys(api_key, admin_key), cors=cors))

    def close(self, timeout: float = 30.0) -> None:
        """Unload everything and end every thread and child, giving calls in progress `timeout` seconds."""
        self._core.turn_unready()
        self._core.repository.close(timeout)
        self._loop.close(timeout)  # a stream that was left open holds its lease until here
        self._core.close(min(timeout, 5.0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lease(self, name: str, version: Version, call: Call | None) -> engine.Lease:
        try:
            return self._core.lease_blocking(name, version, call)
        except Error as error:
            raise self._explained(name, error) from None

    async def _lease_async(self, name: str, version: Version, call: Call) -> engine.Lease:
        try:
            return await self._core.lease_when_loaded(name, version, call, patient=False)
        except Error as error:
            raise self._explained(name, error) from None

    def _explained(self, name: str, error: Error) -> Error:
        if not self._core.ready:
            return Unavailable("the engine is closed")
        for problem in self._core.repository.problems(name):  # which a remote client reads in the index
            error.add_note(str(problem))
        return error


def _call(
    timeout: float | None = None,
    outputs: Sequence[str] | None = None,
    signature: str = DEFAULT_SIGNATURE,
    priority: int = 0,
    sequence: SequenceStep | None = None,
    parameters: Mapping[str, Parameter] | None = None,
) -> Call:
    return Call(
        deadline=None if timeout is None else monotonic() + timeout,
        signature=signature,
        outputs=tuple(outputs) if outputs else None,
        priority=priority,
        sequence=sequence,
        parameters=parameters,
    )
