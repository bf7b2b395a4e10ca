"""What a child holds for its callers, and what becomes of that when it dies."""

import os
import signal

import numpy as np
import psutil

from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import Call, SequenceStep, run_blocking
from tensorgate.engine import ServerCore
from tensorgate.isolation.leases import LeaseService
from tests.support import ir_models, models
from tests.support.server import eventually


def test_a_sequence_outlives_the_process_of_its_model(tmp_path):
    file = ir_models.save(tmp_path, ir_models.horner())
    defaults = ModelSpec(name="", isolation="process", sequences=SequenceLimits())
    others = psutil.Process().children()

    def send(step, value):
        with engine.lease("m", None, Call(sequence=step, blocking=True)) as model:
            [(name, spec)] = model.description.signature().inputs.items()
            [total] = run_blocking(model.infer({name: np.full(spec.dims, value, spec.dtype)})).values()
        return total.item()

    with ServerCore(f"m={file}", defaults=defaults) as engine:
        first = SequenceStep(0, start=True)
        assert send(first, 1) == 1
        assert send(SequenceStep(first.id), 2) == 4
        [stats] = engine.catalog.stats()
        eventually(lambda: stats.snapshot().batch_rows.count == 2)
        assert stats.snapshot().queue.count == 2
        [child] = set(psutil.Process().children()) - set(others)
        os.kill(child.pid, signal.SIGKILL)
        assert send(SequenceStep(first.id), 1) == 9
    assert set(psutil.Process().children()) <= set(others)


def test_a_dead_childs_leases_end_with_it(tmp_path):
    with ServerCore(models.write(tmp_path / "add.onnx", models.add())) as engine:
        [stats] = engine.catalog.stats()
        with LeaseService(engine.lease) as leases:
            run_blocking(leases.acquire("add", None, Call(), 0))
            assert stats.in_flight == 1
        assert stats.in_flight == 0
