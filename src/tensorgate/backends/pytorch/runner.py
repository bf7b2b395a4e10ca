"""Runs a PyTorch model of either format, and gives it the signature that clients see."""

import re
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorgate.backends import Context
from tensorgate.backends.devices import arrange, cuda_number
from tensorgate.backends.pytorch.files import Declared
from tensorgate.core import tensors
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tensors import ANY, BF16, BYTES, DTYPES, Array, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, Internal, InvalidArgument, brief

UNTYPED = TensorSpec(np.dtype(np.void), None)
SINGLE = {
    kind: TensorSpec(DTYPES[name], (1,))
    for kind, name in {bool: "BOOL", int: "INT64", float: "FP64", str: "BYTES"}.items()
}
"""How Python's own values travel."""

_NUMPY_TYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values() if dtype != BYTES}
_NOT_THE_CALLERS_FAULT = re.compile(r"out of memory|allocate memory|CUDA|cuDNN|CUBLAS")
_loading = threading.Lock()
"""PyTorch's readers keep their state in globals."""


@dataclass(frozen=True, slots=True)
class Input:
    spec: TensorSpec
    form: type = torch.Tensor
    """What the model takes: a tensor, a list, or one of the types in `SINGLE`."""
    required: bool = True


@dataclass(frozen=True, slots=True)
class Program:
    """A model as its file describes it. Inputs and outputs are flat, and in the model's own order."""

    forward: Callable[[dict[str, Any]], dict[str, Any]]
    """Leaves the model as it found it, so it may be called from several threads."""
    inputs: dict[str, Input]
    outputs: dict[str, TensorSpec]
    """Empty if only a run can tell them."""
    platform: str
    traits: Traits
    training_operator: str | None
    """One that was saved in training mode."""
    strict: bool = True
    """False if the shapes are only those of an example."""
    any_inputs: bool = False
    """Whether it takes a dict whose keys are not known."""


class TorchRunner(Runner):
    """One copy of the model for all slots.

    Tensors are copied in and out, since a model may write to its inputs or return its own weights.
    """

    def __init__(self, file: Path, read: Callable[[Path, Any], Program], context: Context) -> None:
        spec, options = context.spec, context.options
        self._device = _device(cuda_number(spec, "PyTorch"), spec.full_precision)
        self.slots, self.threads = arrange(file, spec, context.threads)
        self._limit_threads()
        try:
            with _loading, warnings.catch_warnings(action="ignore"):
                program = read(file, self._device)
        except Error:
            raise
        except Exception as error:
            raise ConfigError(
                f"PyTorch {torch.__version__} cannot load {file.name!r}: {_cause(error)}"
            ) from None
        if program.training_operator and not options.training:
            raise ConfigError(
                f"{file.name!r} was saved in training mode, so {program.training_operator} would spoil its "
                'answers; call model.eval() before you save it, or set the option "training": true'
            )
        self._program, self.traits = program, program.traits
        self._inputs = _served_inputs(program, options.inputs)
        self._outputs = {name: _spec(name, declared) for name, declared in options.outputs.items()}
        if program.outputs:
            places = _places("output", options.outputs, list(program.outputs))
            for name, own in places.items():
                _check_agrees(name, self._outputs[name], program.outputs[own])
        self._signature = self._describe()
        self.description = Description({DEFAULT_SIGNATURE: self._signature}, program.platform)
        halves = {BF16: (2e-2, 2e-2), DTYPES["FP16"]: (2e-3, 2e-3)}
        dtypes = [each.dtype for each in self._signature.outputs.values()]
        self.tolerance = max([self.tolerance, *(halves[dtype] for dtype in dtypes if dtype in halves)])

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        if not self._signature.typed:
            self._check_names(inputs)
        self._limit_threads()
        with torch.inference_mode():
            arguments = {}
            for name, array in inputs.items():
                own, port = self._inputs.get(name) or (name, Input(UNTYPED))
                arguments[own] = self._argument(name, array, port)
            try:
                results = self._program.forward(arguments)
            except Exception as error:
                if _NOT_THE_CALLERS_FAULT.search(cause := _cause(error)):
                    raise Internal(f"the model failed: {cause}") from None
                raise InvalidArgument(f"the model cannot run on these inputs: {cause}") from None
            if self._outputs:
                places = _places("output", self._outputs, list(results))
                results = {name: results[own] for name, own in places.items()}
            for name in call.outputs or ():
                if name not in results:
                    raise InvalidArgument(f"there is no output {brief(name)}; expected {list(results)}")
            return {name: to_array(name, results[name]) for name in call.outputs or results}

    def close(self) -> None:
        del self._program
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _describe(self) -> Signature:
        ports = {name: port for name, (_, port) in self._inputs.items()}
        outputs = self._outputs or self._program.outputs
        required = {name: port.spec for name, port in ports.items() if port.required}
        optional = {name: port.spec for name, port in ports.items() if not port.required}
        if required and outputs and UNTYPED not in (*required.values(), *outputs.values()):
            optional = {name: spec for name, spec in optional.items() if spec != UNTYPED}
            return Signature(required, outputs, self._program.strict, extra_inputs=optional)
        return Signature(required | optional, outputs, strict=False, typed=False)

    def _check_names(self, inputs: Tensors) -> None:
        """The engine checks nothing for a signature that lacks types."""
        expected = list(self._inputs)
        for name in inputs:
            if name not in self._inputs and not self._program.any_inputs:
                raise InvalidArgument(f"there is no input {brief(name)}; expected {expected}")
        for name, (_, port) in self._inputs.items():
            if (array := inputs.get(name)) is None:
                if port.required:
                    raise InvalidArgument(f"input {name!r} is missing; expected {expected}")
            elif port.spec != UNTYPED and array.dtype != port.spec.dtype:
                found = TensorSpec(array.dtype, array.shape)
                raise InvalidArgument(f"input {name!r} is {found}; expected {port.spec}")

    def _argument(self, name: str, array: Array, port: Input) -> Any:
        if port.form is torch.Tensor:
            if array.dtype == BYTES:
                raise InvalidArgument(f"input {name!r} has type BYTES; expected numbers")
            copy = np.array(array, array.dtype.newbyteorder("="), order="C")
            if copy.dtype == BF16:
                return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).to(self._device)
            return torch.from_numpy(copy.view(copy.dtype.str)).to(self._device)
        try:
            items = [item.decode() for item in array.flat] if array.dtype == BYTES else array.ravel().tolist()
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"input {name!r} is not UTF-8 text: {error}") from None
        if port.form is not list and len(items) != 1:
            raise InvalidArgument(f"input {name!r} has {len(items)} values; expected one")
        return items if port.form is list else items[0]

    def _limit_threads(self) -> None:
        """The limit belongs to the calling thread, which may have run another model last."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)


def flat_name(path: Sequence[object]) -> str:
    """For a value inside tuples and dicts. With no name of its own, it is `output`, or `output_0` and on."""
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))


def numpy_type(name: str, dtype: Any) -> np.dtype[Any]:
    if dtype not in _NUMPY_TYPES:
        raise ConfigError(f"{name!r} has type {dtype}, which no protocol carries; convert it in the model")
    return _NUMPY_TYPES[dtype]


def to_array(name: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        dtype = numpy_type(name, value.dtype)
        bits = value.view(torch.int16) if dtype == BF16 else value
        return np.array(bits.numpy(force=True), order="C").view(dtype)
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):
        return tensors.from_strings([item.encode() for item in items], [len(items)])
    return np.array(items)


def _device(number: int | None, full_precision: bool) -> Any:
    if number is None:
        return torch.device("cpu")
    if number >= (count := torch.cuda.device_count()):
        raise ConfigError(f"there is no device CUDA:{number}; PyTorch {torch.__version__} finds {count} GPUs")
    if full_precision:
        torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", number)


def _cause(error: Exception) -> str:
    """TorchScript puts the model's source code before the message."""
    text = str(error).strip()
    return " ".join((text.rpartition("\n")[2] if "Traceback of TorchScript" in text else text).split())[:1000]


