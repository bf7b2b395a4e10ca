"""The servable behind both tasks."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tensorgate.backends.encoders import files
from tensorgate.backends.encoders.network import Head, Network, open_runner
from tensorgate.backends.encoders.scheduler import Scheduler
from tensorgate.backends.encoders.tokenizer import Tokenizer
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.encoding import (
    TOKENIZE,
    Tokens,
)
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, Error, TooLarge

T = TypeVar("T")

MAX_CHARACTERS = 2**23
"""In one request. Tokenizing takes many times a text's memory."""
SHORT_CHARACTERS = 2000
"""Up to this, tokenizing costs less than handing it to a thread."""
CPU_BATCH_TOKENS = 1024
"""A larger batch only overflows a CPU's caches, and makes others wait."""
DEVICE_BATCH_TOKENS = 16_384

_SAMPLES = ("Yes.", "Seventeen ships left the harbour before dawn, and not one came back.", "What is 2 + 2?")


class Encoder(Servable):
    task: ClassVar[Task[Any, Any]]
    can_block = True

    def __init__(self, spec: GenerativeSpec, folder: Path, stats: Stats, pool: ThreadPool) -> None:
        self._config = files.read(folder / "config.json", files.EncoderConfig) or files.EncoderConfig()
        self._tokenizer = Tokenizer(folder / "tokenizer.json")
        self._notes: dict[str, str] = {}
        self.pad_token = max(0, self._config.pad_token_id or 0)
        runner = open_runner(spec, folder, pool.budget)
        with ExitStack() as on_failure:
            on_failure.callback(runner.close)
            network = Network(runner, self._head, self.pad_token)
            samples = [self._sample(tokens) for tokens in self._tokenizer.encode(_SAMPLES)]
            try:
                self.width: int = network.run(samples[:1]).shape[1]
                batches = network.can_batch(samples)
            except Error as error:
                raise ConfigError(f"the model does not run on texts of any length: {error}") from None
            on_failure.pop_all()
        self._notes["batching"] = "by length" if batches else "off, since it would change the answers"
        max_tokens = (CPU_BATCH_TOKENS if runner.threads else DEVICE_BATCH_TOKENS) if batches else 0
        stats.slots, stats.streams = runner.slots, runner.streams or runner.slots
        self._scheduler = Scheduler(network, self.width, max_tokens, spec, stats, pool)

    @abstractmethod
    def _head(self, outputs: Mapping[str, TensorSpec]) -> Head: ...

    @abstractmethod
    def _sample(self, tokens: list[int]) -> Array:
        """A row such as requests will bring."""

    def outage(self) -> str | None:
        return self._scheduler.runs.outage()

    def notes(self) -> Mapping[str, str]:
        return self._notes

    @property
    def description(self) -> Description:
        return Description.of_tasks(self.task.name, self.task, TOKENIZE)

    async def infer(self, request: Any, call: Call) -> Any:
        return await (self._tokenize(*request) if call.task == TOKENIZE else self._answer(request, call))

    @abstractmethod
    async def _answer(self, request: Any, call: Call) -> Any: ...

    async def _tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> Tokens:
        rows = await self._reading(texts, lambda: self._tokenizer.encode(texts, add_special_tokens))
        return Tokens(rows, self.pad_token)

    def close(self) -> None:
        self._scheduler.close()

    @staticmethod
    async def _reading(texts: Sequence[Sequence[object]], work: Callable[[], T]) -> T:
        """Do work that takes as long as `texts` are."""
        if (size := sum(map(len, texts))) > MAX_CHARACTERS:
            raise TooLarge(f"the texts have {size} characters; the limit for one request is {MAX_CHARACTERS}")
        return work() if size + len(texts) <= SHORT_CHARACTERS else await asyncio.to_thread(work)
