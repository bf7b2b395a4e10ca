"""Two workers against one, on a Python model that holds the interpreter's lock for its whole run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.calls import kserve_grpc, kserve_rest
from benchmarks.cases import Case, Target
from benchmarks.load import under_load
from benchmarks.process import Server
from benchmarks.servers import tensorgate

NAME = "power"
BASE, STEPS, MODULUS = 7, 30_000, 65_521
IN_FLIGHT = 32
MODEL = f"""
import numpy as np
from numpy.typing import NDArray

def predict(x: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    base, y = int(x[0]), 1
    for _ in range({STEPS}):
        y = y * base % {MODULUS}
    return {{"y": np.array([y])}}
"""


def _server(name: str, workers: int) -> Server:
    def arguments(folder: Path) -> list[str | Path]:
        (file := folder / f"{NAME}.py").write_text(MODEL)
        return [file, "--workers", str(workers)]

    return tensorgate.server(arguments, name)


def cases() -> Iterator[Case]:
    one, two = _server("tensorgate", 1), _server("tensorgate-2-workers", 2)
    for protocol, encode in (("REST", kserve_rest), ("gRPC", kserve_grpc)):
        call = encode(NAME, {"x": np.array([BASE])}, lambda: {"y": np.array([pow(BASE, STEPS, MODULUS)])})
        yield Case(
            protocol.lower(),
            f"Python loop of {STEPS:,} steps, {protocol}, {IN_FLIGHT} in flight",
            [under_load(server, call, IN_FLIGHT) for server in (one, two)],
            [Target(one.name, at_least=1.6, subject=two.name)],
        )
