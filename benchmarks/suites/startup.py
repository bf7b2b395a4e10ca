"""The time from spawning a server until its one small model is ready, and its memory at that point."""

from collections.abc import Iterator

from benchmarks.calls import infer
from benchmarks.cases import READY, RSS, Case, Contender, Sample, Target
from benchmarks.load import ask
from benchmarks.models import ADD_ONE, floats
from benchmarks.process import Server
from benchmarks.servers import mlserver, tensorgate, triton


def starting(server: Server) -> Contender:
    call = infer("rest", ADD_ONE, floats(10))

    def measure(_seconds: float) -> Sample:
        try:
            sample = {READY: server.start()} | server.memory()
            ask(server.launch, call)
            return sample
        finally:
            server.stop()

    return Contender(server.name, measure)


def cases() -> Iterator[Case]:
    yield Case(
        "small-model",
        "Start with one small model",
        [starting(launcher.serve(ADD_ONE)) for launcher in (tensorgate, triton, mlserver)],
        # RSS, because PSS would credit Tensorgate for the libraries that it shares with this process.
        [Target("mlserver", at_most=0.5, metric=READY), Target("mlserver", at_most=1, metric=RSS)],
    )
