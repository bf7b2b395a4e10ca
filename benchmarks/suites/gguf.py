"""SmolLM2 as a GGUF file with 8-bit weights, beside two builds of llama.cpp's server with the same file."""

from collections.abc import Iterator

from benchmarks.cases import Case, Target
from benchmarks.generating import FIRST, FIRST_OF_NEW, MODEL, TOKENS, second_turn, served
from benchmarks.servers import llama_cpp, tensorgate

STREAMS = (1, 8)


def cases() -> Iterator[Case]:
    ours = tensorgate.server(lambda _: [f"llm={llama_cpp.quantised(MODEL)}"])
    peers = [serve(MODEL, max(STREAMS)) for serve in (llama_cpp.serve, llama_cpp.serve_from_wheel)]
    for streams in STREAMS:
        yield Case(
            f"streams-{streams}",
            f"SmolLM2-135M as a GGUF file, 8-bit weights, {streams} stream{'s' * (streams > 1)}",
            [served(server, streams) for server in (ours, *peers)],
            [
                *(Target(peer.name, at_least=0.95, metric=TOKENS) for peer in peers),
                *(
                    Target(peer.name, at_most=1.2, metric=metric)
                    for metric in (FIRST_OF_NEW, FIRST)
                    for peer in peers
                ),
            ],
        )
    yield second_turn(ours)
