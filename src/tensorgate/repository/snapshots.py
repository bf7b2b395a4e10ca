"""Keeps a loaded version as it was approved, whatever happens to its files afterwards.

Most runtimes read their files whole, and `build_intact` sees that those do not change meanwhile. That leaves
two dangers: a child process reads them again each time it starts, which `Snapshot` answers, and a library may
map them into memory, which `detach_mappings` answers.
"""

import ctypes
import fcntl
import gc
import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir
from typing import NamedTuple, TypeVar

from tensorgate.core.servable import Runner, Servable
from tensorgate.errors import Error, Unavailable
from tensorgate.repository.disk import Disk

Built = TypeVar("Built", bound=Runner | Servable)

_PREFIX = "tensorgate-model-"
_MAP_FIXED = 0x10
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE}


class Snapshot(NamedTuple):
    """A private copy of a model's file or folder."""

    original: Path
    copy: Path
    stamps: Mapping[str, Hashable]


def is_intact(stamps: Mapping[str, Hashable], disk: Disk) -> bool:
    """Whether each local place still has its stamp. A download cannot change."""
    try:
        return all("://" in at or disk.stamp(at) == stamp for at, stamp in stamps.items())
    except Error:
        return False


def build_intact(stamps: Mapping[str, Hashable], disk: Disk, build: Callable[[], Built]) -> Built:
    """Build from exactly the files that were stamped, or raise."""
    if is_intact(stamps, disk):
        servable = build()
        if is_intact(stamps, disk):
            return servable
        servable.close()
    raise Unavailable("its files changed while they were being read")


@contextmanager
def snapshot(path: Path) -> Iterator[Snapshot]:
    """The copy lasts until the block ends. It keeps the name of `path`, which backends may read."""
    stamps = {str(path): Disk().stamp(str(path))}
    with ExitStack() as kept:
        try:
            folder = kept.enter_context(private_folder())
            for file in _files_of(path):
                (copy := folder / file.relative_to(path.parent)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
        except OSError as error:
            raise Unavailable(
                f"cannot keep a copy of {str(path)!r} in $TMPDIR: {error.strerror}; "
                "make room there, or set TMPDIR to a folder that has it"
            ) from None
        yield Snapshot(path, folder / path.name, stamps)


@contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder for a model."""
    with _root.used() as root, TemporaryDirectory(dir=root) as name:
        yield Path(name)


class _Root:
    """The folder that holds this process's private ones, for as long as there are any.

    It is locked meanwhile, so that one left by a crash can be swept.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._resources = ExitStack()

    @contextmanager
    def used(self) -> Iterator[Path]:
        with self._lock:
            if not self._users:
                self._sweep()
                self._path = Path(self._resources.enter_context(TemporaryDirectory(prefix=_PREFIX)))
                fcntl.flock(self._resources.enter_context((self._path / ".lock").open("w")), fcntl.LOCK_EX)
                self._resources.callback(os.close, folder := os.open(self._path, os.O_RDONLY))
                with suppress(OSError):  # systemd-tmpfiles deletes old files, but not from a locked folder
                    fcntl.flock(folder, fcntl.LOCK_EX)
            self._users += 1
        try:
            yield self._path
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._resources.close()

    def _sweep(self) -> None:
        for left in Path(gettempdir()).glob(f"{_PREFIX}*/.lock"):
            with suppress(OSError), left.open() as lock:
                if left.stat().st_mtime < time.time() - 10:  # or its owner may be about to lock it
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(left.parent)


_root = _Root()


def detach_mappings(path: Path) -> None:
    """Move this process's mappings of a model's files onto private copies, at the same addresses.

    safetensors and `np.load(mmap_mode="r")` map their files. If one were then overwritten, the answers would
    change, or the process would end with SIGBUS.
    """
    files = {os.path.realpath(file) for file in _files_of(path)}
    if any(_mappings(files)):
        gc.collect()  # so that no mapping goes away while it is being copied
        for start, size, permissions in list(_mappings(files)):
            with TemporaryFile() as copy:
                copy.write((ctypes.c_char * size).from_address(start))
                copy.flush()
                _map_at(start, size, sum(_PROTECTIONS.get(flag, 0) for flag in permissions), copy.fileno())


def _files_of(path: Path) -> set[Path]:
    """With the `__init__.py` of each package in a folder."""
    files = set(map(Path, Disk().files(str(path))))
    inits = {file.with_name("__init__.py") for file in files if path.is_dir()}
    return files | set(filter(Path.is_file, inits))


def _mappings(files: set[str]) -> Iterator[tuple[int, int, str]]:
    """Not those of libraries, and not those through which the model means to write."""
    maps = Path("/proc/self/maps")
    lines = os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else []
    found = [fields for line in lines if len(fields := line.split(maxsplit=5)) == 6 and fields[5] in files]
    libraries = {fields[5] for fields in found if "x" in fields[1]}
    for span, permissions, offset, _, _, file in found:
        if file not in libraries and permissions in ("r--p", "r--s", "rw-p"):
            start, end = (int(address, 16) for address in span.split("-"))
            if (size := min(end - start, Path(file).stat().st_size - int(offset, 16))) > 0:
                yield start, size, permissions


def _map_at(address: int, size: int, protection: int, descriptor: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_size_t
    call.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    if call(address, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
