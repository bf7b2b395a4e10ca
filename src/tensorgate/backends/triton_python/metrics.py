"""`MetricFamily` and `Metric`. Their values are kept in the server."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import cache

from tensorgate.backends.triton_python.host import Host, TritonModelException, as_text
from tensorgate.core.metrics.custom import Kind, Labels
from tensorgate.isolation.leases import LeaseService

UPDATES_AHEAD = 256
"""An update is not waited for, except one in so many, so that they cannot pile up."""
_updates = itertools.count(1)


class MetricFamily:
    COUNTER: Kind = "counter"
    GAUGE: Kind = "gauge"
    HISTOGRAM: Kind = "histogram"

    def __init__(self, name: str, description: str, kind: Kind) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(
                f"the kind is {kind!r}; expected MetricFamily.COUNTER, GAUGE or HISTOGRAM"
            )
        self._name, self._kind = as_text(name, "a metric's name"), kind
        Host.current.ask(LeaseService.add_family, self._name, kind, as_text(description, "a description"))

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> "Metric":
        if (buckets is None) == (self._kind == self.HISTOGRAM):
            raise TritonModelException(
                f"{self._name!r} is a {self._kind}; buckets go with a histogram, always"
            )
        bounds = () if buckets is None else tuple(float(bound) for bound in buckets if bound != math.inf)
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise TritonModelException(f"the buckets of {self._name!r} must be in rising order")
        pairs = sorted((as_text(key, "a label"), str(value)) for key, value in (labels or {}).items())
        return _declared(self._name, self._kind, tuple(pairs), bounds)


class Metric:
    def __init__(self, name: str, kind: Kind, labels: Labels) -> None:
        self._name, self._kind, self._labels = name, kind, labels

    def increment(self, value: float) -> None:
        self._expect("increment", "counter", "gauge")
        if self._kind == "counter" and not value >= 0:
            raise TritonModelException(f"counter {self._name!r} can only rise; use a gauge to add {value}")
        self._update(value, replace=False)

    def set(self, value: float) -> None:
        self._expect("set", "gauge")
        self._update(value, replace=True)

    def observe(self, value: float) -> None:
        self._expect("observe", "histogram")
        self._update(value, replace=False)

    def value(self) -> float:
        self._expect("value", "counter", "gauge")
        return Host.current.ask(LeaseService.series_value, self._name, self._labels)

    def _expect(self, method: str, *kinds: Kind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(
                f"`{method}` is for a {' or '.join(kinds)}; {self._name!r} is a {self._kind}"
            )

    def _update(self, amount: float, replace: bool) -> None:
        if next(_updates) % UPDATES_AHEAD:
            Host.current.lease.link.post(
                LeaseService.update_series, self._name, self._labels, float(amount), replace
            )
        else:
            Host.current.ask(LeaseService.update_series, self._name, self._labels, float(amount), replace)


@cache
def _declared(name: str, kind: Kind, labels: Labels, bounds: tuple[float, ...]) -> Metric:
    Host.current.ask(LeaseService.add_series, name, labels, bounds)
    return Metric(name, kind, labels)
