"""From text to tokens, and from each token to its bytes."""

import asyncio
import re
from collections.abc import Callable, Container, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tensorgate.backends.huggingface import read_object
from tensorgate.backends.huggingface.tokenizer import Tokenizer
from tensorgate.core.tasks.generation import ContextExceeded
from tensorgate.errors import InvalidArgument

MAX_TOKENIZED_CHARACTERS = 2**20

_CHUNK = 2**15
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    data: bytes
    """It may begin or end inside a character."""
    special: bool


class BaseVocabulary:
    """What the vocabulary of every engine can do, once it knows its size and how to spell a token."""

    size: int
    spell: Callable[[int, bool], Spelling]
    """Given a token, and whether that is the first of a text."""

    def decode(self, tokens: Iterable[int]) -> str:
        spelled = (self.spell(token, not place).data for place, token in enumerate(tokens))
        return b"".join(spelled).decode(errors="replace")

    def check(self, tokens: Iterable[int], owner: str) -> None:
        if not all(0 <= token < self.size for token in tokens):
            raise InvalidArgument(f"{owner} has a token outside the vocabulary, 0 to {self.size - 1}")

    def check_size(self, texts: Iterable[str]) -> None:
        """Of a request to tokenize them."""
        if (size := sum(map(len, texts))) > MAX_TOKENIZED_CHARACTERS:
            raise InvalidArgument(f"the text has {size} characters; the limit is {MAX_TOKENIZED_CHARACTERS}")


class Vocabulary(BaseVocabulary):
    """A model's tokens. Its tokenizer.json encodes text as Transformers does, or else GenAI's tokenizer."""

    def __init__(self, tokenizer: Any, folder: Path) -> None:
        self._tokenizer = tokenizer
        self._raw: dict[int, bytes] = {token: data for data, token in tokenizer.get_vocab().items()}
        self.size = max(self._raw) + 1
        file = folder / "tokenizer.json"
        self._original = Tokenizer(file) if file.is_file() else None
        self.markers: Container[int] = self._original.added_ids if self._original else self._raw
        """The tokens that may be markers, and not text."""
        self.padding_side = self._original.padding_side if self._original else "right"
        self._config = read_object(folder / "tokenizer_config.json")
        self._unpaused = 0
        self._anchor = self.encode_now("a", False)[-1:]
        # A run of the detokenizer for every token of every stream would take as long as a small model does.
        self.spell = cache(self._spell)

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer halts every stream while it works, so they get a turn after each chunk's worth."""
        if self._unpaused > _CHUNK:
            self._unpaused = 0
            await asyncio.sleep(0)
        self._unpaused += len(text)
        return self.encode_now(text, add_special_tokens)

    def encode_now(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._original:
            return self._original.encode([text], add_special_tokens)[0]
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens).input_ids.data[0].tolist()
        if add_special_tokens and "add_bos_token" in self._config:  # it counts only without a tokenizer.json
            first = [self._tokenizer.get_bos_token_id()]
            own = self.encode_now(text, False)
            rest = tokens[1:] if tokens[: len(own) + 1] == first + own else tokens
            return first + rest if self._config["add_bos_token"] else rest
        return tokens

    async def encode_prompt(self, text: str, add_special_tokens: bool, context: int) -> list[int]:
        """A huge text is turned away by its start alone."""
        if len(text) > max(_CHUNK, 4 * context):
            count = 0
            for start in range(0, len(text), _CHUNK):
                count += len(await self.encode(text[start : start + _CHUNK], False))
                if count > 2 * context:
                    raise ContextExceeded(f"the prompt is far over the model's context of {context} tokens")
        return await self.encode(text, add_special_tokens)

    def _spell(self, token: int, first: bool) -> Spelling:
        """Some detokenizers drop the space that opens a text, so all but a `first` token follow another."""
        before = [] if first else self._anchor
        plain, shown = (
            self._text([*before, token], skip)[len(self._text(before, skip)) :] for skip in (True, False)
        )
        raw = self._raw.get(token, b"")
        if "\ufffd" in shown:
            byte = _BYTE_TOKEN.fullmatch(raw)
            return Spelling(bytes.fromhex(byte[1].decode()) if byte else raw, False)
        # An export may drop the space before punctuation, which Transformers no longer does.
        cleaned = not first and raw == b" " + shown.encode()
        return Spelling(raw if cleaned else shown.encode(), plain != shown)

    def _text(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens) if tokens else ""
