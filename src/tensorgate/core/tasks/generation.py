"""The task of a language model: what it is asked, and what it answers."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from tensorgate.core.tasks import Task
from tensorgate.errors import InvalidArgument

Json = dict[str, Any]
Prompt = str | list[int]
Finish = Literal["stop", "length", "tool_calls"]

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Lookahead = Annotated[int, Meta(ge=1, le=256)]


class ContextExceeded(InvalidArgument):
    """Clients shorten their history when they are told this."""


class Sampling(Struct, frozen=True, kw_only=True):
    """Named as in requests and in the engine's `GenerationConfig`. None leaves a choice to the model.

    Native code trusts these ranges, which decoding a request enforces.
    """

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    """-1 and 0 mean all."""
    min_p: Annotated[float, Meta(ge=0, le=0.9999)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    ignore_eos: bool | None = None
    num_assistant_tokens: _Lookahead | None = None
    assistant_confidence_threshold: Annotated[float, Meta(ge=0.001, le=1)] | None = None
    max_ngram_size: _Lookahead | None = None


class Chat(Struct, frozen=True, kw_only=True):
    messages: list[Json]
    tools: list[Json] = []
    """Each is a function's `name`, `description` and `parameters`."""
    must_call: bool = False
    many_calls: bool = True
    variables: Json = {}
    """For the chat template."""


class Job(Struct, frozen=True, kw_only=True):
    """It has `n` choices for each prompt, numbered through."""

    prompts: Chat | list[Prompt]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    n: int = 1
    beams: int = 1
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    keep_special_tokens: bool = False
    logprobs: bool = False
    echo: bool = False
    streamed: bool = False
    """False keeps the pieces back until all choices have finished."""
    shape: Json | None = None
    """What the answer must look like, as a format of XGrammar's structural tags."""

    @property
    def choices(self) -> int:
        return self.n * (1 if isinstance(self.prompts, Chat) else len(self.prompts))

    @property
    def sequences(self) -> int:
        """How many the engine holds for it."""
        return self.choices // self.n * max(self.n, self.beams)


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


Part = Text | ToolCall


class Token(NamedTuple):
    data: bytes
    logprob: float | None
    """None for a prompt's first token."""


class Piece(NamedTuple):
    """What one choice has gained."""

    choice: int
    parts: list[Part]
    tokens: list[Token]
    """Only if the job asks for `logprobs`."""
    finish: Finish | None


class Update(NamedTuple):
    """The first of a job has no pieces, and says that it was accepted. The counts are totals so far."""

    pieces: list[Piece]
    prompt_tokens: int
    generated_tokens: int


def json_shape(schema: Json) -> Json:
    """The `Job.shape` of an answer that is JSON of this schema."""
    return {"type": "json_schema", "json_schema": schema}


GENERATE = Task("text_generation", Job, Update, streams=True, route="/v1/chat/completions")
