"""A folder is built out of sight beside its place, and appears there whole or not at all."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tensorgate.backends.huggingface import RECEIPT
from tensorgate.config.graphs import GRAPH_FILE
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)


class StagingArea(NamedTuple):
    work: Path
    """Outlasts a failure, for the next attempt to resume from."""
    result: Path
    """Does not exist yet. It becomes the folder."""


def is_model_folder(folder: Path) -> bool:
    """Whether a pull, ours or OVMS's, finished there. No other folder is reused or overwritten."""
    return any((folder / file).is_file() for file in (RECEIPT, GRAPH_FILE))


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[StagingArea | None]:
    """Gives None if another process has made the folder meanwhile."""
    work = folder.with_name(f".{folder.name}.partial")
    result, replaced = work / "result", work / "replaced"
    try:
        if folder.exists() and not is_model_folder(folder) and any(folder.iterdir()):
            raise ConfigError(f"{str(folder)!r} holds other files; name a new or empty folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _only_puller(folder):
            if is_model_folder(folder) and not overwrite:
                yield None
                return
            work.mkdir(exist_ok=True)
            for leftover in (result, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            yield StagingArea(work, result)
            _flush(result)
            if folder.exists():
                folder.rename(replaced)
            result.rename(folder)
            shutil.rmtree(work)
    except OSError as error:
        raise ConfigError(f"cannot make {str(folder)!r}: {error}") from None


@contextmanager
def _only_puller(folder: Path) -> Iterator[None]:
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for another process that is pulling into %r", str(folder))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _flush(folder: Path) -> None:
    """Or a power cut could leave the renamed folder with empty files."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
