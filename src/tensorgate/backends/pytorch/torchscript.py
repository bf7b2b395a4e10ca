"""Reads TorchScript. A traced file records the types of its inputs, and a scripted one does not."""

import copy
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorgate.backends.pytorch.runner import (
    SINGLE,
    UNTYPED,
    Input,
    Program,
    flat_name,
    numpy_type,
    to_array,
)
from tensorgate.core.servable import Traits
from tensorgate.core.tensors import ANY, TensorSpec
from tensorgate.errors import ConfigError

Place = tuple[str | int, ...]
_TRAITS = Traits("a TorchScript file does not show that its rows are independent", fixed_work=False)
_SINGLE_TYPES = {"BoolType": bool, "IntType": int, "FloatType": float, "StringType": str}


def read(file: Path, device: Any) -> Program:
    module = torch.jit.load(file, map_location=device).eval()
    if not hasattr(module, "forward"):
        raise ConfigError(f"{file.name!r} has no `forward` method")
    schema = module.forward.schema
    arguments = schema.arguments[1:]
    with suppress(RuntimeError):  # then each run copies all of it
        module = torch.jit.freeze(module, optimize_numerics=False)
    graph = module.inlined_graph
    # Freezing makes a constant of every attribute, except those that a run may change.
    has_state = bool(graph.findNode("prim::GetAttr") or graph.findNode("prim::SetAttr"))
    _refuse_changing_constants(graph)
    examples = dict(zip((each.name for each in arguments), _traced_inputs(file, device), strict=False))
    # Triton's convention: a sole dict of tensors takes the inputs under their own names.
    as_dict = len(arguments) == 1 and str(arguments[0].type) == "Dict[str, Tensor]"
    ports: dict[str, tuple[Place, Input]] = {}
    for each in arguments:
        example = examples.get(each.name)
        if as_dict and example is None:
            continue
        for place, port in _inputs((each.name,), each.type, example, each.has_default_value()):
            ports[flat_name(place[as_dict:])] = place, replace(port, required=not each.has_default_value())
    if as_dict:
        ports = {name: ((arguments[0].name, name), port) for name, (_, port) in ports.items()}

    def forward(values: dict[str, Any]) -> dict[str, Any]:
        if as_dict:
            given = {arguments[0].name: values}
        else:
            placed = {place: values[name] for name, (place, _) in ports.items() if name in values}
            given = {
                each.name: _nested((each.name,), each.type, placed)
                for each in arguments
                if not each.has_default_value() or any(place[0] == each.name for place in placed)
            }
        return dict(_flat((), (copy.deepcopy(module) if has_state else module).forward(**given)))

    outputs: dict[str, TensorSpec] = {}
    with suppress(LookupError):
        outputs = dict.fromkeys(_output_names((), schema.returns[0].type), UNTYPED)
    if examples:
        with suppress(RuntimeError, torch.jit.Error), torch.inference_mode():  # ones may not suit it
            results = forward({name: _at(place, examples) for name, (place, _) in ports.items()})
            arrays = {name: to_array(name, value) for name, value in results.items()}
            outputs = {name: TensorSpec(array.dtype, (ANY,) * array.ndim) for name, array in arrays.items()}
    inputs = {name: port for name, (_, port) in ports.items()}
    return Program(
        forward, inputs, outputs, "pytorch_libtorch", _TRAITS, _in_training(graph), not examples, as_dict
    )


def _inputs(place: Place, kind: Any, example: Any, optional: bool) -> Iterator[tuple[Place, Input]]:
    """The flat inputs that make up one argument."""
    if kind.kind() == "OptionalType":
        kind = kind.getElementType()
    element = kind.getElementType().kind() if kind.kind() == "ListType" else None
    if isinstance(example, torch.Tensor):
        shape = (ANY, *example.shape[1:])[: example.ndim]
        yield place, Input(TensorSpec(numpy_type(flat_name(place), example.dtype), shape))
    elif kind.kind() == "TensorType":
        yield place, Input(UNTYPED)
    elif single := _SINGLE_TYPES.get(kind.kind()):
        yield place, Input(SINGLE[single], single)
    elif element in _SINGLE_TYPES:
        yield place, Input(TensorSpec(SINGLE[_SINGLE_TYPES[element]].dtype, (ANY,)), list)
    elif kind.kind() == "TupleType":
        for index, part in enumerate(kind.elements()):
            yield from _inputs((*place, index), part, example and example[index], optional)
    elif example is not None:
        for key, part in example.items() if isinstance(example, dict) else enumerate(example):
            yield from _inputs((*place, key), kind.containedTypes()[-1], part, optional)
    elif not optional:
        raise ConfigError(
            f"argument {place[0]!r} is a {kind}, which has no fixed tensors; take each as an argument"
        )


