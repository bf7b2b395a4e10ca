"""The requests made of one bucket, and what their failures mean."""

import asyncio
import re
import shutil
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tensorgate.core.headroom import headroom
from tensorgate.errors import ConfigError, Error, NotFound, Unavailable, brief
from tensorgate.repository.buckets.accounts import HINTS, connect
from tensorgate.repository.buckets.locations import BucketAddress, Key, is_plain

MAX_OBJECTS = 100_000
"""Under one location, all of which is listed to notice changes."""
MAX_SEGMENTS = 20 * MAX_OBJECTS
"""In all their keys. Each may be a folder, which takes far more memory than its name."""
MAX_INSIDE_S = 60
"""For the objects directly in a folder, which the library counts only once it has them all."""
OUTAGE_S = 2
"""After a request gets no answer, others fail at once for this long, so many models wait for one timeout."""

_CHUNK_BYTES = 256 << 10
_PAGE_BYTES = 24 << 20
"""The most that one page of a listing takes."""
_REASONS = {
    "timed out|TimedOut": "it did not answer in time",
    "refused": "the connection was refused",
    "dns error": "its host name was not found",
    "InvalidCertificate": "its TLS certificate is not trusted",
}

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 8


class Object(NamedTuple):
    key: Key
    size: int
    etag: str
    modified: datetime


class Changed(Unavailable):
    """An object is no longer as it was listed."""


class Outage(Unavailable):
    """The service gave no answer, so other requests would fare no better."""


class Bucket:
    """A client for one bucket, which connects at its first request.

    Every failure is raised as an `Error` of ours that quotes no secret. After an `Outage`, other requests
    fail at once for `OUTAGE_S`.
    """

    def __init__(self, address: BucketAddress) -> None:
        self.address = address
        self._client: Any = None
        self._outage = ("", 0.0)
        """Its message, and when to try again."""

    def below(self, folder: Key) -> list[Object]:
        """Every object in a folder, at any depth."""
        found: list[Object] = []
        segments = 0
        with self._requesting(folder) as client:
            for page in client.list("/".join(folder) or None, chunk_size=1000):
                headroom.take(_PAGE_BYTES if len(page) == 1000 else 0)  # for the next
                segments += sum(meta["path"].count("/") + 1 - len(folder) for meta in page)
                if segments > MAX_SEGMENTS:
                    raise ConfigError(
                        f"the keys under {self.address.url(folder)!r} have over {MAX_SEGMENTS} segments; "
                        "name a folder further down, or remove the deepest"
                    )
                found += map(_object, page)
                self._check_count(folder, len(found))
        return found

    def inside(self, folder: Key) -> list[Object]:
        """The objects directly in a folder. They come all at once, so time and memory are watched."""

        async def listed(client: Any) -> list[Any]:
            give_up = time.monotonic() + MAX_INSIDE_S
            listing = asyncio.ensure_future(client.list_with_delimiter_async("/".join(folder) or None))
            try:
                while (await asyncio.wait([listing], timeout=0.1))[1]:
                    headroom.take(_PAGE_BYTES)
                    if time.monotonic() > give_up:
                        raise Unavailable(
                            f"listing {self.address.url(folder)!r} takes over {MAX_INSIDE_S} s; "
                            "give the model a folder of its own"
                        )
                return list(listing.result()["objects"])
            finally:
                listing.cancel()

        with self._requesting(folder) as client:
            self._check_count(folder, len(found := asyncio.run(listed(client))))
            return list(map(_object, found))

    def read(self, listed: Object, start: int, stop: int) -> Iterator[bytes]:
        """Part of an object, provided that it is still the one that was listed."""
        changed = Changed(f"{self.address.url(listed.key)!r} changed while it was being read")
        try:
            with self._requesting(listed.key) as client:
                reply = client.get("/".join(listed.key), options={"range": (start, stop)})
                if _etag(reply.meta) != listed.etag or reply.meta["size"] != listed.size:
                    raise changed
                yield from reply.stream(min_chunk_size=_CHUNK_BYTES)
        except NotFound:
            raise changed from None

    def forget_outage(self) -> None:
        self._outage = ("", 0.0)

    def _check_count(self, folder: Key, count: int) -> None:
        if count > MAX_OBJECTS:
            raise ConfigError(
                f"{self.address.url(folder)!r} holds over {MAX_OBJECTS} objects; "
                "name a folder further down, or remove old versions"
            )

    @contextmanager
    def _requesting(self, key: Key) -> Iterator[Any]:
        message, until = self._outage
        if time.monotonic() < until:
            raise Outage(message)
        client = self._client = self._client or connect(self.address)
        try:
            yield client
        except Error:
            raise
        except Exception as raised:
            error = _explain(raised, self.address, key)
            if isinstance(error, Outage):
                self._outage = (str(error), time.monotonic() + OUTAGE_S)
            elif isinstance(error, Unavailable):
                self._client = None  # keys that were replaced on disk are read again
            raise error from None


