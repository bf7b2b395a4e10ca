"""Runs one compiled model, through the binding beneath OpenVINO's Python wrapper."""

import math
import threading
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from openvino import Coordinate, Tensor, op
from openvino._pyopenvino import CompiledModel

from tensorgate.backends.analysis.openvino_graph import traits
from tensorgate.backends.failures import raise_if_abandoned, run_failure
from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.backends.openvino.guards import ADVICE, InputLimit, guard
from tensorgate.backends.openvino.ports import DTYPE_NAMED, TYPES, Names, describe
from tensorgate.backends.openvino.ranges import INT32, WIDE, type_of
from tensorgate.backends.openvino.stopping import Stopper
from tensorgate.core.servable import Call, Runner, Traits
from tensorgate.core.tensors import BF16, BYTES, DTYPES, Array, Tensors, from_strings
from tensorgate.errors import ConfigError, Error, InvalidArgument, TooLarge

REDUCED_TOLERANCE = (2e-2, 2e-2)
"""BF16 keeps 8 bits of a number."""
LARGE_OUTPUT_BYTES = 128 * 1024
"""From this size, giving each run a new array to write into costs less than copying out of an old one."""
BRIEF_RUN_S = 0.001
MAX_PADDED_STRING_BYTES = 2**30

_TYPES = {DTYPES[name]: kind for name, kind in TYPES.items()}
_CARRIERS = {dtype: dtype for dtype in _TYPES} | {BF16: DTYPES["UINT16"]}
"""The dtypes that the binding knows. NumPy has equal ones that it does not, such as "q" for INT64."""


