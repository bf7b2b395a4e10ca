"""The task of a language model: what it is asked, and what it answers."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from tensorgate.core.tasks import Task
from tensorgate.errors import InvalidArgument

Json = dict[str, Any]
Prompt = str | list[int]
Finish = Literal["stop", "length", "tool_calls"]

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Lookahead = Annotated[int, Meta(ge=1, le=256)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
LogitBias = Annotated[dict[Natural, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=2**16)]


class ContextExceeded(InvalidArgument):
    """A request that is too long for the model. Clients shorten their history when they are told this."""


class Sampling(Struct, frozen=True, kw_only=True):
    """How a request wants its tokens chosen. None leaves a setting to the model's generation_config.json.

    Native code trusts these ranges, which decoding a request enforces.
    """

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    """-1 and 0 mean all."""
    min_p: Annotated[float, Meta(ge=0, le=0.9999)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: LogitBias | None = None
    """What to add to each of these tokens' logits, before temperature. -100 bans a token."""
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[Natural], Meta(max_length=256)] | None = None
    min_new_tokens: Natural | None = field(default=None, name="min_tokens")
    num_assistant_tokens: Lookahead | None = None
    assistant_confidence_threshold: Annotated[float, Meta(ge=0.001, le=1)] | None = None
    max_ngram_size: Lookahead | None = None


class Chat(Struct, frozen=True, kw_only=True):
    """A conversation, which the model's chat template turns into a prompt."""

    messages: list[Json]
    """A `content` is a text or, in a message with pictures, parts of the types `text` and `image`."""
    pictures: list[bytes] = []
    """Undecoded image files, one for each `{"type": "image"}` part of the messages, in order."""
    tools: list[Json] = []
    """Each is a function's `name`, `description`, `parameters` and `strict`."""
    must_call: bool = False
    many_calls: bool | None = None
    """Whether an answer may have several calls. None allows that to a model that was taught its format."""
    reasoning_effort: str | None = None
    variables: Json = {}
    """For the chat template."""


class GenerateRequest(Struct, frozen=True, kw_only=True):
    """A request for text: `n` choices for each prompt, numbered through."""

    prompts: Chat | list[Prompt]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    n: int = 1
    beams: int | None = None
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    keep_special_tokens: bool = False
    logprobs: int | None = None
    """If given, each token comes with its log probability, and with this many of the likeliest tokens."""
    echo: bool = False
    streamed: bool = False
    """False keeps the pieces back until all choices have finished."""
    grammar: Json | None = None
    """What the answer must look like, as a format of XGrammar's structural tags."""
    strict: bool = False
    """Whether an answer that does not fit the JSON schema in `grammar` is an error."""

    @property
    def choices(self) -> int:
        return self.n * (1 if isinstance(self.prompts, Chat) else len(self.prompts))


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
    likeliest: Sequence["Token"] = ()


class Piece(NamedTuple):
    """What one choice has gained."""

    choice: int
    parts: list[Part]
    tokens: list[Token]
    """Only if the request asks for `logprobs`."""
    finish: Finish | None


class Update(NamedTuple):
    """One result of a request. A stream's first has no pieces, and says that the request was accepted.

    The counts are totals so far.
    """

    pieces: list[Piece]
    prompt_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    """Of the prompt's tokens, those that the engine did not have to read again."""


def json_grammar(schema: Json) -> Json:
    """The `GenerateRequest.grammar` of an answer that is JSON of this schema."""
    return {"type": "json_schema", "json_schema": schema}


GENERATE = Task("text_generation", GenerateRequest, Update, streams=True, route="/v1/chat/completions")
