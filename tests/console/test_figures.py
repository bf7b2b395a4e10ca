"""The counts behind the console's percentiles, and the requests that its forms start from."""

import random
from bisect import bisect_left
from collections import Counter
from datetime import date
from typing import Annotated, Literal

import msgspec
import pytest
from msgspec import Meta

from tensorgate.core.metrics import stats as stats_module
from tensorgate.core.metrics.stats import FINE_BOUNDS, SECOND_BOUNDS, Stats, merged
from tensorgate.core.servable import Call
from tensorgate.errors import Code
from tensorgate.protocols.examples import example_value


@pytest.mark.parametrize("seed", range(5))
def test_each_call_is_counted_in_its_bucket_of_both_histograms_across_processes(seed, monkeypatch):
    chance = random.Random(seed)
    times = [chance.lognormvariate(-6, 1 + seed) for _ in range(700)] + [0, 1e9, *SECOND_BOUNDS[:5] * 2]
    monkeypatch.setattr(stats_module, "time", type("Clock", (), {"monotonic": lambda: 0.0}))
    workers = [Stats("m", 1, ""), Stats("m", 1, "")]
    for seconds in times:
        chance.choice(workers).record(Call(began=-seconds), Code.OK)
    workers[0].record(Call(began=-1), Code.INTERNAL)
    total = workers[0].snapshot()
    total.merge(Stats.unpack(workers[1].snapshot().pack()))

    assert total.fine_total == Counter(bisect_left(FINE_BOUNDS, seconds) for seconds in times)
    coarse = {at: count for at, count in enumerate(merged(total.total.values()).counts) if count}
    assert coarse == Counter(bisect_left(SECOND_BOUNDS, seconds) for seconds in times)
    assert sum(workers[0].fine_total.values()) < len(times)


class Line(msgspec.Struct):
    count: Annotated[int, Meta(ge=5, le=9)]
    share: Annotated[float, Meta(gt=0, lt=1)]
    debt: Annotated[int, Meta(lt=0)]
    size: Literal["small", "large"]
    place: tuple[str, bool]


class Order(msgspec.Struct):
    day: date
    lines: Annotated[list[Line], Meta(min_length=2)]
    parent: "Order | None" = None


@pytest.mark.parametrize("kind", [Order, list[Line], int, dict[str, float], str | None])
def test_an_example_fits_the_type_whose_schema_it_was_made_from(kind):
    example = example_value(msgspec.json.schema(kind))
    assert msgspec.to_builtins(msgspec.convert(example, kind)) is not None
