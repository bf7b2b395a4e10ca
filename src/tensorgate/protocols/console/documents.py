"""What the console shows, as plain documents. Reading them takes no lease, so it loads and counts nothing."""

import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from tensorgate import __version__
from tensorgate.core.metrics.stats import SECOND_BOUNDS, Stats, merged
from tensorgate.core.servable import Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import DTYPE_NAMES, TensorSpec, format_shape
from tensorgate.engine import ServerCore
from tensorgate.errors import Code
from tensorgate.repository.catalog import Entry, State, Status
from tensorgate.repository.versions import HeldBack

Document = dict[str, Any]

RETIRED_SHOWN = 3
PICTURE_SIDE = 224

_STATES = {
    State.LOADING: "loading",
    State.AVAILABLE: "ready",
    State.UNLOADING: "unloading",
    State.END: "retired",
}
_BEST_FIRST = ("ready", "dormant", "down", "loading", "failed", "held", "unloading")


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
        "second_bounds": SECOND_BOUNDS,
        "memory": _memory(engine) if engine.residency else None,
        "servables": [
            _servable(engine, name, entry, stats[name]) | {"rollout": rollouts[name]}
            for name, entry in entries
            if name in rollouts
        ],
    }


def details(engine: ServerCore, name: str) -> Document:
    """What each serving version says about itself."""
    serving = engine.catalog.entry(name).serving
    return {"versions": {str(version): _described(name, each.servable) for version, each in serving.items()}}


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
        "problem": _text(entry.problem),
        "versions": versions,
        "loads": sum(each.loads for each in stats.values()),
        "in_flight": sum(each.in_flight for each in stats.values()),
        "counters": {
            str(version): _counters(each) for version, each in stats.items() if each.outcomes or each.counts
        },
    }


def _version(engine: ServerCore, entry: Entry, status: Status, stats: Stats | None) -> Document:
    state, error = _STATES[status.state], _text(status.error)
    if loaded := entry.serving.get(status.version):
        if outage := engine.health.outage(loaded.servable):
            state, error = "down", _text(outage)
        elif loaded.servable.dormant:
            state = "dormant"
    elif error:
        state = "held" if isinstance(status.error, HeldBack) else "failed"
    return {"version": str(status.version), "state": state, "error": error, "load_s": stats and stats.load_s}


def _counters(stats: Stats) -> Document:
    total = merged(stats.total.values())
    return {
        "ok": total.count,
        "failed": sum(n for (via, code), n in stats.outcomes.items() if via.infers and code is not Code.OK),
        "total_s": total.sum,
        "queue_s": stats.queue.sum,
        "run_s": sum(histogram.sum for histogram in stats.inference.values()),
        "rows": stats.batch_rows.sum,
        "runs": stats.batch_rows.count,
        "tokens": stats.counts.get(("generated_tokens", None), 0),
        "buckets": {str(at): count for at, count in enumerate(total.counts) if count},
    }


def _described(model: str, servable: Servable) -> Document:
    description = servable.description
    diagram = description.diagram
    return {
        "platform": description.platform,
        "route": None if TENSORS in description.tasks else description.tasks[0].url_path(quote(model, "")),
        "stateful": description.stateful,
        "streams": description.streams or description.sessions,
        "notes": {topic: _text(note) for topic, note in servable.notes().items()},
        "signatures": {
            key: {
                "inputs": [_tensor(name, spec, signature.typed) for name, spec in signature.inputs.items()],
                "outputs": [_tensor(name, spec, signature.typed) for name, spec in signature.outputs.items()],
            }
            for key, signature in description.signatures.items()
        },
        "diagram": diagram
        and {
            "boxes": [box._asdict() for box in diagram.boxes],
            "arrows": [arrow._asdict() for arrow in diagram.arrows],
        },
    }


def _tensor(name: str, spec: TensorSpec, typed: bool) -> Document:
    return {
        "name": name,
        "datatype": DTYPE_NAMES.get(spec.dtype) if typed else None,
        "shape": format_shape(spec.shape) if typed else None,
        "example": _example_shape(spec) if typed and spec.shape is not None else [1],
        "optional": spec.default is not None,
    }


def _example_shape(spec: TensorSpec) -> list[int]:
    """A picture of one pixel would fit the signature, and then not the model's filters."""
    dims = spec.shape or ()
    shape = []
    for axis, dim in enumerate(dims):
        if isinstance(dim, int):
            shape.append(dim)
            continue
        is_side = len(dims) == 4 and axis > 0 and (axis > 1 or dims[3] in (1, 3, 4))
        is_colour = len(dims) == 4 and axis == 1 and not is_side
        wanted = PICTURE_SIDE if is_side else 3 if is_colour else 1
        shape.append(max(dim.low, min(wanted, dim.high or wanted)))
    return shape


def _text(value: object) -> str:
    """A file's name in an error may not be Unicode."""
    return str(value or "").encode(errors="replace").decode()
