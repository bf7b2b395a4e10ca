"""A real encoder from the hub, under concurrent load, against ONNX Runtime called directly."""

import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc.aio

from tests.support.server import infer, serve

pytestmark = pytest.mark.system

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
def test_batched_embeddings_equal_those_of_onnx_runtime(runtime):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None}))
    requests = [
        {"input_ids": [each.ids], "attention_mask": [each.attention_mask], "token_type_ids": [each.type_ids]}
        for each in map(tokenizer.encode, SENTENCES)
    ]

    async def main(address):
        async with tritonclient.grpc.aio.InferenceServerClient(address) as client:
            results = await asyncio.gather(*(infer(client, "minilm", request) for request in requests))
            return results, (await client.get_inference_statistics("minilm")).model_stats[0]

    with serve(f"minilm=hf://{REPOSITORY}/onnx/model.onnx", "--runtime", runtime) as server:
        results, stats = asyncio.run(main(server.address))
    assert stats.execution_count < stats.inference_count == len(SENTENCES)
    session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    for request, result in zip(requests, results, strict=True):
        [expected] = session.run(None, request)
        np.testing.assert_allclose(result.as_numpy("last_hidden_state"), expected, rtol=1e-4, atol=2e-5)
