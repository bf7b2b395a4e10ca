"""The small files beside a language model. Any of them may be absent."""

import json
from pathlib import Path

from tensorgate.errors import ConfigError
from tensorgate.generation.text.jobs import Json

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
DEFAULT_CONTEXT = 32_768


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig") if file.is_file() else ""
    except UnicodeDecodeError:
        raise ConfigError(f"{str(file)!r} is not UTF-8; save it as UTF-8") from None


def read_json(file: Path) -> Json:
    try:
        document = json.loads(read_text(file) or "{}")
    except ValueError as error:
        raise ConfigError(f"{str(file)!r} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{str(file)!r} must hold a JSON object")
    return document


def context_length(folder: Path) -> int:
    """How many tokens a prompt and its answer may have together."""
    config = read_json(folder / "config.json")
    return next((config[key] for key in _LENGTH_KEYS if isinstance(config.get(key), int)), DEFAULT_CONTEXT)
