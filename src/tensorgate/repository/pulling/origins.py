"""Where a model's files come from. Downloads are our own, since the Hub's client cannot resume one."""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository import hub

log = logging.getLogger(__name__)

REPORT_EVERY_S = 3
SILENCE_S = 60
"""A download that receives nothing for this long has failed."""
REPORTED_BYTES = 5 * 10**6


class Origin(Protocol):
    name: str
    commit: str | None
    files: Collection[str]

    def read(self, file: str) -> bytes: ...

    def fetch(self, places: Mapping[str, str], folder: Path) -> None:
        """Put each file at its place in `folder`, keeping what an earlier attempt got."""
        ...


class LocalFolder(Origin):
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ConfigError(f"{str(folder)!r} is not a folder; a model on the Hub is hf://org/name")
        self._folder = folder.resolve()
        self.name, self.commit = self._folder.name, None
        found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
        self.files = sorted(str(path.relative_to(folder)) for path in found)

    def read(self, file: str) -> bytes:
        return (self._folder / file).read_bytes()

    def fetch(self, places: Mapping[str, str], folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # the originals may have changed since
        for file, place in places.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder / file, folder / place)


class Remote(Origin):
    """One commit of a repository on the Hub."""

    def __init__(self, ref: hub.HubRef) -> None:
        self._ref, self._client = ref, hub.client()
        self.name = ref.name
        self.commit, self.files = hub.listing(ref)

    def read(self, file: str) -> bytes:
        with hub.explaining(self._ref):
            return Path(self._client.hf_hub_download(self.name, file, revision=self.commit)).read_bytes()

    def fetch(self, places: Mapping[str, str], folder: Path) -> None:
        for file, place in places.items():
            if (target := folder / place).exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.partial")
            cached = self._client.try_to_load_from_cache(self.name, file, revision=self.commit)
            if isinstance(cached, str):
                shutil.copyfile(cached, partial)
            else:
                with hub.explaining(self._ref):
                    self._download(file, partial)
            partial.rename(target)

    def _download(self, file: str, partial: Path) -> None:
        url = self._client.hf_hub_url(self.name, file, revision=self.commit)
        facts = self._client.get_hf_file_metadata(url)
        partial.touch()
        while (had := partial.stat().st_size) < facts.size:
            try:
                self._continue(url, file, partial, facts.size)
            except Exception as error:
                if partial.stat().st_size <= had:
                    raise
                log.warning("the download of %r broke off (%s); resuming", file, error)
            if partial.stat().st_size <= had:
                break
        if not _is_intact(partial, facts):
            partial.unlink()
            raise Unavailable(f"{file!r} of {self.name!r} arrived damaged; try again")

    def _continue(self, url: str, file: str, partial: Path, size: int) -> None:
        headers = self._client.utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        if had := partial.stat().st_size:
            headers["Range"] = f"bytes={had}-"
        session, due = self._client.get_session(), 0.0
        # The session drops the token when a redirect leaves the Hub.
        with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=SILENCE_S) as reply:
            self._client.utils.hf_raise_for_status(reply)
            with partial.open("ab" if reply.status_code == 206 else "wb") as stream:
                for piece in reply.iter_bytes():
                    if size >= REPORTED_BYTES and time.monotonic() >= due:
                        due, done = time.monotonic() + REPORT_EVERY_S, 100 * stream.tell() // size
                        log.info("downloading %r of %r: %d%% of %d MB", file, self.name, done, size // 10**6)
                    stream.write(piece)


def _is_intact(file: Path, facts: Any) -> bool:
    """The tag of a large file is its SHA-256."""
    if file.stat().st_size != facts.size:
        return False
    if not re.fullmatch(r"[0-9a-f]{64}", facts.etag or ""):
        return True
    with file.open("rb") as stream:
        return bool(hashlib.file_digest(stream, "sha256").hexdigest() == facts.etag)
