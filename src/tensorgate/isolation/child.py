"""The program that a supervised child runs: build one object, serve it, and report until told to stop."""

import asyncio
import ctypes
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import uvloop

from tensorgate.core import signals
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Failed, Order, Pulse, Resident

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    if sys.platform == "linux":  # works even while native code holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signals.keep_handlers_from_forks()
    for number in signals.STOPPING:
        signal.signal(number, lambda *_: None)  # one sent to a whole service must leave it time to drain
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(descriptor, False)

    loop = uvloop.new_event_loop()
    link = Link(socket.socket(fileno=descriptor), 1, loop)
    notes: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(link, notes.put), name="tensorgate-reader", daemon=True).start()
    try:
        order: Order = notes.get()
        _forward_logs(link, order)
        link.target = resident = order.build(link)
        link.note(Pulse(0, resident.report()))
    except BaseException as error:
        link.note(Failed(error))
    else:
        loop.run_until_complete(_live(link, resident, order.pulse_s, notes.get))
    link.flush(5)
    os._exit(0)  # threads that the resident started must not keep the process


async def _live(link: Link, resident: Resident, pulse_s: float, wait_for_stop: Callable[[], Any]) -> None:
    def close_when_told() -> None:
        wait_for_stop()
        try:
            resident.close()
        except Exception:
            logging.getLogger("tensorgate.isolation").exception("a model's process did not close cleanly")

    closed = asyncio.ensure_future(asyncio.to_thread(close_when_told))
    while not closed.done():
        await asyncio.wait([closed], timeout=pulse_s)
        link.note(Pulse(resident.busy_s(), resident.report()))


def _listen(link: Link, on_note: Callable[[Any], None]) -> None:
    try:
        link.listen(on_note)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os.killpg(0, signal.SIGKILL)  # the parent has gone; this process leads a group of its own


class _Forwarder(logging.Handler):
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


def _forward_logs(link: Link, order: Order) -> None:
    logging.getLogger().addHandler(_Forwarder(link))
    for name, level in order.log_levels.items():
        logging.getLogger(name).setLevel(level)


if __name__ == "__main__":
    main(int(sys.argv[1]))
