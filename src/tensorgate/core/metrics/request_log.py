"""Picks out the slow and the failed calls, keeps the latest of them, and writes them to the log."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter
from statistics import median
from time import monotonic
from typing import Any, Literal, NamedTuple

from tensorgate.core.metrics.phases import phases
from tensorgate.core.metrics.request_ids import as_word, request_id
from tensorgate.core.servable import Batch, Call
from tensorgate.errors import Code, Error, encodable

log = logging.getLogger("tensorgate.requests")

NEVER_SLOW_S = 0.02
SLOW_FACTOR = 5
"""A call is slow if it takes this many times the median of the latest calls of its kind to its model."""
LONG_S = 1.0
"""Or if it waits this long in a queue or for a load, or takes this long before there is a median."""
MIN_HISTORY, MAX_HISTORY = 5, 64
MAX_HISTORIES = 8192
PER_SECOND, BURST = 2, 50
"""How many calls of each kind one process records, unless it logs them all."""
KEPT = 100
"""Records of each kind in the list."""
MAX_UNWRITTEN = 10_000
GATHER_S = 0.05
MAX_PATH_BYTES = 200

Kind = Literal["slow", "failed", "rejected", "cancelled", "timed", "ok"]
Record = dict[str, Any]
"""What is known of one call, as docs/observability.md describes it. Nothing in it comes from its content."""

_OUR_FAULTS = {
    Code.UNKNOWN,
    Code.DEADLINE_EXCEEDED,
    Code.RESOURCE_EXHAUSTED,
    Code.INTERNAL,
    Code.UNAVAILABLE,
    Code.DATA_LOSS,
}
_ABOUT_ADDRESS = {Code.NOT_FOUND, Code.UNAVAILABLE, Code.UNAUTHENTICATED, Code.PERMISSION_DENIED}
"""Before a call has reached a model, these speak of its route, its key or the model's state."""


class RequestLogSettings(NamedTuple):
    everything: bool = False
    """Log every call."""
    slow_s: float | None = None
    """A call is slow if its answer, or a stream's first, takes longer. None goes by what is usual."""


class RequestLog:
    """Is told of every call that a client made, as it ends. An ordinary call costs it no formatting.

    A thread of its own writes the lines, so a log that blocks loses lines and holds up no call.
    """

    def __init__(self) -> None:
        self.configure(RequestLogSettings())
        self._waits = defaultdict[tuple[str, str], deque[float]](partial(deque, maxlen=MAX_HISTORY))
        self._rates = defaultdict[Kind, _RateLimit](_RateLimit)
        self._changed = threading.Condition()
        self._recent = defaultdict[Kind, deque[Record]](partial(deque, maxlen=KEPT))
        self._unwritten: list[Record] = []
        self._dropped = 0
        self._writer: threading.Thread | None = None
        self._closed = threading.Event()

    def configure(self, settings: RequestLogSettings) -> None:
        self.settings = settings
        usual = NEVER_SLOW_S if settings.slow_s is None else settings.slow_s
        self._ordinary_s = -1.0 if settings.everything else usual

    def ended(
        self,
        call: Call,
        method: str,
        path: bytes,
        status: int | None = None,
        error: Error | None = None,
        timed: bool = False,
        streamed: bool = False,
    ) -> None:
        """`status` is HTTP's, `error` is what the client was told, and `timed` that it wants the phases."""
        now = monotonic()
        wait = ((streamed and call.first_answer) or now) - call.began
        if wait > self._ordinary_s or error or call.code or timed:
            usual = self._usual(call)
            code = error.code if error else call.code or Code.OK
            if kind := self._admitted(self._kind(call, code, wait, usual, timed, now), now):
                record = _record(call, kind, f"{method[:20]} {as_word(path, MAX_PATH_BYTES).decode()}", now)
                record |= {"code": code.name, "status": status, "error": _harmless_text(error, call)}
                record["first_s"] = wait if streamed and call.first_answer else None
                record |= {"usual_s": usual, "skipped": self._rates[kind].take_skipped()}
                self.add([record])
            if code:
                return
        if call.model:
            self._waits[call.model, call.via.method].append(wait)

    def add(self, records: Iterable[Record]) -> None:
        with self._changed:
            for record in records:
                if record["kind"] != "ok":
                    self._recent[record["kind"]].append(record)
                if len(self._unwritten) < MAX_UNWRITTEN:
                    self._unwritten.append(record)
                else:
                    self._dropped += 1
            if self._writer is None:
                self._writer = threading.Thread(target=self._keep_writing, name="tensorgate-log", daemon=True)
                self._writer.start()
            self._changed.notify()

    def recent(self, model: str | None = None) -> list[Record]:
        """Newest first. It may block, and in a server of several processes it speaks for all."""
        with self._changed:
            found = [
                each for kept in self._recent.values() for each in kept if model in (None, each["model"])
            ]
        return sorted(found, key=itemgetter("time"), reverse=True)

    def close(self, wait_s: float = 1.0) -> None:
        """Write what remains."""
        with self._changed:
            self._closed.set()
            self._changed.notify()
        if self._writer:
            self._writer.join(wait_s)

    def write(self, records: Sequence[Record]) -> None:
        """It runs on the log's own thread."""
        for record in records:
            if record["kind"] != "timed" or self.settings.everything:
                level = logging.WARNING if record["kind"] == "failed" else logging.INFO
                log.log(level, "%s", _line(record), extra={"request": record})

    def _keep_writing(self) -> None:
        closed = False
        while not closed:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or self._closed.is_set())
                records, dropped, closed = self._unwritten, self._dropped, self._closed.is_set()
                self._unwritten, self._dropped = [], 0
            self.write(records)
            if dropped:
                log.warning("%d requests are not in the log, which was written too slowly", dropped)
            self._closed.wait(GATHER_S)

    def _usual(self, call: Call) -> float | None:
        if len(self._waits) > MAX_HISTORIES:  # of models that have come and gone
            self._waits.clear()
        waits = self._waits.get((call.model, call.via.method), ())
        return median(tuple(waits)) if len(waits) >= MIN_HISTORY else None

    def _kind(
        self, call: Call, code: Code, wait: float, usual: float | None, timed: bool, now: float
    ) -> Kind:
        if code is Code.CANCELLED:  # which is how a client ends a watch on the server's health
            return "cancelled" if call.model else "ok"
        if code:
            return "failed" if code in _OUR_FAULTS else "rejected"
        if call.model and call.via.infers and self._is_slow(call, wait, usual, now):
            return "slow"
        return "timed" if timed else "ok"

    def _is_slow(self, call: Call, wait: float, usual: float | None, now: float) -> bool:
        if self.settings.slow_s is not None:
            return wait > self.settings.slow_s
        if wait > (LONG_S if usual is None else max(NEVER_SLOW_S, SLOW_FACTOR * usual)):
            return True
        return wait > LONG_S and call.load_s + phases(call, now).get("queue", 0.0) > LONG_S

    def _admitted(self, kind: Kind, now: float) -> Kind | None:
        return kind if self.settings.everything or (kind != "ok" and self._rates[kind].admits(now)) else None


