"""Ordered messages over a Unix socket, each a few buffers. Sending never blocks."""

import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorgate.isolation import memory
from tensorgate.isolation.values import APART_BYTES

_HEADER = struct.Struct("=BQII")
"""The kind, the number, the length of what follows, and how many parts lie in shared memory instead."""
_QUIETLY = socket.MSG_NOSIGNAL
"""A program that embeds the server may not ignore SIGPIPE, which a write to a dead child raises."""


class Frame(NamedTuple):
    kind: int
    number: int
    parts: list[memoryview]

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.parts)


class Frames:
    """A small frame is written at once if it can be. The rest wait for a thread. Large ones are shared."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._changed = threading.Condition()
        self._waiting: deque[Frame | bytes] = deque()
        self._closed = False
        self.backlog = 0
        """The bytes that wait to be sent."""
        self._writer = threading.Thread(target=self._write, name="tensorgate-writer", daemon=True)
        self._writer.start()

    def send(self, frame: Frame) -> None:
        """Does nothing once the connection has ended."""
        item: Frame | bytes = frame
        if (size := frame.size) < APART_BYTES:
            item = _HEADER.pack(frame.kind, frame.number, size, 0) + frame.parts[0]
        with self._changed:
            if self._closed:
                return
            if isinstance(item, bytes) and not self._waiting:
                with suppress(OSError):
                    item = item[self._socket.send(item, socket.MSG_DONTWAIT | _QUIETLY) :]
                if not item:
                    return
            self._waiting.append(item)
            self.backlog += _size(item)
            self._changed.notify_all()

    def flush(self, wait_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not self._waiting, wait_s)

    def __iter__(self) -> Iterator[Frame]:
        """The frames that arrive, until either side ends the connection."""
        pending = bytearray()
        descriptors: deque[int] = deque()
        try:
            while True:
                data, arrived, flags, _ = socket.recv_fds(self._socket, 2 * APART_BYTES, 16)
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
            self._socket.sendall(item, _QUIETLY)
        else:
            self._write_shared(item)
        with self._changed:
            self.backlog -= _size(self._waiting.popleft())
            self._changed.notify_all()
        return True

    def _write_shared(self, frame: Frame) -> None:
        sizes = struct.pack(f"={len(frame.parts)}Q", *(part.nbytes for part in frame.parts))
        data = _HEADER.pack(frame.kind, frame.number, len(sizes), len(frame.parts)) + sizes
        descriptor = memory.share(frame.parts)
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            sent = self._socket.sendmsg([data], [rights], _QUIETLY)  # `send_fds` drops its flags
        finally:
            os.close(descriptor)
        if sent < len(data):
            self._socket.sendall(data[sent:], _QUIETLY)


def _whole_frames(pending: bytearray, descriptors: deque[int]) -> Iterator[Frame]:
    while len(pending) >= _HEADER.size:
        kind, number, length, shared = _HEADER.unpack_from(pending)
        if len(pending) < (end := _HEADER.size + length):
            return
        body = pending[_HEADER.size : end]
        del pending[:end]
        if shared:
            yield Frame(
                kind, number, memory.attach(descriptors.popleft(), struct.unpack(f"={shared}Q", body))
            )
        else:
            yield Frame(kind, number, [memoryview(body)])


def _size(item: Frame | bytes) -> int:
    return len(item) if isinstance(item, bytes) else item.size
