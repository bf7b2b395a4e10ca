"""Starts child processes, watches them, and restarts them. It knows nothing of tensors or servables."""

import asyncio
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from io import FileIO
from pathlib import Path
from time import monotonic
from typing import Any

from tensorgate.core import footprint
from tensorgate.errors import ConfigError
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Heartbeat, Resident, Startup

log = logging.getLogger(__name__)

FIRST_DELAY_S = 0.5
MAX_DELAY_S = 30.0
STEADY_S = 60.0
"""A child that serves this long clears the record of those before it."""
RELOAD_PATIENCE = 10
"""A restart may take this many times as long as the first start, or `hang_s` if that is more."""
STOP_WAIT_S = 10.0
"""How long a child has to close its resident."""
STACKS_WAIT_S = 2.0
"""How long a hung child has to write its stacks."""
_STEP_S = 0.01
_PROGRAM = "from tensorgate.isolation.resident import main; main()"
_BORROWING = (
    "import os, pathlib, sys; sys.path += os.environ.pop('TENSORGATE_SERVER_PATH').split(os.pathsep); "
    "sys.modules.setdefault('pathlib._local', pathlib); "  # where Python 3.13 alone pickles a Path from
)


class Supervisor:
    """Keeps one `Resident` alive in a child process, and replaces the child when it dies or hangs.

    In the child, `build(link)` makes the resident, so `build` must be picklable. `host` makes, for the life
    of each child, an object that the child may call through that link. The constructor blocks until the first
    child is ready, and raises what `build` raised there.
    """

    link: Link
    """To the latest child that started. While that one is dead, calls raise `Unavailable`."""

    def __init__(
        self,
        name: str,
        build: Callable[[Link], Resident],
        hang_s: float,
        host: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_report: Callable[[Any], None] = lambda report: None,
    ) -> None:
        self._name = name
        self._build = build
        self._hang_s = hang_s
        self._host = host
        self._on_report = on_report
        self._process: Process | None = None
        self._closing = asyncio.Event()
        self._started: Future[None] = Future()
        self._start_limit_s = math.inf
        self._thread = threading.Thread(target=self._run, name="tensorgate-supervisor", daemon=True)
        self._thread.start()
        self._started.result()

    def close(self) -> None:
        """Let the resident close, and wait until its process has gone."""
        with suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._stop)
        self._thread.join()

    def _stop(self) -> None:
        self._closing.set()
        if self._process:
            self._process.stop()

    def _run(self) -> None:
        try:
            asyncio.run(self._supervise())
        except BaseException as error:
            self._started.set_exception(error)

    async def _supervise(self) -> None:
        self._loop = asyncio.get_running_loop()
        await keep_alive(f"the process of {self._name}", self._run_child, self._started.done, self._closing)

    async def _run_child(self) -> tuple[str, float]:
        """What ended it, and for how long it had served."""
        began = monotonic()
        with self._host() as host:
            self._process = process = Process(self._name, self._build, host, self._hang_s, self._on_report)
            fate = "did not start"
            try:
                await process.start(self._start_limit_s)
                self.link, ready = process.link, monotonic()
                log.info("%s is running in process %d", self._name, process.pid)
                if not self._started.done():
                    self._start_limit_s = max(self._hang_s, RELOAD_PATIENCE * (ready - began))
                    self._started.set_result(None)
                fate = await process.watch()
                return fate, monotonic() - ready
            finally:
                await process.kill(f"the process of {self._name} {fate}; retry once it has restarted")


async def keep_alive(
    name: str,
    run: Callable[[], Awaitable[tuple[str, float]]],
    has_started: Callable[[], bool],
    stopping: asyncio.Event,
) -> None:
    """Run one child after another, until `stopping`. It raises if one fails before `has_started`.

    `run` lasts for the life of one child, and returns what ended it and for how long it had served.
    """
    backoff = Backoff()
    while not stopping.is_set():
        try:
            fate, served_s = await run()
        except Exception as error:
            if not has_started():
                raise
            fate, served_s = f"could not be restarted: {error}", 0.0
        if stopping.is_set():
            return
        if not has_started():
            raise ConfigError(f"{name} {fate} while the server was starting")
        log.error("%s %s; restarting it in %g s", name, fate, delay := backoff.after(served_s))
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), delay)


class Backoff:
    """The delay before each restart. The first is immediate, and the waits after it double."""

    def __init__(self) -> None:
        self._next_s = 0.0

    def after(self, served_s: float) -> float:
        """The wait before replacing a child that served this long."""
        delay = 0.0 if served_s > STEADY_S else self._next_s
        self._next_s = min(MAX_DELAY_S, 2 * delay or FIRST_DELAY_S)
        return delay


def log_here(record: logging.LogRecord) -> None:
    logging.getLogger(record.name).handle(record)


def share_log_levels() -> None:
    """Tell every child of a change to the loggers' levels."""
    for process in _started.copy():
        process.link.note(_log_levels())


def _log_levels() -> dict[str, int]:
    return {name: logging.getLogger(name).getEffectiveLevel() for name in ("", "tensorgate")}


_started: set["Process"] = set()


