"""A JSON text that can say where each of its values stands, and what is wrong with it."""

import json
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cache, cached_property, reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
from msgspec import inspect

from tensorgate.config.files import read_text
from tensorgate.errors import ConfigError, brief, suggestion

T = TypeVar("T")

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_STEP = re.compile(r"\.([^.\[`]+)|\[(\d+)\]")
_SYNTAX_HINTS = {
    r",?\s*[\]}]": "remove the comma before the closing bracket",
    r"/[/*]|#": "JSON has no comments",
    r"['\u2018\u201c\u201d]": "use straight double quotes",
    r"(True|False|None)\b": "write true, false and null in lower case",
}
_MEMBERS_BY_KIND: dict[type, tuple[type, ...]] = {
    dict: (inspect.StructType, inspect.DictType),
    list: (inspect.CollectionType,),
    str: (inspect.LiteralType,),
}
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
"""It takes longer than all the rest of reading a small file."""


class TextSpan(NamedTuple):
    """Where a member of an object or an array stands in the text."""

    start: int
    """Of its key, if it has one."""
    value: int
    end: int


class Document:
    """A parsed JSON text that keeps its source, so that errors name lines and edits keep the layout.

    `title` names the text in messages. A text that is not JSON raises `ConfigError`.
    """

    def __init__(self, text: str, title: str) -> None:
        self.text = text
        self.title = title
        self.warnings: list[str] = []
        self._members: dict[Place, dict[str | int, TextSpan]] = {}
        try:
            self.value = json.loads(text, object_pairs_hook=self._first_wins)
            json.dumps(self.value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ConfigError(f"{title}: a \\u escape in it is not valid Unicode") from None
        except json.JSONDecodeError as error:
            hints = (hint for start, hint in _SYNTAX_HINTS.items() if re.match(start, text[error.pos :]))
            problem = "; ".join([f"not valid JSON: {error.msg}", *hints]) if text.strip() else "it is empty"
            raise ConfigError(f"{title}, line {error.lineno}, column {error.colno}: {problem}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{title}: it is nested too deeply, or has a number that is too long") from None

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(read_text(file), repr(str(file)))

    def convert(self, kind: type[T]) -> T:
        """The value as `kind`. Keys that `kind` does not have are left out, and added to `warnings`."""
        nodes = {place: node for place, *node in _walk(self.value, _type_info(kind), ())}
        try:
            result = msgspec.convert(self.value, kind)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `")
            place = tuple(key or int(index) for key, index in _STEP.findall(path.partition("[...]")[0]))
            hint = _hint(problem, *nodes[place]) if place in nodes else ""
            problem = problem[0].lower() + problem[1:200].replace(" | null", "")
            raise ConfigError(f"{self.where(place)}: {problem}{hint}") from None
        for place, (value, info) in nodes.items():
            if isinstance(info, inspect.StructType) and isinstance(value, dict):
                known = [field.encode_name for field in info.fields]
                self.warnings += [
                    f"{self.where((*place, key))}: this unknown key is ignored{suggestion(key, known)}"
                    for key in value
                    if key not in known
                ]
        return result

    def at(self, place: Place) -> Any:
        return reduce(getitem, place, self.value)

    def where(self, place: Place) -> str:
        """Such as `'config.json', line 4, at model_config_list[0].config`."""
        if not place:
            return self.title
        path = "".join(f".{step}" if str(step).isidentifier() else f"[{brief(step)}]" for step in place)
        line = bisect(self._line_ends, self.span(place).start) + 1
        return f"{self.title}, line {line}, at {path.removeprefix('.')}"

    def span(self, place: Place) -> TextSpan:
        """Of the value, or of the nearest one around it if it is absent."""
        if not place:
            start = len(self.text) - len(self.text.lstrip())
            return TextSpan(start, start, len(self.text.rstrip()))
        return self.members(place[:-1]).get(place[-1]) or self.span(place[:-1])

    def members(self, place: Place) -> dict[str | int, TextSpan]:
        if place not in self._members:
            self._members[place] = dict(reversed(list(self._scan(self.span(place).value))))
        return self._members[place]

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self.text)]

    def _scan(self, opening: int) -> Iterator[tuple[str | int, TextSpan]]:
        text, decode = self.text, json.JSONDecoder().raw_decode
        end = opening + 1
        for index in range(len(text) if text[opening] in "[{" else 0):
            start = value = self._next(end)
            if text[start] in "]}":
                return
            key = index
            if text[opening] == "{":
                key, end = decode(text, start)
                value = self._next(end)
            _, end = decode(text, value)
            yield key, TextSpan(start, value, end)

    def _next(self, position: int) -> int:
        gap = _BETWEEN_VALUES.match(self.text, position)
        return gap.end() if gap else position

    def _first_wins(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """As in OVMS's parser. Python's lets the last win."""
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                self.warnings.append(f"{self.title}: an object has {brief(key)} twice; the first one counts")
            members.setdefault(key, value)
        return members


def _walk(value: Any, info: Any, place: Place) -> Iterator[tuple[Place, Any, Any]]:
    """Each value that has a declared type, with that type. Of a union, the member of the value's kind."""
    if isinstance(info, inspect.UnionType):
        wanted = _MEMBERS_BY_KIND.get(type(value), ())
        info = next((member for member in map(_bare, info.types) if isinstance(member, wanted)), info)
    yield place, value, info
    if isinstance(value, dict) and isinstance(info, inspect.StructType):
        members = [(each.encode_name, each.type) for each in info.fields if each.encode_name in value]
    elif isinstance(value, dict) and isinstance(info, inspect.DictType):
        members = [(key, info.value_type) for key in value]
    elif isinstance(value, list) and isinstance(info, inspect.CollectionType):
        members = [(index, info.item_type) for index in range(len(value))]  # type: ignore[misc]
    else:
        return
    for step, member in members:
        yield from _walk(value[step], _bare(member), (*place, step))


def _bare(info: inspect.Type) -> inspect.Type:
    return info.type if isinstance(info, inspect.Metadata) else info


def _hint(problem: str, value: Any, info: Any) -> str:
    if isinstance(info, inspect.LiteralType):
        return f"; expected {' or '.join(map(json.dumps, info.values))}"
    if missing := re.search(r"missing required field `(.+)`", problem):
        known = {each.encode_name for each in info.fields} if isinstance(info, inspect.StructType) else set()
        if close := get_close_matches(missing[1], [key for key in value if key not in known], n=1):
            return f"; is {brief(close[0])} a misspelling of it?"
        return '; wrap the entry as {"config": {...}}' if missing[1] == "config" else ""
    if isinstance(value, str) and re.fullmatch(r"-?[\d.]+|true|false", value.strip().lower()):
        return "; write it without quotes"
    if isinstance(value, list) and "`str" in problem:
        return f"; write it as text, like {brief('(' + ','.join(map(str, value)) + ')')}".replace("'", '"')
    return ""
