"""How much of the runtime's own speed reaches clients, on a real sentence encoder."""

from collections.abc import Iterator

from benchmarks import native
from benchmarks.calls import infer
from benchmarks.cases import P50, Case, Target
from benchmarks.direct import best_alone, best_batched
from benchmarks.load import under_load
from benchmarks.models import MINILM, tokens
from benchmarks.servers import tensorgate, triton


def cases() -> Iterator[Case]:
    sentence = tokens(16)
    call = infer("grpc", MINILM, sentence)
    ours, plain = tensorgate.serve(MINILM), triton.serve(MINILM)
    uncontained = tensorgate.uncontained(MINILM)
    yield Case(
        "busy",
        "all-MiniLM-L6-v2, 16 tokens, gRPC, 32 in flight",
        [
            *(under_load(server, call, 32) for server in (ours, uncontained, plain)),
            *native.at_its_best(MINILM, sentence, batches=(8, 16)),
            best_batched(MINILM, sentence),
        ],
        [
            Target("bare-runtime", at_least=0.95),
            Target("uncontained", at_least=0.95),
            Target("triton-python", at_least=1.4),
            native.AHEAD,
        ],
    )
    yield Case(
        "alone",
        "all-MiniLM-L6-v2, 16 tokens, gRPC, 1 in flight",
        [under_load(ours, call, 1), under_load(uncontained, call, 1), best_alone(MINILM, sentence)],
        [Target("bare-runtime", at_most=1.15, metric=P50), Target("uncontained", at_least=0.95)],
    )