def _served_inputs(program: Program, declared: Mapping[str, Declared]) -> dict[str, tuple[str, Input]]:
    """By served name, the model's own name for each input and what it takes."""
    specs = {name: _spec(name, each) for name, each in declared.items()}
    if program.any_inputs or not declared:
        ports = program.inputs | {name: Input(spec) for name, spec in specs.items()}
        return {name: (name, port) for name, port in ports.items()}
    places = _places("input", declared, list(program.inputs))
    for own, port in program.inputs.items():
        if port.required and own not in places.values():
            raise ConfigError(f"the model's input {own!r} is not among those configured, {list(declared)}")
    for name, own in places.items():
        _check_agrees(name, specs[name], program.inputs[own].spec)
    return {name: (own, Input(specs[name], program.inputs[own].form)) for name, own in places.items()}


def _places(side: str, names: Iterable[str], own: Sequence[str]) -> dict[str, str]:
    """The model's own name for each configured one, by the rules of Triton's PyTorch backend."""
    names = list(names)
    if all(name in own for name in names):
        return {name: name for name in names}
    numbered = [int(match[1]) for name in names if (match := re.search(r"__(\d{1,9})$", name))]
    positions = numbered if len(numbered) == len(names) else range(len(names))
    places = {name: own[at] for name, at in zip(names, positions, strict=True) if at < len(own)}
    crossed = any(name in own and name != place for name, place in places.items())
    # Some of a model's named outputs, picked by order, are more likely a misspelling.
    vague = side == "output" and not numbered and len(names) < len(own) and own[0] != "output_0"
    if crossed or vague or len(set(places.values())) < len(names):
        raise ConfigError(f"the configured {side}s {names} do not match the model's, {list(own)}")
    return places


def _spec(name: str, declared: Declared) -> TensorSpec:
    if declared.datatype not in DTYPES:
        raise ConfigError(f"{name!r} has datatype {brief(declared.datatype)}; expected one of {list(DTYPES)}")
    sizes = declared.shape
    shape = None if sizes is None else tuple(ANY if size < 0 else size for size in sizes)
    return TensorSpec(DTYPES[declared.datatype], shape)


def _check_agrees(name: str, declared: TensorSpec, own: TensorSpec) -> None:
    """A single value may come in a narrower type of its kind."""
    alike = own in SINGLE.values() and np.can_cast(declared.dtype, own.dtype)
    if own != UNTYPED and own.dtype != declared.dtype and not alike:
        raise ConfigError(f"{name!r} is configured as {declared}, but the model has {own}")
