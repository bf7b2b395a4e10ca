"""What embedding and reranking models share: each turns a row of tokens into one vector."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensorgate.backends import Context
from tensorgate.backends.encoders.folder import Folder
from tensorgate.backends.encoders.messages import MessageReader
from tensorgate.backends.encoders.modules import TOKENS, UNPOOLED, Features, Layer
from tensorgate.backends.encoders.network import SAMPLES, TextNetwork, opening, read_texts
from tensorgate.backends.huggingface.tokenizer import Row, Tokenizer
from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.servable import Call, Description
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.encoding import TOKENIZE, TextSettings, TokenizeRequest, Tokens
from tensorgate.core.tensors import Array, TensorSpec
from tensorgate.errors import ConfigError, Internal, InvalidArgument, brief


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
        self._name, self._folder = context.spec.name, folder
        self._tokenizer = Tokenizer(
            folder.base / "tokenizer.json", folder.tokenizer_arguments, folder.transformer.do_lower_case
        )
        self._template = MessageReader.of(folder, self._tokenizer)
        self._prompts = {"query": None, "document": None} | folder.library.prompts
        if (default := folder.library.default_prompt_name) and default not in self._prompts:
            raise ConfigError(f"default_prompt_name is {default!r}, and the model has no such prompt")
        self._notes: dict[str, str] = {}
        with opening(context, folder.path, folder.base) as runner:
            self._network = TextNetwork(runner, folder)
            self._head = self._choose_head(self._network.outputs)
            samples = self._sample_rows(SAMPLES)
            try:
                model, vector = self._network.scheduled(self._run, samples, context)
            except (KeyError, ValueError) as error:
                raise ConfigError(f"the modules in modules.json do not fit the model: {error!r}") from None
        self.width = len(vector)
        super().__init__(model)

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
            return await read_texts(request.texts, call, lambda: self._tokenize(request))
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

    def _run(self, rows: Sequence[Row]) -> Array:
        head, vectors = self._head, []
        for row, (output,) in zip(rows, self._network.run(rows, head.output), strict=True):
            features: Features = {UNPOOLED: row.unpooled}
            features[head.feature] = output[: len(row.ids)] if head.feature == TOKENS else output
            for step in head.steps:
                step(features)
            vectors.append(features[head.result])
        return np.stack(vectors).reshape(len(rows), -1)


def token_output(outputs: Mapping[str, TensorSpec]) -> str:
    """The output that has a vector for each token."""
    found = [name for name, spec in outputs.items() if len(spec.shape or ()) == 3 and name != "logits"]
    if not found:
        raise ConfigError(f"none of the outputs, {', '.join(outputs)}, has a vector for each token")
    return "last_hidden_state" if "last_hidden_state" in found else found[0]
