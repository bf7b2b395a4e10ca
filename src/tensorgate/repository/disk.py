"""Models on the local disk: which files belong to one, and a cheap way to tell that none has changed."""

import builtins
import fcntl
import hashlib
import os
import re
import stat
import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile
from operator import methodcaller
from pathlib import Path

from tensorgate.backends import Listing
from tensorgate.backends.llama_cpp import files as gguf_files
from tensorgate.backends.mapping import MAPPING_FILE
from tensorgate.config.files import MAX_JSON_BYTES, read_at_most, read_head
from tensorgate.config.requirements import requirement_files
from tensorgate.errors import ConfigError, NotFound, Unavailable
from tensorgate.repository import references
from tensorgate.repository.versions import Identity

MAX_FILES = 20_000
"""In one version, which is looked over at every poll."""
CROWDED = 100
"""A folder with more names than this is not listed again for each model file in it."""
CROWDED_LISTING_S = 0.5
RESCANS_PER_POLL = 10
"""Models that each poll examines in full, in turn. Some mounted stores never update a folder's time."""
MAX_PATHS = 64
"""A model with more files and folders than this is always examined in full."""
COARSE_CLOCK_S = 2.0
"""File times may move in steps this long, so a change soon after another can leave them the same."""
_FS_IOC_GETVERSION = 0x80087601
_HIDDEN = (".", "__")
_UNDECODED = re.compile("[\udc80-\udcff]")

Stamp = tuple[int, int, int, int]


def belongs_to(model_file: str, file_name: str) -> bool:
    """Whether a file beside a model's is a part of that model. Weights share its stem."""
    return file_name.startswith(f"{Path(model_file).stem}.") or file_name == MAPPING_FILE


class Disk:
    """The `Store` of local paths. It follows symbolic links afresh, so a swapped link counts as a change."""

    def __init__(self) -> None:
        self.changes = Changes(self.parts)
        self._crowded: tuple[Hashable, float, builtins.list[str]] = (None, 0.0, [])
        """The last such folder, until when its names stand, and the names."""

    def list(self, location: str) -> Listing | None:
        folders: builtins.list[str] = []
        files: builtins.list[str] = []
        try:
            for entry in _visible(location):
                (folders if entry.is_dir() else files).append(entry.name)
        except NotADirectoryError:
            return None
        except OSError as error:
            raise _unreadable(location, error) from None
        return Listing(location, folders, files, self.read)

    def stamp(self, location: str) -> Hashable:
        files = self.files(location)
        return frozenset((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_mode) for path, s in files.items())

    def settle_seconds(self, before: Hashable, after: Hashable) -> float:
        """No time, since a file that is being written shows it."""
        return 0.0

    def identify(self, location: str) -> Identity:
        content = hashlib.sha256()
        try:
            for path in sorted(self.files(location)):
                with Path(path).open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").digest()
                content.update(os.fsencode(os.path.relpath(path, location)) + b"\0" + digest)
            return Identity(content.hexdigest(), _incarnation(location))
        except OSError as error:
            raise _unreadable(location, error) from None

    def files(self, location: str) -> dict[str, os.stat_result]:
        """The files of the model at this location, by path."""
        try:
            return self._files(location)
        except OSError as error:  # as when it is deleted meanwhile
            raise _unreadable(location, error) from None

    def _files(self, location: str) -> dict[str, os.stat_result]:
        if not Path(location).is_dir():
            return _regular_files(self.parts(location))
        found = {}
        pending = list(_visible(location))
        for seen, entry in enumerate(pending):  # grows as folders are found
            if seen > MAX_FILES:
                raise ConfigError(f"{location!r} holds over {MAX_FILES} files; keep only the model there")
            if entry.is_dir():
                pending.extend(_visible(entry.path))
            elif entry.is_file():
                found[entry.path] = entry.stat()
        folders = [location, *(entry.path for entry in pending if entry.is_dir())]
        return found | _regular_files(_hidden_weights(found, folders))

    def parts(self, file: str) -> builtins.list[str]:
        """A model's file, those beside it that belong to it, and those that it refers to."""
        path = Path(file)
        names = self._sorted_names(path.parent)
        near = (
            name
            for start in (f"{path.stem}.", MAPPING_FILE)
            for name in takewhile(methodcaller("startswith", start), names[bisect_left(names, start) :])
        )
        parts = [str(path.with_name(name)) for name in near if belongs_to(path.name, name)]
        parts += [str(path.with_name(name)) for name in gguf_files.companions(path.name, names)]
        requirements = requirement_files(path) if path.suffix.lower() == ".py" else []
        for part in (*_referred_to(path, _stamp(file)), *requirements):
            parts += self._files(str(part)) if part.is_dir() else [str(part)] * part.is_file()
        return parts

    def _sorted_names(self, folder: Path) -> builtins.list[str]:
        status, now = folder.stat(), time.monotonic()
        key = (folder, status.st_ino, status.st_mtime_ns)
        known, until, names = self._crowded
        if known != key or now > until:
            names = sorted(entry.name for entry in _visible(folder))
            if len(names) > CROWDED:
                self._crowded = (key, now + CROWDED_LISTING_S, names)
        return names

    def fetch(self, location: str) -> AbstractContextManager[Path]:
        return nullcontext(Path(location))

    def read(self, location: str, size: int | None = None, /) -> bytes:
        try:
            return read_head(location, size) if size else read_at_most(Path(location), MAX_JSON_BYTES)
        except OSError as error:
            raise _unreadable(location, error) from None


