"""The processor time and memory of this process with all beneath it: workers, runners, and their children."""

import mmap
import os
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Usage(NamedTuple):
    cpu_s: float
    """It never falls, since the time of a process that has ended stays in it."""
    own_cpu_s: float
    """Of this process alone."""
    resident_bytes: int
    virtual_bytes: int


class _Process(NamedTuple):
    pid: int
    parent: int
    started: int
    ticks: int
    reaped_ticks: int
    """Of the children that it has waited for."""
    virtual_bytes: int
    resident_pages: int


class ProcessTree:
    """Adds up what /proc says of each process. Any thread may call it."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._lock = threading.Lock()
        self._last_ticks: dict[tuple[int, int], int] = {}
        """By process id and start time, since an id is used again."""
        self._ended_ticks = 0
        self._strangers: set[tuple[int, int]] = set()
        """The id and inode of each other process. A host may have thousands, so each is read only once."""

    def usage(self) -> Usage | None:
        """None if /proc cannot be read."""
        with self._lock:
            try:
                tree = self._tree()
            except OSError:
                return None
            ticks = {(each.pid, each.started): each.ticks for each in tree}
            gone = sum(last for key, last in self._last_ticks.items() if key not in ticks)
            # Our readings miss the last moments of a process, and the kernel's count misses an orphan.
            self._ended_ticks = max(self._ended_ticks + gone, sum(each.reaped_ticks for each in tree))
            self._last_ticks = ticks
            return Usage(
                (sum(ticks.values()) + self._ended_ticks) / _TICKS_PER_S,
                tree[0].ticks / _TICKS_PER_S,
                sum(each.resident_pages for each in tree) * mmap.PAGESIZE,
                sum(each.virtual_bytes for each in tree),
            )

    def _tree(self) -> list[_Process]:
        """This process comes first."""
        tree, children = [_read(self._proc / "self")], defaultdict[int, list[_Process]](list)
        listed = {(int(each.name), each.inode()) for each in os.scandir(self._proc) if each.name.isdigit()}
        for pid, _ in sorted(listed - self._strangers):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # ended, or not ours
                process = _read(self._proc / str(pid))
                children[process.parent].append(process)
        for process in tree:  # grows as they are found
            tree += children.pop(process.pid, ())
        ours = {each.pid for each in tree}
        self._strangers = {(pid, inode) for pid, inode in listed if pid not in ours}
        return tree


def _read(folder: Path) -> _Process:
    line = (folder / "stat").read_bytes()
    fields = line.rpartition(b")")[2].split()  # its name comes before them, and may hold any character
    user, system, reaped_user, reaped_system = map(int, fields[11:15])
    started, virtual, resident = map(int, fields[19:22])
    pid, parent = int(line.partition(b" ")[0]), int(fields[1])
    return _Process(pid, parent, started, user + system, reaped_user + reaped_system, virtual, resident)
