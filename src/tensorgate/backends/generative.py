"""What all generative servables have in common."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import ClassVar

from tensorgate.config.generative import Task
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Servable, Signature
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError, InvalidArgument

ROUTE_BY_TASK = {
    "text_generation": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "speech2text": "/v1/audio/transcriptions",
}


class Generative(Servable):
    """It takes no tensors. Each task adds the methods that its routes call."""

    task: ClassVar[Task]
    can_block = True
    pad_token: int = 0

    @property
    def description(self) -> Description:
        return Description({DEFAULT_SIGNATURE: Signature({}, {}, typed=False)}, self.task)

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        raise self.misused()

    async def tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        """Neither cut nor padded."""
        raise self.misused()

    def misused(self) -> InvalidArgument:
        return InvalidArgument(f"this model's task is {self.task}; call it at {ROUTE_BY_TASK[self.task]}")


def require_genai() -> None:
    if find_spec("openvino_genai") is None:
        raise ConfigError("this model needs OpenVINO GenAI; run: pip install 'tensorgate[genai]'")
