"""One `TritonPythonModel`, and the thread on which it lives."""

import asyncio
import inspect
import json
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from google.protobuf import json_format

from tensorgate.backends.triton_python import utils
from tensorgate.backends.triton_python.exchanges import Exchange, Idle
from tensorgate.backends.triton_python.host import Host, TritonModelException
from tensorgate.backends.triton_python.requests import Received
from tensorgate.backends.triton_python.responses import InferenceResponse, TritonError, for_client
from tensorgate.config.triton.model_config import (
    Config,
    ModelConfig,
    as_json,
    control_values,
    idle_inputs,
    keeps_rows,
    normalise,
)
from tensorgate.core.scheduling import rows
from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.scheduling.slots import StartedSlots, in_rows
from tensorgate.core.scheduling.threads import OwnThread, in_background
from tensorgate.core.usercode import UserCode
from tensorgate.errors import Aborted, ConfigError, Error, Internal, Overloaded

log = logging.getLogger(__name__)

CLASS = "TritonPythonModel"
READY_POLL_S = 1.0
"""How often a model's `is_ready` is called."""


class Instance:
    """Loads a model, and has it execute what is submitted, one list of requests at a time.

    As in Triton, the main thread imports it and calls `initialize`, `execute` and `finalize`, since libraries
    keep settings by thread and install signal handlers. Coroutines run on an event loop on another.
    """

    def __init__(self, file: Path, home: Path, config: Config, complete: bool, host: Host) -> None:
        """`home` is the folder of the model's versions. `complete` lets the model complete its `config`."""
        self.config = config
        self.outage: str | None = None
        """Why its `is_ready` says no."""
        self._host = host
        self._loop = BackgroundLoop()
        self._background: set[Future[Any]] = set()
        self._rescheduled: SimpleQueue[Received] = SimpleQueue()
        self._closing = threading.Event()
        self.thread = OwnThread.main
        self.thread.submit(partial(copy_context().run, self._load, file, home, complete)).result()

    @property
    def max_rows(self) -> int:
        """Of the requests in one list. With 0, each request is alone in its list."""
        batches = self.config.HasField("dynamic_batching") or self.config.HasField("sequence_batching")
        return int(self.config.max_batch_size) if batches else 0

    def submit(self, exchanges: Sequence[Exchange]) -> None:
        """On the model's own thread, this returns only once they have been executed."""
        if not self.thread.is_current:
            self.thread.submit(partial(self.submit, exchanges))
            return
        self._serve(exchanges)
        while not (self._host.decoupled or self._rescheduled.empty()):
            self._serve(())

    def close(self) -> None:
        self._closing.set()
        if error := self.thread.submit(partial(self._call, "finalize")).exception():
            log.error("`finalize` of model %r failed: %s", self._host.name, self._code.explain(error))

    def _load(self, file: Path, home: Path, complete: bool) -> None:
        Host.current = self._host
        _hand_over_process(file.parent, home)
        self._code = code = UserCode(file)
        kind = getattr(code.module, CLASS, None)
        if not callable(getattr(kind, "execute", None)):
            raise ConfigError(f"{file} needs a class {CLASS} with an `execute` method")
        assert kind
        with code.loading():
            if complete and hasattr(kind, "auto_complete_config"):
                self.config = _completed(self.config, kind.auto_complete_config)
            self._host.decoupled = self.config.model_transaction_policy.decoupled
            self._max_rows, self._outputs = self.max_rows, [output.name for output in self.config.output]
            self._ragged = {each.name for each in self.config.input if each.allow_ragged_batch}
            self._keeps_rows, self._started = keeps_rows(self.config), StartedSlots()
            self._model = kind()
            self._call("initialize", _arguments(self.config, home, self._host))
        if callable(getattr(self._model, "is_ready", None)):
            self._check_readiness()
            in_background(self._follow_readiness, "tensorgate-model-readiness")

    def _call(self, method: str, *arguments: Any) -> Any:
        result = function(*arguments) if (function := getattr(self._model, method, None)) else None
        if inspect.iscoroutine(result):
            return self._loop.run(result)
        return result

    def _serve(self, exchanges: Sequence[Exchange]) -> None:
        """New requests join those that were rescheduled, and no rescheduled one keeps a new one waiting."""
        again = []
        while not self._rescheduled.empty():
            again.append(self._rescheduled.get())
        for requests in self._lists([*again, *exchanges]):
            self._host.busy = threading.current_thread()
            self._execute(requests)
            self._host.busy = None
            for request in requests:
                request.exchange.executed()

    def _lists(self, waiting: Iterable[Exchange | Received]) -> Iterator[list[Received]]:
        """The requests of one list are alike, but for their rows and their ragged inputs."""
        requests: list[Received] = []
        total, last = 0, None
        for request in self._received(waiting):
            inputs = request.exchange.inputs
            count = (self._max_rows and rows.row_count(inputs)) or 1
            shapes = self._max_rows and {n: n in self._ragged or x.shape[1:] for n, x in inputs.items()}
            if requests and (total + count > self._max_rows or shapes != last):
                yield from self._in_rows(requests)
                requests, total = [], 0
            requests.append(request)
            total, last = total + count, shapes
        if requests:
            yield from self._in_rows(requests)

    def _received(self, waiting: Iterable[Exchange | Received]) -> Iterator[Received]:
        for each in waiting:
            if isinstance(each, Received):
                yield each
                continue
            refusal: Error | None = self._started.refusal(each.call.sequence)
            try:
                if not refusal:
                    yield Received(each, self._outputs)
            except MemoryError:
                refusal = Overloaded("the model's process has too little free memory for this request")
            if refusal:
                each.fail(refusal)
                each.executed()

    def _in_rows(self, requests: list[Received]) -> Iterator[list[Received]]:
        """Under the direct strategy a sequence has its own place in the list, and idle requests fill gaps."""
        if not self._keeps_rows:
            yield requests
            return
        like = requests[0].exchange.inputs
        for placed in in_rows((request, request.exchange.call.sequence) for request in requests):
            yield [each or Received(Idle(idle_inputs(self.config, like)), ()) for each in placed]

    def _execute(self, requests: list[Received]) -> None:
        callers = (request.exchange.call.caller for request in requests)
        self._host.depth = max([caller.depth for caller in callers if caller], default=0)
        try:
            result = self._model.execute(requests.copy())
            if inspect.iscoroutine(result):
                running = self._loop.submit(_contained(result))
                if self._host.decoupled:
                    self._background.add(running)
                    running.add_done_callback(partial(self._finish_later, requests))
                    return
                result = running.result()
            self._finish(requests, result)
        except BaseException as error:  # sys.exit() too
            self._fail(requests, error)

    def _finish_later(self, requests: list[Received], running: Future[Any]) -> None:
        self._background.discard(running)
        try:
            self._finish(requests, running.result())
        except BaseException as error:
            self._fail(requests, error)

    def _finish(self, requests: list[Received], result: Any) -> None:
        """A request with no response here may have one from its sender, now or later."""
        if result is not None:
            _check_result(result, len(requests), self._host.decoupled)
            for request, response in zip(requests, result, strict=True):
                if response is not None:
                    request.exchange.send(response, True)
        for request in requests:
            if request.rescheduled and not request.exchange.closed:
                self._reschedule(request)

    def _reschedule(self, request: Received) -> None:
        sequences = self.config.sequence_batching
        if not sequences.iterative_sequence:
            raise TritonModelException("rescheduling needs sequence_batching { iterative_sequence: true }")
        if request.is_cancelled() or self._closing.is_set():
            request.exchange.fail(Aborted("nobody waits for this call any more"))
            return
        request.restart(
            {
                each.name: control_values(each)[0]
                for each in sequences.control_input
                for control in each.control
                if control.kind == control.CONTROL_SEQUENCE_START
            }
        )
        self._rescheduled.put(request)
        if self._host.decoupled and not self.thread.is_wanted:
            self.thread.submit(partial(self._serve, ()))

    def _fail(self, requests: list[Received], cause: BaseException) -> None:
        """A TritonModelException is written for the client. Any other's text may hold secrets."""
        name, explained = self._host.name, self._code.explain(cause)
        error: Error = Internal(explained)
        if isinstance(cause, TritonModelException):
            text = (
                f"Failed to process the request(s) for model {name!r}, message: TritonModelException: {cause}"
            )
            error = for_client(TritonError(text))
        else:
            error.__cause__ = cause
        if not (error.__cause__ and any(not request.exchange.closed for request in requests)):
            log.error("`execute` of model %r failed: %s", name, explained)
        for request in requests:
            request.exchange.fail(error)

    def _follow_readiness(self) -> None:
        while not self._closing.wait(READY_POLL_S):
            self._check_readiness()

    def _check_readiness(self) -> None:
        try:
            self.outage = None if self._call("is_ready") else "its `is_ready` says that it is not ready"
        except BaseException as error:
            self.outage = f"its `is_ready` raised {type(error).__name__}"


