"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator, and each method here suspends it until the text settles the question asked.
So what it finds cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]

_JSON_MARK = re.compile(r'["\\{}\[\]]')


class Scanner:
    """The unread end of a text. Its owner appends to `unread`, sets `ended`, and resumes the parser."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.taken: list[str] = []
        """What has been read since a parser last cleared this, in case it must give that back."""

    def sees(self, text: str) -> Scan[bool]:
        """Whether `text` comes next."""
        while not self.ended and len(self.unread) < len(text) and text.startswith(self.unread):
            yield
        return self.unread.startswith(text)

    def skip(self, text: str) -> Scan[bool]:
        """Read `text`, if it comes next."""
        if found := (yield from self.sees(text)):
            self._take(len(text))
        return found

    def spaces(self) -> Scan[str]:
        found = []
        while True:
            found.append(self._take(len(self.unread) - len(self.unread.lstrip())))
            if self.unread or self.ended:
                return "".join(found)
            yield

    def until(self, markers: Sequence[str], emit: Callable[[str], object]) -> Scan[str | None]:
        """Pass on the text before the first marker to be complete, and return that. It stays unread."""
        while True:
            places = [(self.unread.find(marker), marker) for marker in markers]
            if found := [(place + len(marker), place, marker) for place, marker in places if place >= 0]:
                _, place, marker = min(found)
                emit(self._take(place))
                return marker
            held = 0 if self.ended else max((_overlap(self.unread, marker) for marker in markers), default=0)
            emit(self._take(len(self.unread) - held))
            if self.ended:
                return None
            yield

    def bracketed(self) -> Scan[str]:
        """The JSON object or array that comes next, or as much as there is of it. It is not checked."""
        found: list[str] = []
        depth, quoted, escaped_at = 0, False, -1
        while True:
            for match in _JSON_MARK.finditer(self.unread):
                if match.start() == escaped_at:
                    continue
                if (mark := match[0]) == "\\":
                    escaped_at = match.end()
                elif mark == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if mark in "{[" else -1
                    if depth == 0:
                        return "".join([*found, self._take(match.end())])
            escaped_at -= len(self.unread)
            found.append(self._take(len(self.unread)))
            if self.ended:
                return "".join(found)
            yield

    def give_back(self) -> None:
        """Make what was `taken` unread again."""
        self.unread = "".join(self.taken) + self.unread
        self.taken.clear()

    def _take(self, length: int) -> str:
        text, self.unread = self.unread[:length], self.unread[length:]
        self.taken.append(text)
        return text


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker`."""
    place = max(len(text) - len(marker), -1)
    while (place := text.find(marker[0], place + 1)) >= 0:
        if marker.startswith(text[place:]):
            return len(text) - place
    return 0
