"""What embedding and reranking models share: each turns a row of tokens into one vector."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from tensorgate.backends import Context, registry
from tensorgate.backends.encoders.batching import LengthBatcher
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.encoders.messages import MessageReader
from tensorgate.backends.encoders.modules import TOKENS, UNPOOLED, Features, Layer
from tensorgate.backends.huggingface import ENCODER_FILES
from tensorgate.backends.huggingface.tokenizer import Row, Tokenizer
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.model import Model, ModelWrapper
from tensorgate.core.servable import Call, Description, Runner
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.encoding import TOKENIZE, TextSettings, TokenizeRequest, Tokens
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, Error, Internal, InvalidArgument, TooLarge, brief

T = TypeVar("T")

MAX_CHARACTERS = 2**23
"""In one request, with its prompts. Tokenizing takes many times a text's memory."""
SHORT_CHARACTERS = 2000
"""Up to this, tokenizing costs less than handing it to a thread."""
CPU_BATCH_TOKENS = 1024
"""A larger batch only overflows a CPU's caches, and makes others wait."""
DEVICE_BATCH_TOKENS = 16_384

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_SAMPLES = ("Yes.", "Seventeen ships left the harbour before dawn, and not one came back.", "What is 2 + 2?")


class Head(NamedTuple):
    """How one of the model's outputs becomes a row's vector."""

    output: str
    feature: str
    """The name under which the steps find that output."""
    steps: Sequence[Layer]
    result: str


