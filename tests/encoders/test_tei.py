"""The routes of Text Embeddings Inference, on toy models."""

import math

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from tests.support.server import serve
from tests.support.toy_encoders import modules, toy_embedder, toy_reranker

MEANS = {
    "modules.json": modules("Transformer", "Pooling"),
    "1_Pooling/config.json": {"pooling_mode": "mean"},
    "sentence_bert_config.json": {"max_seq_length": 4},
    "tokenizer_config.json": {"truncation_side": "left"},
    "config_sentence_transformers.json": {"prompts": {"query": "f "}},
}
"""A vector is the mean of the tokens that were read, and 1."""
ASKED = {"query": "a", "texts": ["a", "c", "b"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    embedder, reranker = toy_embedder(folder / "embedder", MEANS), toy_reranker(folder / "reranker")
    with serve(f"org/embed={embedder}", f"org/rerank={reranker}", f"other={reranker}") as running:
        yield running


def test_hugging_faces_client_gets_normalised_vectors(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with InferenceClient(f"http://{server.address}/embed", token="unused") as client:
        plain, prompted = client.feature_extraction("f"), client.feature_extraction("a", prompt_name="query")
    np.testing.assert_allclose([plain, prompted], [[np.array([4, 1]) / math.hypot(4, 1)]] * 2, 1e-6)


@pytest.mark.parametrize(
    ("fields", "vectors"),
    [
        ({"inputs": ["c", "f"]}, [[3, 1], [4, 1]]),
        ({"inputs": [1, 9, 2]}, [[4, 1]]),
        ({"inputs": [[1, 6, 2], [1, 9, 2]], "dimensions": 1}, [[3], [4]]),
        ({"inputs": "a b f"}, [[3, 1]]),
        ({"inputs": "a b f", "truncation_direction": "Left"}, [[4.25, 1]]),
    ],
)
def test_the_fields_decide_what_is_embedded(server, fields, vectors):
    assert server.http.post("/embed", json=fields | {"normalize": False}).json() == vectors


def test_ranks_come_best_first(server):
    raw = server.http.post("/tei/org/rerank/rerank", json=ASKED | {"raw_scores": True, "return_text": True})
    assert [tuple(each.values()) for each in raw.json()] == [(1, 15, "c"), (2, 14, "b"), (0, 13, "a")]
    best, *_ = server.http.post("/rerank", json=ASKED | {"model": "other"}).json()
    assert best == {"index": 1, "score": pytest.approx(1 / (1 + math.exp(-15)), 1e-12)}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/rerank", ASKED, 400, "post to /tei/NAME/rerank"),
        ("/tei/other/rerank", ASKED | {"model": "org/rerank"}, 400, "the path names"),
        ("/tei/other/rerank", ASKED | {"texts": []}, 400, "texts"),
        ("/tei/other/embed", {"inputs": "a"}, 400, "rerank"),
        ("/tei/absent/embed", {"inputs": "a"}, 404, "absent"),
        ("/embed", {"inputs": "a b f", "truncate": False}, 400, "tokens"),
        ("/embed", {"inputs": ["a", [1]]}, 400, "mixes"),
        ("/embed", {"inputs": ["a"] * 2049}, 400, "the limit is 2048"),
    ],
)
def test_a_refusal_has_teis_shape(server, path, body, status, words):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error_type"]) == (status, "Validation")
    assert words in reply.json()["error"]


def test_a_model_may_be_named_after_a_route(server):
    for name in ("org/embed", "org/rerank"):
        assert server.http.get(f"/v2/models/{name}").json()["name"] == name


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embed", {"inputs": "a"}),
        ("/tei/other/rerank", ASKED),
        ("/v3/embeddings", {"model": "org/embed", "input": "a"}),
        ("/v2/repository/index", {}),
        *((path, None) for path in ("/v2", "/v2/health/ready", "/v2/models", "/v1/models")),
        *((path, None) for path in ("/v2/models/other", "/v2/models/org/embed/versions/1/ready")),
        *((path, None) for path in ("/v1/models/other", "/v3/models/org/embed")),
    ],
)
def test_a_slash_at_the_end_of_a_route_changes_nothing(server, path, body):
    method = "GET" if body is None else "POST"
    plain, slashed = (server.http.request(method, path + end, json=body) for end in ("", "/"))
    assert (slashed.status_code, slashed.content) == (200, plain.content)