def _hand_over_process(*folders: Path) -> None:
    """A model may parse `sys.argv`, and set up the root logger, as any program would."""
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    sys.path += map(str, folders)
    sys.argv = [""]
    root, ours = logging.getLogger(), logging.getLogger("tensorgate")
    ours.handlers, ours.propagate, root.handlers = root.handlers, False, []
    asyncio.set_event_loop(asyncio.new_event_loop())


async def _contained(work: Any) -> Any:
    """These two would end the event loop, and not just the task."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)) from error


def _check_result(result: Any, count: int, decoupled: bool) -> None:
    if decoupled:
        raise TritonModelException(
            "a decoupled model sends its responses, and its `execute` must return None"
        )
    if not isinstance(result, list | tuple) or len(result) != count:
        found = f"{len(result)}" if isinstance(result, list | tuple) else f"a {type(result).__name__}"
        raise TritonModelException(f"`execute` must return a list of {count} responses, and returned {found}")
    for response in result:
        if not (response is None or isinstance(response, InferenceResponse)):
            raise TritonModelException(
                f"`execute` returned a {type(response).__name__} for an InferenceResponse"
            )


def _completed(config: Config, complete: Callable[[utils.ModelConfig], Any]) -> Config:
    result = complete(utils.ModelConfig(json.dumps(as_json(config))))
    if not isinstance(result, utils.ModelConfig):
        raise ConfigError("`auto_complete_config` must return the ModelConfig that it is given")
    try:
        return normalise(json_format.Parse(json.dumps(result.as_dict(), default=int), ModelConfig()))
    except json_format.ParseError as error:
        raise ConfigError(f"`auto_complete_config` made a config that is not valid: {error}") from None


def _arguments(config: Config, home: Path, host: Host) -> dict[str, str]:
    """For `initialize`. Each process is one of the instances that the groups list."""
    instances = [
        (group, number, device)
        for group in config.instance_group
        for number in range(group.count)
        for device in group.gpus or [0]
        if not group.passive
    ] or [(config.instance_group[0], 0, 0)]
    group, number, device = instances[host.process % len(instances)]
    return {
        "model_config": json.dumps(as_json(config), ensure_ascii=False, separators=(",", ":")),
        "model_instance_kind": group.Kind.Name(group.kind).removeprefix("KIND_"),
        "model_instance_name": f"{group.name}_{number}",
        "model_instance_device_id": str(device),
        "model_repository": str(home),
        "model_version": str(host.version),
        "model_name": host.name,
    }
