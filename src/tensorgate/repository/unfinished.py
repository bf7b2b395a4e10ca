"""Tells whether a model's files on the local disk are still being written.

A runtime refuses a file that is cut short. It cannot notice one that was given its full size first and is
yet to be filled, since the rest reads as zeros. So this asks the kernel who has the file open, and which
parts of it were never written.
"""

import fcntl
import os
import re
import signal
import stat
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tensorgate.repository import references
from tensorgate.repository.disk import belongs_to
from tensorgate.repository.versions import Unfinished

QUIET_S = 20.0
"""How long a file must be left alone before a sign that may be innocent is taken to be so."""
MIN_LOST_BYTES = 2**16
"""Fewer may be a last few tensors that are all zeros, as biases often are."""
_BLOCK = 4096
_PARTIAL = re.compile(
    r"(?P<file>.+\.\w+)\.(?:part|download|tmp)"
    r"|(?P<any>.+?)(?:\.(?:partial|crdownload|incomplete|filepart)|_\.gstmp)"
    r"|(?P<controlled>.+)\.aria2"  # it lies beside a file that has its final name
    r"|\.(?P<rsync>.+\.\w+)\.[A-Za-z0-9]{6}|(?P<aws>.+\.\w+)\.[0-9A-Fa-f]{8}"
)
_KEPT_OPEN = re.compile(
    r".*\.(log|out|err|lock|pid|db|sqlite3?)(-wal|-shm|-journal)?|events\.out\.tfevents.*"
)
_LEASES_NEED_DELEGATION = ("nfs", "nfs4", "cifs", "smb3")

_FS_IOC_FIEMAP, _FIEMAP_SYNC, _EXTENT_UNWRITTEN, _EXTENTS_AT_ONCE = 0xC020660B, 1, 0x800, 128
_FIEMAP, _EXTENT = struct.Struct("QQIIII"), struct.Struct("QQQ16xI12x")


def check_finished(place: str, files: Mapping[str, os.stat_result], can_wait: bool, forced: bool) -> None:
    """Raise `Unfinished` unless the files of the model at `place` may be read.

    `can_wait` says that another copy serves meanwhile. With `forced`, the operator vouches for the files, and
    only a writer at work counts.
    """
    for path, status in files.items():
        if not _KEPT_OPEN.fullmatch(name := Path(path).name):
            with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - the load names a fault
                if _has_writer(file.fileno(), status):
                    raise Unfinished(f"{name!r} is open for writing; it is loaded once it is closed")
                if not forced and (gap := _gap(file.fileno(), path, files, can_wait)):
                    raise Unfinished(f"{name!r} {gap}")
    if not forced and (partial := next(_partial_downloads(place, files), None)):
        raise Unfinished(f"{partial!r} is an unfinished download; finish it or remove it")


def _has_writer(descriptor: int, status: os.stat_result) -> bool:
    """This process does not count: a program may serve a temporary file that it holds open."""
    leased = _can_lease(descriptor, status)
    if leased:
        return False
    writers = _visible_writers(descriptor, status)
    return bool(writers - {os.getpid()}) or (leased is False and not writers)


def _can_lease(descriptor: int, status: os.stat_result) -> bool | None:
    """A read lease is refused while anyone has the file open for writing, as any user and in any container.

    None if there is no telling: only the file's owner may ask, and a network mount refuses for other reasons.
    """
    if sys.platform != "linux":
        return None
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a writer would otherwise end us with SIGIO
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return None if _file_system(status) in _LEASES_NEED_DELEGATION else False
    except OSError:
        return None
    return True


def _visible_writers(descriptor: int, status: os.stat_result) -> set[int]:
    """The processes that /proc shows writing to the file. One search serves the loads of one second."""
    now, writers = time.time(), set()
    links = _open_for_writing(now if now - status.st_ctime < 2 else int(now))
    with suppress(OSError):
        for pid, link in links.get(Path(f"/proc/self/fd/{descriptor}").readlink().name, ()):
            with suppress(OSError):
                if os.path.samestat(link.stat(), status):
                    writers.add(pid)
    return writers


