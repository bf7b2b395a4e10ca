"""Finding the model and the signature that a request names, and reporting on them in either dialect."""

import math
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from tensorgate.config.server import Dialect
from tensorgate.core.protos import schema
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    Call,
    Description,
    SequenceStep,
    Signature,
    StillLoading,
)
from tensorgate.core.tensors import DTYPES, Tensors, TensorSpec, with_text_rows
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import (
    Code,
    Error,
    InvalidArgument,
    NotFound,
    Overloaded,
    Unavailable,
    brief,
    encodable,
)
from tensorgate.protocols.tfserving.grpc_codec import BY_DTYPE
from tensorgate.repository.catalog import State, Status

pb = schema("tfserving")
SignatureDef = pb.message("tensorflow.SignatureDef")

PREDICT = "tensorflow/serving/predict"
CLASSIFY = "tensorflow/serving/classify"
REGRESS = "tensorflow/serving/regress"

API = "TensorFlowServing"
Version = int | str | None
"""A number, a label, or None for the latest."""

SEQUENCE_ID, _CONTROL = "sequence_id", "sequence_control_input"
SEQUENCE_INPUTS = {
    SEQUENCE_ID: TensorSpec(DTYPES["UINT64"], (1,)),
    _CONTROL: TensorSpec(DTYPES["UINT32"], (1,)),
}
"""OVMS's way to place a request in a sequence. The id comes back as an output."""
_CONTINUE, _START, _END = 0, 1, 2

_MAX_ECHO = 256
"""Of a client's text in a message whose form leaves no room for quotes."""


class Models:
    """The calls that REST and gRPC share. Their errors have the codes and words of the original server."""

    def __init__(self, engine: ServerCore, dialect: Dialect) -> None:
        self._engine = engine
        self._waits = dialect is not Dialect.TFSERVING
        self.as_ovms = dialect is Dialect.OVMS

    async def lease(self, name: str, version: Version, call: Call) -> Lease:
        if not name:
            raise InvalidArgument("the request names no model; set model_spec.name")
        if self.as_ovms and isinstance(version, str):
            entry = self._engine.catalog.entries.get(name)
            version = version if entry and entry.labels else None  # OVMS has no labels, and takes any
        try:
            return await self._engine.lease_when_loaded(name, version, call, self._waits)
        except Overloaded:  # no room in the memory budget, which does not make it missing
            raise
        except (NotFound, Unavailable, InvalidArgument) as error:
            raise self._not_found(name, version, error) from None

    def signature_name(self, description: Description, wanted: str) -> str:
        """OVMS takes no notice of the name, so its clients may send any."""
        if self.as_ovms and wanted not in description.signatures:
            return DEFAULT_SIGNATURE
        return wanted or DEFAULT_SIGNATURE

    async def predict(self, model: Lease, inputs: Tensors, call: Call) -> Tensors:
        if model.description.stateful:
            call.sequence = _take_step(inputs)
        outputs = await model.infer(inputs)
        if self.as_ovms:
            outputs = with_text_rows(outputs)
        if call.sequence:
            outputs[SEQUENCE_ID] = np.array([call.sequence.id], np.uint64)
        return outputs

    async def metadata(self, name: str, version: Version, call: Call) -> tuple[Any, Any]:
        """A ModelSpec and a SignatureDefMap."""
        with await self.lease(name, version, call) as model:
            spec = pb.ModelSpec(name=name, version={"value": model.version})
            return spec, _signature_map(model.description, self.as_ovms)

    def status(self, name: str, version: Version, call: Call) -> Any:
        """A GetModelStatusResponse. A label, or a version 0 that does not exist, asks for all versions."""
        catalog = self._engine.catalog
        known = self._engine.health.statuses(name) if name in catalog.entries else []
        if not known:
            hint = "" if name in catalog.entries else catalog.suggestion(name)
            raise self._missing("name", f"Could not find any versions of model {name[:_MAX_ECHO]}", hint)
        shown = [status for status in known if status.version == version]
        if not shown and version and isinstance(version, int):
            raise self._missing("version", f"Could not find version {version} of model {name}")
        with suppress(Error), self._engine.lease(name, shown[0].version if shown else None, call):
            pass  # so that the call is counted
        ordered = shown or (known if self.as_ovms else reversed(known))
        return pb.GetModelStatusResponse(model_version_status=[self._status(name, each) for each in ordered])

    def count_examples(self, name: str, version: int, count: int) -> None:
        from tensorgate.core.metrics import tfserving

        tfserving.count_examples(self._engine.catalog.entry(name).stats[version], count)

    def _status(self, name: str, status: Status) -> dict[str, Any]:
        version, state, error = status
        if state is State.AVAILABLE:
            error = None  # what failed was a changed copy; the one that serves is sound
        code = Code.UNKNOWN if error else Code.OK
        failure = self._engine.catalog.entry(name).failures.get(version)
        if error and failure and failure.retry_at == math.inf and not self.as_ovms:
            state = State.END
        message = code.name if self.as_ovms else encodable(error or "")
        return {"version": version, "state": state, "status": {"error_code": code, "error_message": message}}

    def _not_found(self, name: str, version: Version, cause: Error) -> Error:
        if isinstance(cause, StillLoading) and self._waits:
            return cause
        entry = self._engine.catalog.entries.get(name)
        if isinstance(version, str):
            if entry is None or version not in entry.labels:
                return InvalidArgument(f"Unrecognized servable version label: {version[:_MAX_ECHO]}")
            version = entry.labels[version]
        name = name[:_MAX_ECHO]
        wanted = f"Specific({name}, {version})" if version else f"Latest({name})"
        message = f"Servable not found for request: {wanted}"
        if entry is None:
            return self._missing("name", message, self._engine.catalog.suggestion(name))
        has_reason = isinstance(cause, Unavailable) or (
            not entry.serving and (entry.failures or entry.problem)
        )
        return self._missing("version", message, f"; {cause}" if has_reason else "")

    def _missing(self, part: str, message: str, more: str = "") -> NotFound:
        """Clients look for the original's words, so what we add comes after them."""
        return NotFound((f"Model with requested {part} is not found" if self.as_ovms else message) + more)


