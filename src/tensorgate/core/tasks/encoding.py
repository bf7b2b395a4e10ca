"""The tasks that read texts and write none: embedding, reranking and tokenizing."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorgate.core.tasks import Task
from tensorgate.core.tensors import Array


class EmbedRequest(NamedTuple):
    inputs: Sequence[str | list[int]]
    """Token ids are taken as they are, with no special tokens added and none cut."""
    dimensions: int | None = None
    truncate: bool | None = None
    """None leaves it to the model's settings."""


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int


class RerankRequest(NamedTuple):
    query: str
    documents: Sequence[str]


class Scores(NamedTuple):
    relevance: list[float]
    """From 0 to 1, in the order of the documents."""
    tokens: int


class TokenizeRequest(NamedTuple):
    texts: Sequence[str]
    add_special_tokens: bool


class Tokens(NamedTuple):
    rows: list[list[int]]
    """Neither cut nor padded."""
    pad_token: int


EMBED = Task("embeddings", EmbedRequest, Embeddings, route="/v1/embeddings")
RERANK = Task("rerank", RerankRequest, Scores, route="/v1/rerank")
TOKENIZE = Task("tokenize", TokenizeRequest, Tokens, route="/v1/tokenize")
