"""Triton with a C backend on ONNX Runtime, at the best settings that a sweep finds."""

from collections.abc import Sequence
from functools import cache, partial

from benchmarks.calls import kserve_grpc
from benchmarks.cases import Contender, Target, fastest
from benchmarks.load import under_load
from benchmarks.models import Model, Tensors
from benchmarks.servers import triton

AHEAD = Target("triton-native", "triton-native-batched", at_least=1.05)


def at_its_best(model: Model, inputs: Tensors, batches: Sequence[int]) -> list[Contender]:
    """Without and with dynamic batching, at 32 gRPC calls in flight."""

    def best(name: str, sizes: Sequence[int]) -> Contender:
        call = kserve_grpc(model.name, inputs, cache(partial(answer, model, inputs, any(sizes))))
        servers = [triton.native(each, model, name=f"{model.name}-{each}") for each in triton.sweep(sizes)]
        return fastest(name, [under_load(server, call, 32) for server in servers])

    return [best("triton-native", [0]), best("triton-native-batched", batches)]


def answer(model: Model, inputs: Tensors, batched: bool) -> Tensors:
    """Triton batches only tensors with an axis after the batch's, so it gives a flat output one."""
    return {name: y[:, None] if batched and y.ndim == 1 else y for name, y in model.answer(inputs).items()}
