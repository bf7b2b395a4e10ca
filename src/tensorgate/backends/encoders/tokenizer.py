"""A model's tokenizer.json, and the special tokens that it puts around one text or a pair."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from tensorgate.backends import huggingface as tasks
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError

Tokens = Sequence[int]


class Frame(NamedTuple):
    """Special tokens around one or two texts. Each part has token ids and their type ids."""

    parts: list[tuple[list[int], list[int]]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(len(ids) for ids, _ in self.parts)

    def around(self, *texts: Tokens) -> Array:
        """A row: its token ids above their type ids."""
        ids, types = map(list, self.parts[0])
        for text, kind, (after, after_types) in zip(texts, self.text_types, self.parts[1:], strict=True):
            ids += [*text, *after]
            types += [kind] * len(text) + after_types
        return np.array([ids, types], np.int32)


class Tokenizer:
    """Never cuts or pads, whatever its file says. Safe to use from any thread."""

    def __init__(self, file: Path) -> None:
        try:
            library = import_module("tokenizers")
        except ModuleNotFoundError:
            raise ConfigError("this model needs a tokenizer; run: pip install 'tensorgate[genai]'") from None
        if not file.is_file():
            raise ConfigError(f"{str(file)!r} is missing; copy it from the original model")
        settings = tasks.parse(file.read_bytes(), dict[str, Any], str(file))
        try:
            loaded = library.Tokenizer.from_str(
                orjson.dumps(settings | {"padding": None, "truncation": None}).decode()
            )
            # Release 1.0 added this step, and the `export` extra holds the library below that.
            self._native = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:
            raise ConfigError(f"{str(file)!r} is not a valid tokenizer: {error}") from None
        self.size: int = self._native.get_vocab_size()

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        if len(texts) == 1 and len(texts[0]) < 10_000:  # spares waking the library's threads
            return [self._native.encode(texts[0], add_special_tokens=add_special_tokens).ids]
        found = self._native.encode_batch(list(texts), add_special_tokens=add_special_tokens)
        return [each.ids for each in found]

    @cached_property
    def single(self) -> Frame:
        return self._frame("a")

    @cached_property
    def pair(self) -> Frame:
        return self._frame("a", "b")

    def _frame(self, *samples: str) -> Frame:
        [whole] = self._native.encode_batch([samples if len(samples) > 1 else samples[0]])
        ids, types = whole.ids, whole.type_ids
        frame, done = Frame([], []), 0
        for sample in self.encode(samples):
            start = next((at for at in range(done, len(ids)) if ids[at : at + len(sample)] == sample), None)
            if start is None:
                raise ConfigError("the tokenizer changes a text when it adds special tokens to it")
            frame.parts.append((ids[done:start], types[done:start]))
            frame.text_types.append(types[start])
            done = start + len(sample)
        frame.parts.append((ids[done:], types[done:]))
        return frame
