"""Finds the name that a mistyped one stands for, with little work among thousands."""

from bisect import bisect_left
from collections.abc import Iterable

from tensorgate.errors import suggestion

NEIGHBOURS = 4
MAX_NAME = 100


class NearNames:
    """A slip leaves a name's start or its end whole, so only its neighbours in either order are compared."""

    def __init__(self, names: Iterable[str]) -> None:
        self._forwards = sorted((name.lower(), name) for name in names)
        self._backwards = sorted((key[::-1], name) for key, name in self._forwards)

    def suggestion(self, name: str) -> str:
        """The end of a message, or nothing."""
        key, near = name[:MAX_NAME].lower(), set[str]()
        for order, wanted in ((self._forwards, key), (self._backwards, key[::-1])):
            place = bisect_left(order, (wanted, ""))
            near.update(known for _, known in order[max(0, place - NEIGHBOURS) : place + NEIGHBOURS])
        without_owner = [known for known in near if known.lower().rpartition("/")[2] == key]
        return f"; did you mean {min(without_owner)!r}?" if without_owner else suggestion(key, sorted(near))
