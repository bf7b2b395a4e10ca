"""An operator's graphs of CPU and memory count the processes in which the models run."""

import mmap
import os
import re
import shutil

import pytest

from tensorgate.core.metrics.process_tree import ProcessTree
from tests.support.models import write
from tests.support.server import serve

HELD_BYTES = 200 * 2**20
BUSY = f"""
import time

kept = []

def predict(seconds: float) -> float:
    kept.append(b"x" * {HELD_BYTES})
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass
    return time.process_time()
"""


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.system)])
def test_a_runners_memory_counts_and_so_does_its_time_after_it_has_gone(tmp_path, workers):
    def figures():
        page = server.http.get("/metrics").text
        names = (
            "process_cpu_seconds_total",
            "tensorgate_main_cpu_seconds_total",
            "process_resident_memory_bytes",
        )
        cpu_s, main_s, memory = (float(re.search(rf"(?m)^{name} (.+)", page)[1]) for name in names)
        return cpu_s - main_s, memory

    model = write(tmp_path / "busy.py", BUSY)
    with serve(model, "--workers", workers, "--threads", 2) as server:
        _, idle = figures()
        runners_s = server.http.post("/v2/models/busy/predict", json={"seconds": 0.3}).json()
        others_s, memory = figures()
        assert others_s > runners_s - 0.05  # the kernel counts in hundredths
        assert memory - idle == pytest.approx(HELD_BYTES, rel=0.25)
        server.http.post("/v2/repository/models/busy/unload").raise_for_status()
        assert figures()[0] > others_s - 1e-6


def test_time_is_counted_once_whichever_way_a_process_ends(tmp_path):
    def put(pid, parent, ticks, reaped=0, started=5):
        fields = ["S", parent, *[0] * 9, ticks, 0, reaped, 0, *[0] * 4, started, 1000, 10]
        write(tmp_path / f"{pid}/stat", f"{pid} (a) 1 (b) {' '.join(map(str, fields))}\n")

    def ticks():
        return round(tree.usage().cpu_s * os.sysconf("SC_CLK_TCK"))

    tree = ProcessTree(tmp_path)
    assert tree.usage() is None
    (tmp_path / "self").symlink_to("10")
    (tmp_path / "99").mkdir()  # it ended between the listing and the reading
    for pid, parent, spent in [(10, 1, 100), (11, 10, 20), (3, 11, 40), (12, 1, 9000)]:
        put(pid, parent, spent)
    assert (ticks(), tree.usage()[2:]) == (160, (30 * mmap.PAGESIZE, 3000))

    put(10, 1, 100, reaped=7)  # a child came and went unseen
    assert ticks() == 167
    shutil.rmtree(tmp_path / "11")  # a worker has died, and left its runner an orphan
    put(10, 1, 100, reaped=27)
    put(3, 1, 40)
    assert (ticks(), tree.usage().resident_bytes) == (167, 10 * mmap.PAGESIZE)
    put(11, 10, 2, started=6)
    assert ticks() == 169
    put(11, 10, 1, started=7)  # the same id, for another process
    assert ticks() == 170