def download(bucket: Bucket, objects: Collection[Object], base: Key, folder: Path) -> None:
    """`folder` takes the place of `base` in each key. Raises unless every byte is as it was listed."""
    needed, free = sum(item.size for item in objects), shutil.disk_usage(folder).free
    if needed > free:
        raise Unavailable(
            f"{bucket.address.url(base)!r} needs {needed:,} bytes, and {str(folder.parent)!r} has "
            f"{free:,} free; make room, or set TMPDIR"
        )

    def copy(item: Object, start: int, path: Path) -> None:
        with path.open("r+b") as file:
            file.seek(start)
            file.writelines(bucket.read(item, start, min(start + PART_BYTES, item.size)))

    # Nothing queues behind the running parts, so a failure or an exit waits only for those.
    running: deque[Future[None]] = deque()
    with ThreadPoolExecutor(PARTS_AT_ONCE, "tensorgate-download") as pool:
        for item in objects:
            path = folder.joinpath(*item.key[len(base) :])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)  # on a disk that ignores case, two keys may name one file
            for start in range(0, item.size, PART_BYTES):
                if len(running) == PARTS_AT_ONCE:
                    running.popleft().result()
                running.append(pool.submit(copy, item, start, path))
        for future in running:
            future.result()


def _object(meta: Any) -> Object:
    key = tuple(meta["path"].split("/"))
    if not all(map(is_plain, key)):
        raise ConfigError(f"the object {brief(meta['path'], 200)} cannot be a file; rename it")
    return Object(key, meta["size"], _etag(meta), meta["last_modified"])


def _etag(meta: Any) -> str:
    """Azure quotes it in a reply, but not in a listing."""
    return str(meta["e_tag"] or "").strip('"')


def _explain(raised: Exception, address: BucketAddress, key: Key) -> Error:
    """The library's text quotes signed URLs and whole replies, so only harmless parts are picked out."""
    text, url, hint = str(raised), repr(address.url(key)), HINTS[address.scheme]
    if path := re.search(r'Path "(.*?)" contained empty|Error parsing Path "(.*?)"', text):
        return ConfigError(
            f"{url} holds the object {brief(path[1] or path[2], 200)}, which cannot be a file; "
            "rename it without '//', '.', '..' or control characters"
        )
    if "redirect without LOCATION" in text:
        return Unavailable(f"{address.url()!r} is in another region; set AWS_REGION")
    if found := re.search(r"status code: (\d{3})", text):
        status, code = int(found[1]), re.search(r"<Code>(\w{1,64})</Code>", text)
        answer = f"HTTP {status} {code[1]}" if code else f"HTTP {status}"
        if status in (404, 416):
            return NotFound(f"{url} does not exist ({answer})")
        if status >= 500 or status in (408, 429):
            return Unavailable(f"cannot read {url}: the service answered {answer}")
        return Unavailable(f"access to {url} was refused ({answer}); {hint}")
    if "HTTP error" in text:
        reasons = (reason for sign, reason in _REASONS.items() if re.search(sign, text))
        return Outage(f"cannot reach {address.url()!r}: {next(reasons, 'the connection failed')}")
    return Unavailable(f"cannot read {url} ({type(raised).__name__}); check the endpoint, and {hint}")
