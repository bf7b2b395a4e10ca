"""What a language model's process measures between two reports to the server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgate.core.metrics.stats import Histogram, Stats


@dataclass(slots=True)
class Tally:
    """Its fields are named as in `metrics.prometheus`."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    time_to_first_token_seconds: Histogram = field(default_factory=Histogram)
    time_between_tokens_seconds: Histogram = field(default_factory=Histogram)

    def add_to(self, stats: Stats, gauges: dict[str, float]) -> None:
        with stats.lock:
            stats.gauges = gauges
            for name in ("prompt_tokens", "generated_tokens"):
                stats.counts[name, None] += getattr(self, name)
            for name in ("time_to_first_token_seconds", "time_between_tokens_seconds"):
                stats.histograms[name, None].merge(getattr(self, name))


class Report(NamedTuple):
    tally: Tally
    gauges: dict[str, float]
    notes: Mapping[str, str]
    pad_token: int
