"""Reads the values that models write in place of JSON: Python's literals, and Gemma's.

Python's own parser will not do, since a tool may be named `get-time`, and a parameter `from`.
"""

import math
import re
from typing import Any

from tensorgate.core.tasks.generation import Json

MAX_DEPTH = 100
GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[^\s,:=(){}\[\]]+")
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
_RAW = re.compile(r'<\|"\|>(.*?)<\|"\|>', re.DOTALL)
_QUOTED = re.compile(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
"""Some templates leave the quotes inside a string as they are, so only one before punctuation ends it."""
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrtbf'"\\])""")
_LETTERS = dict(zip("nrtbf", "\n\r\t\b\f", strict=True))
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


class Reader:
    """A place in a text. Each method reads on from it, or raises ValueError."""

    def __init__(self, text: str) -> None:
        self._text, self._place = text, 0

    def takes(self, mark: str) -> bool:
        """Read `mark`, if it comes next."""
        self._match(_SPACE)
        if found := self._text.startswith(mark, self._place):
            self._place += len(mark)
        return found

    def expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise ValueError(f"expected {mark}")

    def expect_end(self) -> None:
        if self._text[self._place :].strip():
            raise ValueError("expected the end")

    def name(self, opening: str) -> str:
        """What comes before `opening`, which is read too."""
        end = self._text.index(opening, self._place)
        [name], self._place = self._text[self._place : end].split(), end + len(opening)
        return name

    def pairs(self, between: str, closing: str, depth: int = 0) -> Json:
        found: Json = {}
        while not self.takes(closing):
            key = self._word() if (quoted := self._string()) is None else quoted
            self.expect(between)
            found[key] = self.value(depth + 1)
            self.takes(",")
        return found

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self.takes("{"):
            return self.pairs(":", "}", depth)
        if closing := "]" if self.takes("[") else ")" if self.takes("(") else "":
            items = []
            while not self.takes(closing):
                items.append(self.value(depth + 1))
                self.takes(",")
            return items
        if (text := self._string()) is not None:
            return text
        if (word := self._word()) in _CONSTANTS:
            return _CONSTANTS[word]
        if not (number := _NUMBER.fullmatch(word)) or not math.isfinite(float(word)):
            raise ValueError("expected a value")
        return float(word) if any(number.groups()) else int(word)

    def _word(self) -> str:
        if not (word := self._match(_WORD)):
            raise ValueError("expected a word")
        return word[0]

    def _string(self) -> str | None:
        if raw := self._match(_RAW):
            return raw[1]
        if quoted := self._match(_QUOTED):
            halves = _ESCAPE.sub(_unescaped, quoted[2])
            return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if self._text.startswith(("'", '"', GEMMA_QUOTE), self._place):
            raise ValueError("a string does not end")
        return None

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._place):
            self._place = found.end()
        return found


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if escape[1][1:] else _LETTERS.get(escape[1], escape[1])
