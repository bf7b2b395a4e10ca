"""From text to tokens, and from each token to its bytes."""

import asyncio
import re
from functools import cache
from typing import Any, NamedTuple

from tensorgate.core.tasks.generation import ContextExceeded

_CHUNK = 2**15
_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


class Spelling(NamedTuple):
    data: bytes
    """It may begin or end inside a character."""
    special: bool


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._raw: dict[int, bytes] = {token: data for data, token in tokenizer.get_vocab().items()}
        self.size = max(self._raw) + 1
        self._unpaused = 0
        self._anchor = self._encode("a", False)[-1:]
        # A run of the detokenizer for every token of every stream would take as long as a small model does.
        self.spell = cache(self._spell)

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokenizer halts every stream while it works, so they get a turn after each chunk's worth."""
        if self._unpaused > _CHUNK:
            self._unpaused = 0
            await asyncio.sleep(0)
        self._unpaused += len(text)
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens).input_ids.data[0].tolist()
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
        if "\ufffd" not in shown:
            return Spelling(shown.encode(), plain != shown)
        raw = self._raw.get(token, b"")
        return Spelling(
            bytes.fromhex(byte[1].decode()) if (byte := _BYTE_TOKEN.fullmatch(raw)) else raw, False
        )

    def _text(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens) if tokens else ""
