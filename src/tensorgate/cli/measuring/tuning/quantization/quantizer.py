"""What a way of making INT8 models offers, and which of a model's layers it is likely to harm most."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from tensorgate.core.tensors import Array, Tensors
from tensorgate.errors import ConfigError

WEIGHT_LIMIT = 63
"""Weights get 7 bits. A processor without VNNI adds pairs of products in 16 bits, which 8 would overflow."""
INPUT_LIMIT = 127
RANKING_FEEDS = 8


class Quantizer(ABC):
    """Makes INT8 copies of one model file. No scale in a copy comes from the other rows of a batch.

    Its `layers` are the convolutions and matrix products in order, each with its weights as a matrix that
    has a row for each output channel, or None if it multiplies two of the model's own values.
    """

    name: str
    runtime: ClassVar[str]
    file_name: ClassVar[str]
    layers: Mapping[str, Array | None]
    scales_each_row = False

    def __init__(self, feeds: Sequence[Tensors]) -> None:
        """`feeds` are the model's inputs to calibrate on."""
        self._feeds = feeds

    @abstractmethod
    def write(self, file: Path, keep: Collection[str]) -> Collection[str]:
        """Returns the layers that stay at full precision: `keep`, and any that must stay with them."""

    def must_run_alone(self, kept: Collection[str]) -> bool:
        """Whether a float layer whose last bits depend on a batch's size comes before an INT8 one.

        Rounding would now and then turn such a bit into a whole step, too seldom for a test to be sure of.
        """
        last = max((place for place, name in enumerate(self.layers) if name not in kept), default=0)
        early = [name for name in list(self.layers)[:last] if name in kept]
        return bool(early) and self._sums_by_batch_size(early)

    @abstractmethod
    def _sums_by_batch_size(self, layers: Collection[str]) -> bool:
        """Whether the runtime may add up one of these, in floats, in an order that suits the batch."""

    @abstractmethod
    def _layer_inputs(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        """For each feed, what goes into each layer at full precision."""

    def most_sensitive(self) -> list[str]:
        """The layers, from the one whose inputs and weights would be rounded most coarsely.

        Trying each alone would be exact, but would take a load and several runs for every layer.
        """
        feeds = self._feeds[:RANKING_FEEDS]
        noise = {name: _noise(weights, WEIGHT_LIMIT) for name, weights in self.layers.items()}
        for inputs in self._layer_inputs(feeds):
            for name, values in inputs.items():
                rows = values.reshape(-1, values.shape[-1] if self.scales_each_row else values.size)
                noise[name] += _noise(rows, INPUT_LIMIT) / len(feeds)
        return sorted(noise, key=noise.__getitem__, reverse=True)


def _noise(rows: Array | None, limit: int) -> float:
    """The square of a row's rounding step over the usual size of a value, which a few outliers leave low."""
    if rows is None or not (sizes := np.abs(rows)).any():
        return 0.0
    return float(np.mean(np.square(sizes.max(axis=1) / limit / np.median(sizes[sizes > 0]), dtype=float)))


def check_layers(layers: Collection[str], quantized: bool) -> None:
    if quantized:
        raise ConfigError("the model is quantised already; tune its full-precision original")
    if not layers:
        raise ConfigError("the model has no convolutions or matrix products with FP32 weights")
