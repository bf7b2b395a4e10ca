"""The Python half of the C API."""

import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib.metadata import version as installed_version
from time import monotonic

from tensorgate import __version__
from tensorgate.capi import tensors
from tensorgate.capi.status import NOT_RUNNING, Status, StatusError
from tensorgate.capi.tensors import RequestTensor, ResponseTensor, TensorMetadata, text
from tensorgate.config.server import ServerSettings
from tensorgate.core.metrics import tracing
from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.servable import Call, Signature, StillLoading, Via, run_blocking
from tensorgate.core.tensors import Tensors
from tensorgate.engine import Lease, ServerCore
from tensorgate.engine.engine import LOADING_WAIT_S
from tensorgate.errors import ConfigError, Error, Unimplemented, brief
from tensorgate.repository.catalog import State

log = logging.getLogger(__name__)

VIA = Via("C", "in-process", "infer")

_STATES = {State.LOADING: 1, State.AVAILABLE: 2, State.UNLOADING: 3, State.END: 4}
_LOADING_FAILED = 5

CALLBACK_THREADS = 32
"""Started as they are needed. Each waits for one call, so this is also the most that a batch can join."""
MAX_PENDING = 1024
"""A caller that would exceed this waits, as it does for a free slot in OVMS."""


class CApiServer:
    """The server that a C program starts, calls and stops. It may be started again after a stop.

    The library calls its public methods by name, from any thread, and hands whatever they raise to `explain`.
    """

    def __init__(self, configure: Callable[[list[str]], tuple[ServerCore, ServerSettings]]) -> None:
        """`configure` makes an engine and its settings of the flags that the library has collected."""
        self._configure = configure
        self._changing = threading.Lock()
        self._running: _StartedServer | None = None

    def start(self, arguments: Sequence[bytes]) -> None:
        if not self._changing.acquire(blocking=False):
            raise StatusError(
                Status.SERVER_ALREADY_STARTING, "another thread is starting or stopping the server"
            )
        try:
            if self._running:
                raise StatusError(
                    Status.SERVER_ALREADY_STARTED, "the server is running; OVMS_ServerDelete stops it"
                )
            self._running = running = _StartedServer(
                *self._configure([os.fsdecode(each) for each in arguments])
            )
            try:
                running.start()
            except BaseException:
                self._running = None
                running.stop()
                raise
        finally:
            self._changing.release()

    def stop(self) -> None:
        # A thread that is stopping the server waits for callbacks, so they must not wait for it.
        in_callback = (running := self._running) is not None and running.callbacks.in_callback
        if self._changing.acquire(blocking=not in_callback):
            try:
                if self._running:
                    self._running.stop()
            finally:
                self._running = None
                self._changing.release()

    def live(self) -> bool:
        return self._running is not None

    def ready(self) -> bool:
        return (running := self._running) is not None and running.engine.can_answer()

    def server_metadata(self) -> tuple[str, list[tuple[str, str]]]:
        fields = {"name": "tensorgate", "version": __version__, "ov_version": installed_version("openvino")}
        return json.dumps(fields, separators=(",", ":")), [
            (f"/{key}", value) for key, value in fields.items()
        ]

    def state(self, name: bytes, version: int) -> int:
        engine = self._current().engine
        catalog = engine.catalog
        if entry := catalog.entries.get(text(name)):
            if loaded := entry.select(version or None):
                return _STATES[State.LOADING if engine.health.outage(loaded.servable) else State.AVAILABLE]
            if entry.spec.location is None and entry.problem:
                return _LOADING_FAILED
            for status in catalog.statuses(text(name)):
                if (
                    status.version == version
                    or entry.spec.location is None
                    or (entry.spec.uses and not version)
                ):
                    failed = status.error and status.state is State.LOADING
                    return _LOADING_FAILED if failed else _STATES[status.state]
        wanted = f"version {version}" if version else "available version"
        raise StatusError(
            Status.MODEL_NAME_MISSING, f"there is no {wanted} of a model named {brief(text(name))}"
        )

    def metadata(self, name: bytes, version: int) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
        with self._current().lease(text(name), version, None) as model:
            signature = _signature(model)
            return tensors.ports(signature.inputs), tensors.ports(signature.outputs)

    def infer(
        self, name: bytes, version: int, inputs: Sequence[RequestTensor], outputs: Sequence[RequestTensor]
    ) -> list[ResponseTensor]:
        running, call = self._current(), Call(VIA)
        with running.lease(text(name), version, call) as model:
            return running.run(model, _arrays(model, call, inputs, outputs), call)

    def submit(
        self,
        name: bytes,
        version: int,
        inputs: Sequence[RequestTensor],
        outputs: Sequence[RequestTensor],
        deliver: Callable[[list[ResponseTensor] | None], None],
    ) -> None:
        """Raises for a bad request. Otherwise `deliver` is called once, with None if the run failed."""
        running, call = self._current(), Call(VIA)

        def finish() -> None:
            results = None
            try:
                with model:
                    results = running.run(model, arrays, call)
            except Exception as error:  # the callback has no room for the reason
                trace = not isinstance(error, Error)
                log.error("an asynchronous call to %r failed: %s", text(name), error, exc_info=trace)
            deliver(results)

        with ExitStack() as on_refusal:
            model = on_refusal.enter_context(running.lease(text(name), version, call))
            arrays = _arrays(model, call, inputs, outputs)
            running.callbacks.submit(finish)
            on_refusal.pop_all()

    def explain(self, error: BaseException) -> tuple[Status, bytes]:
        """The status for what one of the other methods raised."""
        if isinstance(error, StatusError):
            status = error.status
        elif isinstance(error, Error):
            is_missing = isinstance(error, Unimplemented)
            status = Status.NOT_IMPLEMENTED if is_missing else Status.OV_INTERNAL_INFERENCE_ERROR
        else:
            log.error("a call to the C API failed", exc_info=error)
            status = Status.INTERNAL_ERROR
        details = str(error) if isinstance(error, Error) else repr(error)
        return status, details.replace("\0", "\\0").encode(errors="backslashreplace")

    def _current(self) -> "_StartedServer":
        if (running := self._running) is None:
            raise StatusError(Status.SERVER_NOT_READY, NOT_RUNNING)
        return running


