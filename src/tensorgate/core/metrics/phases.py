"""Where a call's time went, worked out from the marks that were left in it."""

from tensorgate.core.servable import Call

TIMING_HEADER = b"x-server-timing"
"""A request that has it, with any value, is told its phases."""


def phases(call: Call, ended: float) -> dict[str, float]:
    """The seconds of each phase that the call reached, in order. They add up to the whole."""
    marks = {"receive": call.received} if call.received else {}
    if call.load_s:
        marks["load"] = (call.received or call.began) + call.load_s
    if not call.entered:
        marks["decode"] = ended
    elif call.ran:
        arrived, started, finished = call.ran
        is_direct = call.cheap and not call.left  # else a wrapper may have tokenized before the run
        marks |= {"decode": call.entered if is_direct else arrived, "queue": started}
        marks |= {"run": finished, "encode": ended} if call.cheap or call.left else {"run": ended}
    else:
        marks["decode"] = call.entered
        if call.batch:
            marks["queue"] = call.batch[2]
        if not call.batch or call.batch[2] < ended:
            marks |= {"run": call.left, "encode": ended} if call.left else {"run": ended}
    seconds, since = {}, call.began
    for name, mark in marks.items():
        until = min(max(since, mark), ended)
        seconds[name], since = until - since, until
    return seconds


def server_timing(call: Call, now: float) -> bytes:
    """The value of a `Server-Timing` header."""
    seconds = phases(call, now) | {"total": now - call.began}
    return ", ".join(f"{name};dur={1000 * each:.3f}" for name, each in seconds.items()).encode()
