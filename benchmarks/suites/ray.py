"""Replicas on Ray: how the rate grows with them, and what Tensorgate costs beside a plain Serve deployment.

Both sides share one single-node cluster. Nothing is frozen between turns: Ray would take that for death.
"""

import json
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import CACHE
from benchmarks.calls import Call, kserve_grpc, kserve_rest
from benchmarks.cases import RATE, Case, Contender, Sample, Target
from benchmarks.load import under_load
from benchmarks.models import ADD_ONE, floats
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready
from tensorgate.scaling.ray.connection import LOOPBACK_VARIABLES

WAITS = """
import time
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    time.sleep(0.02)
    return {"y": x + 1}
"""
ENVIRONMENT = LOOPBACK_VARIABLES | {
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
ADDRESS_FILE = CACHE / "servers/ray-serve/address"


class _Unfrozen(Server):
    @contextmanager
    def turn(self) -> Iterator[Launch]:
        if self._process is None:
            self.start()
        yield self.launch

    def memory(self) -> Sample:
        return {}  # the cluster's processes serve both sides

    def processes(self, title: str | None = None) -> list[psutil.Process]:
        """The server's own, or those under it whose title starts so."""
        with self.turn():
            assert self._process is not None
            root = psutil.Process(self._process.pid)
        if title is None:
            return [root]
        return [child for child in root.children(True) if "".join(child.cmdline()).startswith(title)]


def _plain(_: Path) -> Launch:
    [port] = free_ports(1)
    command = [sys.executable, PROGRAMS / "ray_plain.py", port, ADDRESS_FILE, ADD_ONE.path]
    return Launch(command, port, port, ENVIRONMENT)


def _front(cluster: Server, folder: Path) -> Launch:
    (folder / "waits.py").write_text(WAITS)
    entries = [
        {"name": "one", "base_path": "waits.py"},
        {"name": "four", "base_path": "waits.py", "ray": {"replicas": 4}},
        {"name": ADD_ONE.name, "base_path": str(ADD_ONE.path)},
    ]
    (folder / "config.json").write_text(json.dumps({"model_config_list": [{"config": e} for e in entries]}))
    with cluster.turn():  # first, or one of its many ports could be the one chosen here
        [port] = free_ports(1)
        flags = ["--port", port, "--ray", ADDRESS_FILE.read_text()]
    return Launch(
        [sys.executable, "-m", "tensorgate", "serve", "config.json", *flags], port, port, ENVIRONMENT
    )


def _with_cpu(
    contender: Contender, front: tuple[_Unfrozen, str | None], replica: tuple[_Unfrozen, str]
) -> Contender:
    """Adds the CPU time that a call takes in the process that answers clients, and in the replica."""

    def measure(seconds: float) -> Sample:
        parts = {"front CPU us": front, "replica CPU us": replica}
        found = {heading: server.processes(title) for heading, (server, title) in parts.items()}

        def used() -> dict[str, float]:
            return {key: sum(sum(each.cpu_times()[:2]) for each in group) for key, group in found.items()}

        before, began = used(), time.perf_counter()
        sample = contender.measure(seconds)
        calls = float(sample[RATE]) * (time.perf_counter() - began)
        return sample | {key: (after - before[key]) / calls * 1e6 for key, after in used().items()}

    return replace(contender, measure=measure)


def cases() -> Iterator[Case]:
    plain = _Unfrozen("ray-serve", _plain, ["/v2/models/four", f"/v2/models/{ADD_ONE.name}"])
    ours = _Unfrozen(
        "tensorgate", lambda folder: _front(plain, folder), kserve_ready("one", "four", ADD_ONE.name)
    )
    inputs = floats(10)

    def call(name: str) -> Call:
        return kserve_rest(name, inputs, lambda: {"y": inputs["x"] + 1})

    def on_cluster(contender: Contender) -> Contender:
        return replace(contender, close=lambda: (ours.stop(), plain.stop())[0])

    yield Case(
        "replicas",
        "A Python model that waits 20 ms, on four Ray replicas, REST, 16 in flight",
        [
            on_cluster(under_load(ours, call("four"), 16)),
            on_cluster(under_load(ours, call("one"), 16, "one-replica")),
            on_cluster(under_load(plain, call("four"), 16)),
        ],
        [Target("one-replica", at_least=3.4), Target("ray-serve", at_least=0.85)],
    )
    grpc = kserve_grpc(ADD_ONE.name, inputs, lambda: {"y": inputs["x"] + 1})
    our_parts = (ours, None), (plain, f"ray::ServeReplica:tensorgate:{ADD_ONE.name}")
    plain_parts = (plain, "ray::ProxyActor"), (plain, f"ray::ServeReplica:{ADD_ONE.name}")
    yield Case(
        "small",
        "A model that adds one, on one Ray replica, REST, 32 in flight",
        [
            on_cluster(_with_cpu(under_load(ours, call(ADD_ONE.name), 32), *our_parts)),
            on_cluster(_with_cpu(under_load(ours, grpc, 32, "tensorgate-grpc"), *our_parts)),
            on_cluster(_with_cpu(under_load(plain, call(ADD_ONE.name), 32), *plain_parts)),
        ],
        [Target("ray-serve", at_least=10)],
    )
