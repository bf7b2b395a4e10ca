"""Ordered messages over a Unix socket, with the large ones in shared memory.

That memory has no name. The kernel frees it with its last user, so no crash can leak it.
"""

import ctypes
import mmap
import os
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from tensorgate.core.anonymous_file import anonymous_file
from tensorgate.isolation.channel import LARGE_BYTES

ALIGNMENT = 64
_HEADER = struct.Struct("=BQII")
"""The kind, the number, the length of what follows, and how many parts lie in shared memory instead."""
QUIETLY = socket.MSG_NOSIGNAL
"""A program that embeds the server may not ignore SIGPIPE, which a write to a dead child raises."""

# Python's mmap keeps a file descriptor open for each mapping, and a full queue would use them all up.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Frame(NamedTuple):
    kind: int
    number: int
    parts: list[memoryview]

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.parts)


class FrameSocket:
    """One end of a connection that carries frames.

    `send` never blocks: a small frame is written at once if it can be, and the rest wait for a thread.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._changed = threading.Condition()
        self._waiting: deque[Frame | bytes] = deque()
        self._held = bytearray()
        self._closed = False
        self.backlog = 0
        """The bytes that wait to be sent."""
        self._writer = threading.Thread(target=self._write, name="tensorgate-writer", daemon=True)
        self._writer.start()

    def send(self, frame: Frame, hold: bool = False) -> None:
        """With `hold`, a small frame may wait for the next, or for `release`.

        It does nothing once the connection has ended.
        """
        with self._changed:
            if (size := frame.size) >= LARGE_BYTES:
                self.release()
                self._queue(frame)
                return
            self._held += _HEADER.pack(frame.kind, frame.number, size, 0)
            self._held += frame.parts[0]
            if not hold or len(self._held) >= LARGE_BYTES:
                self.release()

    def release(self) -> None:
        with self._changed:
            data, self._held = bytes(self._held), bytearray()
            if data and not (self._waiting or self._closed):
                with suppress(OSError):
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT | QUIETLY) :]
            if data:
                self._queue(data)

    def flush(self, wait_s: float) -> None:
        with self._changed:
            self.release()
            self._changed.wait_for(lambda: self._closed or not self._waiting, wait_s)

    def __iter__(self) -> Iterator[Frame]:
        """The frames that arrive, until either side ends the connection."""
        pending = bytearray()
        descriptors: deque[int] = deque()
        try:
            while True:
                data, arrived, flags, _ = socket.recv_fds(self._socket, 2 * LARGE_BYTES, 16)
                descriptors.extend(arrived)
                if flags & socket.MSG_CTRUNC:
                    raise OSError("the process has too many open files to receive shared memory")
                if not data:
                    return
                pending += data
                yield from _whole_frames(pending, descriptors)
        except ConnectionError:
            return
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            self.end()
            self._writer.join()
            self._socket.close()

    def end(self) -> None:
        with self._changed:
            if not self._closed:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._closed = True
            self._changed.notify_all()

    def _queue(self, item: Frame | bytes) -> None:
        if not self._closed:
            self._waiting.append(item)
            self.backlog += _size(item)
            self._changed.notify_all()

    def _write(self) -> None:
        try:
            while self._write_one():
                pass
        except ConnectionError:
            return  # the reader still takes what the other side said before it went
        except BaseException:
            self.end()
            raise

    def _write_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                self._waiting.clear()
                return False
            item = self._waiting[0]  # left in place, so that nothing overtakes it
        if isinstance(item, bytes):
            self._socket.sendall(item, QUIETLY)
        else:
            self._write_shared(item)
        with self._changed:
            self.backlog -= _size(self._waiting.popleft())
            self._changed.notify_all()
        return True

    def _write_shared(self, frame: Frame) -> None:
        sizes = [part.nbytes for part in frame.parts]
        body = struct.pack(f"={len(sizes)}Q", *sizes)
        data = _HEADER.pack(frame.kind, frame.number, len(body), len(sizes)) + body
        with anonymous_file() as file:
            for part, start in zip(frame.parts, _starts(sizes), strict=False):
                file.seek(start)
                file.write(part)
            file.flush()
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file.fileno()))
            sent = self._socket.sendmsg([data], [rights], QUIETLY)  # `send_fds` drops its flags
        if sent < len(data):
            self._socket.sendall(data[sent:], QUIETLY)


def _whole_frames(pending: bytearray, descriptors: deque[int]) -> Iterator[Frame]:
    while len(pending) >= _HEADER.size:
        kind, number, length, shared = _HEADER.unpack_from(pending)
        if len(pending) < (end := _HEADER.size + length):
            return
        body = pending[_HEADER.size : end]
        del pending[:end]
        if shared:
            yield Frame(kind, number, _mapped(descriptors.popleft(), struct.unpack(f"={shared}Q", body)))
        else:
            yield Frame(kind, number, [memoryview(body)])


def _size(item: Frame | bytes) -> int:
    return len(item) if isinstance(item, bytes) else item.size


def _mapped(descriptor: int, sizes: Sequence[int]) -> list[memoryview]:
    """Views of a frame's parts, which keep it mapped while they live. Closes the descriptor."""
    starts = _starts(sizes)
    length = starts[-2] + sizes[-1]
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    os.close(descriptor)
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    # ctypes keeps every array type that it makes, so lengths are rounded to a few.
    block = (ctypes.c_char * (1 << length.bit_length())).from_address(address)
    weakref.finalize(block, _libc.munmap, address, length).atexit = False
    whole = memoryview(block).cast("B")
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
