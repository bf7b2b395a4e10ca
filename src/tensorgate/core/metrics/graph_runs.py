"""To OVMS a generative model is a graph, so its calls also feed the `ovms_*` metrics of graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.servable import Via


@contextmanager
def counted_as_a_graph(stats: Stats, streamed: bool) -> Iterator[None]:
    """A stream counts as one response."""
    via, began = Via("V3", "REST", "Stream" if streamed else "Unary"), monotonic()
    with stats.lock:
        stats.counts["accepted", via] += 1
        stats.counts[OPEN_RUNS] += 1
    try:
        yield
    except Exception:
        with stats.lock:
            stats.counts["graph_error", via] += 1
        raise
    else:
        with stats.lock:
            stats.counts["responses", via] += 1
            stats.histograms["graph_processing", via].add(monotonic() - began)
    finally:
        with stats.lock:
            stats.counts[OPEN_RUNS] -= 1