class _StartedServer:
    """All that lasts from one start to its stop."""

    def __init__(self, engine: ServerCore, settings: ServerSettings) -> None:
        self.engine = engine
        self.callbacks = _CallbackPool()
        self._settings = settings
        self._loop = BackgroundLoop()
        self._opened = ExitStack()

    def start(self) -> None:
        engine, settings, opened = self.engine, self._settings, self._opened
        try:
            engine.observer = opened.enter_context(tracing.from_environment())
            opened.callback(self._loop.close, settings.drain_s)
            opened.callback(engine.close, settings.drain_s)
            if settings.http or settings.grpc:
                from tensorgate.server.lifecycle import serving_in_background

                opened.enter_context(serving_in_background(engine, settings))
            else:
                engine.start()
        except ConfigError as error:
            raise StatusError(Status.OPTIONS_USAGE_ERROR, error) from None

    def stop(self) -> None:
        self.engine.turn_unready()
        self.callbacks.close()
        self._opened.close()

    def lease(self, name: str, version: int, call: Call | None) -> Lease:
        give_up = None
        while self.engine.ready:
            try:
                return self.engine.lease(name, version or None, call)
            except StillLoading as loading:
                give_up = give_up or monotonic() + LOADING_WAIT_S
                if not wait([loading.progress], give_up - monotonic()).done:
                    raise StatusError(Status.MODEL_VERSION_NOT_LOADED_YET, loading) from None
            except Error as error:
                if self.engine.ready:
                    details = [error, *self.engine.repository.problems(name)]
                    raise StatusError(
                        self._why_missing(name, version), "; ".join(map(str, details))
                    ) from None
        raise StatusError(Status.SERVER_NOT_READY, "the server is starting or stopping")

    def run(self, model: Lease, inputs: Tensors, call: Call) -> list[ResponseTensor]:
        buffers = call.out
        if model.servable.can_block:
            call.blocking = True
            return tensors.results(run_blocking(model.infer(inputs)), buffers)
        return tensors.results(self._loop.run(model.infer(inputs)), buffers)

    def _why_missing(self, name: str, version: int) -> Status:
        if (entry := self.engine.catalog.entries.get(name)) is None:
            return Status.PIPELINE_DEFINITION_NAME_MISSING  # OVMS looks there last
        if version in entry.failures or (entry.spec.location is None and entry.failures):
            return Status.MODEL_VERSION_NOT_LOADED_YET
        return (
            Status.MODEL_VERSION_NOT_LOADED_ANYMORE
            if version in entry.stats
            else Status.MODEL_VERSION_MISSING
        )


class _CallbackPool:
    """The threads that run asynchronous calls and then their callbacks."""

    def __init__(self) -> None:
        self._inside = threading.local()
        self._pool = ThreadPoolExecutor(
            CALLBACK_THREADS, "tensorgate-callback", setattr, (self._inside, "yes", True)
        )
        self._changed = threading.Condition()
        self._pending = 0
        self._closed = False

    @property
    def in_callback(self) -> bool:
        """Whether this thread is one of ours, which must never wait for its own work to end."""
        return hasattr(self._inside, "yes")

    def submit(self, work: Callable[[], None]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending < MAX_PENDING or self._closed or self.in_callback)
            if self._closed:
                raise StatusError(Status.SERVER_NOT_READY, NOT_RUNNING)
            self._pool.submit(self._run, work)
            self._pending += 1

    def close(self) -> None:
        """Refuse new work, and finish what was accepted."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown(wait=not self.in_callback)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._changed:
                self._pending -= 1
                self._changed.notify()


def _signature(model: Lease) -> Signature:
    signature = model.description.signature()
    if not signature.typed:
        message = "the C API calls models and pipelines; call this servable over REST or gRPC"
        raise StatusError(Status.PIPELINE_DEFINITION_NAME_MISSING, message)
    return signature


def _arrays(
    model: Lease, call: Call, inputs: Sequence[RequestTensor], outputs: Sequence[RequestTensor]
) -> Tensors:
    """The inputs. The buffers for outputs go in the call."""
    description, signature = model.description, _signature(model)
    arrays = tensors.read_inputs(inputs, description, signature)
    if outputs:
        call.out = tensors.read_buffers(outputs, description, signature)
    # The caller may free its memory once we answer. A handler can keep an array, and a pipeline's node can
    # outlast the failure of another.
    if description.platform == "python" or not model.servable.can_block:
        return {name: array.copy() for name, array in arrays.items()}
    return arrays
