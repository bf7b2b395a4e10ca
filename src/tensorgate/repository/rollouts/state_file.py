"""Keeps the decisions about one source in a file, which outlasts a restart and which servers may share.

The file is a set of entries, one for each version or label. A server writes only those that it has changed,
under a lock, and takes up what the others have changed. So no decision is lost to one about something else.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from tensorgate.repository.versions import Cause, Identity

log = logging.getLogger(__name__)

T = TypeVar("T")

LOCK_WAIT_S = 1.0


class Held(Struct, frozen=True, tag="held", tag_field="state"):
    cause: Cause
    reason: str
    files: Identity | None = None
    """None stands for whatever is in the version's folder."""


class OnTrial(Struct, frozen=True, tag="on trial", tag_field="state"):
    baseline: int
    percent: float
    shadow: bool
    steered: bool = False
    """Whether the operator set the share, which then counts for more than the settings."""


class Promoted(Struct, frozen=True, tag="promoted", tag_field="state"):
    by_operator: bool
    baseline: int | None = None
    """The default that it was on trial against. The versions between the two were passed over."""


Entry = Held | OnTrial | Promoted | int
Record = Mapping[int | str, Entry]
"""By number, the state of each version that has one. By name, the version of each label."""
Changes = dict[int | str, Entry | None]


class _Document(Struct):
    source: str
    versions: dict[int, Held | OnTrial | Promoted]
    labels: dict[str, int]


class StateFile:
    """One source's file in the state folder, as one server sees it.

    `note` and `take_news` never block, and `exchange` does the reading and writing. A change that cannot be
    written stays in line, with the cause in `problem`, since a decision is worth more than its record.
    """

    def __init__(self, folder: Path | None, source: str, name: str) -> None:
        self.source = source
        self.problem: str | None = None
        """Why the last `exchange` failed."""
        slug = re.sub(r"[^\w.-]+", "-", source, flags=re.ASCII)[-60:].strip(".-")
        digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
        self._path = folder and folder / f"{slug}-{digest}.json"
        self._name = name
        self._exchanging = threading.Lock()
        self._stored: Record = {}
        self._lost = False
        self._mark: Hashable = object()
        self._complaint: tuple[Path, str] | None = None
        self._lock = threading.Lock()  # guards all below
        self._noted: Record = {}
        self._unstored: Changes = {}
        self._news: Changes = {}

    @property
    def durable(self) -> bool:
        return not (self._unstored or self._lost)

    def note(self, record: Record, news: bool = True) -> None:
        """Take this server's decisions as they now are. Without `news`, a difference is nothing to store."""
        with self._lock:
            if news and record != self._noted:
                self._unstored |= (changes := _changes(self._noted, record))
                self._news = {key: entry for key, entry in self._news.items() if key not in changes}
            self._noted = record

    def take_news(self) -> Changes:
        """What the file has gained from elsewhere, unless this server has decided otherwise since."""
        with self._lock:
            news, self._news = self._news, {}
        return news

    def mark(self) -> Hashable:
        """A value that changes when the file does."""
        try:
            status = os.stat(self._path or "")  # noqa: PTH116 - every poll asks, for every model
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def exchange(self) -> bool:
        """Store what has been noted, and say whether there is news. It blocks."""
        with self._exchanging:
            mark, problem = self.mark(), None
            try:
                if mark != self._mark:
                    self._take_up(self._read())
                    self._mark = mark
                if self._unstored or self._lost:
                    self._store()
            except OSError as error:
                if (problem := error.strerror) != self.problem:
                    log.error(
                        "model %r: cannot use the state file %r, so a restart would forget decisions: %s",
                        *(self._name, str(self._path), error),
                    )
            if self.problem and not problem:
                log.info("model %r: its decisions are stored now", self._name)
            self.problem = problem
        return bool(self._news)

    def _take_up(self, found: Record | None) -> None:
        """A file that is lost or spoilt undoes no decision, and is written anew."""
        record = (self._stored or self._read_by_name()) if found is None else found
        with self._lock:
            for key, theirs in _changes(self._stored, record).items():
                if key not in self._unstored or _prevails(theirs, self._unstored[key], self._stored.get(key)):
                    self._unstored.pop(key, None)
                    self._news[key] = theirs
            self._stored, self._lost = record, found is None and bool(record)

    def _store(self) -> None:
        if self._path is None:
            raise OSError(errno.ENOENT, "there is no state folder; set XDG_STATE_HOME")
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(self._path.with_suffix(".lock")):
            self._take_up(found := self._read())
            with self._lock:
                changes = self._unstored.copy()
            merged = {key: entry for key, entry in {**self._stored, **changes}.items() if entry is not None}
            if merged != (found or {}):
                if found is None:
                    with suppress(FileNotFoundError):
                        self._path.replace(self._path.with_suffix(".spoilt"))
                _write(self._path, self.source, merged)
        with self._lock:
            self._unstored = dict(self._unstored.items() - changes.items())
            self._stored, self._lost = merged, False

    def _read(self) -> Record | None:
        document = self._path and self._decode(self._path, _Document)
        return dict([*document.versions.items(), *document.labels.items()]) if document else None

    def _read_by_name(self) -> Record:
        """Release 0.1 kept only holds, in a file that has the model's name."""
        file = self._path and self._path.with_name(
            f"{quote(self._name, safe='', errors='replace')[:240]}.json"
        )
        return dict(((file and self._decode(file, dict[int, Held])) or {}).items())

    def _decode(self, file: Path, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            if (complaint := (file, str(error))) != self._complaint:
                log.error("cannot read %r, so the decisions in it are not in force: %s", str(file), error)
            self._complaint = complaint
            return None


def _changes(old: Record, new: Record) -> Changes:
    return {key: new.get(key) for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


def _prevails(theirs: Entry | None, ours: Entry | None, before: Entry | None) -> bool:
    """Of two changes to one entry, the operator's counts for most, then a hold, then a promotion."""
    if isinstance(ours, Held) and isinstance(before, Held) and ours.reason == before.reason:
        return True  # ours only says more about the files
    return _rank(theirs) > _rank(ours)


def _rank(entry: Entry | None) -> int:
    match entry:
        case Held(cause="operator") | Promoted(by_operator=True):
            return 4
        case Held():
            return 3
        case Promoted():
            return 2
        case OnTrial(steered=True):
            return 1
    return 0


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """It gives up on a server that is frozen with the lock, and does without on a store that has none."""
    give_up = time.monotonic() + LOCK_WAIT_S
    with file.open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    break
                if time.monotonic() > give_up:
                    raise OSError(error.errno, "another server keeps the state file locked") from None
                time.sleep(0.005)
        yield


def _write(file: Path, source: str, record: Record) -> None:
    """Once it returns the file outlasts a power cut, and at no moment is it half written."""
    versions = {n: entry for n, entry in record.items() if isinstance(n, int) and not isinstance(entry, int)}
    labels = {name: n for name, n in record.items() if isinstance(name, str) and isinstance(n, int)}
    document = _Document(os.fsencode(source).decode(errors="replace"), versions, labels)
    with (draft := file.with_suffix(".new")).open("wb") as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(document)))
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    with suppress(OSError):  # not every file system can
        os.fsync(folder)
    os.close(folder)
