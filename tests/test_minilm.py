"""A real encoder from the hub, under concurrent load, against ONNX Runtime called directly."""

import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc.aio

from tests.support.hub_models import FIRST_PULL_S
from tests.support.ovms import write_config
from tests.support.server import infer, serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    f"{who} {did} {what}."
    for who, did, what in itertools.product(
        ["The pilot", "My neighbour's daughter", "A tired baker", "Nobody"],
        ["repaired", "quietly painted", "sold", "dreamed about"],
        ["the old boat", "a red bicycle", "seven broken clocks", "it"],
    )
]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_batched_embeddings_equal_those_of_onnx_runtime(runtime, tmp_path):
    """What `auto` merges is up to the scheduler. `whole` waits for a full batch, so it is sure to merge."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None}))
    requests = [
        {"input_ids": [each.ids], "attention_mask": [each.attention_mask], "token_type_ids": [each.type_ids]}
        for each in map(tokenizer.encode, SENTENCES)
    ]
    alike = [request for request in requests if len(request["input_ids"][0]) == 10]
    file = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file)

    async def check(address, name, requests):
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            results = await asyncio.gather(*(infer(client, name, request) for request in requests))
            [stats] = (await client.get_inference_statistics(name)).model_stats
        assert stats.inference_count == len(requests) > 1
        for request, result in zip(requests, results, strict=True):
            [expected] = session.run(None, request)
            np.testing.assert_allclose(result.as_numpy("last_hidden_state"), expected, rtol=1e-4, atol=2e-5)
        return stats.execution_count

    batching = {"max_size": len(alike), "max_wait_s": 60}
    whole = {"name": "whole", "base_path": file, "runtime": runtime, "batching": batching}
    sources = write_config(tmp_path / "config.json", whole), f"auto=hf://{REPOSITORY}/onnx/model.onnx"
    with serve(*sources, "--runtime", runtime) as server:
        asyncio.run(check(server.address, "auto", requests))
        assert "agree" in server.http.get("/v2/models/auto/config").text
        assert asyncio.run(check(server.address, "whole", alike)) == 1
