"""The object that lives in a supervised child, and the program that the child runs to build and serve it."""

import asyncio
import ctypes
import faulthandler
import fcntl
import logging
import os
import signal
import socket
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import uvloop

from tensorgate.core import signals
from tensorgate.core.scheduling.threads import OwnThread
from tensorgate.isolation.link import Link

_PR_SET_PDEATHSIG = 1


class Resident:
    """The base class of an object that a `Supervisor` keeps alive in a child process.

    Subclasses add coroutines and async generators, which the parent calls through a `Link`. Those run on the
    child's event loop, as do `busy_s` and `report`, so blocking work belongs on threads.
    """

    lends_main_thread = False
    """Whether the loop gets another thread, so that the main one is free to be `OwnThread.main`."""

    def busy_s(self) -> float:
        """How long the oldest piece of work on a thread has been running."""
        return 0.0

    def report(self) -> Any:
        """Goes to the parent once the resident is built, and then with every heartbeat."""

    def close(self) -> None:
        """Called off the event loop, before an orderly exit."""


class Startup(NamedTuple):
    """The parent's first note. A later one holds new log levels, or else means stop."""

    build: Callable[[Link], Resident]
    heartbeat_s: float
    log_levels: dict[str, int]


class Heartbeat(NamedTuple):
    """The child's usual note. Its others are log records, and the error if the resident cannot be built."""

    busy_s: float
    report: Any


def main() -> None:
    if sys.platform == "linux":  # works even while native code holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signals.keep_handlers_from_forks()
    for number in signals.STOPPING:
        signal.signal(number, lambda *_: None)  # one sent to a whole service must leave it time to drain
    with suppress(OSError), Path("/dev/tty").open("rb", 0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)  # or code could prompt there, and be suspended for it
    connection, stacks = descriptors = list(map(int, sys.argv[1:3]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks, all_threads=False)  # a client may be able to cause one crash after another
    faulthandler.register(signal.SIGUSR1, stacks, chain=True)  # the default action follows, and ends it

    link = Link(socket.socket(fileno=connection), 1, uvloop.new_event_loop())
    notes: SimpleQueue[Any] = SimpleQueue()

    def on_note(note: Any) -> None:
        (_set_levels if isinstance(note, dict) else notes.put)(note)

    threading.Thread(target=_listen, args=(link, on_note), name="tensorgate-reader", daemon=True).start()
    try:
        startup: Startup = notes.get()
        logging.getLogger().addHandler(_LogForwarder(link))
        _set_levels(startup.log_levels)
        link.serve(resident := startup.build(link))
        link.note(Heartbeat(0, resident.report()))
    except BaseException as error:
        link.note(error)
    else:
        work = partial(link.loop.run_until_complete, _serve(link, resident, startup.heartbeat_s, notes.get))
        if resident.lends_main_thread:
            OwnThread.main = OwnThread()
            threading.Thread(target=_exit_after, args=(work, link), name="tensorgate-loop").start()
            _exit_after(OwnThread.main.serve, link)
        _exit_after(work, link)
    _exit_after(lambda: None, link)


def _exit_after(work: Callable[[], Any], link: Link) -> None:
    try:
        work()
    except BaseException:  # the interpreter would wait for its threads, and the parent for `hang_s`
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    link.frames.flush(5)
    os._exit(0)  # threads that the resident started must not keep the process


def _set_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


async def _serve(
    link: Link, resident: Resident, heartbeat_s: float, wait_for_stop: Callable[[], Any]
) -> None:
    def close_when_told() -> None:
        wait_for_stop()
        try:
            resident.close()
        except Exception:
            logging.getLogger("tensorgate.isolation").exception("a model's process did not close cleanly")

    closed = asyncio.ensure_future(asyncio.to_thread(close_when_told))
    while not closed.done():
        await asyncio.wait([closed], timeout=heartbeat_s)
        link.note(Heartbeat(resident.busy_s(), resident.report()))


def _listen(link: Link, on_note: Callable[[Any], None]) -> None:
    try:
        link.listen(on_note)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os.killpg(0, signal.SIGKILL)  # the parent has gone; this process leads a group of its own


class _LogForwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logging.Formatter().format(record)  # fills in `message` and `exc_text`
            plain = {key: value for key, value in vars(record).items() if type(value) in (str, int, float)}
            self._link.note(logging.makeLogRecord(plain | {"msg": record.message}))
        except Exception:
            self.handleError(record)