class Encoder(ModelWrapper):
    """A text model that gives one vector for each row of tokens, in a `Model` that batches rows by length.

    It serves its `task` and tokenizing. A subclass chooses the `Head`, makes rows from a request, and
    makes the result from their vectors. Loading runs sample texts, so a model that cannot work fails there.
    """

    task: ClassVar[Task[Any, Any]]

    def __init__(self, folder: Folder, context: Context) -> None:
        spec, stats, pool = context.spec, context.stats, context.pool
        self._name, self._folder = spec.name, folder
        self._tokenizer = Tokenizer(
            folder.base / "tokenizer.json", folder.tokenizer_arguments, folder.transformer.do_lower_case
        )
        self._template = MessageReader.of(folder, self._tokenizer)
        self._prompts = {"query": None, "document": None} | folder.library.prompts
        if (default := folder.library.default_prompt_name) and default not in self._prompts:
            raise ConfigError(f"default_prompt_name is {default!r}, and the model has no such prompt")
        self._notes: dict[str, str] = {}
        self._runner = runner = _open_runner(spec, folder, pool.budget)
        with ExitStack() as on_failure:
            on_failure.callback(runner.close)
            signature = runner.description.signature()
            self._inputs = {name: each for name, each in signature.inputs.items() if each.default is None}
            if "input_ids" not in self._inputs or self._inputs.keys() - set(_INPUTS):
                raise ConfigError(
                    f"the model's inputs are {', '.join(self._inputs)}; expected some of {', '.join(_INPUTS)}"
                )
            self._head = self._choose_head(signature.outputs)
            self.width, batches = self._probe(self._sample_rows(_SAMPLES))
            on_failure.pop_all()
        max_tokens = (CPU_BATCH_TOKENS if runner.threads else DEVICE_BATCH_TOKENS) if batches else 0
        batcher = LengthBatcher(runner, self._run, self.width, max_tokens)
        stats.slots, stats.streams = runner.slots, runner.streams or runner.slots
        super().__init__(Model(runner, batcher, pool, spec.queue, stats, spec.hang_s))

    @abstractmethod
    def _choose_head(self, outputs: Mapping[str, TensorSpec]) -> Head: ...

    @abstractmethod
    def _sample_rows(self, texts: Sequence[str]) -> list[Row]: ...

    @abstractmethod
    async def _answer(self, request: Any, call: Call) -> Any: ...

    @property
    def description(self) -> Description:
        return Description.of_tasks(self.task.name, self.task, TOKENIZE)

    def notes(self) -> Mapping[str, str]:
        return {**self._notes, **super().notes()}

    async def infer(self, request: Any, call: Call) -> Any:
        if call.task == TOKENIZE:
            return await self._read(request.texts, call, lambda: self._tokenize(request))
        return await self._answer(request, call)

    def _tokenize(self, request: TokenizeRequest) -> Tokens:
        tokenizer, length = self._tokenizer, request.max_length
        if request.add_special_tokens and length:
            length = tokenizer.single.room(length, 0)
        rows = [tokenizer.cut(tokens, length) for tokens in tokenizer.encode(request.texts)]
        if request.add_special_tokens:
            rows = [tokenizer.single.around(row).ids for row in rows]
        return Tokens(rows, tokenizer.pad_token, tokenizer.padding_side)

    def _prompt(self, settings: TextSettings, usual: str | None = None) -> str:
        if settings.prompt is not None:
            return settings.prompt
        name = settings.prompt_name or usual or self._folder.library.default_prompt_name
        if name and name not in self._prompts:
            raise InvalidArgument(
                f"this model has no prompt {brief(name)}; it has {', '.join(self._prompts)}"
            )
        return self._prompts[name] or "" if name else ""

    def _truncates(self, settings: TextSettings, by_default: bool = True) -> bool:
        if settings.truncate is not None:
            return settings.truncate
        stated = self._folder.transformer.processing_kwargs.text.truncation
        return by_default and stated in (True, "longest_first")

    async def _vectors(self, rows: Sequence[Row], call: Call) -> Array:
        vectors: Array = await self._model.infer(rows, call)
        if not np.isfinite(vectors).all():
            raise Internal(f"model {self._name!r} gave numbers that are not finite")
        return vectors

    @staticmethod
    async def _read(texts: Sequence[Sized], call: Call, work: Callable[[], T]) -> T:
        """Do work that takes as long as `texts` are."""
        if (size := sum(map(len, texts))) > MAX_CHARACTERS:
            raise TooLarge(f"the texts have {size} characters; the limit for one request is {MAX_CHARACTERS}")
        if call.blocking or size + len(texts) <= SHORT_CHARACTERS:
            return work()
        return await asyncio.to_thread(work)

    def _run(self, rows: Sequence[Row]) -> Array:
        """Rows are padded on the right whatever the tokenizer says, so that each gets its solo answer."""
        head, lengths = self._head, [len(row.ids) for row in rows]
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
        outputs = self._runner.run(feed, Call(outputs=(head.output,)))[head.output]
        vectors = []
        for row, output in zip(rows, outputs.astype(np.float32, copy=False), strict=True):
            features: Features = {UNPOOLED: row.unpooled}
            features[head.feature] = output[: len(row.ids)] if head.feature == TOKENS else output
            for step in head.steps:
                step(features)
            vectors.append(features[head.result])
        return np.stack(vectors).reshape(len(rows), -1)

    def _probe(self, samples: Sequence[Row]) -> tuple[int, bool]:
        """The size of a vector, and whether batches give the solo answers. Dynamic quantisation does not."""
        try:
            alone = np.concatenate([self._run([row]) for row in samples])
        except Error as error:
            raise ConfigError(f"the model does not run on texts of any length: {error}") from None
        except (KeyError, ValueError) as error:
            raise ConfigError(f"the modules in modules.json do not fit the model: {error!r}") from None
        try:
            return alone.shape[1], np.allclose(self._run(samples), alone, *self._runner.tolerance)
        except Exception:  # a fixed batch size
            return alone.shape[1], False


def token_output(outputs: Mapping[str, TensorSpec]) -> str:
    """The output that has a vector for each token."""
    found = [name for name, spec in outputs.items() if len(spec.shape or ()) == 3 and name != "logits"]
    if not found:
        raise ConfigError(f"none of the outputs, {', '.join(outputs)}, has a vector for each token")
    return "last_hidden_state" if "last_hidden_state" in found else found[0]


def _open_runner(spec: ModelSpec, folder: Folder, budget: int) -> Runner:
    files = (place / name for place in (folder.path, folder.base) for name in ENCODER_FILES)
    if (file := next((each for each in files if each.is_file()), None)) is None:
        raise ConfigError(f"{str(folder.path)!r} has no {' or '.join(ENCODER_FILES)}")
    settings = {key: str(value) for key, value in spec.openvino.plugin_config.items()}
    openvino = replace(spec.openvino, plugin_config=settings)
    return registry.load_runner(file, replace(spec, task=None, options={}, openvino=openvino), budget)
