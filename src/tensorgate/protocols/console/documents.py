"""The states and counters that the console shows. Reading them takes no lease, so it loads nothing."""

import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensorgate import __version__
from tensorgate.core.metrics.stats import FINE_BOUNDS, Stats, merged
from tensorgate.engine import ServerCore
from tensorgate.errors import Code, encodable
from tensorgate.repository.catalog import Entry, State, Status
from tensorgate.repository.versions import HeldBack

Document = dict[str, Any]

RETIRED_SHOWN = 3

_STATES = {
    State.LOADING: "loading",
    State.AVAILABLE: "ready",
    State.UNLOADING: "unloading",
    State.END: "retired",
}
_BEST_FIRST = ("ready", "dormant", "down", "loading", "failed", "held", "unloading")
_FAULTS = frozenset({Code.UNKNOWN, Code.INTERNAL, Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.DATA_LOSS})
"""The failures that a client cannot have caused by a wrong request."""
_VERSION_KEYS = frozenset(
    {"default", "serving", "settling", "labels", "version", "baseline", "previous", "draining", "rollback_to"}
)


def overview(engine: ServerCore) -> Document:
    """The counters only rise. The page keeps the history, and works out rates from two readings."""
    stats: defaultdict[str, dict[int, Stats]] = defaultdict(dict)
    for each in engine.stats():
        stats[each.name][each.version] = each
    clock = time.monotonic()
    entries = sorted(engine.catalog.entries.items())
    # With workers the parent answers, and it may have forgotten a name a moment sooner.
    rollouts = {state["name"]: state for state in engine.repository.rollouts()}
    return {
        "version": __version__,
        "ready": engine.can_answer(),
        "clock": clock,
        "host": zlib.crc32(socket.gethostname().encode()),  # tells the servers behind one address apart
        "buckets": {"first_s": FINE_BOUNDS[0], "growth": FINE_BOUNDS[1] / FINE_BOUNDS[0]},
        "memory": _memory(engine) if engine.residency else None,
        "servables": [
            _servable(engine, name, entry, stats[name]) | {"rollout": _with_exact_versions(rollouts[name])}
            for name, entry in entries
            if name in rollouts
        ],
    }


def _memory(engine: ServerCore) -> Document:
    """By way of the metrics, which add up the shares of several workers."""
    levels = {sample.name: sample.value for family in engine.process_metrics() for sample in family.samples}
    return {level: levels.get(f"tensorgate_memory_{level}_bytes") for level in ("used", "budget")}


def _servable(engine: ServerCore, name: str, entry: Entry, stats: Mapping[int, Stats]) -> Document:
    statuses = engine.catalog.statuses(name)
    forgotten = [status for status in statuses if status.state is State.END][:-RETIRED_SHOWN]
    versions = [
        _version(engine, entry, each, stats.get(each.version)) for each in statuses if each not in forgotten
    ]
    states = {version["state"] for version in versions}
    if entry.problem:
        states.add("failed")
    otherwise = "unloaded" if versions else "empty" if entry.scanned else "loading"
    description = latest.servable.description if (latest := entry.latest) else None
    return {
        "name": name,
        "kind": description.platform if description and description.signatures else "",
        "state": next((state for state in _BEST_FIRST if state in states), otherwise),
        "problem": encodable(entry.problem or ""),
        "versions": versions,
        "loads": sum(each.loads for each in stats.values()),
        "in_flight": sum(each.in_flight for each in stats.values()),
        "counters": {
            str(version): _counters(each) for version, each in stats.items() if each.outcomes or each.counts
        },
    }


def _version(engine: ServerCore, entry: Entry, status: Status, stats: Stats | None) -> Document:
    state, error = _STATES[status.state], encodable(status.error or "")
    if loaded := entry.serving.get(status.version):
        if outage := engine.health.outage(loaded.servable):
            state, error = "down", encodable(outage)
        elif loaded.servable.dormant:
            state = "dormant"
    elif error:
        state = "held" if isinstance(status.error, HeldBack) else "failed"
    return {"version": str(status.version), "state": state, "error": error, "load_s": stats and stats.load_s}


def _counters(stats: Stats) -> Document:
    total = merged(stats.total.values())
    failures = [(code, n) for (via, code), n in stats.outcomes.items() if via.infers and code is not Code.OK]
    return {
        "ok": total.count,
        "failed": sum(n for code, n in failures if code is not Code.CANCELLED),
        "faults": sum(n for code, n in failures if code in _FAULTS),
        "total_s": total.sum,
        "queue_s": stats.queue.sum,
        "run_s": sum(histogram.sum for histogram in stats.inference.values()),
        "rows": stats.batch_rows.sum,
        "runs": stats.batch_rows.count,
        "tokens": stats.counts.get(("generated_tokens", None), 0),
        "buckets": {str(at): count for at, count in stats.fine_total.items()},
    }


def _with_exact_versions(value: Any, key: str = "") -> Any:
    """A rollout's state with its versions as text, since JavaScript would round a long one."""
    if isinstance(value, dict):
        return {
            name: _with_exact_versions(each, key if key == "labels" else name) for name, each in value.items()
        }
    if isinstance(value, list):
        return [_with_exact_versions(each, key) for each in value]
    return str(value) if key in _VERSION_KEYS and value is not None else value