def version_of(spec: Any) -> Version:
    """What a ModelSpec asks for."""
    choice = spec.WhichOneof("version_choice")
    if choice is None:
        return None
    return int(spec.version.value) if choice == "version" else str(spec.version_label)


def _take_step(inputs: Tensors) -> SequenceStep:
    """Removes the two inputs."""
    number, control = _take(inputs, SEQUENCE_ID), _take(inputs, _CONTROL)
    if control not in (_CONTINUE, _START, _END):
        raise InvalidArgument(f"input {_CONTROL!r} is {control}; expected 1 to start, 2 to end, or else 0")
    if not number and control != _START:
        raise InvalidArgument(
            f"this model is stateful: send a {SEQUENCE_ID!r}, or start with {_CONTROL!r} set to 1"
        )
    return SequenceStep(number, control == _START, control == _END)


def _take(inputs: Tensors, name: str) -> int:
    if (array := inputs.pop(name, None)) is None:
        return 0
    if (found := TensorSpec(array.dtype, array.shape)) != SEQUENCE_INPUTS[name]:
        raise InvalidArgument(f"input {name!r} is {found}; expected {SEQUENCE_INPUTS[name]}")
    return int(array[0])


def check_method(description: Description, signature: str, *allowed: str) -> None:
    """For `--enable_signature_method_name_check`. A model that stores no method names passes."""
    if (stored := description.native.get(signature)) is not None and _method(stored) not in allowed:
        raise InvalidArgument(
            f"signature {brief(signature)} has method {_method(stored)!r}; expected {' or '.join(allowed)}"
        )


def _signature_map(description: Description, as_ovms: bool) -> Any:
    """A SignatureDefMap: the model's own if it stores one, and otherwise made from its description."""
    if as_ovms:  # its clients read this one key
        definitions = {DEFAULT_SIGNATURE: _definition(description.main_signature, method="")}
    elif description.native.keys() & description.signatures:
        definitions = {name: SignatureDef.FromString(stored) for name, stored in description.native.items()}
    else:
        definitions = {name: _definition(each, PREDICT) for name, each in description.signatures.items()}
    return pb.SignatureDefMap(signature_def=definitions)


@lru_cache(256)
def _method(stored: bytes) -> str:
    return str(SignatureDef.FromString(stored).method_name)


def _definition(signature: Signature, method: str) -> Any:
    return SignatureDef(
        inputs={name: _info(name, spec) for name, spec in signature.inputs.items()},
        outputs={name: _info(name, spec) for name, spec in signature.outputs.items()},
        method_name=method,
    )


def _info(name: str, spec: TensorSpec) -> dict[str, Any]:
    kind = BY_DTYPE.get(spec.dtype)
    shape = {"unknown_rank": True} if spec.shape is None else {"dim": [{"size": size} for size in spec.dims]}
    return {"name": name, "dtype": kind.number if kind else 0, "tensor_shape": shape}
