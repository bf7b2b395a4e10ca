"""The tokenizer that a GGUF file has inside."""

import ctypes
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np

from tensorgate.backends.huggingface.vocabulary import BaseVocabulary, Spelling
from tensorgate.backends.llama_cpp.library import llama
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.core.tasks.encoding import TokenizeRequest, Tokens
from tensorgate.core.tasks.generation import ContextExceeded
from tensorgate.errors import ConfigError, InvalidArgument

MAX_RUN = 2**13
"""Characters of one kind in a row. Many BPE tokenizers split text with std::regex, which recurses for each
character of a match, and overflows a stack of `STACK_BYTES` at about 20,000."""
STACK_BYTES = 2**23
_KINDS = (r"[^\s!-@\[-`{-~\u3001\u3002\uff0c]", r"[^\0-/:-\x7f\u3001\u3002\uff0c]", r"[\W_]")
"""Letters, digits and all else, each taken widely. Chinese punctuation ends a run of the first two."""
_LONG_RUN = re.compile("|".join(f"(?<!{kind}){kind}{{{MAX_RUN + 1}}}" for kind in _KINDS))
MAX_ADDED_TOKENS = 2**16
"""Special and user-defined tokens in one text. The time to cut them out of it grows with their square."""
_ADDED = 1 | 8 | 16  # LLAMA_TOKEN_ATTR_UNKNOWN, _CONTROL and _USER_DEFINED
_CHUNK = 2**13
_SENTENCEPIECE, _BPE = 1, 2


class Vocabulary(BaseVocabulary):
    """A model's tokens. Any thread may use it."""

    def __init__(self, model: Model) -> None:
        self._handle = handle = llama.llama_model_get_vocab(model.handle)
        if not (kind := llama.llama_vocab_type(handle)):
            raise ConfigError(f"{model.file.name!r} has no tokenizer")
        stated = model.metadata("tokenizer.ggml.add_space_prefix")
        self._adds_space = stated == "true" if stated else kind == _SENTENCEPIECE
        self._is_bpe = kind == _BPE
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self.spell = self._spell
        self.pieces = [self._piece(token) for token in range(self.size)]
        self.special = {token for token in range(self.size) if llama.llama_vocab_is_control(handle, token)}
        self._added = {
            token for token in range(self.size) if llama.llama_vocab_get_attr(handle, token) & _ADDED
        }
        self.ends = [token for token in range(self.size) if llama.llama_vocab_is_eog(handle, token)]
        listed = llama.llama_vocab_get_suppress_tokens(handle, count := ctypes.c_int32())
        self.suppressed: list[int] = listed[: count.value]
        roles = {role: getattr(llama, f"llama_vocab_{role}")(handle) for role in ("bos", "eos", "pad")}
        self.named = {f"{role}_token": self.decode([token]) for role, token in roles.items() if token >= 0}
        """As a chat template knows them."""
        self._pad = max(0, roles["pad"])
        self._start = [roles["bos"]] if llama.llama_vocab_get_add_bos(handle) and roles["bos"] >= 0 else []

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.check_text(text)
        data = text.encode()
        count = -(len(data) + 8)
        while count < 0:  # it is then the room that is needed
            tokens = np.empty(-count, np.int32)
            count = llama.llama_tokenize(
                self._handle, data, len(data), tokens.ctypes.data, len(tokens), add_special_tokens, True
            )
        return list(tokens[:count].tolist())

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before a text, and after it."""
        own, framed = self.encode("a", False), self.encode("a", True)
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(own)] == own)
        return framed[:start], framed[start + len(own) :]

    def encode_some(self, text: str, count: int, from_end: bool) -> list[int]:
        """The text's tokens. Of a huge one, only so much of its start or end as has well over `count`."""
        size = max(_CHUNK, 8 * count)
        while True:
            tokens = self.encode(text[-size:] if from_end else text[:size], False)
            if size >= len(text) or len(tokens) > 2 * count:
                return tokens
            size *= 4

    def check_text(self, text: str) -> None:
        """Turn away one on which llama.cpp's tokenizer would crash, or spend minutes."""
        if self._is_bpe and len(text) > MAX_RUN and _LONG_RUN.search(text):
            raise InvalidArgument(
                f"the text has over {MAX_RUN} letters, digits, or spaces and symbols in a row; break them up"
            )
        if len(text) > MAX_ADDED_TOKENS:
            counts = (sum(token in self._added for token in part) for part in self._in_chunks(text))
            if any(count > MAX_ADDED_TOKENS for count in accumulate(counts)):
                raise InvalidArgument(
                    f"the text has over {MAX_ADDED_TOKENS} special tokens; send it in parts"
                )

    def check_not_huge(self, text: str, context: int) -> None:
        """Turn away, by its start alone, a text that would take long to tokenize and could never fit."""
        counts = accumulate(map(len, self._in_chunks(text)))
        if len(text) > max(_CHUNK, 4 * context) and any(count > 2 * context for count in counts):
            raise ContextExceeded(f"the prompt is far over the model's context of {context} tokens")

    def missing_start(self, chat: list[int]) -> list[int]:
        """What a chat's tokens lack. Some files' templates leave the first token to llama.cpp."""
        return [] if chat[:1] == self._start else self._start

    def tokenize(self, request: TokenizeRequest) -> Tokens:
        self.check_size(request.texts)
        return Tokens([self.encode(text, request.add_special_tokens) for text in request.texts], self._pad)

    def _spell(self, token: int, first: bool) -> Spelling:
        """The `first` token of a text loses the space that the tokenizer puts before every text."""
        data = self.pieces[token]
        return Spelling(
            data.removeprefix(b" ") if first and self._adds_space else data, token in self.special
        )

    def _in_chunks(self, text: str) -> Iterator[list[int]]:
        """Nearly the text's tokens, for a caller that may stop early."""
        return (self.encode(text[start : start + _CHUNK], False) for start in range(0, len(text), _CHUNK))

    def _piece(self, token: int) -> bytes:
        size = -64
        while size < 0:
            buffer = ctypes.create_string_buffer(-size)
            size = llama.llama_token_to_piece(self._handle, token, buffer, len(buffer), 0, True)
        return buffer.raw[:size]
