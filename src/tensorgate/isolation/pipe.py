"""Carries batches to a thread of a runner process and back, in shared memory that is used again and again."""

import mmap
import os
import select
import socket
import struct
import weakref
from contextlib import suppress
from typing import Any, Self

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.isolation.channel import load
from tensorgate.isolation.frames import QUIETLY, anonymous_file

_FIRST_SIZE = 64 * 1024
_SLOW_COPY_BYTES = 256 * 1024
"""From this size a copy lets go of the GIL. For less, getting it back would take longer than the copy."""
_WORD = struct.Struct("=Q")
_END, _STARTED, _FINISHED, _SPENT_NS, _FIRST_RECORD = range(0, 40, _WORD.size)


class Pipe:
    """One end of a socket and a shared buffer, which two threads use in turns.

    The server writes a batch and wakes the runner, which appends a result for each request and wakes the
    server. The buffer outlives a runner that dies, and shows which requests it had started and finished.
    Values are copied out of the buffer, so they are the reader's to keep. A pipe closes with its last
    reference, which lets any thread `abort` it at any time.
    """

    def __init__(self, connection: socket.socket, memory: int) -> None:
        """It takes over the socket and the descriptor of the memory."""
        weakref.finalize(self, _close, connection, memory).atexit = False
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._memory = memory
        self._view = memoryview(mmap.mmap(memory, 0))

    @classmethod
    def connect(cls, listener: socket.socket) -> Self:
        """A new pipe, whose other end goes to the process that calls `accept` on the listener's pair."""
        with anonymous_file() as file:
            file.truncate(_FIRST_SIZE)
            ours, theirs = socket.socketpair()
            with theirs:
                pipe = cls(ours, os.dup(file.fileno()))
                rights = struct.pack("2i", theirs.fileno(), file.fileno())
                listener.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], QUIETLY)
        return pipe

    @classmethod
    def accept(cls, listener: socket.socket) -> Self:
        _, (connection, memory), *_ = socket.recv_fds(listener, 1, 2)
        for descriptor in (connection, memory):
            os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=connection), memory)

    @property
    def size(self) -> int:
        return len(self._view)

    @property
    def running(self) -> slice:
        """Which requests of the batch have started and not finished."""
        return slice(self._word(_FINISHED), self._word(_STARTED))

    @property
    def spent_s(self) -> float:
        """How long the runner itself took over the batch."""
        return self._word(_SPENT_NS) / 1e9

    def mark_spent(self, seconds: float) -> None:
        _WORD.pack_into(self._view, _SPENT_NS, int(seconds * 1e9))

    def put_batch(self, parts: list[memoryview]) -> None:
        struct.pack_into("=4Q", self._view, _END, _FIRST_RECORD, 0, 0, 0)
        self._append(parts)
        self._results_at = self._word(_END)

    def get_batch(self) -> Any:
        return self._read(_FIRST_RECORD)[0]

    def mark_started(self, count: int) -> None:
        _WORD.pack_into(self._view, _STARTED, count)

    def put_result(self, parts: list[memoryview]) -> None:
        self._append(parts)
        _WORD.pack_into(self._view, _FINISHED, self._word(_FINISHED) + 1)

    def get_results(self, count: int) -> list[Any]:
        results, at = [], self._results_at
        if (size := self._word(_END) - at) > _FIRST_SIZE:  # their copies, and the buffer's new mapping
            headroom.take(2 * size, size)
        for _ in range(count):
            result, at = self._read(at)
            results.append(result)
        return results

    def wake(self) -> None:
        with suppress(ConnectionError):  # `wait` will say so
            self._socket.send(b".", QUIETLY)

    def wait(self) -> bool:
        """For the other end's `wake`. False if that end has gone, or the pipe was aborted."""
        try:
            return bool(self._socket.recv(1))
        except ConnectionError:
            return False

    def is_woken(self, wait_s: float) -> bool:
        """Whether `wait` would return at once, now or within this time."""
        return bool(self._poll.poll(wait_s * 1000))

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _word(self, at: int) -> int:
        value: int = _WORD.unpack_from(self._view, at)[0]
        return value

    def _append(self, parts: list[memoryview]) -> None:
        """A record is the number of its parts, their sizes, and their bytes."""
        sizes = [part.nbytes for part in parts]
        start = self._word(_END)
        at = start + _WORD.size * (1 + len(sizes))
        if (end := at + sum(sizes)) > len(self._view):
            os.ftruncate(self._memory, max(end + end // 4, os.fstat(self._memory).st_size))
            self._view = memoryview(mmap.mmap(self._memory, 0))
        struct.pack_into(f"={1 + len(sizes)}Q", self._view, start, len(sizes), *sizes)
        for part, size in zip(parts, sizes, strict=True):
            _copy(self._view[at : (at := at + size)], part)
        _WORD.pack_into(self._view, _END, end)

    def _read(self, at: int) -> tuple[Any, int]:
        """The value of the record there, and where the next begins."""
        if self._word(_END) > len(self._view):  # the other end has made it larger
            self._view = memoryview(mmap.mmap(self._memory, 0))
        sizes = struct.unpack_from(f"={self._word(at)}Q", self._view, at + _WORD.size)
        at += _WORD.size * (1 + len(sizes))
        parts = [self._view[at : (at := at + sizes[0])]]  # the pickle, which is only read
        for size in sizes[1:]:
            parts.append(np.empty(size, np.uint8).data)
            _copy(parts[-1], self._view[at : (at := at + size)])
        return load(parts), at


def _copy(target: memoryview, source: memoryview) -> None:
    if source.nbytes < _SLOW_COPY_BYTES:
        target[:] = source
    else:
        np.copyto(np.asarray(target), np.asarray(source))


def _close(connection: socket.socket, memory: int) -> None:
    connection.close()
    os.close(memory)
