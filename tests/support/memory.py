"""Models of a known weight, and engines with room for a known number of them."""

import asyncio
import gc
import re
import resource
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
from onnx import helper

from tensorgate.core import footprint
from tests.support.models import FLOAT, onnx_model

MIB = 2**20
WEIGHT = 40 * MIB
"""Large enough that the test process's own comings and goings are small beside it."""

HEAVY = """
import pathlib, time
from collections.abc import Iterator
import asyncio
import re

import httpx
import numpy as np
from numpy.typing import NDArray

GATES = pathlib.Path({gates!r})
with (GATES / "{name}.loads").open("a") as log:
    log.write("+")
while (GATES / "{name}.hold-load").exists():
    time.sleep(0.005)
WEIGHTS = np.full({size} // 4, {amount}, np.float32)

def predict(x: NDArray[np.float32]) -> {result}:
    while (GATES / "{name}.hold-run").exists():
        (GATES / "{name}.running").touch()
        time.sleep(0.005)
    {answer} x + WEIGHTS[-1]
"""


def heavy_python(gates, name, amount, size=WEIGHT, streams=False):
    """Adds `amount`. It notes its loads in `gates`, and waits while files there tell it to."""
    answer, result = (
        ("yield", "Iterator[NDArray[np.float32]]") if streams else ("return", "NDArray[np.float32]")
    )
    return HEAVY.format(gates=str(gates), name=name, amount=amount, size=size, answer=answer, result=result)


def heavy_onnx(amount, size):
    """y = x + amount, where the amount is looked up in a table of `size` bytes that cannot be folded away."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"], end=1),
        helper.make_node("Gather", ["table", "shape"], ["amount"]),
        helper.make_node("Add", ["x", "amount"], ["y"]),
    ]
    shape = ("rows", "columns")
    table = np.full(size // 4, amount, np.float32)
    return onnx_model(nodes, {"x": (FLOAT, shape)}, {"y": (FLOAT, shape)}, {"table": table})


def engine_with(room, *sources, **options):
    """An engine whose budget is `room` bytes above what this process holds now."""
    import onnxruntime  # noqa: F401 - so that the library is not charged to the room

    import tensorgate.embedded

    with tensorgate.Engine() as empty:  # nor are the routes that a test looks through
        fetch(empty, "/metrics")
    gc.collect()  # or what earlier tests left would turn into room
    footprint.allocator.trim()
    return tensorgate.Engine(*sources, memory_budget=footprint.held() + int(room), **options)


@contextmanager
def capped(server, room, kind=resource.RLIMIT_DATA):
    """As under `ulimit -d` or `-v`, with `room` bytes above what the server has now."""
    pid = server.process.pid
    before, sizes = resource.prlimit(pid, kind), psutil.Process(pid).memory_info()
    used = sizes.data if kind == resource.RLIMIT_DATA else sizes.vms
    resource.prlimit(pid, kind, (used + room, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def fetch_from(app, path, method="GET", **options):
    """A REST call to an ASGI application, with no socket."""

    async def send():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **options)

    return asyncio.run(send())


def fetch(engine, path, method="GET"):
    return fetch_from(engine.asgi_app(), path, method)


def index(engine):
    return fetch(engine, "/v2/repository/index", "POST").json()


def resident(engine):
    return {row["name"] for row in index(engine) if row["state"] == "READY" and row["reason"] != "dormant"}


def level(engine, name):
    return float(re.search(rf"^tensorgate_memory_{name} (.+)", fetch(engine, "/metrics").text, re.M)[1])
