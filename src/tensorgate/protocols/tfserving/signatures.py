"""Choosing a signature, and showing them all."""

from functools import lru_cache
from typing import Any

from tensorgate.core.protos import schema
from tensorgate.core.servable import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.core.tensors import TensorSpec
from tensorgate.errors import InvalidArgument, brief
from tensorgate.protocols.tfserving.tensor_proto import BY_DTYPE

pb = schema("tfserving")
SignatureDef = pb.message("tensorflow.SignatureDef")

PREDICT = "tensorflow/serving/predict"
CLASSIFY = "tensorflow/serving/classify"
REGRESS = "tensorflow/serving/regress"


def check_method(description: Description, signature: str, *allowed: str) -> None:
    """For `--enable_signature_method_name_check`. A model that stores no method names passes."""
    if (stored := description.native.get(signature)) is not None and _method(stored) not in allowed:
        raise InvalidArgument(
            f"signature {brief(signature)} has method {_method(stored)!r}; expected {' or '.join(allowed)}"
        )


def signature_map(description: Description, as_ovms: bool) -> Any:
    """A SignatureDefMap: the model's own if it stores one, and otherwise made from its description."""
    signatures = description.signatures
    if as_ovms:  # its clients read this one key
        main = signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()), Signature({}, {}))
        definitions = {DEFAULT_SIGNATURE: _definition(main, method="")}
    elif description.native:
        definitions = {name: SignatureDef.FromString(stored) for name, stored in description.native.items()}
    else:
        definitions = {name: _definition(signature, PREDICT) for name, signature in signatures.items()}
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
