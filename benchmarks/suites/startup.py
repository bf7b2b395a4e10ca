"""The time from spawning a server until its first answer, and its memory then, with few and many models."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.calls import infer
from benchmarks.cases import READY, RSS, Case, Contender, Sample, Target
from benchmarks.load import ask
from benchmarks.models import ADD_ONE, DIGITS, Model, Tensors, digit, floats
from benchmarks.process import Server
from benchmarks.servers import mlserver, tensorgate, triton

FIRST = "s to the first answer"


def starting(server: Server, model: Model = ADD_ONE, inputs: Tensors | None = None) -> Contender:
    call = infer("rest", model, inputs or floats(10))

    def measure(_seconds: float) -> Sample:
        try:
            ready_s = server.start()
            began = time.perf_counter()
            ask(server.launch, call)
            return {READY: ready_s, FIRST: ready_s + time.perf_counter() - began} | server.memory()
        finally:
            server.stop()

    return Contender(server.name, measure)


def many(count: int) -> list[Contender]:
    """Each server with `count` copies of the digits example."""
    copies = [Model(f"digits{number}", DIGITS.fetch) for number in range(count)]

    def folder_of_copies(folder: Path) -> list[Path]:
        for model in copies:
            (version := folder / "models" / model.name / "1").mkdir(parents=True)
            shutil.copy(model.path, version)
        return [folder / "models"]

    peer = triton.native(triton.Settings(1, 1), *copies)
    return [starting(server, copies[-1], digit()) for server in (tensorgate.server(folder_of_copies), peer)]


def cases() -> Iterator[Case]:
    yield Case(
        "small-model",
        "Start with one small model",
        [starting(launcher.serve(ADD_ONE)) for launcher in (tensorgate, triton, mlserver)],
        # RSS, because PSS would credit Tensorgate for the libraries that it shares with this process.
        [Target("mlserver", at_most=0.5, metric=FIRST), Target("mlserver", at_most=1, metric=RSS)],
    )
    for count in (100, 1000):
        targets = [Target("triton-native", metric=metric) for metric in (FIRST, RSS)]
        yield Case(f"{count}-models", f"Start with {count:,} small models", many(count), targets)