@lru_cache(1)
def _open_for_writing(_moment: float) -> dict[str, list[tuple[int, Path]]]:
    """By the file's bare name, which is the same under any mount. No link is followed, since one may hang."""
    found: dict[str, list[tuple[int, Path]]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        found.setdefault(link.readlink().name, []).append((int(process.name), link))
    return found


def _gap(descriptor: int, path: str, files: Mapping[str, os.stat_result], can_wait: bool) -> str | None:
    """What is wrong with the parts of a file that were never written.

    Space that was reserved and not filled is proof. A mere hole is not, since a sparse copy has one for each
    run of zeros. It counts if it ends the file in mid-tensor, or for a while after the last write.
    """
    status = files[path]
    if not (size := status.st_size):
        return None
    hole = os.lseek(descriptor, 0, os.SEEK_HOLE)
    reserved = hole < size <= status.st_blocks * 512 and _file_system(status) == "tmpfs"
    # Data that has yet to reach the disk looks unwritten too.
    if reserved or (_has_unwritten(descriptor, size, 0) and _has_unwritten(descriptor, size, _FIEMAP_SYNC)):
        return "has space that was reserved and never written; finish it, or copy it again"
    if hole >= size:
        return None
    end = _end_of_data(descriptor, hole, size)
    if end < size and _cuts_tensors(end, Path(path), files):
        return f"was written only up to byte {end} of {size}; finish it, or copy it again"
    sealed = status.st_ctime_ns != status.st_mtime_ns  # renamed, or given its times or mode, once it was done
    if (can_wait or end < size) and not sealed and time.time() - status.st_ctime < QUIET_S:
        return f"has parts that were never written; it is loaded once it has not changed for {QUIET_S:g} s"
    return None


def _has_unwritten(descriptor: int, size: int, flags: int) -> bool:
    """`SEEK_HOLE` will not do, since it takes such an extent for data once anyone has read it."""
    start = 0
    with suppress(OSError):  # the file system keeps no map of extents
        while start < size and sys.platform == "linux":
            request = bytearray(_FIEMAP.pack(start, size - start, flags, 0, _EXTENTS_AT_ONCE, 0))
            request += bytes(_EXTENT.size * _EXTENTS_AT_ONCE)
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, request)
            if not (count := _FIEMAP.unpack_from(request)[3]):
                break
            for offset, _, length, kind in [*_EXTENT.iter_unpack(request[_FIEMAP.size :])][:count]:
                if kind & _EXTENT_UNWRITTEN and offset < size:
                    return True
                start = offset + length
    return False


def _end_of_data(descriptor: int, hole: int, size: int) -> int:
    with suppress(OSError):  # no data follows
        while hole < size:
            hole = os.lseek(descriptor, os.lseek(descriptor, hole, os.SEEK_DATA), os.SEEK_HOLE)
    return hole


def _cuts_tensors(end: int, weights: Path, files: Mapping[str, os.stat_result]) -> bool:
    """Whether the data stops inside one tensor, and whole tensors should have followed."""
    spans = {span for graph in files for span in references.spans_in(weights, Path(graph))}
    cut = any(start + _BLOCK < end < stop for start, stop in spans)
    return cut and sum(stop - start for start, stop in spans if start >= end) >= MIN_LOST_BYTES


def _partial_downloads(place: str, files: Mapping[str, os.stat_result]) -> Iterator[str]:
    """Files under a downloader's temporary name, unless an older one was left beside the finished file."""
    is_folder = Path(place).is_dir()
    for folder in {Path(path).parent for path in (*files, *[place] * (not is_folder))}:
        with suppress(OSError):
            for match in _temporary_names(folder, folder.stat().st_mtime_ns):
                final = str(folder / (name := match[match.lastgroup or 0]))
                if not (is_folder or final in files or belongs_to(place, name)):
                    continue
                changed = (folder / match[0]).stat().st_ctime
                if match.lastgroup in ("rsync", "aws"):  # a name of that form may be anything
                    if time.time() - changed < QUIET_S and final in files and changed > files[final].st_ctime:
                        yield match[0]
                elif match["controlled"] or final not in files or changed > files[final].st_ctime:
                    yield match[0]


@lru_cache(8)
def _temporary_names(folder: Path, _changed: int) -> list[re.Match[str]]:
    """Cached, since a thousand models may lie in one folder."""
    return [match for file in folder.iterdir() if (match := _PARTIAL.fullmatch(file.name))]


def _file_system(status: os.stat_result) -> str | None:
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    with suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == device:
                return mount.partition(" - ")[2].split()[0]
    return None
