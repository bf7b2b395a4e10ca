"""OpenAI's embeddings route on texts of mixed lengths, at full precision, beside Infinity."""

import base64
import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.cases import Case, Target
from benchmarks.install import environment
from benchmarks.mixed import IN_FLIGHT, Exchange, mixed_texts, under_mixed_load
from benchmarks.models import MINILM
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import tensorgate
from tensorgate.backends.huggingface.tokenizer import Tokenizer

ONNX, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"


@cache
def exchanges() -> list[Exchange]:
    session, tokenizer = MINILM.session(threads=0), Tokenizer(Path(hf_hub_download(ONNX, "tokenizer.json")))
    found = []
    for text in mixed_texts():
        ids = np.array(tokenizer.encode([text], add_special_tokens=True))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        body = json.dumps({"model": "minilm", "input": [text], "encoding_format": "base64"})
        found.append(Exchange(body.encode(), partial(check, mean / np.linalg.norm(mean))))
    return found


def check(expected: np.ndarray, reply: bytes) -> None:
    vector = np.frombuffer(base64.b64decode(json.loads(reply)["data"][0]["embedding"]), np.float32)
    np.testing.assert_allclose(vector, expected, rtol=1e-4, atol=1e-5)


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


def cases() -> Iterator[Case]:
    servers = [tensorgate.server(lambda _: [f"minilm=hf://{ONNX}"]), infinity()]
    yield Case(
        "mixed",
        f"all-MiniLM-L6-v2, 6 to 252 tokens, one text a request, {IN_FLIGHT} in flight",
        [under_mixed_load(server, "/v1/embeddings", exchanges) for server in servers],
        [Target("infinity", at_least=1.3)],
    )