class _RateLimit:
    """A token bucket that counts its refusals."""

    def __init__(self) -> None:
        self._tokens, self._since, self._skipped = float(BURST), 0.0, 0

    def admits(self, now: float) -> bool:
        self._tokens, self._since = min(BURST, self._tokens + PER_SECOND * (now - self._since)), now
        admitted = self._tokens >= 1
        self._tokens -= admitted
        self._skipped += not admitted
        return admitted

    def take_skipped(self) -> int:
        skipped, self._skipped = self._skipped, 0
        return skipped


def _record(call: Call, kind: Kind, route: str, now: float) -> Record:
    own, in_body = request_id(call).decode(), as_word(call.id).decode()
    return {
        "id": own,
        "kserve_id": in_body if in_body not in ("", own) else None,
        "time": time.time() - (now - call.began),
        "kind": kind,
        "route": route,
        "model": call.model or None,
        "version": str(call.version) if call.model else None,
        "total_s": now - call.began,
        "phases": phases(call, now),
        "batch": _batch(call.batch),
        "nodes": [
            {"name": name, **node._asdict(), "batch": _batch(node.batch)}
            for name, node in sorted((call.nodes or {}).items(), key=lambda each: each[1].start_s)
        ],
    }


def _batch(batch: Batch | None) -> dict[str, int] | None:
    return {"requests": batch[0], "rows": batch[1]} if batch and batch[0] else None


def _harmless_text(error: Error | None, call: Call) -> str | None:
    """A message from a decoder or from a model may quote the request, so no such message is kept."""
    if error is None or call.model or error.code not in _ABOUT_ADDRESS:
        return None
    return encodable(str(error)[:300])


def _line(record: Record) -> str:
    words = ["request" if record["kind"] in ("ok", "timed") else f"{record['kind']} request"]
    words += [f"{record['id']}:", record["route"], str(record["status"] or ""), record["code"]]
    if record["model"]:
        words.append(f"model={record['model']!r} version={record['version']}")
    times = {"total": record["total_s"], "first": record["first_s"], **record["phases"]}
    times |= {"usual": record["usual_s"]} if record["kind"] == "slow" else {}
    times |= {f"node[{node['name']!r}]": node["total_s"] for node in record["nodes"]}
    words += [f"{name}={1000 * seconds:.2f}ms" for name, seconds in times.items() if seconds is not None]
    if batch := record["batch"]:
        words.append(f"batch={batch['requests']} rows={batch['rows']}")
    words += [f"{key}={record[key]}" for key in ("kserve_id", "skipped") if record[key]]
    if record["error"]:
        words.append(f"error={record['error']!r}")
    return " ".join(filter(None, words))
