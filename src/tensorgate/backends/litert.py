"""TFLite files on LiteRT."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import Model
from flatbuffers import flexbuffers

from tensorgate.backends import Context
from tensorgate.backends.devices import arrange
from tensorgate.backends.failures import one_line
from tensorgate.core.protos import schema
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tensors import ANY, BYTES, Tensors, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument

_SIGNATURES_ENTRY = b"signature_defs_metadata"

Details = Mapping[str, Mapping[str, Any]]
"""LiteRT's description of each tensor, by its key in a signature."""


class _Ports(NamedTuple):
    inputs: Details
    outputs: Details
    subgraph: int = 0


def load(file: Path, context: Context) -> Runner:
    spec, budget = context.spec, context.threads
    if spec.device.upper() != "CPU":
        raise ConfigError(f"LiteRT has no device {spec.device!r}; expected CPU")
    slots, threads = arrange(file, spec, budget)
    if wanted := spec.tensorflow.interpreters:
        slots, threads = wanted, max(1, budget // wanted)
    content = file.read_bytes()  # LiteRT would map the file, and crash if it were then overwritten
    try:
        interpreters = [Interpreter(model_content=content, num_threads=threads) for _ in range(slots)]
        for interpreter in interpreters:
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"LiteRT cannot load {file.name!r}: {one_line(error)}") from None

    first, stored = interpreters[0], _stored_signatures(content)
    if stored:
        ports = {name: _from_definition(first, definition) for name, definition in stored.items()}
    elif first.get_signature_list() and not spec.tensorflow.prefer_tflite:
        ports = {name: _from_table(first, name) for name in first.get_signature_list()}
    else:
        inputs, outputs = _keyed(first.get_input_details()), _keyed(first.get_output_details())
        ports = {DEFAULT_SIGNATURE: _Ports(inputs, outputs)}
    runner = LiteRTRunner(interpreters, ports, stored)
    runner.slots, runner.threads = slots, threads
    return runner


class LiteRTRunner(Runner):
    """One interpreter for each slot. A run takes an idle one, and resizes its inputs if they have changed."""

    traits = Traits("a TFLite model may keep state, so it is batched only when configured", fixed_work=False)

    def __init__(
        self, interpreters: Sequence[Any], ports: dict[str, _Ports], stored: dict[str, bytes]
    ) -> None:
        signatures = {
            name: Signature(_specs(each.inputs), _specs(each.outputs), strict=False)
            for name, each in ports.items()
        }
        self.description = Description(signatures, "litert_tflite", native=stored)
        self._ports = ports
        # Each with the input shapes that its subgraphs are ready for. The last one used is likeliest to fit.
        self._idle: LifoQueue[tuple[Any, dict[int, object]]] = LifoQueue()
        for interpreter in interpreters:
            self._idle.put((interpreter, {}))

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        feeds, fetches, subgraph = self._ports[call.signature]
        # The binding takes INT64 as "l", and not as the equal "q" that ONNX Runtime gives.
        fed = {
            feeds[name]["index"]: array.view(array.dtype.str) if array.dtype.char in "qQ" else array
            for name, array in inputs.items()
        }
        shapes = {index: array.shape for index, array in fed.items()}
        owner, ready_for = self._idle.get()
        # Only the binding reaches every subgraph. Its owner holds the weights, and so must outlive it.
        interpreter = owner._interpreter
        try:
            if ready_for.pop(subgraph, None) != shapes:
                for index, shape in shapes.items():
                    interpreter.ResizeInputTensor(index, np.array(shape, np.int32), False, subgraph)
                interpreter.AllocateTensors(subgraph)
            for index, array in fed.items():
                interpreter.SetTensor(index, array, subgraph)
            interpreter.Invoke(subgraph)
            ready_for[subgraph] = shapes
            return {
                name: np.asarray(interpreter.GetTensor(fetches[name]["index"], subgraph))
                for name in call.outputs or fetches
            }
        except (ValueError, RuntimeError) as error:  # its tensors fitted each other at load
            raise InvalidArgument(f"the model cannot run on these inputs: {one_line(error)}") from None
        finally:
            self._idle.put((owner, ready_for))

    def close(self) -> None:
        del self._idle


def _stored_signatures(content: bytes) -> dict[str, bytes]:
    """The SignatureDefs that were put into the file's metadata for TensorFlow Serving."""
    model = Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == _SIGNATURES_ENTRY:
            table = flexbuffers.GetRoot(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()).AsMap
            return {
                key.AsKey: bytes(value.AsBlob if value.IsBlob else value.AsStringBytes)
                for key, value in zip(table.Keys, table.Values, strict=True)
            }
    return {}


def _from_definition(interpreter: Any, serialised: bytes) -> _Ports:
    def find(infos: Mapping[str, Any], tensors: list[Any]) -> Details:
        by_name = {tensor["name"]: tensor for tensor in tensors}
        found = {}
        for key, info in infos.items():
            found[key] = by_name.get(info.name) or by_name.get(info.name.partition(":")[0], {})
            if not found[key]:
                raise ConfigError(
                    f"a signature names the tensor {info.name!r}; the model has {list(by_name)}"
                )
        return found

    definition = schema("tensorflow").SignatureDef.FromString(serialised)
    return _Ports(
        find(definition.inputs, interpreter.get_input_details()),
        find(definition.outputs, interpreter.get_output_details()),
    )


def _from_table(interpreter: Any, name: str) -> _Ports:
    signature = interpreter.get_signature_runner(name)
    return _Ports(signature.get_input_details(), signature.get_output_details(), signature._subgraph_index)


def _keyed(tensors: list[Any]) -> Details:
    """By name without the `:N`, unless only that tells two of them apart."""
    short = {tensor["name"].partition(":")[0]: tensor for tensor in tensors}
    return short if len(short) == len(tensors) else {tensor["name"]: tensor for tensor in tensors}


def _specs(tensors: Details) -> dict[str, TensorSpec]:
    return {
        key: TensorSpec(
            BYTES if tensor["dtype"] is np.bytes_ else np.dtype(tensor["dtype"]),
            tuple(size if size >= 0 else ANY for size in tensor["shape_signature"].tolist()),
        )
        for key, tensor in sorted(tensors.items())
    }