def _nested(place: Place, kind: Any, values: dict[Place, Any]) -> Any:
    """The reverse of `_inputs`."""
    keys = dict.fromkeys(each[len(place)] for each in values if each[:-1][: len(place)] == place)
    if not keys:
        return values.get(place)
    if kind.kind() == "OptionalType":
        kind = kind.getElementType()
    if kind.kind() == "TupleType":
        return tuple(_nested((*place, index), part, values) for index, part in enumerate(kind.elements()))
    parts = {key: _nested((*place, key), kind.containedTypes()[-1], values) for key in keys}
    return parts if kind.kind() == "DictType" else list(parts.values())


def _at(place: Place, value: Any) -> Any:
    return _at(place[1:], value[place[0]]) if place else value


def _flat(place: Place, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of numbers or strings is one output."""
    plain = isinstance(value, list) and all(isinstance(item, int | float | str) for item in value)
    if isinstance(value, dict | tuple | list) and not plain:
        keys = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
        for key, part in zip(keys, value.values() if isinstance(value, dict) else value, strict=True):
            yield from _flat((*place, key), part)
    elif value is not None:
        yield flat_name(place), value


def _output_names(place: Place, kind: Any) -> Iterator[str]:
    """Raises LookupError if only a run can tell them."""
    if kind.annotation_str.startswith("Tuple["):  # a named tuple's type does not show its fields
        for key, part in enumerate(kind.elements()):
            yield from _output_names((*place, key), part)
    elif kind.kind() in ("TensorType", *_SINGLE_TYPES) or str(kind) == "List[str]":
        yield flat_name(place)
    else:
        raise LookupError


def _in_training(graph: Any) -> str | None:
    for node in graph.nodes():
        if node.kind().startswith("aten::") and "bool train" in node.schema():
            names = [each.name for each in torch._C.parse_schema(node.schema()).arguments]
            values = dict(zip(names, node.inputs(), strict=True))
            given = {name: value.toIValue() for name, value in values.items()}
            if "running_mean" in values:
                given["running_mean"] = values["running_mean"].type().kind() != "NoneType"
            if (given.get("train") or given.get("training")) and any(
                given.get(name) for name in ("p", "dropout", "running_mean")
            ):
                return str(node.kind())
    return None


def _refuse_changing_constants(graph: Any) -> None:
    """Tracing makes a constant of a plain tensor attribute, and all copies of a module share constants."""
    for node in graph.nodes():
        if node.kind().startswith("aten::") and "(Tensor(a!) self" in node.schema():
            target = node.inputsAt(0).node()
            while "(Tensor(a) self" in target.schema():  # a view
                target = target.inputsAt(0).node()
            if target.kind() == "prim::Constant":
                raise ConfigError(
                    f"the model changes one of its constants with {node.kind()}, so a request would alter "
                    "later answers; make that tensor a buffer with register_buffer, and save the model again"
                )


def _traced_inputs(file: Path, device: Any) -> list[Any]:
    """Ones in the types and shapes of the trace's inputs. PyTorch saves those, but never gives them back."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name.endswith("Storage"):
                return torch.serialization.StorageType(name).dtype
            if name == "_rebuild_tensor_v2":
                return lambda dtype, _, shape, *__: torch.ones(shape, dtype=dtype, device=device)
            return super().find_class(module, name)

        def persistent_load(self, storage: Any) -> Any:
            return storage[1]

    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.partition("/")[2] == "traced_inputs.pkl":
                with suppress(AttributeError, ImportError, LookupError, pickle.UnpicklingError):
                    return list(Reader(archive.open(member)).load()["forward"])
    return []