class Process:
    """One child process, as its parent sees it: `start` it, `watch` it until it ends, and then `kill` it.

    Make it on the event loop of a thread that outlives it, since Linux kills the child when that thread ends.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Link], Resident],
        host: object,
        hang_s: float,
        on_report: Callable[[Any], None] = lambda report: None,
        on_log: Callable[[logging.LogRecord], None] = log_here,
        descriptors: Sequence[int] = (),
        python: Path | None = None,
    ) -> None:
        """The child inherits `descriptors`, under the same numbers. It runs on `python`, or on ours."""
        self._hang_s = hang_s
        self._on_log = on_log
        self._heartbeat_s = min(1.0, hang_s / 4)
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._heartbeat: Heartbeat | None = None
        self._failure: BaseException | None = None
        self._connected = True
        self._stopping = False
        self._fate: str | None = None
        self._silent_s = 0.0
        self.hung = False
        """Whether `kill` first asks for its threads' stacks."""

        ours, theirs = socket.socketpair()
        # Python writes stacks a word at a time. On the standard error, they would mix with the log's lines.
        self._stacks, their_stacks = _pipe()
        with theirs, their_stacks:
            self._popen = _spawn(name, theirs.fileno(), their_stacks.fileno(), descriptors, python)
        self.pid = self._popen.pid
        footprint.children.add(self._popen)
        self.link = Link(ours, 0, self._loop)
        self.link.serve(host)
        self._build = build
        self._reader = threading.Thread(target=self._listen, name="tensorgate-reader", daemon=True)
        self._reader.start()

    async def start(self, limit_s: float) -> None:
        """Returns once the resident is built, and raises if it cannot be."""
        self.link.note(Startup(self._build, self._heartbeat_s, _log_levels()))
        _started.add(self)
        while self._heartbeat is None:
            if self._failure:
                raise self._failure
            if self._stopping or self._fate or self._silent_s > limit_s:
                raise ConfigError(f"its process was still loading after {self._silent_s:.0f} s")
            if not self._alive() and not await self._read_to_end():
                raise ConfigError(f"its process {await self._exit_reason()} while loading")
            await self._tick()

    async def watch(self) -> str:
        """Returns what ended the child's service."""
        while not self._stopping:
            if self._fate:
                return self._fate
            if not self._alive():
                return await self._exit_reason()
            if self._silent_s > self._hang_s:
                return self._hung(f"gave no sign of life for {self._hang_s:g} s")
            if self._heartbeat and self._heartbeat.busy_s > self._hang_s:
                return self._hung(f"spent over {self._hang_s:g} s on one run")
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

    def end(self, fate: str) -> None:
        """Have `watch` return this now, with no time for the child to close."""
        self._fate = self._fate or fate
        self._changed.set()

    async def kill(self, reason: str) -> None:
        """Kill whatever is left, with any processes that it started, and fail its calls."""
        _started.discard(self)
        if self.hung:
            self._popen.send_signal(signal.SIGUSR1)
            await self._exit(STACKS_WAIT_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._log_stacks()
        await self._read_to_end()
        self.link.fail(reason)
        await self._exit(STOP_WAIT_S)

    def _alive(self) -> bool:
        return self._connected and self._popen.poll() is None

    async def _tick(self) -> None:
        """Silence is counted in ticks, so that time for which the parent was suspended does not count."""
        try:
            await asyncio.wait_for(self._changed.wait(), self._heartbeat_s)
        except TimeoutError:
            self._silent_s += self._heartbeat_s
        self._changed.clear()

    async def _read_to_end(self) -> bool:
        """Read what a dead child had sent, and say whether that settles its start."""
        await asyncio.to_thread(self._reader.join, 0.5)
        self.link.frames.end()  # a process that it forked may hold the socket open
        await asyncio.to_thread(self._reader.join)
        return bool(self._heartbeat or self._failure)

    async def _exit(self, wait_s: float) -> int | None:
        for _ in range(int(wait_s / _STEP_S)):
            if self._popen.poll() is not None:
                break
            await asyncio.sleep(_STEP_S)
        return self._popen.returncode

    async def _exit_reason(self) -> str:
        code = await self._exit(3.0)
        if code is None:
            return "lost its connection"
        if code >= 0:
            return f"exited with code {code}"
        return f"died of signal {-code} ({signal.strsignal(-code)})"

    def _hung(self, how: str) -> str:
        self.hung = True
        return f"{how} and was killed"

    def _log_stacks(self) -> None:
        with self._stacks:
            stacks = self._stacks.read()
        if stacks:
            log.warning("process %d ended here:\n%s", self.pid, stacks.decode(errors="replace").rstrip())

    def _listen(self) -> None:
        try:
            self.link.listen(self._on_note)
        finally:
            self._connected = False
            self._loop.call_soon_threadsafe(self._changed.set)

    def _on_note(self, note: logging.LogRecord | Heartbeat | Exception) -> None:
        if isinstance(note, logging.LogRecord):
            self._on_log(note)
            return
        if isinstance(note, Heartbeat):
            self._on_report(note.report)
            self._heartbeat, self._silent_s = note, 0.0
        else:
            self._failure = note
        self._loop.call_soon_threadsafe(self._changed.set)


def _pipe() -> tuple[FileIO, FileIO]:
    """Its reader and its writer, neither of which ever waits."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    return FileIO(reader), FileIO(writer, "w")


def _spawn(
    name: str, connection: int, stacks: int, others: Sequence[int], python: Path | None
) -> subprocess.Popen[bytes]:
    """In a process group of its own, which a terminal's Ctrl-C does not reach. `name` is there for `ps`.

    A session of its own would do too, but Linux may weigh niceness only within a session.
    """
    path = [entry or os.curdir for entry in sys.path]
    program, env = (
        _PROGRAM,
        os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    if python:  # its own library and packages come first
        library = Path(os.__file__).parent
        packages = [each for each in path if Path(each) not in (library, library / "lib-dynload")]
        program = _BORROWING + program
        env |= {"TENSORGATE_SERVER_PATH": os.pathsep.join(packages), "PYTHONPATH": "", "PYTHONHOME": ""}
        env["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    return subprocess.Popen(
        [python or sys.executable, "-P", "-u", "-c", program, str(connection), str(stacks), name],
        stdin=subprocess.DEVNULL,
        pass_fds=[connection, stacks, *others],
        process_group=0,
        env=env,
    )
