"""The object behind the C API. The library calls its public methods by name, from any thread."""

import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from importlib.metadata import version as installed_version
from time import monotonic

from tensorgate import __version__
from tensorgate.capi import tensors
from tensorgate.capi.callbacks import Callbacks
from tensorgate.capi.status import NOT_RUNNING, Refusal, Status
from tensorgate.capi.tensors import Given, Port, Result, text
from tensorgate.config.server import ServerSettings
from tensorgate.core.metrics import tracing
from tensorgate.core.servable import Call, Signature, Via, run_blocking
from tensorgate.core.tensors import Tensors
from tensorgate.embedded.loop import BackgroundLoop
from tensorgate.engine import Lease, ServerCore
from tensorgate.engine.engine import LOADING_WAIT_S
from tensorgate.errors import ConfigError, Error, Unimplemented, brief
from tensorgate.repository.versions import State, StillLoading

log = logging.getLogger(__name__)

VIA = Via("C", "in-process", "infer")

_STATES = {State.LOADING: 1, State.AVAILABLE: 2, State.UNLOADING: 3, State.END: 4}
_LOADING_FAILED = 5


class Server:
    def __init__(self, configure: Callable[[list[str]], tuple[ServerCore, ServerSettings]]) -> None:
        """`configure` makes an engine and its settings of the flags that the library has collected."""
        self._configure = configure
        self._changing = threading.Lock()
        self._running: _Running | None = None

    def start(self, arguments: Sequence[bytes]) -> None:
        if not self._changing.acquire(blocking=False):
            raise Refusal(Status.SERVER_ALREADY_STARTING, "another thread is starting or stopping the server")
        try:
            if self._running:
                raise Refusal(
                    Status.SERVER_ALREADY_STARTED, "the server is running; OVMS_ServerDelete stops it"
                )
            self._running = running = _Running(*self._configure([os.fsdecode(each) for each in arguments]))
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
        in_callback = (running := self._running) is not None and running.callbacks.is_caller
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
        raise Refusal(Status.MODEL_NAME_MISSING, f"there is no {wanted} of a model named {brief(text(name))}")

    def metadata(self, name: bytes, version: int) -> tuple[list[Port], list[Port]]:
        with self._current().lease(text(name), version, None) as model:
            signature = _signature(model)
            return tensors.ports(signature.inputs), tensors.ports(signature.outputs)

    def infer(
        self, name: bytes, version: int, inputs: Sequence[Given], outputs: Sequence[Given]
    ) -> list[Result]:
        running, call = self._current(), Call(VIA)
        with running.lease(text(name), version, call) as model:
            return running.run(model, _arrays(model, call, inputs, outputs), call)

    def submit(
        self,
        name: bytes,
        version: int,
        inputs: Sequence[Given],
        outputs: Sequence[Given],
        deliver: Callable[[list[Result] | None], None],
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
        if isinstance(error, Refusal):
            status = error.status
        elif isinstance(error, Error):
            is_missing = isinstance(error, Unimplemented)
            status = Status.NOT_IMPLEMENTED if is_missing else Status.OV_INTERNAL_INFERENCE_ERROR
        else:
            log.error("a call to the C API failed", exc_info=error)
            status = Status.INTERNAL_ERROR
        details = str(error) if isinstance(error, Error) else repr(error)
        return status, details.replace("\0", "\\0").encode(errors="backslashreplace")

    def _current(self) -> "_Running":
        if (running := self._running) is None:
            raise Refusal(Status.SERVER_NOT_READY, NOT_RUNNING)
        return running


class _Running:
    """All that lasts from one start to its stop."""

    def __init__(self, engine: ServerCore, settings: ServerSettings) -> None:
        self.engine = engine
        self.callbacks = Callbacks()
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
            raise Refusal(Status.OPTIONS_USAGE_ERROR, error) from None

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
                    raise Refusal(Status.MODEL_VERSION_NOT_LOADED_YET, loading) from None
            except Error as error:
                if self.engine.ready:
                    details = [error, *self.engine.repository.problems(name)]
                    raise Refusal(self._why_missing(name, version), "; ".join(map(str, details))) from None
        raise Refusal(Status.SERVER_NOT_READY, "the server is starting or stopping")

    def run(self, model: Lease, inputs: Tensors, call: Call) -> list[Result]:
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


def _signature(model: Lease) -> Signature:
    signature = model.description.signature()
    if not signature.typed:
        message = "the C API calls models and pipelines; call this servable over REST or gRPC"
        raise Refusal(Status.PIPELINE_DEFINITION_NAME_MISSING, message)
    return signature


def _arrays(model: Lease, call: Call, inputs: Sequence[Given], outputs: Sequence[Given]) -> Tensors:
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
