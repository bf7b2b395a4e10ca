"""The `tensorgate_*` metrics of servables that run on a Ray cluster."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tensorgate.core.metrics.stats import Stats

_MODEL = ("model", "version")


def families(all_stats: Sequence[Stats]) -> Iterator[Metric]:
    replicas = GaugeMetricFamily("tensorgate_replicas", "Replicas that are running.", labels=_MODEL)
    retries = CounterMetricFamily(
        "tensorgate_replica_retries", "Calls sent again because their replica died.", labels=_MODEL
    )
    for stats in all_stats:
        if "replicas" in stats.gauges:
            model = (stats.name, str(stats.version))
            replicas.add_metric(model, stats.gauges["replicas"])
            retries.add_metric(model, stats.counts["replica_retries", None])
    if replicas.samples:
        yield from (replicas, retries)
