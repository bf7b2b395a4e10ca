"""Notices HTTP/1.1 clients that hang up while they wait, which h2corn does not report.

h2corn owns the sockets, so we look at the process's descriptors instead. That takes Linux; elsewhere an
abandoned HTTP/1.1 request runs to its end.
"""

import asyncio
import os
import select
import socket
from collections.abc import Callable

SWEEP_S = 0.05
AVAILABLE = hasattr(select, "POLLRDHUP")

Ports = tuple[int, int]
"""The client's port and ours. Two connections may share them, which can only hide a hang-up."""


class HangUps:
    """Does nothing while no request waits."""

    def __init__(self) -> None:
        self._waiting: dict[Callable[[], None], Ports] = {}
        self._sweep_due = False

    def watch(self, on_hang_up: Callable[[], None], ports: Ports) -> None:
        self._waiting[on_hang_up] = ports
        self._schedule()

    def forget(self, on_hang_up: Callable[[], None]) -> None:
        self._waiting.pop(on_hang_up, None)

    def _schedule(self) -> None:
        if self._waiting and not self._sweep_due:
            self._sweep_due = True
            asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._sweep_due = False
        try:
            connected = _still_connected() if self._waiting else None
        except OSError:  # out of descriptors, or no /proc
            connected = None
        if connected is not None:
            for on_hang_up in [each for each, ports in self._waiting.items() if ports not in connected]:
                del self._waiting[on_hang_up]
                on_hang_up()
        self._schedule()


def _still_connected() -> set[Ports | None] | None:
    """None when no socket has been hung up on, which is the usual case and the quick one."""
    descriptors = set(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLRDHUP)
    hung = {descriptor for descriptor, events in poller.poll(0) if events & select.POLLRDHUP}
    return {_ports(descriptor) for descriptor in descriptors - hung} if hung else None


def _ports(descriptor: int) -> Ports | None:
    try:
        borrowed = socket.socket(fileno=descriptor)
    except OSError:
        return None
    try:
        is_tcp = borrowed.family in (socket.AF_INET, socket.AF_INET6)
        return (borrowed.getpeername()[1], borrowed.getsockname()[1]) if is_tcp else None
    except OSError:
        return None
    finally:
        borrowed.detach()
