"""A Hugging Face classifier on texts of mixed lengths, at full precision, beside its pipeline on LitServe."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.cases import Case, Target
from benchmarks.install import environment
from benchmarks.mixed import IN_FLIGHT, Exchange, mixed_texts, under_mixed_load
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, tensorgate
from tensorgate.backends.huggingface.tokenizer import Tokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PATH = "/v2/models/sentiment/predict"


def converted() -> Path:
    from tests.support.hub_models import pulled

    return pulled(MODEL)


@cache
def exchanges() -> list[Exchange]:
    """The right answers come from the bare runtime, one text at a time."""
    import openvino

    settings = {"EXECUTION_MODE_HINT": "ACCURACY"}
    model = openvino.Core().compile_model(converted() / "openvino_model.xml", "CPU", settings)
    tokenizer, found = Tokenizer(converted() / "tokenizer.json"), []
    for text in mixed_texts():
        ids = np.array(tokenizer.encode([text], add_special_tokens=True))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        odds = np.exp(model({port.any_name: feed[port.any_name] for port in model.inputs})[0][0])
        scores = dict(zip(("NEGATIVE", "POSITIVE"), odds / odds.sum(), strict=True))
        found.append(Exchange(json.dumps({"inputs": text}).encode(), partial(check, scores)))
    return found


def check(scores: dict[str, float], reply: bytes) -> None:
    [best] = json.loads(reply)
    np.testing.assert_allclose(best["score"], [scores[best["label"]], max(scores.values())], atol=1e-4)


def litserve(batch_size: int) -> Server:
    """It pads a batch to its longest text, so a smaller batch may be the faster."""

    def prepare(_: Path) -> Launch:
        python = environment("litserve", "litserve==0.2.19", "transformers==5.27.1", "torch==2.13.0")
        files = ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt")
        [folder] = {Path(hf_hub_download(MODEL, file)).parent for file in files}
        [port] = free_ports(1)
        command = [python / "bin/python", PROGRAMS / "litserve_app.py", folder, PATH, batch_size, port]
        return Launch(command, port, port, {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"})

    return Server(f"litserve-{batch_size}", prepare, ["/health"])


def cases() -> Iterator[Case]:
    rivals = [litserve(8), litserve(32)]
    servers = [tensorgate.server(lambda _: [f"sentiment={converted()}"]), *rivals]
    yield Case(
        "mixed",
        f"DistilBERT for sentiment, 6 to 252 tokens, one text a request, {IN_FLIGHT} in flight",
        [under_mixed_load(server, PATH, exchanges) for server in servers],
        [Target(*(rival.name for rival in rivals), at_least=2)],
    )
