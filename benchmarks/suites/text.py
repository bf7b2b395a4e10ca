"""SmolLM2 with 8-bit weights, beside llama.cpp's server and OpenVINO GenAI's engine alone.

A run is one wave of greedy completions that start together. Each prompt counts upwards, so every
contender's answer can be checked, however its rounding differs.
"""

import http.client
import itertools
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import CORES, BenchmarkError
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.process import HOST, Server
from benchmarks.servers import llama_cpp, tensorgate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_STREAMS = 32
TOKENS_PER_SECOND_ASKED = 20
"""An answer's length follows `--seconds`, and is the same for every contender."""
LONG_PROMPT_TOKENS = 1024

TOKENS = "tokens per second"
FIRST = "first token ms"
WAIT = "wait ms"

_request_numbers = itertools.count()


class Answer(NamedTuple):
    text: str
    tokens: int
    first_s: float


Wave = Callable[[list[str], int], list[Answer]]


def _folder() -> Path:
    from tests.support.hub_models import pulled

    return pulled(MODEL)


def _complete(port: int, max_tokens: int, prompt: str | list[int]) -> Answer:
    body = {"model": "llm", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"the answer was {response.status}: {response.read()[:200]!r}")
        first, first_s = response.readline(), time.perf_counter() - began
        lines = (first + response.read()).splitlines()
    chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    return Answer(text, chunks[-1]["usage"]["completion_tokens"], first_s)


def _over_http(port: int, prompts: list[str], max_tokens: int) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(partial(_complete, port, max_tokens), prompts))


@cache
def _engine() -> Any:
    """With Tensorgate's settings."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    properties = {"INFERENCE_NUM_THREADS": CORES, "INFERENCE_PRECISION_HINT": "f32"}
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


def _timed(wave: Wave, streams: int, seconds: float) -> Sample:
    starts, length = range(20, 20 + streams), max(4, round(TOKENS_PER_SECOND_ASKED * seconds))
    began = time.perf_counter()
    answers = wave([f"{start}, {start + 1}, {start + 2}," for start in starts], length)
    elapsed = time.perf_counter() - began
    for start, answer in zip(starts, answers, strict=True):
        if answer.tokens != length or not answer.text.startswith(f" {start + 3}"):
            raise BenchmarkError(f"counting on from {start + 2} for {length} tokens gave {answer}")
    return {TOKENS: streams * length / elapsed, FIRST: 1000 * median(answer.first_s for answer in answers)}


def _served(server: Server, streams: int) -> Contender:
    def measure(seconds: float) -> Sample:
        with server.turn() as launch:
            return _timed(partial(_over_http, launch.rest_port), streams, seconds) | server.memory()

    return Contender(server.name, measure, server.stop)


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
            answer, probes = pool.submit(_complete, launch.rest_port, 1, prompt.tolist()), []
            while probed and wait([answer], timeout=0.02).not_done:
                probes.append(_probe_s(launch.rest_port))
            first_s = answer.result().first_s
        return {WAIT: 1000 * (max(probes) if probed else first_s)}

    return Contender(name, measure, server.stop)


def cases() -> Iterator[Case]:
    ours, peer = tensorgate.server(lambda _: [f"llm={_folder()}"]), llama_cpp.serve(MODEL, MOST_STREAMS)
    for streams in (1, 8, MOST_STREAMS):
        engine = Contender("bare-engine", partial(_timed, _on_the_engine, streams))
        alone = streams == 1
        yield Case(
            f"streams-{streams}",
            f"SmolLM2-135M, 8-bit weights, {streams} stream{'' if alone else 's'}",
            [_served(ours, streams), _served(peer, streams), engine],
            [
                Target("llama.cpp", at_least=1 if alone else 2, metric=TOKENS),
                Target("bare-engine", at_least=None if alone else 0.9, metric=TOKENS),
            ],
        )
    yield Case(
        "health",
        f"The slowest health probe during a prompt of {LONG_PROMPT_TOKENS:,} tokens",
        [_long_prompt(ours, "tensorgate", probed=True), _long_prompt(ours, "the-prompt", probed=False)],
        [Target("the-prompt", at_most=0.05, metric=WAIT)],
    )
