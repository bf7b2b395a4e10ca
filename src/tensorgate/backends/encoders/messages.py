"""Reads texts through a chat template, as encoders that were made from language models expect."""

from itertools import takewhile
from typing import Self

from tensorgate.backends.encoders.folder import Folder, Modality
from tensorgate.backends.huggingface.tokenizer import Row, Tokenizer
from tensorgate.core.tasks.encoding import Side
from tensorgate.core.tasks.generation import Chat
from tensorgate.errors import ConfigError

_UNSUPPORTED = {"max_length", "truncation", "padding", "continue_final_message"}
_STRUCTURED = ("content[0]", ".type", "'type'", '"type"', "message.content[")
"""A chat template with any of these expects a message's content as a list of parts."""


class MessageReader:
    """Makes a row from texts by putting each in a chat message, after the prompt's."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer, message: Modality) -> None:
        from tensorgate.backends.huggingface.chat_template import ChatTemplate  # few encoders need Jinja

        self._template = ChatTemplate(folder.base, "", tokenizer.named)
        self._tokenizer = tokenizer
        given = folder.transformer.processing_kwargs.chat_template
        self._variables = {"add_generation_prompt": False} | given
        self._keeps_ending = self._variables.pop("restore_suffix", True)
        if unknown := min(given.keys() & _UNSUPPORTED, default=None):
            raise ConfigError(
                f"processing_kwargs sets {unknown} for the chat template, which is not supported"
            )
        structured = any(sign in self._template.source for sign in _STRUCTURED)
        self._structured = structured if message.format == "auto" else message.format == "structured"

    @classmethod
    def of(cls, folder: Folder, tokenizer: Tokenizer) -> Self | None:
        """A folder that sentence-transformers did not write is read through any template that it has."""
        if message := (folder.transformer.modality_config or {}).get("message"):
            return cls(folder, tokenizer, message)
        in_file = (folder.base / "chat_template.jinja").is_file()
        if folder.modules or folder.as_ovms or not (in_file or folder.tokenizer_config.get("chat_template")):
            return None
        return cls(folder, tokenizer, Modality())

    def encode(self, prompt: str, texts: dict[str, str], task: str | None = None) -> list[int]:
        """`texts` are by role."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._structured else text}
            for role, text in (({"system": prompt} if prompt else {}) | texts).items()
        ]
        variables = ({"task": task} if task else {}) | self._variables
        text = self._template.render(Chat(messages=messages, variables=variables))
        return self._tokenizer.encode([text])[0]

    def row(
        self,
        prompt: str,
        texts: dict[str, str],
        limit: int | None,
        side: Side | None,
        task: str | None = None,
    ) -> Row:
        """A row that is cut keeps the template's closing tokens, since the model answers from those."""
        ids = self.encode(prompt, texts, task)
        if limit is not None and len(ids) > limit:
            ids = self._tokenizer.cut(ids, limit, side)
            samples = (dict.fromkeys(texts, each) for each in ("0", "1 2 3 4"))
            fillers = [self.encode(prompt, sample, task)[::-1] for sample in samples]
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(*fillers, strict=False))
            ending = [token for token, _ in shared][:limit][::-1]
            if self._keeps_ending and len(ending) < min(map(len, fillers)):
                ids[limit - len(ending) :] = ending
        return Row(ids, [0] * len(ids))
