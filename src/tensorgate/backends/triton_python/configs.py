"""`ModelConfig`, which `auto_complete_config` fills in, and the helpers that read a config as a dict."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgate.config.triton.model_config import DATA_TYPES
from tensorgate.core.tensors import BYTES, DTYPES

Document = dict[str, Any]

TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": bool if name == "BOOL" else dtype.type
    for name, dtype in DTYPES.items()
}


class ModelConfig:
    """What a model adds must agree with what its config.pbtxt says, or a `ValueError` is raised."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Document = json.loads(model_config)

    def as_dict(self) -> Document:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"config.pbtxt has max_batch_size {given}, and the model takes only {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError(
                "config.pbtxt has sequence_batching, so the model cannot ask for dynamic_batching"
            )
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', not {sorted(unknown)}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(f"config.pbtxt has decoupled: {policy[key]}, and the model asks for {value}")

    def add_input(self, input: Document) -> None:  # noqa: A002 - Triton's name
        self._add("input", input, "optional")

    def add_output(self, output: Document) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: Document, *optional: str) -> None:
        needed = ("name", "data_type", "dims")
        if not set(needed) <= tensor.keys() <= {*needed, *optional}:
            allowed = f", and may have {optional[0]!r}" if optional else ""
            raise ValueError(f"an {side} has the keys {list(tensor)}; it needs {list(needed)}{allowed}")
        tensor = tensor | {"dims": [int(size) for size in tensor["dims"]]}
        if (known := _named(self._model_config, side, tensor["name"])) is None:
            self._model_config[side].append(tensor)
            return
        for key, value in tensor.items():
            if known.get(key) not in (value, None, "TYPE_INVALID", []):
                raise ValueError(
                    f"config.pbtxt gives {side} {tensor['name']!r} the {key} {known[key]}, "
                    f"and the model {value}"
                )
        known.update(tensor)


def get_input_config_by_name(model_config: Document, name: str) -> Document | None:
    return _named(model_config, "input", name)


def get_output_config_by_name(model_config: Document, name: str) -> Document | None:
    return _named(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Document) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next((dtype.type for dtype, number in DATA_TYPES.items() if number == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return DATA_TYPES.get(BYTES if dtype.kind == "S" else dtype)


def _named(config: Document, side: str, name: str) -> Document | None:
    return next((tensor for tensor in config.get(side, ()) if tensor["name"] == name), None)
