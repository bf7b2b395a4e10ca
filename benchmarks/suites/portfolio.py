"""A small real model, and five different models at once, beside Triton with a native backend."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from statistics import geometric_mean

from benchmarks import CORES, native
from benchmarks.calls import Call, infer, kserve_binary
from benchmarks.cases import RATE, Case, Contender, Sample, Target, fastest
from benchmarks.load import ask, under_load, wrk
from benchmarks.models import ADD_ONE, DIGITS, MINILM, digit, floats, tokens
from benchmarks.process import Server
from benchmarks.resnet import RESNET, picture
from benchmarks.servers import tensorgate, triton
from benchmarks.suites.reload import DENSE, WIDTH

IN_FLIGHT = 8
STRETCH = 2
"""ResNet-50 gets only a share of the cores here, and needs longer for a few replies."""
MEAN = "per second, geometric mean"
"""The sum of the rates could be raised by starving the heavy models. Their geometric mean cannot."""


def all_at_once(server: Server, calls: Sequence[Call]) -> Contender:
    def measure(seconds: float) -> Sample:
        with server.turn() as launch, ThreadPoolExecutor(len(calls)) as pool:
            sizes = [len(ask(launch, call)) for call in calls]
            runs = pool.map(
                lambda call, size: wrk(launch, call, size, IN_FLIGHT, STRETCH * seconds), calls, sizes
            )
            rates = [float(run[RATE]) for run in runs]
            for call in calls:
                ask(launch, call)
            each = {call.path.split("/")[3]: rate for call, rate in zip(calls, rates, strict=True)}
            return {RATE: sum(rates), MEAN: geometric_mean(rates), **each} | server.memory()

    return Contender(server.name, measure, server.stop)


def cases() -> Iterator[Case]:
    call = infer("grpc", DIGITS, digit())
    workers = tensorgate.server(lambda _: [DIGITS.path, "--workers", str(CORES)], "tensorgate-workers")
    yield Case(
        "digits",
        "The digits example, gRPC, 32 in flight",
        [
            *(under_load(server, call, 32) for server in (tensorgate.serve(DIGITS), workers)),
            *native.at_its_best(DIGITS, digit(), batches=(32,)),
        ],
        [native.AHEAD, Target(*native.AHEAD.rivals, subject=workers.name)],
    )

    inputs = {
        ADD_ONE: floats(10),
        DIGITS: digit(),
        DENSE: floats(WIDTH),
        MINILM: tokens(16),
        RESNET: picture(),
    }

    def calls(batched: bool) -> list[Call]:
        return [
            kserve_binary(model.name, x, cache(partial(native.answer, model, x, batched)))
            for model, x in inputs.items()
        ]

    sweep = [triton.Settings(instances, 1, batch) for instances in {1, CORES} for batch in (0, IN_FLIGHT)]
    peers = [
        all_at_once(triton.native(each, *inputs, name=f"five-{each}"), calls(each.batch > 0))
        for each in sweep
    ]
    yield Case(
        "five",
        f"Five models at once, add-one to ResNet-50, REST with binary tensors, {IN_FLIGHT} in flight each",
        [all_at_once(tensorgate.serve(*inputs), calls(batched=False)), fastest("triton-native", peers)],
        [Target("triton-native", at_least=1.2), Target("triton-native", metric=MEAN)],
    )
