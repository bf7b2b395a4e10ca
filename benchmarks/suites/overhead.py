"""What serving itself costs, on a model that only adds one."""

from collections.abc import Iterator

from benchmarks.calls import infer
from benchmarks.cases import Case, Contender, Target
from benchmarks.load import under_load
from benchmarks.models import ADD_ONE, floats
from benchmarks.process import Server
from benchmarks.servers import jh2, kserve, mlserver, tensorgate, triton

SMALL = floats(10)
IMAGE = floats(3 * 224 * 224)


def cases() -> Iterator[Case]:
    servers = [
        tensorgate.serve(ADD_ONE),
        triton.ceiling(),
        triton.serve(ADD_ONE),
        mlserver.serve(ADD_ONE),
        kserve.serve(ADD_ONE),
    ]
    per_core, on_jh2 = triton.serve_per_core(ADD_ONE), jh2.serve(ADD_ONE)

    def everyone(protocol, inputs, in_flight, *more: Server) -> list[Contender]:
        call = infer(protocol, ADD_ONE, inputs)
        return [under_load(server, call, in_flight) for server in (*servers, *more)]

    busy = [
        Target("triton-python", at_least=2.5),
        Target("mlserver", at_least=6),
        Target("kserve", at_least=6),
        Target("triton-per-core"),
        Target("triton-ceiling", at_least=1.1),
    ]
    yield Case(
        "grpc-small",
        "gRPC, 10 floats, 32 in flight",
        everyone("grpc", SMALL, 32, per_core, on_jh2),
        [*busy, Target("jh2")],
    )
    yield Case("rest-small", "REST, 10 floats, 32 in flight", everyone("rest", SMALL, 32, per_core), busy)
    yield Case(
        "grpc-alone",
        "gRPC, 10 floats, 1 in flight",
        everyone("grpc", SMALL, 1),
        [Target("triton-python", at_least=1), Target("triton-ceiling", at_least=0.8)],
    )
    yield Case(
        "grpc-large",
        "gRPC, 150,528 floats, 4 in flight",
        everyone("grpc", IMAGE, 4),
        [Target("triton-python", at_least=0.8), Target("triton-ceiling", at_least=1)],
    )
    yield Case(
        "json-large",
        "JSON, 150,528 floats, 4 in flight",
        everyone("rest", IMAGE, 4),
        [
            Target("triton-python", "mlserver", "kserve", at_least=1.8),
            Target("triton-ceiling", at_least=2.3),
        ],
    )
