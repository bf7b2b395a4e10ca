"""Loads for a language model served as `llm`, which the suites of its engines share.

A run is one wave of greedy completions that start together. Each prompt counts upwards, so every
contender's answer can be checked, however its rounding differs.
"""

import http.client
import itertools
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median
from string import ascii_uppercase
from typing import Any, NamedTuple

from benchmarks import BenchmarkError
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.process import HOST, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_PER_SECOND_ASKED = 20
"""An answer's length follows `--seconds`, and is the same for every contender."""
CHAT_TOKENS = 1000

TOKENS = "tokens per second"
FIRST = "first token ms"
FIRST_OF_NEW = "first token ms of new prompts"

_chat_numbers = itertools.count(1000)
_labels = (
    "".join(letters)[::-1] for letters in itertools.cycle(itertools.product(ascii_uppercase, repeat=3))
)
"""Each differs from those before it in its first letters."""


class Answer(NamedTuple):
    text: str
    tokens: int
    first_s: float
    prompt_tokens: int = 0


Wave = Callable[[list[str], int], list[Answer]]


def complete(port: int, max_tokens: int, prompt: str | list[int]) -> Answer:
    return _streamed(port, "/v1/completions", {"prompt": prompt, "max_tokens": max_tokens})


def _streamed(port: int, path: str, fields: dict[str, Any]) -> Answer:
    body = {"model": "llm", "temperature": 0, "ignore_eos": True} | fields
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        began = time.perf_counter()
        connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"the answer was {response.status}: {response.read()[:200]!r}")
        first = next((line for line in response if _text(line)), b"")  # a chat's stream opens with its role
        first_s = time.perf_counter() - began
        lines = [line for line in (first + response.read()).splitlines() if line.startswith(b"data: {")]
    usage = json.loads(lines[-1][5:])["usage"]
    return Answer("".join(map(_text, lines)), usage["completion_tokens"], first_s, usage["prompt_tokens"])


def _text(line: bytes) -> str:
    choices = json.loads(line[5:])["choices"] if line.startswith(b"data: {") else []
    return "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)


def _over_http(port: int, prompts: list[str], max_tokens: int) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(partial(complete, port, max_tokens), prompts))


def timed(wave: Wave, streams: int, seconds: float) -> Sample:
    """The rate is of prompts that were just sent. llama.cpp has those cached, and OpenVINO none so short.

    So the first token is also timed for prompts that no contender has seen.
    """
    length = max(4, round(TOKENS_PER_SECOND_ASKED * seconds))
    _count_on(wave, [""] * streams, 3)
    began = time.perf_counter()
    first_ms = _count_on(wave, [""] * streams, length)
    rate = streams * length / (time.perf_counter() - began)
    labels = [f"{next(_labels)}: " for _ in range(streams)]
    return {TOKENS: rate, FIRST: first_ms, FIRST_OF_NEW: _count_on(wave, labels, 3)}


def _count_on(wave: Wave, labels: list[str], length: int) -> float:
    """The median milliseconds to a first token."""
    prompts = {start: f"{label}{start}, {start + 1}, {start + 2}," for start, label in enumerate(labels, 20)}
    answers = wave(list(prompts.values()), length)
    for start, answer in zip(prompts, answers, strict=True):
        if answer.tokens != length or not answer.text.startswith(f" {start + 3}"):
            raise BenchmarkError(f"going on from {prompts[start]!r} for {length} tokens gave {answer}")
    return 1000 * median(answer.first_s for answer in answers)


def served(server: Server, streams: int) -> Contender:
    """Waves of this many streams."""

    def measure(seconds: float) -> Sample:
        with server.turn() as launch:
            return timed(partial(_over_http, launch.rest_port), streams, seconds) | server.memory()

    return Contender(server.name, measure, server.stop)


def second_turn(server: Server) -> Case:
    """The first token of a chat's second turn, against that turn of a chat that the server has not seen."""

    def measure(cached: bool, seconds: float) -> Sample:
        diary = " ".join(f"Day {day} was wet." for day in range(100, 218))
        messages = [{"role": "user", "content": f"Diary {next(_chat_numbers)}. {diary} What is this?"}]
        with server.turn() as launch:
            chat = partial(_streamed, launch.rest_port, "/v1/chat/completions")
            said = chat({"messages": messages, "max_tokens": 4}).text if cached else "This is a diary"
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "Was it dry?"}]
            answer = chat({"messages": messages, "max_tokens": 2})
        if not answer.text or abs(answer.prompt_tokens - CHAT_TOKENS) > 50:
            raise BenchmarkError(f"the second turn of about {CHAT_TOKENS} tokens gave {answer}")
        return {FIRST: 1000 * answer.first_s}

    return Case(
        "second-turn",
        f"The second turn of a chat of {CHAT_TOKENS:,} tokens",
        [
            Contender(server.name, partial(measure, True), server.stop),
            Contender("no-cached-prefix", partial(measure, False), server.stop),
        ],
        [Target("no-cached-prefix", at_most=0.2, metric=FIRST, subject=server.name)],
    )
