"""Calls a SavedModel's signatures."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tensorgate.backends.failures import one_line
from tensorgate.backends.tensorflow.session import Session, Tensor
from tensorgate.core.servable import Call, Description, Runner, Signature, Traits
from tensorgate.core.tensors import ANY, BYTES, Array, Tensors, TensorSpec
from tensorgate.errors import Code, ConfigError, Error, Internal

log = logging.getLogger(__name__)

T = TypeVar("T")

INIT_SIGNATURE = "__saved_model_init_op"
_NOT_FOR_CLIENTS = (INIT_SIGNATURE, "__saved_model_train_op")


class _Ports(NamedTuple):
    """The graph's tensors behind the keys of one signature."""

    feeds: dict[str, Tensor]
    fetches: dict[str, Tensor]
    echoes: dict[str, str]
    """Outputs that are inputs. A session refuses to fetch what it is fed."""


class TensorFlowRunner(Runner):
    """A restored session, and the tensors behind each of the SavedModel's signatures.

    A signature that cannot be called is left out with a warning, so that it does not stop the others.
    """

    traits = Traits("a SavedModel may keep state, so it is batched only when configured", fixed_work=False)

    def __init__(self, model: str, session: Session, definitions: Mapping[str, Any]) -> None:
        self._session = session
        self._ports: dict[str, _Ports] = {}
        signatures = {}
        for name, definition in sorted(definitions.items()):
            if name not in _NOT_FOR_CLIENTS:
                try:
                    signatures[name], self._ports[name] = self._bind(definition)
                except ConfigError as error:
                    log.warning("model %r: signature %r cannot be called: %s", model, name, error)
        if not signatures:
            raise ConfigError("the SavedModel has no signature that can be called; export it with one")
        for names in _example_readers(signatures, definitions):
            joint = "+".join(names)
            if joint not in signatures:
                signatures[joint], self._ports[joint] = self._join({name: signatures[name] for name in names})
        stored = {name: definition.SerializeToString() for name, definition in definitions.items()}
        self.description = Description(signatures, "tensorflow_savedmodel", native=stored)

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        feeds, fetches, echoes = self._ports[call.signature]
        names = [name for name in call.outputs or fetches if name in fetches]
        outputs = {name: inputs[source] for name, source in echoes.items()}
        if not names:
            return outputs
        try:
            values = self._session.run(
                {feeds[name]: array for name, array in inputs.items()},
                [fetches[name] for name in names],
                timeout_s=call.deadline and call.deadline - monotonic(),
            )
        except tf.errors.OpError as error:
            raise _failure(error) from None
        specs = self.description.signatures[call.signature].outputs
        for name, value in zip(names, values, strict=True):
            # Scalars come back as NumPy's scalar types or as `bytes`, and quantized types as plain integers.
            outputs[name] = np.asarray(value, specs[name].dtype)
        return outputs

    def close(self) -> None:
        self._session.close()

    def _bind(self, definition: Any) -> tuple[Signature, _Ports]:
        ports = _Ports({}, {}, {})
        inputs, outputs, fed = {}, {}, dict[str, str]()
        for key, info in _dense(definition.inputs):
            default = tf.make_ndarray(definition.defaults[key]) if key in definition.defaults else None
            ports.feeds[key], inputs[key] = self._port(key, info, default)
            if fed.setdefault(info.name.removesuffix(":0"), key) != key:
                raise ConfigError(f"two of its inputs feed the tensor {info.name!r}")
        for key, info in _dense(definition.outputs):
            tensor, outputs[key] = self._port(key, info)
            if source := fed.get(info.name.removesuffix(":0")):
                ports.echoes[key] = source
            else:
                ports.fetches[key] = tensor
        return Signature(inputs, outputs, strict=False), ports

    def _join(self, members: Mapping[str, Signature]) -> tuple[Signature, _Ports]:
        """A signature with all their outputs, as `SIGNATURE/OUTPUT`, so that MultiInference takes one run."""

        def merged(part: Callable[[str], Mapping[str, T]]) -> dict[str, T]:
            return {f"{name}/{key}": value for name in members for key, value in part(name).items()}

        first, ports = min(members), self._ports
        fetches, echoes = merged(lambda name: ports[name].fetches), merged(lambda name: ports[name].echoes)
        signature = replace(members[first], outputs=merged(lambda name: members[name].outputs))
        return signature, _Ports(ports[first].feeds, fetches, echoes)

    def _port(self, key: str, info: Any, default: Array | None = None) -> tuple[Tensor, TensorSpec]:
        try:
            tensor = self._session.tensor(info.name)
        except KeyError:
            raise ConfigError(f"{key!r} names the tensor {info.name!r}, which the graph lacks") from None
        dtype = self._session.dtype(tensor)  # the signature's own word for it may be wrong
        if not dtype.is_numpy_compatible:
            raise ConfigError(f"{key!r} is a {dtype.name}, which no protocol can carry")
        shape = tuple(dim.size if dim.size >= 0 else ANY for dim in info.tensor_shape.dim)
        known = not info.tensor_shape.unknown_rank
        return tensor, TensorSpec(np.dtype(dtype.as_numpy_dtype), shape if known else None, default=default)


def _dense(infos: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors of one side of a signature. A sparse or ragged one is its parts, each under `KEY.PART`."""
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            for part in ("dense_shape", "indices", "values"):
                name = getattr(info.coo_sparse, f"{part}_tensor_name")
                yield f"{key}.{part}", type(info)(name=name, tensor_shape={"unknown_rank": True})
        elif info.HasField("composite_tensor"):
            yield from _dense({f"{key}.{n}": part for n, part in enumerate(info.composite_tensor.components)})
        else:
            yield key, info


def _example_readers(signatures: Mapping[str, Signature], definitions: Mapping[str, Any]) -> list[list[str]]:
    """The groups of signatures that could classify or regress the examples in one tensor."""
    groups: dict[str, list[str]] = {}
    for name, signature in signatures.items():
        takes = {key: spec.dtype for key, spec in signature.inputs.items()}
        if takes == {"inputs": BYTES} and signature.outputs.keys() & {"classes", "scores", "outputs"}:
            groups.setdefault(definitions[name].inputs["inputs"].name.removesuffix(":0"), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def explain(error: Any) -> str:
    return one_line(Exception(error.message.partition("=== Source Location Trace")[0]))


def _failure(error: Any) -> Error:
    """TensorFlow numbers its errors as gRPC does."""
    if error.error_code == Code.INTERNAL:
        return Internal(f"the model failed: {explain(error)}")
    failure = Error(f"the model failed: {explain(error)}")
    failure.code = Code(error.error_code)
    return failure
