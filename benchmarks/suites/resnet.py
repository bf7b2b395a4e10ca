"""How much of the runtime's own speed reaches clients, on a heavy model with large requests."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import camera, native
from benchmarks.calls import infer
from benchmarks.cases import Case, Contender, Target
from benchmarks.direct import best_batched
from benchmarks.load import under_load
from benchmarks.resnet import RESNET, picture
from benchmarks.servers import tensorgate

STRETCH = 3
"""Two cores answer a few dozen calls a second, so a round of the usual length would be all start and end."""


def stretched(contender: Contender) -> Contender:
    return replace(contender, measure=lambda seconds: contender.measure(STRETCH * seconds))


def cases() -> Iterator[Case]:
    pixels = picture()
    call = infer("grpc", RESNET, pixels)
    contenders = [
        under_load(tensorgate.serve(RESNET), call, 32),
        under_load(tensorgate.uncontained(RESNET), call, 32),
        *native.at_its_best(RESNET, pixels, batches=(4,)),
        best_batched(RESNET, pixels, batches=(1, 2, 4, 8)),
    ]
    yield Case(
        "busy",
        "ResNet-50, one 224 x 224 picture, gRPC, 32 in flight",
        [stretched(contender) for contender in contenders],
        [
            Target("bare-runtime", at_least=0.95),
            Target("uncontained", at_least=0.95),
            native.AHEAD,
        ],
    )
    contenders = [
        under_load(tensorgate.serve(camera.CLASSIFIER), camera.call(), 8),
        camera.plain_processes(),
    ]
    yield Case(
        "camera",
        "ResNet-50 from a JPEG of 12 megapixels, gRPC, 8 in flight",
        [stretched(contender) for contender in contenders],
        [Target("pillow-and-runtime", at_least=1)],
    )
