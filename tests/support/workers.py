"""A server of several workers, and ways to reach or kill a chosen one."""

import os
import re
import signal
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.server import COMMAND, PATIENCE_S, eventually, serve

WHO = """
import os, sys, time
from pathlib import Path
import numpy as np
from numpy.typing import NDArray

WORKER = os.getppid() if sys.argv[-1].startswith("model") else os.getpid()

def predict(x: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    if x[0]:  # says that it has begun, and waits to be let go
        Path(f"begun-{WORKER}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
    return {"y": np.array([WORKER])}
"""
PATIENT = [
    COMMAND[0],
    "-c",
    "from tensorgate.scaling.workers import monitoring, pool\n"
    f"monitoring.PATIENCE_S = pool.PATIENCE_S = {PATIENCE_S}\n"
    "import tensorgate.__main__",
]
"""A command whose parent waits for a late worker's counts, where it would go by that worker's last ones."""


def with_workers(*arguments, **options):
    return serve(*arguments, "--workers", 2, **options)


def workers(server):
    """The process that last began to serve in each seat."""
    found = re.findall(r"worker (\d+) is serving in process (\d+)", server.output)
    return [int(pid) for _, pid in sorted(dict(found).items())]


def replace(server, pid):
    """Kills a worker, and waits for its successor."""
    seat, seen = workers(server).index(pid) + 1, len(server.lines)
    os.kill(pid, signal.SIGKILL)
    server.wait_for(f"worker {seat} is serving", seen)


def freeze(pid):
    """Returns once every thread has stopped, which on a busy machine is well after the signal."""
    os.kill(pid, signal.SIGSTOP)
    tasks = Path(f"/proc/{pid}/task")

    def has_stopped():
        with suppress(OSError):  # a thread has just ended
            return all("T (stopped)" in status.read_text() for status in tasks.glob("*/status"))

    eventually(has_stopped)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def to_each(server):
    """For each worker, in the order of `workers`, a client whose one connection leads there."""
    clients, pids = {}, workers(server)
    with ExitStack() as opened:

        def connect():
            limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
            client = httpx.Client(
                base_url=server.http.base_url,
                timeout=PATIENCE_S,
                limits=limits,
                trust_env=False,
                verify=False,
            )
            stream = opened.enter_context(client).get("/v2/health/live").extensions["network_stream"]
            for connection in psutil.net_connections("tcp4"):
                if connection.pid in pids and connection.raddr == stream.get_extra_info("client_addr"):
                    clients[connection.pid] = client
            return len(clients) == len(pids)

        eventually(connect)
        yield [clients[pid] for pid in pids]


def call(client, model, value, datatype="FP32", shape=(1, 1), **parameters):
    """The first value of the answer, or the HTTP status of a failure."""
    tensor = {"name": "x", "shape": shape, "datatype": datatype, "data": [value]}
    reply = client.post(f"/v2/models/{model}/infer", json={"inputs": [tensor], "parameters": parameters})
    return reply.json()["outputs"][0]["data"][0] if reply.is_success else reply.status_code


def metric(client, name, *labels):
    """The sum of the series that have all these labels."""
    rows = [line.rpartition(" ") for line in client.get("/metrics").text.splitlines()]
    found = [
        float(v) for key, _, v in rows if key.split("{")[0] == name and all(f'"{x}"' in key for x in labels)
    ]
    assert found, f"there is no {name} with {labels}"
    return sum(found)
