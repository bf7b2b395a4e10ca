"""Calls a user's function: a plain one on the engine's threads, an `async` one on its own event loop."""

import asyncio
import gc
import inspect
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, aclosing, contextmanager, suppress
from time import monotonic
from typing import Any

from tensorgate.backends import Context
from tensorgate.backends.failures import out_of_memory
from tensorgate.backends.python.interface import Interface
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.servable import Call, Description, Runner, Servable, Traits
from tensorgate.core.usercode import UserCode
from tensorgate.errors import Aborted, Error, Internal, InvalidArgument

_END: Any = object()


class PythonRunner(Runner):
    """A user's function, which gets its inputs as the values that its annotations describe.

    Whatever the function raises fails only that call. `close` frees the user's modules.
    """

    traits = Traits("Python code may have state or side effects", fixed_work=False)
    threads = 0  # it may only be waiting, and the interpreter's lock rations it when it is not

    def __init__(
        self,
        function: Callable[..., Any],
        interface: Interface,
        code: UserCode,
        loop: BackgroundLoop,
        resources: ExitStack,
    ) -> None:
        self.description, self.is_async, self.loop = interface.description, interface.is_async, loop
        self._function = function
        self._interface = interface
        self._code = code
        self._resources = resources
        self._awaited: dict[int, Future[Any]] = {}

    def run(self, request: Any, call: Call) -> Any:
        interface = self._interface
        if interface.description.streams:
            return (
                self.loop.iterate(self.answers(request, call))
                if self.is_async
                else self._stream(request, call)
            )
        if self.is_async:
            return self._wait(request, call)
        try:
            return interface.reply(self._function(**interface.arguments(request, call)), call)
        except Error:
            raise
        except BaseException as error:  # sys.exit() too, which would end a thread of the pool
            raise _failure(self._code, error) from error

    async def answer(self, request: Any, call: Call) -> Any:
        """`run` for an `async` function, on `loop`."""
        with self._explained():
            result = self._function(**self._interface.arguments(request, call))
            return self._interface.reply(await result if inspect.isawaitable(result) else result, call)

    async def answers(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        """`run` for an `async` generator, on `loop`."""
        with self._explained():
            items = self._function(**self._interface.arguments(request, call))
            items = await items if inspect.isawaitable(items) else items
            try:
                async for item in items:
                    yield self._interface.reply(item, call)
            finally:
                if hasattr(items, "aclose"):
                    await items.aclose()

    def interrupt(self, call: Call) -> None:
        if future := self._awaited.get(id(call)):
            future.cancel()

    def close(self) -> None:
        """A module and its functions refer to each other, so only the collector can free the weights."""
        code = weakref.ref(self._code)
        del self._function, self._interface, self._code
        self._resources.close()
        gc.collect()
        if code():  # it may be among what a server froze at its start
            gc.unfreeze()
            gc.collect()

    def _wait(self, request: Any, call: Call) -> Any:
        self._awaited[id(call)] = future = self.loop.submit(self.answer(request, call))
        try:
            if call.abandoned:
                future.cancel()
            return future.result()
        except CancelledError:
            raise Aborted("nobody waits for this call any more") from None
        finally:
            del self._awaited[id(call)]

    def _stream(self, request: Any, call: Call) -> Iterator[Any]:
        with self._explained(), ExitStack() as cleanup:
            items = iter(self._function(**self._interface.arguments(request, call)))
            if hasattr(items, "close"):
                cleanup.callback(items.close)
            for item in items:
                yield self._interface.reply(item, call)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        code = self._code
        try:
            yield
        except (Error, GeneratorExit):
            raise
        except BaseException as error:
            # A cancellation that we did not ask for has escaped from one of the user's own tasks.
            if self.is_async and (task := asyncio.current_task()) and task.cancelling():
                raise
            raise _failure(code, error) from error


def _failure(code: UserCode, error: BaseException) -> Error:
    """The text of the user's own exception may hold secrets, so only the log gets it."""
    return out_of_memory() if isinstance(error, MemoryError) else Internal(code.explain(error))


class AsyncModel(Servable):
    """An `async` function whose calls each have a task, and no thread. A caller that leaves cancels its task.

    The tasks share a loop that is the model's alone, so one that blocks holds up no other model.
    """

    def __init__(self, runner: PythonRunner, context: Context) -> None:
        self._runner, self._pool = runner, context.pool
        self._name, self._hang_s = context.spec.name, context.spec.hang_s
        self._admission = Admission(context.stats, context.spec.queue, runner.slots)
        self._slots = asyncio.Semaphore(runner.slots)
        self._lock = threading.Lock()
        self._ping: tuple[float, Future[None]] | None = None

    @property
    def description(self) -> Description:
        return self._runner.description

    async def infer(self, request: Any, call: Call) -> Any:
        if self.description.streams:
            raise InvalidArgument(
                f"model {self._name!r} gives a stream of answers; "
                "call it with ModelStreamInfer, or ask for server-sent events"
            )
        with self._admitted(request, call) as begin:

            async def answer() -> Any:
                async with self._slots:
                    begin()
                    with self._pool.working_for([call]):
                        return await self._runner.answer(request, call)

            return await asyncio.wrap_future(self._runner.loop.submit(answer()))

    async def stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        """One task drives the generator from start to end, and makes an item only when it is asked to."""
        if not self.description.streams:
            yield await self.infer(request, call)
            return
        caller, made = asyncio.get_running_loop(), asyncio.Queue[Any]()
        asked: Future[None] = Future()

        def send(item: Any) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                caller.call_soon_threadsafe(made.put_nowait, item)

        async def drive() -> None:
            nonlocal asked
            async with self._slots, aclosing(self._runner.answers(request, call)) as items:
                begin()
                with self._pool.working_for([call]):
                    async for item in items:
                        asked = Future()
                        waiting = asyncio.wrap_future(asked)
                        send(item)
                        await waiting

        with self._admitted(request, call) as begin:
            driver = self._runner.loop.submit(drive())
            driver.add_done_callback(lambda _: send(_END))
            try:
                while (item := await made.get()) is not _END:
                    yield item
                    if asked.set_running_or_notify_cancel():
                        asked.set_result(None)
                driver.result()
            finally:
                driver.cancel()

    def busy_s(self) -> float:
        """How long the loop has been blocked. A call that is only waiting is not stuck."""
        with self._lock, suppress(Error):  # it has closed
            if self._ping and not self._ping[1].done():
                return monotonic() - self._ping[0]
            self._ping = monotonic(), self._runner.loop.submit(asyncio.sleep(0))
        return 0.0

    def outage(self) -> str | None:
        stuck = self.busy_s() > self._hang_s
        return (
            f"model {self._name!r} has blocked its event loop for over {self._hang_s:g} s" if stuck else None
        )

    def close(self) -> None:
        self._runner.close()

    @contextmanager
    def _admitted(self, request: Any, call: Call) -> Iterator[Callable[[], None]]:
        """Gives what the model's loop calls once it has a slot, by when the caller may have left."""
        left = False

        def begin() -> None:
            with self._lock:
                if not left:
                    ticket.running()

        with self._admission.admit(request, call) as ticket:
            try:
                yield begin
            finally:
                with self._lock:
                    left = True
