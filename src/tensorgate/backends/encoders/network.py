"""The graph in an exported folder: opening it, and running it on rows of tokens, batched by length."""

import asyncio
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from tensorgate.backends import Context, registry
from tensorgate.backends.encoders.batching import LengthBatcher
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.huggingface import ENCODER_FILES
from tensorgate.backends.huggingface.tokenizer import Row
from tensorgate.core.scheduling.model import Model
from tensorgate.core.servable import Call, Runner
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError, Error, TooLarge

T = TypeVar("T")
Encode = Callable[[Sequence[Row]], Array]

MAX_CHARACTERS = 2**23
"""In one request, with its prompts. Tokenizing takes many times a text's memory."""
SHORT_CHARACTERS = 2000
"""Up to this, tokenizing costs less than handing it to a thread."""
CPU_BATCH_TOKENS = 1024
"""A larger batch only overflows a CPU's caches, and makes others wait."""
DEVICE_BATCH_TOKENS = 16_384
SAMPLES = ("Yes.", "Seventeen ships left the harbour before dawn, and not one came back.", "What is 2 + 2?")

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


@contextmanager
def opening(context: Context, *folders: Path) -> Iterator[Runner]:
    """Loads the first graph in `folders`, and closes it again if the block fails."""
    files = (folder / name for folder in folders for name in ENCODER_FILES)
    if (file := next((each for each in files if each.is_file()), None)) is None:
        raise ConfigError(f"{str(folders[0])!r} has no {' or '.join(ENCODER_FILES)}")
    spec, stats = context.spec, context.stats
    settings = {key: str(value) for key, value in spec.openvino.plugin_config.items()}
    spec = replace(spec, task=None, options={}, openvino=replace(spec.openvino, plugin_config=settings))
    runner = registry.load_runner(file, spec, context.threads)
    if context.wrap_network:
        runner = context.wrap_network(runner)
    stats.slots, stats.streams = runner.slots, runner.streams or runner.slots
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        yield runner
        on_failure.pop_all()


async def read_texts(texts: Sequence[Sized], call: Call, work: Callable[[], T]) -> T:
    """Do work that takes as long as `texts` are."""
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise TooLarge(f"the texts have {size} characters; the limit for one request is {MAX_CHARACTERS}")
    if call.blocking or size + len(texts) <= SHORT_CHARACTERS:
        return work()
    return await asyncio.to_thread(work)


class TextNetwork:
    """A runner that takes rows of tokens. Each row gets the answer that it would get alone."""

    def __init__(self, runner: Runner, folder: Folder) -> None:
        self._runner, self._folder = runner, folder
        signature = runner.description.signature()
        self.outputs = signature.outputs
        self._inputs = {name: each for name, each in signature.inputs.items() if each.default is None}
        if "input_ids" not in self._inputs or self._inputs.keys() - set(_INPUTS):
            raise ConfigError(
                f"the model's inputs are {', '.join(self._inputs)}; expected some of {', '.join(_INPUTS)}"
            )
        self._end = folder.config.eos_token_id if folder.config.is_encoder_decoder else None

    def run(self, rows: Sequence[Row], *outputs: str) -> list[tuple[Array, ...]]:
        """Each row's part of the outputs. Padding goes on the right, whatever the tokenizer says."""
        # BART and T5 find each row's last end token by dividing those of the batch equally among its rows.
        if self._end is not None and len({row.ids.count(self._end) for row in rows}) > 1:
            return [self.run([row], *outputs)[0] for row in rows]
        lengths = [len(row.ids) for row in rows]
        shape = (len(rows), max(lengths))
        ids, types = np.full(shape, max(0, self._folder.config.pad_token_id or 0)), np.zeros(shape, np.int64)
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            ids[number, :length], types[number, :length] = row.ids, row.types
        positions = np.broadcast_to(np.arange(shape[1]), shape)
        arrays = ids, positions < np.c_[lengths], types, positions + self._folder.first_position
        feed = {
            name: np.ascontiguousarray(arrays[_INPUTS.index(name)], spec.dtype)
            for name, spec in self._inputs.items()
        }
        found = self._runner.run(feed, Call(outputs=outputs))
        return list(zip(*(found[name].astype(np.float32, copy=False) for name in outputs), strict=True))

    def scheduled(self, encode: Encode, samples: Sequence[Row], context: Context) -> tuple[Model, Array]:
        """A model that calls `encode` with batches, and the answer to the first sample.

        Rows share a run only if the samples' answers stay the same, which dynamic quantisation prevents.
        """
        runner, spec = self._runner, context.spec
        try:
            alone = [encode([row]) for row in samples]
        except Error as error:
            raise ConfigError(f"the model does not run on texts of any length: {error}") from None
        try:
            pairs = zip(encode(samples), alone, strict=True)
            batches = all(np.allclose(merged, solo[0], *runner.tolerance) for merged, solo in pairs)
        except Exception:  # a fixed batch size
            batches = False
        batches = batches and spec.batching != "off"
        max_tokens = (CPU_BATCH_TOKENS if runner.threads else DEVICE_BATCH_TOKENS) if batches else 0
        batcher = LengthBatcher(runner, encode, alone[0].shape[1] if alone[0].ndim > 1 else None, max_tokens)
        return Model(runner, batcher, context.pool, spec.queue, context.stats, spec.hang_s), alone[0][0]
