"""Keeps the listing of one location up to date, without making a poll wait for a slow service."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import PurePosixPath
from typing import TypeAlias, TypeVar

from tensorgate.core.headroom import headroom
from tensorgate.core.scheduling.threads import in_background
from tensorgate.errors import Error, Unavailable
from tensorgate.repository.buckets.bucket import Bucket, Object
from tensorgate.repository.buckets.locations import Key

MIN_INTERVAL_S = 5
"""Every listing is a billed request."""
MAX_INTERVAL_S = 60
"""The interval doubles up to this while listings fail."""
POLL_WAIT_S = 0.5
"""A poll waits this long for a new listing, then goes on with the previous one."""
FIRST_WAIT_S = 120
_FOLDER_BYTES = 256

Folder: TypeAlias = "dict[str, Folder | Object]"
_T = TypeVar("_T")


class CachedListing:
    """The latest listing of one location in a bucket, and the small files that were read from it.

    Any thread may call it. A listing that is due runs on a thread of its own, and a caller waits for it only
    briefly if there is an earlier one. A failure is kept and raised again until the next attempt is due.
    """

    def __init__(self, bucket: Bucket, key: Key) -> None:
        self.bucket = bucket
        self.asked_at = time.monotonic()
        self.has_worked = False
        self._key = key
        self._contents: dict[tuple[Object, int], bytes | Error] = {}
        self._latest: Folder | Error | None = None
        self._pending: Future[Folder] | None = None
        self._awaited_until = 0.0
        """All who ask wait for the pending listing until then, not only the one who began it."""
        self._due = 0.0
        self._backoff_s = MIN_INTERVAL_S
        self._lock = threading.Lock()

    def top(self) -> Folder:
        """The top of the bucket, holding only what leads to this location and what is under it."""
        while True:
            with self._lock:
                if self._pending is None and time.monotonic() >= self._due:
                    self._begin()
                pending, timeout = self._pending, self._awaited_until - time.monotonic()
            if pending:
                wait([pending], max(0, timeout))
            with self._lock:
                if pending and pending is self._pending and pending.done():
                    self._adopt(pending)
                if self._latest is not None:
                    return _unwrap(self._latest)
                if pending and pending is self._pending:  # else it has expired meanwhile
                    raise Unavailable(f"{self.bucket.address.url(self._key)!r} is still being listed")

    def read(self, item: Object, size: int) -> bytes:
        """The start of a file. It is asked for once, and after a failure once for each listing."""
        if (content := self._contents.get((item, size))) is None:
            try:
                headroom.take(2 * size)
                content = b"".join(self.bucket.read(item, 0, size)) if size else b""
            except Error as error:
                content = error
            with self._lock:
                self._contents[item, size] = content
        return _unwrap(content)

    def expire(self) -> None:
        """The next `top` waits for a listing that begins then."""
        with self._lock:
            self._latest, self._pending, self._due = None, None, 0.0

    def _begin(self) -> None:
        self._pending = in_background(self._list, "tensorgate-list")
        timeout = FIRST_WAIT_S if self._latest is None else POLL_WAIT_S
        self._awaited_until = 0.0 if isinstance(self._latest, Error) else time.monotonic() + timeout

    def _adopt(self, done: Future[Folder]) -> None:
        self._pending = None
        try:
            top = self._latest = done.result()
        except Error as error:
            self._latest = error
            self._due = time.monotonic() + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s, MAX_INTERVAL_S)
        else:
            self._due = time.monotonic() + MIN_INTERVAL_S
            self._backoff_s, self.has_worked = MIN_INTERVAL_S, True
            self._contents = {
                (item, size): content
                for (item, size), content in self._contents.items()
                if isinstance(content, bytes) and find(top, item.key) == item
            }

    def _list(self) -> Folder:
        key = self._key
        try:
            if (objects := self.bucket.below(key)) or not key:
                return arrange(objects, key)
            may_be_file = PurePosixPath(key[-1]).suffix  # whose weights lie beside it
            return arrange(self.bucket.inside(key[:-1]) if may_be_file else ())
        except Error:
            raise
        except BaseException as error:  # a panic in the library is no Exception
            url = self.bucket.address.url(key)
            raise Unavailable(f"listing {url!r} failed ({type(error).__name__})") from None


def arrange(objects: Iterable[Object], known_folder: Key = ()) -> Folder:
    """Consoles mark a folder with an empty object of its name, so a folder wins over an object."""
    top: Folder = {}

    def make(key: Key) -> Folder:
        folder = top
        for name in key:
            if not isinstance(child := folder.get(name), dict):
                headroom.take(_FOLDER_BYTES)
                child = folder[name] = {}
            folder = child
        return folder

    make(known_folder)
    for item in objects:
        make(item.key[:-1]).setdefault(item.key[-1], item)
    return top


def find(top: Folder, key: Key) -> "Folder | Object | None":
    node: Folder | Object | None = top
    for name in key:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def visible(folder: Folder) -> Folder:
    return {name: node for name, node in folder.items() if not name.startswith((".", "__"))}


def walk(folder: Folder) -> Iterator[Object]:
    pending = [folder]
    while pending:
        for node in visible(pending.pop()).values():
            if isinstance(node, dict):
                pending.append(node)
            else:
                yield node


def _unwrap(outcome: _T | Error) -> _T:
    if isinstance(outcome, Error):
        raise type(outcome)(*outcome.args)  # a copy, or its traceback would grow at every poll
    return outcome
