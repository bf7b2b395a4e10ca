"""From a method and a path to a route."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote

from tensorgate.errors import NotFound, brief
from tensorgate.protocols.endpoints import Route


class WrongMethod(Exception):
    def __init__(self, allowed: Iterable[str]) -> None:
        self.allowed = ", ".join(sorted(allowed))


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._patterns: dict[re.Pattern[str], dict[str, Route]] = {}
        for route in routes:
            self._patterns.setdefault(re.compile(route.pattern), {})[route.method] = route
        self.find = lru_cache(4096)(self._find)

    def _find(self, method: str, raw_path: bytes) -> tuple[Route, Mapping[str, str]]:
        path = raw_path.decode(errors="replace")
        for pattern, by_method in self._patterns.items():
            if match := pattern.fullmatch(path):
                if (route := by_method.get("GET" if method == "HEAD" else method)) is None:
                    raise WrongMethod(by_method)
                return route, {
                    key: unquote(value) for key, value in match.groupdict().items() if value is not None
                }
        raise NotFound(f"there is nothing at {brief(path)}")
