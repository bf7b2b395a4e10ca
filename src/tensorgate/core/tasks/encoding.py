"""The tasks that read texts and write none: embedding, reranking and tokenizing."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tensorgate.core.tasks import Task
from tensorgate.core.tensors import Array

Side = Literal["left", "right"]
InputType = Literal["query", "search_query", "document", "search_document", "passage"]


class TextSettings(NamedTuple):
    """How a request wants its texts read. None, here as in the requests, leaves a choice to the model."""

    truncate: bool | None = None
    """Whether a text that is too long is cut. If not, it is refused."""
    max_tokens: int | None = None
    """A lower limit than the model's own."""
    truncation_side: Side | None = None
    prompt_name: str | None = None
    """One of the model's prompts, which is put before each text."""
    prompt: str | None = None


class EmbedRequest(NamedTuple):
    inputs: Sequence[str | list[int]]
    """Token ids are taken as they are, with no prompt or special tokens added."""
    dimensions: int | None = None
    normalize: bool | None = None
    input_type: InputType | None = None
    """Chooses the prompt and the length that the model has for queries or for documents, if any."""
    text: TextSettings = TextSettings()


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int


class RerankRequest(NamedTuple):
    query: str
    documents: Sequence[str]
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    max_chunks: int | None = None
    """If given, a long document is scored in up to this many chunks, and gets the score of its best."""
    raw_scores: bool | None = None
    """True for logits, and False for probabilities."""
    text: TextSettings = TextSettings()


class Scores(NamedTuple):
    relevance: list[float]
    """In the order of the documents."""
    tokens: int


class TokenizeRequest(NamedTuple):
    texts: Sequence[str]
    add_special_tokens: bool
    max_length: int | None = None
    """A model may cut rows to this in its own way. The protocol cuts off the end of any that are longer."""


class Tokens(NamedTuple):
    rows: list[list[int]]
    pad_token: int
    padding_side: Side = "right"


EMBED = Task("embeddings", EmbedRequest, Embeddings, route="/v1/embeddings")
RERANK = Task("rerank", RerankRequest, Scores, route="/v1/rerank")
TOKENIZE = Task("tokenize", TokenizeRequest, Tokens, route="/v1/tokenize")
