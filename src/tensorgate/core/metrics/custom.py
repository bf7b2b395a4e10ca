"""The metrics that models define for themselves. They live in the server, so all instances share them."""

import re
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tensorgate.core.metrics.stats import Histogram
from tensorgate.errors import InvalidArgument, TooLarge, brief

if TYPE_CHECKING:
    from prometheus_client import Metric

MAX_SERIES = 100_000
_RESERVED = ("tensorgate_", "nv_inference_", "process_")
_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")

Kind = Literal["counter", "gauge", "histogram"]
Labels = tuple[tuple[str, str], ...]


@dataclass(slots=True)
class _Series:
    value: float | Histogram
    owners: set[Hashable] = field(default_factory=set)


class _Family(NamedTuple):
    kind: Kind
    help: str
    owners: set[Hashable]
    series: dict[Labels, _Series]


class CustomMetrics:
    """Families and their series, each kept until all who declared it have gone. Any thread may call."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._lock = threading.Lock()

    def add_family(self, owner: Hashable, name: str, kind: Kind, meaning: str) -> None:
        if not _NAME.fullmatch(name):
            raise InvalidArgument(f"{brief(name)} is no name for a metric; use letters, digits, _ and :")
        if name.startswith(_RESERVED):
            raise InvalidArgument(f"metric {name!r} may not begin with {', '.join(_RESERVED)}; rename it")
        with self._lock:
            family = self._families.setdefault(name, _Family(kind, meaning, set(), {}))
            if family.kind != kind:
                raise InvalidArgument(
                    f"metric {name!r} is a {family.kind} already; give the {kind} another name"
                )
            family.owners.add(owner)

    def add_series(self, owner: Hashable, name: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        with self._lock:
            family = self._families[name]
            for label, _ in labels:
                if not _LABEL.fullmatch(label) or (label == "le" and family.kind == "histogram"):
                    raise InvalidArgument(f"{brief(label)} is no name for a label of metric {name!r}")
            if labels not in family.series:
                if sum(len(each.series) for each in self._families.values()) >= MAX_SERIES:
                    raise TooLarge(f"models have made {MAX_SERIES} series, the limit; use fewer label values")
                family.series[labels] = _Series(Histogram(bounds) if family.kind == "histogram" else 0.0)
            family.series[labels].owners.add(owner)

    def update(self, name: str, labels: Labels, amount: float, replace: bool) -> None:
        with self._lock:
            series = self._families[name].series[labels]
            if isinstance(series.value, Histogram):
                series.value.add(amount)
            else:
                series.value = amount if replace else series.value + amount

    def value(self, name: str, labels: Labels) -> float:
        value = self._families[name].series[labels].value
        return value.sum if isinstance(value, Histogram) else value

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for name, family in list(self._families.items()):
                for labels, series in list(family.series.items()):
                    series.owners.discard(owner)
                    if not series.owners:
                        del family.series[labels]
                family.owners.discard(owner)
                if not family.owners:
                    del self._families[name]

    def families(self) -> "list[Metric]":
        with self._lock:
            return [_metric(name, family) for name, family in self._families.items() if family.series]


def _metric(name: str, family: _Family) -> "Metric":
    from prometheus_client import Metric

    metric = Metric(
        name.removesuffix("_total") if family.kind == "counter" else name, family.help, family.kind
    )
    for labels, series in family.series.items():
        for suffix, more, value in _samples(series.value):
            metric.add_sample(name + suffix, dict(labels, **more), value)
    return metric


def _samples(value: float | Histogram) -> Iterator[tuple[str, dict[str, str], float]]:
    if not isinstance(value, Histogram):
        yield "", {}, value
        return
    bounds = [*(str(bound).removesuffix(".0") for bound in value.bounds), "+Inf"]
    for bound, count in zip(bounds, value.cumulative(), strict=True):
        yield "_bucket", {"le": bound}, count
    yield "_count", {}, value.count
    yield "_sum", {}, value.sum
