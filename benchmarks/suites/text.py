"""SmolLM2 with 8-bit weights on OpenVINO, beside two builds of llama.cpp's server and the bare engine."""

import http.client
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import CORES, BenchmarkError
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.generating import (
    FIRST,
    FIRST_OF_NEW,
    MODEL,
    TOKENS,
    Answer,
    complete,
    second_turn,
    served,
    timed,
)
from benchmarks.process import HOST, Server
from benchmarks.servers import llama_cpp, tensorgate

MOST_STREAMS = 32
LONG_PROMPT_TOKENS = 1024

WAIT = "wait ms"

_request_numbers = itertools.count()


def _folder() -> Path:
    from tests.support.hub_models import pulled

    return pulled(MODEL)


@cache
def _engine() -> Any:
    """With Tensorgate's settings."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    properties = {
        "INFERENCE_NUM_THREADS": CORES,
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
    }
    return genai.ContinuousBatchingPipeline(_folder(), scheduler, "CPU", properties)


def _on_the_engine(prompts: list[str], max_tokens: int) -> list[Answer]:
    engine, began = _engine(), time.perf_counter()
    config = engine.get_config()
    config.update_generation_config(max_new_tokens=max_tokens, ignore_eos=True, apply_chat_template=False)
    handles = [engine.add_request(next(_request_numbers), prompt, config) for prompt in prompts]
    first_s: dict[int, float] = {}
    while engine.has_non_finished_requests():
        engine.step()
        now = time.perf_counter() - began
        first_s = {number: now for number, handle in enumerate(handles) if handle.can_read()} | first_s
    rows = [handle.read_all()[0].generated_ids for handle in handles]
    texts = engine.get_tokenizer().decode(rows)
    return [Answer(text, len(rows[number]), first_s[number]) for number, text in enumerate(texts)]


def _probe_s(port: int) -> float:
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        began = time.perf_counter()
        connection.request("GET", "/v2/health/ready")
        if (status := connection.getresponse().status) != 200:
            raise BenchmarkError(f"the health probe answered {status}")
        return time.perf_counter() - began


def _long_prompt(server: Server, name: str, probed: bool) -> Contender:
    """The wait for the prompt's first token or, if `probed`, the longest for a health probe meanwhile."""

    def measure(seconds: float) -> Sample:
        # New each time, so that none of it is in the prefix cache.
        prompt = np.random.default_rng(next(_request_numbers)).integers(100, 40_000, LONG_PROMPT_TOKENS)
        with server.turn() as launch, ThreadPoolExecutor(1) as pool:
            answer, probes = pool.submit(complete, launch.rest_port, 1, prompt.tolist()), []
            while probed and wait([answer], timeout=0.02).not_done:
                probes.append(_probe_s(launch.rest_port))
            first_s = answer.result().first_s
        return {WAIT: 1000 * (max(probes) if probed else first_s)}

    return Contender(name, measure, server.stop)


def cases() -> Iterator[Case]:
    ours = tensorgate.server(lambda _: [f"llm={_folder()}"])
    peers = [serve(MODEL, MOST_STREAMS) for serve in (llama_cpp.serve, llama_cpp.serve_from_wheel)]
    for streams in (1, 8, MOST_STREAMS):
        engine = Contender("bare-engine", partial(timed, _on_the_engine, streams))
        alone = streams == 1
        yield Case(
            f"streams-{streams}",
            f"SmolLM2-135M, 8-bit weights, {streams} stream{'' if alone else 's'}",
            [*(served(server, streams) for server in (ours, *peers)), engine],
            [
                *(Target(peer.name, at_least=1 if alone else 2.3, metric=TOKENS) for peer in peers),
                *(
                    Target(peer.name, at_most=None if alone else 1.2, metric=metric)
                    for metric in (FIRST_OF_NEW, FIRST)
                    for peer in peers
                ),
                Target("bare-engine", at_least=None if alone else 0.9, metric=TOKENS),
            ],
        )
    yield second_turn(ours)
    yield Case(
        "health",
        f"The slowest health probe during a prompt of {LONG_PROMPT_TOKENS:,} tokens",
        [_long_prompt(ours, "tensorgate", probed=True), _long_prompt(ours, "the-prompt", probed=False)],
        [Target("the-prompt", at_most=0.05, metric=WAIT)],
    )