@dataclass(slots=True, eq=False)
class Mark:
    paths: list[str]
    stamps: list[Stamp | None] | None
    """None if they prove nothing."""
    poll: int


class Changes:
    """Tells for a few `stat` calls that a model's files are as they were, so that a poll can pass it by.

    It keeps a mark for each location. Threads may share it, since a lost mark only costs a closer look.
    """

    def __init__(self, parts: Callable[[str], list[str]]) -> None:
        """`parts` gives the files of the model whose main file is at a location."""
        self._parts = parts
        self._marks: dict[str, Mark] = {}
        self._poll = 0

    def mark(self, location: str) -> Mark:
        """The same object for as long as nothing at this location changes. Take it before reading there."""
        marks = self._marks  # a mark that is taken across a `forget` goes with the old table
        mark = marks.get(location)
        if mark and (mark.poll == self._poll or (mark.stamps and mark.stamps == [*map(_stamp, mark.paths)])):
            mark.poll = self._poll
            return mark
        long_ago = time.time_ns() - COARSE_CLOCK_S * 1e9
        paths = self._paths(location)
        stamps = [*map(_stamp, paths)]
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
        except (OSError, ConfigError):
            return []


def _incarnation(path: str) -> str:
    """The inode's number, and its generation, since a folder that is made anew often gets the same number."""
    descriptor, generation = os.open(path, os.O_RDONLY), bytes(8)
    try:
        with suppress(OSError):
            generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, generation)
        return f"{os.fstat(descriptor).st_ino}:{generation.hex()}"
    finally:
        os.close(descriptor)


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - likewise
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(4096)
def _referred_to(file: Path, _stamp: Stamp | None) -> list[Path]:
    """What a model's file names within its own folder. The stamp is there to key the cache."""
    if file.stem == "saved_model":
        return [file.with_name(folder.rstrip("/")) for folder in references.SAVED_MODEL_FOLDERS]
    names = map(os.path.normpath, references.named_by(file))
    return [file.parent / name for name in names if name.partition("/")[0] not in ("", ".", "..")]


def _regular_files(paths: Iterable[str]) -> dict[str, os.stat_result]:
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):  # a link to nothing
            if stat.S_ISREG((status := Path(path).stat()).st_mode):
                found[path] = status
    return found


def _hidden_weights(files: Iterable[str], folders: Iterable[str]) -> Iterator[str]:
    """The external data of ONNX files that a listing skips. Files are read only if there could be any."""
    graphs = [Path(file) for file in files if file.lower().endswith(".onnx")]
    names = (name for folder in folders for name in os.listdir(folder))  # noqa: PTH208 - at every poll
    if graphs and any(name.startswith(_HIDDEN) for name in names):
        for graph in graphs:
            for part in _referred_to(graph, _stamp(str(graph))):
                if any(name.startswith(_HIDDEN) for name in part.relative_to(graph.parent).parts):
                    yield str(part)


def _visible(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        # A name that is not text cannot be called, or shown in a reply or a metric.
        yield from (e for e in entries if not e.name.startswith(_HIDDEN) and not _UNDECODED.search(e.name))


def _unreadable(location: str, error: OSError) -> NotFound | Unavailable:
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{location!r} does not exist")
    return Unavailable(f"cannot read {location!r}: {error.strerror}")
