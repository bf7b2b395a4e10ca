"""One life of a child process, as its parent sees it."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tensorgate.core import footprint
from tensorgate.errors import ConfigError
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Failed, Order, Pulse, Resident

STOP_WAIT_S = 10.0
"""How long a child has to close its resident."""
_STEP_S = 0.01


def log_here(record: logging.LogRecord) -> None:
    logging.getLogger(record.name).handle(record)


class Process:
    """Make it on a thread that outlives it: Linux kills the child when that thread ends."""

    def __init__(
        self,
        name: str,
        build: Callable[[Link], Resident],
        host: object,
        hang_s: float,
        on_report: Callable[[Any], None],
        on_log: Callable[[logging.LogRecord], None] = log_here,
        descriptors: Sequence[int] = (),
    ) -> None:
        """The child inherits `descriptors`, under the same numbers."""
        self._hang_s = hang_s
        self._on_log = on_log
        self._pulse_s = min(1.0, hang_s / 4)
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._pulse: Pulse | None = None
        self._failure: BaseException | None = None
        self._connected = True
        self._stopping = False
        self._silent_s = 0.0

        ours, theirs = socket.socketpair()
        with theirs:
            self._popen = _spawn(name, theirs.fileno(), descriptors)
        self.pid = self._popen.pid
        footprint.children.add(self._popen)
        self.link = Link(ours, 0, self._loop)
        self.link.target = host
        self._build = build
        self._reader = threading.Thread(target=self._listen, name="tensorgate-reader", daemon=True)
        self._reader.start()

    async def start(self, limit_s: float) -> None:
        """Returns once the resident is built, and raises if it cannot be."""
        levels = {name: logging.getLogger(name).getEffectiveLevel() for name in ("", "tensorgate")}
        self.link.note(Order(self._build, self._pulse_s, levels))
        while self._pulse is None:
            if self._failure:
                raise self._failure
            if self._stopping or self._silent_s > limit_s:
                raise ConfigError(f"its process was still loading after {self._silent_s:.0f} s")
            if not self._alive() and not await self._last_words():
                raise ConfigError(f"its process {await self._fate()} while loading")
            await self._tick()

    async def watch(self) -> str:
        """Returns what ended the child's service."""
        while not self._stopping:
            if not self._alive():
                return await self._fate()
            if self._silent_s > self._hang_s:
                return await self._hung(f"gave no sign of life for {self._hang_s:g} s")
            if self._pulse and self._pulse.busy_s > self._hang_s:
                return await self._hung(f"spent over {self._hang_s:g} s on one run")
            await self._tick()
        self.link.note(None)
        await self._exit(self._stop_wait_s)
        return "was stopped"

    def limit_silence(self, hang_s: float) -> None:
        """Replace the limit, counting from now."""
        self._hang_s, self._silent_s = hang_s, 0.0

    def stop(self, extra_s: float = 0.0) -> None:
        """`extra_s` adds to the time that it has."""
        self._stop_wait_s = STOP_WAIT_S + extra_s
        self._stopping = True
        self._changed.set()

    async def bury(self, reason: str) -> None:
        """Kill whatever is left, with any processes that it started, and fail its calls."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        await self._last_words()
        self.link.fail(reason)
        await self._exit(STOP_WAIT_S)

    def _alive(self) -> bool:
        return self._connected and self._popen.poll() is None

    async def _tick(self) -> None:
        """Silence is counted in ticks, so that time for which the parent was suspended does not count."""
        try:
            await asyncio.wait_for(self._changed.wait(), self._pulse_s)
        except TimeoutError:
            self._silent_s += self._pulse_s
        self._changed.clear()

    async def _last_words(self) -> bool:
        """Read what a dead child had sent, and say whether that settles its start."""
        await asyncio.to_thread(self._reader.join, 0.5)
        self.link.end()  # a process that it forked may hold the socket open
        await asyncio.to_thread(self._reader.join)
        return bool(self._pulse or self._failure)

    async def _exit(self, wait_s: float) -> int | None:
        for _ in range(int(wait_s / _STEP_S)):
            if self._popen.poll() is not None:
                break
            await asyncio.sleep(_STEP_S)
        return self._popen.returncode

    async def _fate(self) -> str:
        code = await self._exit(1.0)
        if code is None:
            return "lost its connection"
        return (
            f"exited with code {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
        )

    async def _hung(self, how: str) -> str:
        self._popen.send_signal(signal.SIGUSR1)  # it prints the stack of every thread
        await self._exit(0.1)
        return f"{how} and was killed"

    def _listen(self) -> None:
        try:
            self.link.listen(self._on_note)
        finally:
            self._connected = False
            self._loop.call_soon_threadsafe(self._changed.set)

    def _on_note(self, note: logging.LogRecord | Pulse | Failed) -> None:
        if isinstance(note, logging.LogRecord):
            self._on_log(note)
            return
        if isinstance(note, Pulse):
            self._on_report(note.report)
            self._pulse, self._silent_s = note, 0.0
        else:
            self._failure = note.error
        self._loop.call_soon_threadsafe(self._changed.set)


def _spawn(name: str, descriptor: int, others: Sequence[int]) -> subprocess.Popen[bytes]:
    """In a session of its own, where a terminal's Ctrl-C does not reach it. `name` is there for `ps`."""
    path = os.pathsep.join(entry or os.curdir for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "tensorgate.isolation.child", str(descriptor), name],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor, *others],
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
