"""The `tensorgate_*` metrics of language models."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tensorgate.core.metrics import prometheus
from tensorgate.core.metrics.stats import Stats

_MODEL = ("model", "version")

COUNTERS = {
    "prompt_tokens": "Tokens in the prompts of accepted requests.",
    "generated_tokens": "Tokens generated, for clients that left too.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival at its model to its first token.",
    "time_between_tokens_seconds": "From one token of a request to its next.",
}
GAUGES = {
    "generation_running": "Requests in the engine's latest step.",
    "generation_waiting": "Requests that were left out of the engine's latest step.",
    "kv_cache_use_ratio": "The share of the KV cache that requests hold.",
    "kv_cache_bytes": "The size of the KV cache.",
}
"""The keys of these three are also the names under which `Stats` holds them."""


def families(all_stats: Sequence[Stats]) -> Iterator[Metric]:
    models = [
        ((stats.name, str(stats.version)), stats) for stats in all_stats if GAUGES.keys() & stats.gauges
    ]
    if not models:
        return
    for name, meaning in COUNTERS.items():
        counter = CounterMetricFamily(f"tensorgate_{name}", meaning, labels=_MODEL)
        for labels, stats in models:
            counter.add_metric(labels, stats.counts[name, None])
        yield counter
    for name, meaning in HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"tensorgate_{name}", meaning, labels=_MODEL)
        for labels, stats in models:
            prometheus.add_histogram(histogram, labels, stats.histograms[name, None])
        yield histogram
    for name, meaning in GAUGES.items():
        gauge = GaugeMetricFamily(f"tensorgate_{name}", meaning, labels=_MODEL)
        for labels, stats in models:
            gauge.add_metric(labels, stats.gauges[name])
        yield gauge
