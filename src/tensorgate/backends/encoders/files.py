"""The small files beside an encoder."""

from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from tensorgate.backends import huggingface as tasks

T = TypeVar("T")

DEFAULT_POSITIONS = 512
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""These count positions from 2."""


class EncoderConfig(Struct, frozen=True):
    model_type: str = ""
    architectures: list[str] | None = None
    vocab_size: int | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None

    @property
    def positions(self) -> int:
        """The most tokens in one row."""
        stated = self.max_position_embeddings or self.n_positions
        return stated - 2 * (self.model_type in _OFFSET_POSITIONS) if stated else DEFAULT_POSITIONS


def read(file: Path, kind: type[T]) -> T | None:
    return tasks.parse(file.read_bytes(), kind, str(file)) if file.is_file() else None
