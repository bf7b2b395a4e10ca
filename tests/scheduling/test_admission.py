"""The queue and the statistics of a servable that schedules its own work."""

import pytest

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call
from tensorgate.errors import Overloaded


def test_a_call_waits_under_the_queues_limit_and_then_holds_a_slot():
    stats, call = Stats("m", 1, "ModelSpec"), Call()
    admission = Admission(stats, QueueLimits(requests=1), slots=2)
    with admission.admit({}, call) as ticket:
        with pytest.raises(Overloaded, match="limit of 1 requests"), admission.admit({}, Call()):
            pass
        assert (stats.busy_slots, call.ran) == (0, None)
        ticket.running()
        with admission.admit({}, Call()):
            assert (stats.slots, stats.busy_slots) == (2, 1)
    assert (stats.busy_slots, stats.batch_rows.count) == (0, 1)
    assert list(call.ran) == sorted(call.ran)
