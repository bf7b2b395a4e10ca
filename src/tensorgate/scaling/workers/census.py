"""The parent's list of living workers, and the metrics of the processes themselves."""

from typing import TYPE_CHECKING

from tensorgate.core.metrics.memory import Levels, level_families
from tensorgate.isolation.link import Link

if TYPE_CHECKING:
    from prometheus_client import Metric

_CPU = "process_cpu_seconds"


class Census:
    """A worker is known by its process id."""

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        """Also to those that are still loading."""
        self.serving: set[int] = set()
        self.memory: dict[int, Levels] = {}
        self._cpu_s: dict[int, float] = {}
        self._dead_cpu_s = 0.0
        self._deaths = 0

    def remove(self, worker: int) -> None:
        self.links.pop(worker, None)
        self.serving.discard(worker)
        self.memory.pop(worker, None)
        self._deaths += 1
        self._dead_cpu_s += self._cpu_s.pop(worker, 0.0)

    async def metrics(self) -> "list[Metric]":
        """The standard `process_*` metrics over the parent and its workers, and the number of those."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        from tensorgate.core.metrics.prometheus import process_families

        families = list(process_families())
        extra = dict.fromkeys((family.name for family in families), 0.0)
        for worker in self.links:
            for family in process_families(worker):
                if family.name == _CPU:
                    self._cpu_s[worker] = family.samples[0].value
                elif family.name in extra and family.name != "process_start_time_seconds":
                    extra[family.name] += family.samples[0].value
        extra[_CPU] = self._dead_cpu_s + sum(self._cpu_s.values())
        for family in families:
            family.samples = [each._replace(value=each.value + extra[family.name]) for each in family.samples]
        if self.memory:
            families += level_families(Levels(*map(sum, zip(*self.memory.values(), strict=True))))
        return [
            *families,
            GaugeMetricFamily("tensorgate_workers", "Worker processes that serve.", len(self.serving)),
            CounterMetricFamily("tensorgate_worker_restarts", "Workers that died or hung.", self._deaths),
        ]