class _RequestPool:
    """A compiled model and its infer requests."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.idle = [CompiledModel.create_infer_request(model)]
        self.made = 1
        self.damaged = False

    def take(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            self.made += 1
            return CompiledModel.create_infer_request(self.model)

    def drop(self) -> None:
        """For a request that was taken, and will not come back."""
        self.made -= 1


class OpenVINORunner(Runner):
    """One model, compiled for one device, with an infer request for each run in progress.

    A failed run never affects another caller's answer: where it may have damaged the compiled model, that is
    compiled again. Only then is `model` kept, since even the type of a port keeps all its weights alive.
    """

    renames_itself = True

    def __init__(self, model: Any, names: Names, compiler: Compiler) -> None:
        found = traits(model, names.inputs)
        guarded = guard(model, compiler.target)
        if guarded.fault:
            raise ConfigError(f"{guarded.fault}; export the model without that, or {ADVICE}")
        self.description = replace(
            describe(model, names), notes={"guarding": guarded.note} if guarded.note else {}
        )
        self._stopper = Stopper(guarded.model) if found.hazard else None
        # A model that comes from the cache has its own copy of the switches that stop loops.
        compile_ = partial(
            compiler.compile, guarded.model, cached=not (self._stopper and self._stopper.has_loops)
        )
        compiled = compile_()
        self.traits = found if compiled.threads else Traits(found.mixes_rows, fixed_work=False)
        self.slots, self.streams, self.threads = compiled.slots, compiled.streams, compiled.threads
        if not compiled.full_precision:
            self.tolerance = REDUCED_TOLERANCE
        self._pool = _RequestPool(compiled.model)
        self._has_state = bool(self._pool.idle[0].query_state())
        # On the CPU, a run that fails while it works out shapes leaves some of them behind, in the compiled
        # model and not in the request. Later runs, of any caller, would take them for their own.
        # An export is no way to a fresh copy, since one that came from the cache cannot be exported.
        on_cpu = "CPU" in str(compiled.model.get_property("EXECUTION_DEVICES"))
        self._recompile = compile_ if on_cpu and guarded.model.is_dynamic() else None
        self._recompiling = threading.Lock()
        # On a CPU with one stream of one thread, `infer` swallows a failure, returns the last run's answer,
        # and later crashes. Another device may have such a CPU behind it. `start_async` is sound.
        # `infer` also converts every output, which ends the process if one is a tensor of no strings.
        specs = self.description.signature().outputs
        has_strings = any(spec.dtype == BYTES for spec in specs.values())
        self._may_run_here = compiled.streams * compiled.threads > 1 and not has_strings
        self._hand_off = not self._may_run_here

        self._inputs = names.inputs
        self._outputs = {name: (index, specs[name].dtype) for index, name in enumerate(names.outputs)}
        self._limits = guarded.limits + (
            _narrowed_inputs(model, compiled.model, guarded.limits) if on_cpu else []
        )
        self._flags = list(guarded.flags.items())
        self._static = {
            name: tuple(spec.dims)
            for name, spec in specs.items()
            if spec.dtype != BYTES and -1 not in spec.dims
        }
        self._large = [
            name
            for name, shape in self._static.items()
            if math.prod(shape) * specs[name].dtype.itemsize >= LARGE_OUTPUT_BYTES
        ]

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        for limit in self._limits:
            name = self._inputs[limit.position]
            limit.check(name, inputs[name])
        # The request points into these tensors without owning them, so they must outlive the run.
        feed = {index: _tensor(name, inputs[name]) for index, name in enumerate(self._inputs)}
        pool = self._pool
        while True:
            if pool.damaged:
                pool = self._recompiled()
            request = pool.take()
            try:  # a request that fails is dropped, with whatever it was left pointing at
                if self._stopper:
                    with self._stopper.watching(call, request, feed):
                        outputs = self._run_request(request, feed, inputs, call)
                else:
                    outputs = self._run_request(request, feed, inputs, call)
            except Error:  # the run itself went through
                if pool.damaged and not call.abandoned:
                    continue
                pool.drop()
                raise
            except Exception as error:
                if self._recompile:
                    if pool.damaged:
                        continue
                    pool.damaged = True
                    if pool.made - len(pool.idle) > 1:
                        # Another run may have failed first, and not have said so yet. Try again alone.
                        pool = _RequestPool(self._recompile().model)
                        continue
                raise_if_abandoned(call)
                raise run_failure(error) from None
            if not pool.damaged:
                if self._has_state and call.state is not None:
                    _save(request, call.state)
                pool.idle.append(request)
                return outputs

    def interrupt(self, call: Call) -> None:
        if self._stopper:  # a cancelled run counts as a failed one, and is not worth a new compilation
            self._stopper.stop(call, cancel=self._recompile is None)

    def close(self) -> None:
        del self._pool, self._recompile

    def _recompiled(self) -> _RequestPool:
        with self._recompiling:
            if self._recompile and self._pool.damaged:
                self._pool = _RequestPool(self._recompile().model)
            return self._pool

    def _run_request(self, request: Any, feed: dict[int, Any], inputs: Tensors, call: Call) -> Tensors:
        if self._has_state:
            _restore(request, call.state)
        if call.out or self._large:
            return self._run_in_place(request, feed, inputs, call)
        results = self._infer(request, feed)
        return {name: self._own(name, results) for name in call.outputs or self._outputs}

    def _infer(self, request: Any, feed: dict[int, Any]) -> list[Array]:
        """Views of the request's buffers, good until its next run."""
        began = perf_counter()
        if self._hand_off:
            request.start_async(feed, None)
            request.wait()
            results = [_view(tensor) for tensor in request.output_tensors]
        else:
            results = list(request.infer(feed, True, False).values())
        if self._may_run_here and self.streams != 1:
            # `infer` ties each calling thread to one stream for good, so two of ours may queue for the same
            # one. `start_async` takes whichever is free, but its two thread hops outweigh a brief run.
            self._hand_off = perf_counter() - began > BRIEF_RUN_S
        for index, messages in self._flags:
            if np.count_nonzero(raised := results[index]):
                raise InvalidArgument(f"the model cannot run on these inputs: {messages[raised.argmax()]}")
        return results

    def _run_in_place(self, request: Any, feed: dict[int, Any], inputs: Tensors, call: Call) -> Tensors:
        """The model writes outputs of a fixed shape straight into the arrays that are returned."""
        given = call.out or {}
        targets = {name: array for name, array in given.items() if self._can_write(name, array, inputs)}
        for name in self._large:
            if name not in targets:
                targets[name] = np.empty(self._static[name], self._outputs[name][1])
        displaced = {}
        for name, array in targets.items():
            index = self._outputs[name][0]
            if name not in self._large:
                displaced[index] = request.get_output_tensor(index)
            request.set_output_tensor(index, _tensor(name, array))
        results = self._infer(request, feed)
        outputs = {
            name: targets[name]
            if name in targets and (name not in given or targets[name] is given[name])
            else self._own(name, results, given.get(name))
            for name in call.outputs or self._outputs
        }
        for index, tensor in displaced.items():
            request.set_output_tensor(index, tensor)
        return outputs

    def _can_write(self, name: str, array: Array, inputs: Tensors) -> bool:
        return (
            name in self._static
            and _can_hold(array, self._outputs[name][1], self._static[name])
            and array.flags.carray
            and not any(np.may_share_memory(array, other) for other in inputs.values())
        )

    def _own(self, name: str, results: list[Array], target: Array | None = None) -> Array:
        """A copy of one result, in `target` if it fits there."""
        index, dtype = self._outputs[name]
        result = results[index]
        if dtype is BYTES:
            return result
        if result.dtype is not dtype:  # BF16 comes out labelled as another type of its size
            result = result.view(dtype)
        if target is None or not _can_hold(target, dtype, result.shape):
            return result.copy()
        target[...] = result
        return target


