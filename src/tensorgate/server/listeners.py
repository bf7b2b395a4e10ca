"""Finds the sockets that h2corn and grpcio listen on, which neither will show. That takes Linux."""

import os
import socket
from contextlib import ExitStack, suppress

from tensorgate.config.server import address


def listeners() -> dict[int, str]:
    """The address of each of this process's listening TCP sockets, by descriptor."""
    found = {}
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError), ExitStack() as borrowing:
                borrowed = socket.socket(fileno=descriptor)
                borrowing.callback(borrowed.detach)
                is_tcp = borrowed.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found[descriptor] = address(*borrowed.getsockname()[:2])
    return found
