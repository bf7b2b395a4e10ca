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

from tensorgate.core.anonymous_file import anonymous_file
from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Array
from tensorgate.isolation.channel import load
from tensorgate.isolation.frames import ALIGNMENT, QUIETLY

_FIRST_SIZE = 64 * 1024
_SLOW_COPY_BYTES = 256 * 1024
"""From this size a copy lets go of the GIL. For less, getting it back would take longer than the copy."""
_WORD = struct.Struct("=Q")
_END, _STARTED, _FINISHED, _SPENT_NS, _BATCH_LENT, _RESULTS_LENT, _FIRST_RECORD = range(0, 56, _WORD.size)
MAX_LOANS = 16
"""In a process. Whatever keeps arrays for good soon gets copies, and holds no more buffers than this."""
_loans: set[object] = set()


class Pipe:
    """One end of a socket and a shared buffer, which two threads use in turns.

    The server writes a batch and wakes the runner, which appends a result for each request and wakes the
    server. The buffer outlives a runner that dies, and shows which requests it had started and finished.
    Values are the reader's to keep. They are copied out of the buffer, unless it asks to `borrow`: large
    arrays are then views, and the pipe is not `free` for another batch while any of them lives. A pipe closes
    with its last reference, which lets any thread `abort` it at any time.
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
        return max(len(self._view), self.used)

    @property
    def used(self) -> int:
        """By the last batch and its results."""
        return self._word(_END)

    @property
    def free(self) -> bool:
        return not (self._word(_BATCH_LENT) or self._word(_RESULTS_LENT))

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

    def get_batch(self, borrow: bool = False) -> Any:
        return self._read(_FIRST_RECORD, _BATCH_LENT if borrow else None)[0]

    def mark_started(self, count: int) -> None:
        _WORD.pack_into(self._view, _STARTED, count)

    def put_result(self, parts: list[memoryview]) -> None:
        self._append(parts)
        _WORD.pack_into(self._view, _FINISHED, self._word(_FINISHED) + 1)

    def get_results(self, count: int, borrow: bool = False) -> list[Any]:
        results, at = [], self._results_at
        if (size := self._word(_END) - at) > _FIRST_SIZE:  # their copies, and the buffer's new mapping
            headroom.take(2 * size, size)
        for _ in range(count):
            result, at = self._read(at, _RESULTS_LENT if borrow else None)
            results.append(result)
        return results

    def fileno(self) -> int:
        """It is readable when `wait` would return."""
        return self._socket.fileno()

    def wake(self) -> None:
        with suppress(ConnectionError):  # `wait` will say so
            self._socket.send(b".", QUIETLY)

    def wait(self) -> bool:
        """For the other end's `wake`. False if that end has gone, or the pipe was aborted."""
        while True:
            try:
                return bool(self._socket.recv(1))
            except BlockingIOError:  # an event loop that has watched the socket leaves it so
                self._poll.poll()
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
        if (end := at + sum(sizes) + ALIGNMENT * (len(sizes) - 1)) > len(self._view):
            os.ftruncate(self._memory, max(end + end // 4, os.fstat(self._memory).st_size))
            self._view = memoryview(mmap.mmap(self._memory, 0))
        struct.pack_into(f"={1 + len(sizes)}Q", self._view, start, len(sizes), *sizes)
        self._view[at : (at := at + sizes[0])] = parts[0]
        for part in parts[1:]:
            at += -at % ALIGNMENT
            _copy(self._view[at : (at := at + part.nbytes)], part)
        _WORD.pack_into(self._view, _END, at)

    def _read(self, at: int, loan: int | None) -> tuple[Any, int]:
        """The value of the record there, and where the next begins."""
        if self._word(_END) > len(self._view):  # the other end has made it larger
            self._view = memoryview(mmap.mmap(self._memory, 0))
        sizes = struct.unpack_from(f"={self._word(at)}Q", self._view, at + _WORD.size)
        at += _WORD.size * (1 + len(sizes))
        parts = [self._view[at : (at := at + sizes[0])]]  # the pickle, which is only read
        lent = self._lend(loan) if loan and len(sizes) > 1 else None
        for size in sizes[1:]:
            at += -at % ALIGNMENT
            if lent is None:
                parts.append(np.empty(size, np.uint8).data)
                _copy(parts[-1], self._view[at : at + size])
            else:
                parts.append(lent[at : at + size].data)
            at += size
        return load(parts), at

    def _lend(self, flag: int) -> Array | None:
        """The buffer as an array, of which all that is lent is a view. The flag is set while it lives."""
        if len(_loans) >= MAX_LOANS or self._word(flag):
            return None
        whole = np.frombuffer(self._view, np.uint8)
        _loans.add(loan := object())
        _WORD.pack_into(self._view, flag, 1)
        weakref.finalize(whole, _end_loan, loan, self._view, flag).atexit = False
        return whole


def _end_loan(loan: object, view: memoryview, flag: int) -> None:
    _loans.discard(loan)
    _WORD.pack_into(view, flag, 0)


def _copy(target: memoryview, source: memoryview) -> None:
    if source.nbytes < _SLOW_COPY_BYTES:
        target[:] = source
    else:
        np.copyto(np.asarray(target), np.asarray(source))


def _close(connection: socket.socket, memory: int) -> None:
    connection.close()
    os.close(memory)