def _narrowed_inputs(model: Any, compiled: Any, limits: list[InputLimit]) -> list[InputLimit]:
    """The inputs whose integers the CPU plugin cuts to 32 bits, as the graph that it built shows."""
    wide = {
        port.node.friendly_name: position
        for position, port in enumerate(model.inputs)
        if type_of(port) in WIDE and not any(limit.position == position for limit in limits)
    }
    return [
        InputLimit(wide[node.friendly_name], INT32, "OpenVINO computes this model's integers in 32 bits")
        for node in (compiled.get_runtime_model().get_ops() if wide else ())
        if node.friendly_name in wide
        and any(
            type_of(port) == "i32"
            for reader in node.output(0).get_target_inputs()
            for port in reader.get_node().outputs()
        )
    ]


def _can_hold(array: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    return array.dtype == dtype and array.shape == shape and array.flags.writeable


def _tensor(name: str, array: Array) -> Any:
    """A view of the array. Of the constructors, only this one takes read-only memory without a copy."""
    if not array.size:
        return Tensor(_TYPES[array.dtype], array.shape)
    if array.dtype == BYTES:
        return _string_tensor(name, array)
    if not array.flags.c_contiguous:
        array = array.copy()
    carrier = _CARRIERS[array.dtype]
    data = array if array.dtype is carrier else array.view(carrier)
    return Tensor(data if data.ndim else data[None], array.shape, _TYPES[array.dtype])


def _string_tensor(name: str, array: Array) -> Any:
    """The binding takes strings only as an array of fixed width, padded with zero bytes."""
    width = max(map(len, array.flat))
    if width * array.size > MAX_PADDED_STRING_BYTES:
        raise TooLarge(
            f"input {name!r} has {array.size} strings of up to {width} bytes; "
            f"padded to that length they exceed the limit of {MAX_PADDED_STRING_BYTES} bytes"
        )
    if any(item.endswith(b"\0") for item in array.flat):
        raise InvalidArgument(
            f"input {name!r} has a string that ends in a zero byte, which OpenVINO would drop"
        )
    tensor = Tensor(_TYPES[BYTES], array.shape)
    tensor.bytes_data = array.astype(f"S{width or 1}")
    return tensor


def _view(tensor: Any) -> Array:
    """The numbers of a tensor, or a copy of its strings."""
    if tensor.element_type.get_type_name() != "string":
        view: Array = tensor.data
        return view
    shape = tuple(tensor.shape)
    try:  # `bytes_data` would drop the zero bytes that a string ends in
        strings = [text.encode() for text in op.Constant(tensor).get_value_strings()] if tensor.size else []
    except UnicodeDecodeError:
        strings = [_string_at(tensor, place) for place in np.ndindex(shape)]
    return from_strings(strings, shape)


def _string_at(tensor: Any, place: tuple[int, ...]) -> bytes:
    """The stride of an array that holds one string alone is that string's length."""
    alone = Tensor(tensor, Coordinate(list(place)), Coordinate([n + 1 for n in place])) if place else tensor
    array = alone.bytes_data
    length = array.strides[-1] if place else array.itemsize
    return bytes(array.item())[:length].ljust(length, b"\0")  # an empty string's one byte is never written


def _restore(request: Any, state: dict[str, Any] | None) -> None:
    """With no saved state a run starts afresh, so that no caller sees what another left behind."""
    for variable in request.query_state():
        if state:
            variable.state = _tensor(variable.name, state[variable.name])
        else:
            variable.reset()


def _save(request: Any, state: dict[str, Any]) -> None:
    """As arrays, which can be sent to another process."""
    for variable in request.query_state():
        live = variable.state
        saved, dtype = _view(live).copy(), DTYPE_NAMED[type_of(live)]
        state[variable.name] = saved if dtype is BYTES else saved.view(dtype)
