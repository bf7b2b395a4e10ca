"""Where a pull takes a model's files from: the Hub, or a local folder."""

import hashlib
import logging
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository import hub
from tensorgate.repository.references import files_under

log = logging.getLogger(__name__)

REPORTED_BYTES = 5 * 10**6
"""The download of a smaller file is not logged."""


class Origin(Protocol):
    """The files of one model, which do not change during a pull. They are named by relative paths."""

    name: str
    commit: str | None
    files: Collection[str]

    def path(self, file: str) -> Path:
        """Where a small file can be read."""

    def fetch(self, file: str, folder: Path) -> None:
        """Put the file under `folder`, by its own name."""


class LocalFolder(Origin):
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ConfigError(f"{str(folder)!r} is not a folder; a model on the Hub is hf://org/name")
        self._folder = folder.resolve()
        self.name, self.commit, self.files = self._folder.name, None, files_under(folder)

    def path(self, file: str) -> Path:
        return self._folder / file

    def fetch(self, file: str, folder: Path) -> None:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._folder / file, folder / file)


class HubCommit(Origin):
    """One commit of a repository on the Hub. What an earlier attempt fetched whole is not fetched again."""

    def __init__(self, ref: hub.HubRef) -> None:
        self._ref, self._client = ref, hub.client()
        self.name = ref.name
        self.commit, self.files = hub.listing(ref)

    def path(self, file: str) -> Path:
        with hub.explaining(self._ref):
            return Path(self._client.hf_hub_download(self.name, file, revision=self.commit))

    def fetch(self, file: str, folder: Path) -> None:
        with hub.explaining(self._ref):
            listed = self._client.get_hf_file_metadata(
                self._client.hf_hub_url(self.name, file, revision=self.commit)
            )
            if (listed.size or 0) >= REPORTED_BYTES:
                log.info("downloading %r of %r, %d MB", file, self.name, listed.size // 10**6)
            self._client.hf_hub_download(self.name, file, revision=self.commit, local_dir=folder)
        if not _matches(folder / file, listed.etag or ""):
            (folder / file).unlink()
            raise Unavailable(f"{file!r} of {self.name!r} arrived damaged; try again")


def _matches(file: Path, etag: str) -> bool:
    """The Hub's client checks only the size. A tag of 64 digits is the SHA-256 of the file or its blob."""

    def digest(prefix: bytes) -> str:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: hashlib.sha256(prefix)).hexdigest()

    prefixes = (b"", b"blob %d\0" % file.stat().st_size)
    return not re.fullmatch(r"[0-9a-f]{64}", etag) or etag in map(digest, prefixes)
