"""`shape: auto` and `batch_size: auto`: the model is compiled for each shape that requests bring."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from tensorgate.backends.openvino import editing
from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.backends.openvino.ports import Names
from tensorgate.backends.openvino.runner import OpenVINORunner
from tensorgate.config.openvino import OpenVINOOptions, Shape
from tensorgate.core.servable import Call, Runner, Traits
from tensorgate.core.tensors import ANY, Tensors, format_shape
from tensorgate.errors import ConfigError, FailedPrecondition, InvalidArgument, Overloaded

MAX_KEPT = 8
"""Compiled shapes that stay when no request needs them, beside the configured one."""
MAX_PENDING = 64
COMPILING_THREADS = 2

Changes = tuple[tuple[str, Shape], ...]
"""The inputs whose shapes differ from the configured ones."""


class AdaptingRunner(Runner):
    """A runner that keeps one compiled model for each shape that was asked for lately.

    `prepare` starts the compilation of a new shape without blocking, and `run` waits for it.
    """

    renames_itself = True

    def __init__(self, model: Any, names: Names, compiler: Compiler, options: OpenVINOOptions) -> None:
        self._model, self._names, self._compiler = model, names, compiler
        self._auto_inputs = editing.auto_inputs(names, options)
        self._batch_axes = editing.batch_axes(model, names) if options.batch() == "auto" else {}
        self._configured = first = OpenVINORunner(model, names, compiler)
        self._specs = first.description.signature().inputs
        self.description = replace(first.description, adapts_shape=True)
        self.traits = Traits("the model is compiled for each shape", first.traits.fixed_work)
        self.slots, self.streams, self.threads = first.slots, first.streams, first.threads
        self.tolerance = first.tolerance

        self._lock = threading.Lock()
        self._kept: OrderedDict[Changes, Future[OpenVINORunner]] = OrderedDict()
        # A shape that is pushed out of those lives on for as long as a request holds its future.
        self._alive: WeakValueDictionary[Changes, Future[OpenVINORunner]] = WeakValueDictionary()
        self._pending = 0
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "tensorgate-compile")

    def prepare(self, inputs: Tensors) -> Future[OpenVINORunner] | None:
        if not (changes := self._changes(inputs)):
            return None
        with self._lock:
            if changes in self._kept:
                self._kept.move_to_end(changes)
            if (future := self._alive.get(changes)) is None:
                if self._pending >= MAX_PENDING:
                    raise Overloaded(f"{MAX_PENDING} shapes are already waiting to be compiled; retry later")
                self._alive[changes] = future = self._threads.submit(self._compile, changes)
                self._pending += 1
            return future

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        future = self.prepare(inputs)
        runner = self._configured if future is None else future.result()
        if self.description.signatures is not runner.description.signatures:
            self.description = replace(self.description, signatures=runner.description.signatures)
        return runner.run(inputs, call)

    def interrupt(self, call: Call) -> None:
        with self._lock:
            futures = [each for each in self._alive.values() if each.done() and not each.cancelled()]
        for runner in (self._configured, *(each.result() for each in futures if not each.exception())):
            runner.interrupt(call)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        del self._kept, self._configured, self._model

    def _changes(self, inputs: Tensors) -> Changes:
        batch = None
        changes = []
        for name, spec in self._specs.items():
            shape = inputs[name].shape
            allowed = wanted = spec.shape or ()  # what a device compiles has a known rank
            if name in self._auto_inputs:
                allowed, wanted = (ANY,) * len(allowed), shape
            elif (axis := self._batch_axes.get(name)) is not None:
                if batch is None and axis < len(shape):
                    batch = shape[axis]
                allowed = wanted = editing.with_batch(allowed, axis, ANY if batch is None else batch)
            if not replace(spec, shape=allowed).fits(shape):
                raise InvalidArgument(
                    f"input {name!r} has shape {format_shape(shape)}; expected {format_shape(allowed)}"
                )
            if not spec.fits(shape):
                changes.append((name, wanted))
        return tuple(changes)

    def _compile(self, changes: Changes) -> OpenVINORunner:
        runner = None
        try:
            model = self._model.clone()
            editing.reshape(model, self._names, dict(changes))
            runner = OpenVINORunner(model, self._names, self._compiler)
        except ConfigError as error:
            raise FailedPrecondition(str(error)) from None
        finally:
            self._finish(changes, keep=runner is not None)
        return runner

    def _finish(self, changes: Changes, *, keep: bool) -> None:
        with self._lock:
            self._pending -= 1
            if not keep:
                del self._alive[changes]
                return
            self._kept[changes] = self._alive[changes]
            oldest = self._kept.popitem(last=False) if len(self._kept) > MAX_KEPT else None
        del oldest  # freeing a compiled model takes a while, so not under the lock
