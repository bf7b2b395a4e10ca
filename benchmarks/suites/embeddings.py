"""OpenAI's embeddings route on texts of mixed lengths, at full precision, beside Infinity."""

import base64
import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import BenchmarkError
from benchmarks.cases import Case, Contender, Sample, Target, timing
from benchmarks.install import environment
from benchmarks.load import REPLY_TIMEOUT_S
from benchmarks.models import MINILM
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import tensorgate
from tensorgate.backends.huggingface.tokenizer import Tokenizer

ONNX, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
IN_FLIGHT = 32
TEXTS = 128
JSON = {"Content-Type": "application/json"}
WORDS = ("river", "city", "people", "write", "light", "small", "house", "before", "market", "history")


@cache
def texts() -> list[tuple[bytes, np.ndarray]]:
    """Requests with their right answers. Lengths run from 4 to 250 words, evenly on a log scale."""
    random, session = np.random.default_rng(0), MINILM.session(threads=0)
    tokenizer = Tokenizer(Path(hf_hub_download(ONNX, "tokenizer.json")))
    found = []
    for length in random.permutation(np.geomspace(4, 250, TEXTS).astype(int)):
        text = " ".join(random.choice(WORDS, length))
        ids = np.array(tokenizer.encode([text], add_special_tokens=True))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        body = json.dumps({"model": "minilm", "input": [text], "encoding_format": "base64"})
        found.append((body.encode(), mean / np.linalg.norm(mean)))
    return found


def infinity() -> Server:
    def prepare(_: Path) -> Launch:
        pins = ("torch==2.13.0", "transformers<4.49", "click<8.2")
        program = environment("infinity", "infinity-emb[server,torch,logging]==0.0.77", *pins) / "bin"
        model = snapshot_download(ORIGINAL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
        [port] = free_ports(1)
        command = [
            *(program / "infinity_emb", "v2", "--model-id", model, "--served-model-name", "minilm"),
            *("--engine", "torch", "--device", "cpu", "--dtype", "float32", "--no-bettertransformer"),
            *("--host", HOST, "--port", port, "--url-prefix", "/v1", "--log-level", "warning"),
        ]
        private = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
        return Launch(command, port, port, private)

    return Server("infinity", prepare, ["/health"])


def passes(until: float) -> Iterator[int]:
    """Whole passes over the texts, so that every contender gets the same mix."""
    while True:
        yield from range(TEXTS)
        if time.perf_counter() > until:
            return


def client(port: int, next_text: Callable[[], int | None]) -> list[tuple[int, bytes, float]]:
    """Each call's text, reply and latency."""
    calls = []
    with closing(http.client.HTTPConnection(HOST, port, REPLY_TIMEOUT_S)) as connection:
        while (number := next_text()) is not None:
            began = time.perf_counter()
            connection.request("POST", "/v1/embeddings", texts()[number][0], JSON)
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise BenchmarkError(f"/v1/embeddings answered {response.status}: {reply[:200]!r}")
            calls.append((number, reply, time.perf_counter() - began))
    return calls


def under_mixed_load(server: Server) -> Contender:
    """wrk repeats one body, so threads make these calls. Every reply is checked, after the run."""

    def measure(seconds: float) -> Sample:
        expected, lock = texts(), threading.Lock()
        with server.turn() as launch, ThreadPoolExecutor(IN_FLIGHT) as pool:
            began = time.perf_counter()
            numbers = passes(began + seconds)

            def next_text() -> int | None:
                with lock:
                    return next(numbers, None)

            clients = [pool.submit(client, launch.rest_port, next_text) for _ in range(IN_FLIGHT)]
            calls = [call for each in clients for call in each.result()]
            elapsed, memory = time.perf_counter() - began, server.memory()
        for number, reply, _ in calls:
            vector = np.frombuffer(base64.b64decode(json.loads(reply)["data"][0]["embedding"]), np.float32)
            np.testing.assert_allclose(vector, expected[number][1], rtol=1e-4, atol=1e-5)
        return timing(len(calls) / elapsed, [latency for *_, latency in calls]) | memory

    return Contender(server.name, measure, server.stop)


def cases() -> Iterator[Case]:
    servers = [tensorgate.server(lambda _: [f"minilm=hf://{ONNX}"]), infinity()]
    yield Case(
        "mixed",
        f"all-MiniLM-L6-v2, 6 to 252 tokens, one text a request, {IN_FLIGHT} in flight",
        [under_mixed_load(server) for server in servers],
        [Target("infinity", at_least=1.3)],
    )
