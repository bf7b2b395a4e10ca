"""Load from texts of mixed lengths, one to a request."""

import http.client
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.cases import Contender, Sample, timing
from benchmarks.load import REPLY_TIMEOUT_S
from benchmarks.process import HOST, Server

IN_FLIGHT = 32
TEXTS = 128
JSON = {"Content-Type": "application/json"}
WORDS = ("river", "city", "people", "write", "light", "small", "house", "before", "market", "history")


class Exchange(NamedTuple):
    body: bytes
    check: Callable[[bytes], None]
    """Raises if the reply is wrong."""


def mixed_texts() -> list[str]:
    """Lengths run from 4 to 250 words, evenly on a log scale."""
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(4, 250, TEXTS).astype(int))
    return [" ".join(random.choice(WORDS, length)) for length in lengths]


def passes(until: float) -> Iterator[int]:
    """Whole passes over the texts, so that every contender gets the same mix."""
    while True:
        yield from range(TEXTS)
        if time.perf_counter() > until:
            return


def client(
    port: int, path: str, bodies: Sequence[bytes], next_text: Callable[[], int | None]
) -> list[tuple[int, bytes, float]]:
    """Each call's text, reply and latency."""
    calls = []
    with closing(http.client.HTTPConnection(HOST, port, REPLY_TIMEOUT_S)) as connection:
        while (number := next_text()) is not None:
            began = time.perf_counter()
            connection.request("POST", path, bodies[number], JSON)
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise BenchmarkError(f"{path} answered {response.status}: {reply[:200]!r}")
            calls.append((number, reply, time.perf_counter() - began))
    return calls


def under_mixed_load(server: Server, path: str, exchanges: Callable[[], list[Exchange]]) -> Contender:
    """wrk repeats one body, so threads make these calls. Every reply is checked, after the run."""

    def measure(seconds: float) -> Sample:
        (bodies, checks), lock = zip(*exchanges(), strict=True), threading.Lock()
        with server.turn() as launch, ThreadPoolExecutor(IN_FLIGHT) as pool:
            began = time.perf_counter()
            numbers = passes(began + seconds)

            def next_text() -> int | None:
                with lock:
                    return next(numbers, None)

            clients = [
                pool.submit(client, launch.rest_port, path, bodies, next_text) for _ in range(IN_FLIGHT)
            ]
            calls = [call for each in clients for call in each.result()]
            elapsed, memory = time.perf_counter() - began, server.memory()
        for number, reply, _ in calls:
            checks[number](reply)
        return timing(len(calls) / elapsed, [latency for *_, latency in calls]) | memory

    return Contender(server.name, measure, server.stop)
