"""The sentence-transformers modules that follow a transformer, in NumPy. Each works on one row."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from tensorgate.backends.encoders.folder import Module
from tensorgate.backends.huggingface import optional
from tensorgate.config.files import read_bytes, read_json
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError

TOKENS, SENTENCE, SCORES, UNPOOLED = "token_embeddings", "sentence_embedding", "scores", "unpooled"
MAX_WEIGHT_BYTES = 2**30
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}

Features = dict[str, Any]
"""A row's arrays, under the library's names, and the number of its tokens that belong to the prompt."""
Layer = Callable[[Features], None]


def sigmoid(values: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -values))  # which never overflows
    return result


def normalized(vectors: Array) -> Array:
    result: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return result


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "SiLU": lambda values: values * sigmoid(values),
    "GELU": lambda values: values * (1 + np.vectorize(math.erf, [np.float32])(values / math.sqrt(2))) / 2,
}
_POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.max(axis=0),
    "mean": lambda tokens, _: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(axis=0) / math.sqrt(len(tokens)),
    "weightedmean": lambda tokens, start: np.average(tokens, 0, start + 1 + np.arange(len(tokens))),
    "lasttoken": lambda tokens, _: tokens[-1],
}
"""Each takes the tokens and the position of the first. Older files' modes are joined in this order."""


def activation(name: str) -> Callable[[Array], Array]:
    """The function for a PyTorch class, such as torch.nn.modules.activation.Tanh."""
    if not name.startswith("torch.") or (short := name.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ConfigError(
            f"the activation {name!r} is not supported; expected one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[short]


class Pooling:
    """The layer that makes one vector from those of a row's tokens. Several modes' results are joined."""

    def __init__(self, modes: Sequence[str], include_prompt: bool = True) -> None:
        if not modes or set(modes) - _POOLINGS.keys():
            raise ConfigError(f"the pooling_mode is {list(modes)}; expected some of {', '.join(_POOLINGS)}")
        self.modes, self.include_prompt = modes, include_prompt

    @classmethod
    def read(cls, folder: Path) -> "Pooling":
        settings = read_json(folder / "config.json", dict[str, Any])
        chosen = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value]
        older = [mode for mode in _POOLINGS if {mode, f"{mode}_token", f"{mode}_tokens"}.intersection(chosen)]
        modes = settings.get("pooling_mode", older or "mean")
        listed = modes if isinstance(modes, list) else [modes]
        return cls(list(map(str, listed)), bool(settings.get("include_prompt", True)))

    def __call__(self, features: Features) -> None:
        start = 0 if self.include_prompt else features[UNPOOLED]
        tokens = features[TOKENS]
        kept = tokens[start:] if start < len(tokens) else np.zeros_like(tokens[:1])
        features[SENTENCE] = np.concatenate([_POOLINGS[mode](kept, start) for mode in self.modes])


class _Settings(Struct, frozen=True):
    """Of a Dense, LayerNorm or Normalize module."""

    module_input_name: str = SENTENCE
    module_output_name: str | None = None
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def _dense(folder: Path, settings: _Settings) -> Callable[[Array], Array]:
    weights, activate = _weights(folder), activation(settings.activation_function)

    def dense(given: Array) -> Array:
        result = activate(given @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if settings.use_residual:
            projection = weights.get("residual.weight")
            result = result + (given if projection is None else given @ projection.T)
        return result

    return dense


def _layer_norm(folder: Path, settings: _Settings) -> Callable[[Array], Array]:
    weights = _weights(folder)
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights["norm.weight"] + weights["norm.bias"]


_FUNCTIONS: dict[str, Callable[[Path, _Settings], Callable[[Array], Array]]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda *_: normalized,
    "Dropout": lambda *_: _ACTIVATIONS["Identity"],
}


def load_module(root: Path, module: Module) -> Layer:
    folder = root / module.path
    if module.kind == "Pooling":
        return Pooling.read(folder)
    if module.kind not in _FUNCTIONS:
        raise ConfigError(
            f"modules.json lists {module.kind!r}, which is not supported; export the model with "
            f"sentence-transformers as the library, so that its file has the output {SENTENCE!r}"
        )
    settings = optional(folder / "config.json", _Settings) if module.path else _Settings()
    function, given = _FUNCTIONS[module.kind](folder, settings), settings.module_input_name
    return lambda features: features.update({settings.module_output_name or given: function(features[given])})


def _weights(folder: Path) -> dict[str, Array]:
    from safetensors import SafetensorError, deserialize

    if not (file := folder / "model.safetensors").is_file():
        raise ConfigError(
            f"{str(file)!r} is missing, and pickled weights are not read; "
            "pull the model again, or save it again with sentence-transformers"
        )
    weights = {}
    try:
        for name, tensor in deserialize(read_bytes(file, MAX_WEIGHT_BYTES)):  # type: ignore[no-untyped-call]
            if tensor["dtype"] == "BF16":  # the upper half of a float32, and unknown to NumPy
                values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]])
            weights[name] = values.astype(np.float32).reshape(tensor["shape"])
    except (SafetensorError, KeyError) as error:
        raise ConfigError(f"{str(file)!r} cannot be read as floating-point weights: {error}") from None
    return weights
