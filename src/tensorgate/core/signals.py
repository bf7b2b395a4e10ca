"""The signals that stop a server, and what becomes of them in a process that a model forks."""

import os
import signal
import threading
from functools import cache

STOPPING = (signal.SIGTERM, signal.SIGINT)


@cache
def keep_handlers_from_forks() -> None:
    """Call it in a process that handles `STOPPING`.

    A fork inherits the handlers, and the socket by which they wake the event loop. So a model's
    `multiprocessing` helper would outlive `terminate()`, and the server would stop in its place.
    """
    forking = threading.local()

    def hold() -> None:  # a signal may arrive before the fork has run any code
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number in STOPPING:
            signal.signal(number, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)
