"""Makes rows of tokens from texts, as Transformers' tokenizer does, and finds the tokens in the texts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from tensorgate.backends.huggingface import optional, special_tokens, token_text, tokenizer_config
from tensorgate.config.files import read_json
from tensorgate.core.servable import NOTHING
from tensorgate.core.tasks.encoding import Side
from tensorgate.errors import ConfigError, InvalidArgument

T = TypeVar("T")

_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
"""These take tokenizer.json as it is. Transformers builds any other anew, from tokenizer_config.json."""
_SPLIT_AT_SPACES = ("xlmroberta", "camembert", "t5")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Row(NamedTuple):
    """One text or pair of texts, as the model reads it."""

    ids: list[int]
    types: list[int]
    unpooled: int = 0
    """How many of the first tokens are a prompt that pooling leaves out."""


class Frame(NamedTuple):
    """The special tokens before, between and after one or two texts, and the type ids of those texts."""

    parts: list[Row]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(len(part.ids) for part in self.parts)

    def room(self, limit: int, least: int = 1) -> int:
        """How many tokens of text fit in a row of `limit`, which must leave room for `least`."""
        if limit < self.size + least:
            raise InvalidArgument(f"a limit of {limit} tokens leaves no room beside {self.size} special ones")
        return limit - self.size

    def around(self, *texts: list[int]) -> Row:
        ids, types = list(self.parts[0].ids), list(self.parts[0].types)
        for text, kind, after in zip(texts, self.text_types, self.parts[1:], strict=True):
            ids += text + after.ids
            types += [kind] * len(text) + after.types
        return Row(ids, types)


class Tokenizer:
    """A model's tokenizer.json, with what the files beside it change about it.

    It never cuts or pads by itself, and may be used from any thread.
    """

    def __init__(self, file: Path, arguments: Mapping[str, Any] = NOTHING, lower_case: bool = False) -> None:
        """`arguments` override those in the tokenizer_config.json beside `file`."""
        try:
            library = import_module("tokenizers")
        except ModuleNotFoundError:
            raise ConfigError("this model needs a tokenizer; run: pip install 'tensorgate[genai]'") from None
        if not file.is_file():
            raise ConfigError(f"{str(file)!r} is missing; copy it from the original model")
        folder, settings = file.parent, read_json(file, dict[str, Any])
        model = optional(folder / "config.json", dict[str, Any])
        config = tokenizer_config(folder, arguments)
        stated = arguments or optional(folder / "tokenizer_config.json", dict[str, Any])
        kind = str(config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type"))
        generic = kind.startswith(_GENERIC_CLASSES)
        inputs = config.get("model_input_names", [] if generic else ["token_type_ids"])
        self._has_types = "token_type_ids" in inputs
        self.named = special_tokens(config)
        self.truncation_side = _side(config, "truncation_side", settings.get("truncation"))
        self.padding_side = _side(config, "padding_side", settings.get("padding"))
        try:
            if stated and not generic:
                _override(settings, config, kind.lower().replace("-", ""))
            if lower_case:
                _lower_case(settings)
            unlimited = orjson.dumps(settings | {"padding": None, "truncation": None})
            self._native = library.Tokenizer.from_str(unlimited.decode())
            added = self._added(folder, config, settings)
            self._native.add_tokens([library.AddedToken(**each) for each in added])
            self._native.encode_special_tokens = bool(config.get("split_special_tokens"))
        except Exception as error:
            raise ConfigError(f"the tokenizer in {str(folder)!r} cannot be used: {error}") from None
        self.added_ids = {each["id"] for each in settings.get("added_tokens", ())}
        self.size: int = self._native.get_vocab_size()
        self.special_ids = {self._native.token_to_id(token) for token in self.named.values()}
        pad_token = self.named_id("pad_token")
        self.pad_token: int = max(0, model.get("pad_token_id") or 0) if pad_token < 0 else pad_token
        self.marks_subwords = bool(getattr(self._native.model, "continuing_subword_prefix", None))
        """Whether the tokens within a word have a prefix, such as ##."""
        self.unknown_token = self.named.get("unk_token") or settings["model"].get("unk_token") or "<unk>"

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        options = {"add_special_tokens": add_special_tokens}
        if len(texts) == 1 and len(texts[0]) < 10_000:  # spares waking the library's threads
            return [self._native.encode(texts[0], **options).ids]
        return [each.ids for each in self._native.encode_batch_fast(list(texts), **options)]

    def locate(self, text: str | list[str]) -> Any:
        """The library's encoding of a text or a list of words, with `ids`, `offsets` and `word_ids`."""
        split = isinstance(text, list)
        return self._native.encode_batch([text], is_pretokenized=split, add_special_tokens=False)[0]

    def token(self, token_id: int) -> str:
        return str(self._native.id_to_token(token_id))

    def named_id(self, role: str) -> int:
        """The id of a token such as `cls_token`, or -1."""
        found = self._native.token_to_id(self.named.get(role, ""))
        return -1 if found is None else int(found)

    def join(self, tokens: list[str]) -> str:
        return str(decoder.decode(tokens)) if (decoder := self._native.decoder) else " ".join(tokens)

    def cut_pair(
        self, first: list[int], second: list[int], room: int, side: Side | None = None
    ) -> tuple[list[int], list[int]]:
        """The longer text is cut first. If both must be, the shorter gets half of the room."""
        shorter = min(len(first), len(second), room // 2)
        for_first = room - shorter if len(first) > len(second) else shorter
        return self.cut(first, for_first, side), self.cut(second, room - for_first, side)

    def cut(self, tokens: list[T], length: int | None, side: Side | None = None) -> list[T]:
        if length is None or len(tokens) <= length:
            return tokens
        return tokens[len(tokens) - length :] if (side or self.truncation_side) == "left" else tokens[:length]

    @cached_property
    def single(self) -> Frame:
        return self._frame("a")

    @cached_property
    def pair(self) -> Frame:
        return self._frame("a", "b")

    def _frame(self, *samples: str) -> Frame:
        [whole] = self._native.encode_batch([samples if len(samples) > 1 else samples[0]])
        ids, types = whole.ids, whole.type_ids if self._has_types else [0] * len(whole.ids)
        frame, done = Frame([], []), 0
        for sample in self.encode(samples):
            start = next((at for at in range(done, len(ids)) if ids[at : at + len(sample)] == sample), None)
            if start is None:
                raise ConfigError("the tokenizer changes a text when it adds special tokens to it")
            frame.parts.append(Row(ids[done:start], types[done:start]))
            frame.text_types.append(types[start])
            done = start + len(sample)
        frame.parts.append(Row(ids[done:], types[done:]))
        return frame

    def _added(self, folder: Path, config: dict[str, Any], settings: dict[str, Any]) -> list[dict[str, Any]]:
        """The tokens that are matched whole, where the other files know more of them than tokenizer.json."""
        known = {each["content"]: each for each in settings.get("added_tokens", ())}
        listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        tokens = {each["content"]: each for _, each in listed}
        more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        more = [*self.named.values(), *map(token_text, more.values() if isinstance(more, dict) else more)]
        old = {} if listed else optional(folder / "added_tokens.json", dict[str, int])
        for text in (*sorted(old, key=old.__getitem__), *more):
            if text not in known:
                special = text in more
                tokens.setdefault(text, {"content": text, "special": special, "normalized": not special})
        return [
            {key: each[key] for key in ("content", *_TOKEN_FLAGS) if key in each}
            for text, each in tokens.items()
            if not each.items() <= known.get(text, {}).items()
        ]


def _override(settings: dict[str, Any], config: dict[str, Any], kind: str) -> None:
    """Change tokenizer.json as the tokenizer's class does for the settings in tokenizer_config.json."""
    for step in _steps(settings, "normalizer"):
        if step["type"] == "BertNormalizer":
            step["lowercase"] = config.get("do_lower_case", True)
            step["strip_accents"] = config.get("strip_accents")
            step["handle_chinese_chars"] = config.get("tokenize_chinese_chars", True)
    if kind.startswith(("albert", "debertav2")) and config.get("do_lower_case"):
        _lower_case(settings)
    steps = _steps(settings, "pre_tokenizer")
    for step in steps:
        if (prefix := config.get("add_prefix_space")) is not None and step["type"] == "ByteLevel":
            step["add_prefix_space"] = prefix
        elif prefix is False and step["type"] == "Metaspace" and not kind.startswith("t5"):
            step |= {"prepend_scheme": "never", "add_prefix_space": False}
    kinds = [step["type"] for step in steps]
    if kind.startswith(_SPLIT_AT_SPACES) and kinds == ["Metaspace"]:
        steps.insert(0, {"type": "WhitespaceSplit"})
    if config.get("split_by_punct") and "Punctuation" not in kinds:
        steps.insert(0, {"type": "Punctuation", "behavior": "Isolated"})
    if len(steps) > len(kinds):
        settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def _lower_case(settings: dict[str, Any]) -> None:
    steps = _steps(settings, "normalizer")
    if {"type": "Lowercase"} not in steps:
        settings["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}


def _steps(settings: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    found = settings.get(stage)
    return found.get(f"{stage.replace('_', '')}s", [found]) if found else []


def _side(config: dict[str, Any], key: str, saved: Any) -> Side:
    side = config.get(key) or (saved.get("direction") if isinstance(saved, dict) else None)
    return "left" if str(side).lower() == "left" else "right"
