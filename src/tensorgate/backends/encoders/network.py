"""An encoder on a runtime: pads rows into a batch, runs it, and makes one vector of each row's output."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorgate.backends import registry
from tensorgate.backends.huggingface import ENCODER_FILES
from tensorgate.config.generative import GenerativeSpec
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Call, Runner
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

Head = tuple[str, Callable[[Array], Array]]
"""An output, and what makes a vector of one row of it. A row that has tokens comes without its padding."""


class Network:
    def __init__(
        self, runner: Runner, choose_head: Callable[[Mapping[str, TensorSpec]], Head], pad_token: int
    ) -> None:
        signature = runner.description.signature()
        self.runner = runner
        self._inputs = {name: spec for name, spec in signature.inputs.items() if spec.default is None}
        if "input_ids" not in self._inputs or self._inputs.keys() - set(_INPUTS):
            raise ConfigError(
                f"the model's inputs are {', '.join(self._inputs)}; expected some of {', '.join(_INPUTS)}"
            )
        self._output, self._reduce = choose_head(signature.outputs)
        self._pad_token = pad_token

    def run(self, rows: Sequence[Array]) -> Array:
        lengths = [row.shape[1] for row in rows]
        shape = (len(rows), max(lengths))
        ids, types = np.full(shape, self._pad_token), np.zeros(shape, np.int64)
        for number, row in enumerate(rows):
            ids[number, : row.shape[1]], types[number, : row.shape[1]] = row
        positions = np.broadcast_to(np.arange(shape[1]), shape)
        arrays = dict(zip(_INPUTS, (ids, positions < np.c_[lengths], types, positions), strict=True))
        feed = {name: np.ascontiguousarray(arrays[name], spec.dtype) for name, spec in self._inputs.items()}
        output = self.runner.run(feed, Call(outputs=(self._output,)))[self._output]
        output = output.astype(np.float32, copy=False)
        if output.ndim == 3:
            return np.stack([self._reduce(row[:n]) for row, n in zip(output, lengths, strict=True)])
        return np.stack([self._reduce(row) for row in output])

    def can_batch(self, samples: Sequence[Array]) -> bool:
        """Whether company and padding leave answers alone. Dynamic quantisation, for one, does not."""
        alone = np.concatenate([self.run([row]) for row in samples])
        try:
            together = self.run(samples)
        except Exception:  # a fixed batch size
            return False
        return together.shape == alone.shape and np.allclose(together, alone, *self.runner.tolerance)


def open_runner(spec: GenerativeSpec, folder: Path, budget: int) -> Runner:
    file = next((folder / name for name in ENCODER_FILES if (folder / name).is_file()), None)
    if file is None:
        raise ConfigError(f"{str(folder)!r} has no {' or '.join(ENCODER_FILES)}")
    model = ModelSpec(
        name=spec.name,
        runtime=spec.runtime,
        device=spec.device,
        full_precision=spec.full_precision,
        openvino=OpenVINOOptions(plugin_config={key: str(each) for key, each in spec.plugin_config.items()}),
    )
    return registry.load_runner(file, model, budget)
