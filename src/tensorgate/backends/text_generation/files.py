"""A language model's files. Any of the small ones may be absent."""

import json
import mmap
import re
from pathlib import Path

from tensorgate.core.tasks.generation import Json
from tensorgate.errors import ConfigError

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
_GGUF_LENGTH = re.compile(rb"\.context_length\x04\0\0\0(.{4})", re.DOTALL)
"""The end of a key in GGUF's header, the code of a 32-bit number, and the number."""
DEFAULT_CONTEXT = 32_768


def model_in(path: Path) -> Path:
    """What to give the engine: a folder that optimum-intel exported, or a GGUF file."""
    if path.is_file() and path.suffix == ".gguf":
        return path
    if (path / "openvino_vision_embeddings_model.xml").exists():
        raise ConfigError("this model takes images, and only language models that read text are supported")
    needed = [f"openvino_{part}.xml" for part in ("model", "tokenizer", "detokenizer")]
    if missing := [name for name in needed if not (path / name).is_file()]:
        raise ConfigError(f"{str(path)!r} has no {' or '.join(missing)}; `tensorgate pull` converts a model")
    return path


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


def context_length(model: Path) -> int:
    """How many tokens a prompt and its answer may have together."""
    if model.is_file():
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            found = _GGUF_LENGTH.search(data)
            return int.from_bytes(found[1], "little") if found else DEFAULT_CONTEXT
    config = read_json(model / "config.json")
    return next((config[key] for key in _LENGTH_KEYS if isinstance(config.get(key), int)), DEFAULT_CONTEXT)
