"""Tells for a few `stat` calls that a model's files are as they were, so that a poll can pass it by."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

RESCANS_PER_POLL = 10
"""Models that each poll examines in full, in turn. Some mounted stores never update a folder's time."""
MAX_PATHS = 64
"""A model with more files and folders than this is always examined in full."""
COARSE_CLOCK_S = 2.0
"""File times may move in steps this long, so a change soon after another can leave them the same."""

Stamps = list[tuple[int, int, int, int] | None]


@dataclass(slots=True, eq=False)
class Mark:
    paths: list[str]
    stamps: Stamps | None
    """None if they prove nothing."""
    poll: int


class Changes:
    """Keeps a mark for each location. Threads may share it, since a lost mark only costs a closer look."""

    def __init__(self, parts: Callable[[str], list[str]]) -> None:
        """`parts` gives the files of the model whose main file is at a location."""
        self._parts = parts
        self._marks: dict[str, Mark] = {}
        self._poll = 0

    def mark(self, location: str) -> Mark:
        """The same object for as long as nothing at this location changes. Take it before reading there."""
        marks = self._marks  # a mark that is taken across a `forget` goes with the old table
        mark = marks.get(location)
        if mark and (mark.poll == self._poll or (mark.stamps and mark.stamps == _stamps(mark.paths))):
            mark.poll = self._poll
            return mark
        long_ago = time.time_ns() - COARSE_CLOCK_S * 1e9
        paths = self._paths(location)
        stamps = _stamps(paths)
        reliable = all(each and each[-1] < long_ago for each in stamps)
        marks[location] = mark = Mark(paths, stamps if reliable else None, self._poll)
        return mark

    def next_poll(self) -> None:
        self._poll += 1
        for location in list(islice(self._marks, RESCANS_PER_POLL)):
            self._marks.pop(location, None)

    def forget(self) -> None:
        self._marks = {}

    def _paths(self, location: str) -> list[str]:
        """Empty if there are too many, or they cannot be listed."""
        paths, folders = [location], [location]
        try:
            for folder in folders:  # grows as more are found
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if len(paths) == MAX_PATHS:
                            return []
                        paths.append(entry.path)
                        if entry.is_dir():
                            folders.append(entry.path)
        except NotADirectoryError:
            return self._beside(location)
        except OSError:
            return []
        return paths

    def _beside(self, file: str) -> list[str]:
        try:
            return [os.path.dirname(file), *self._parts(file)]  # noqa: PTH120 - a Path costs more than a stat
        except OSError:
            return []


def _stamps(paths: list[str]) -> Stamps:
    stamps: Stamps = []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 - likewise
        except OSError:
            stamps.append(None)
        else:
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps
