"""Embeddings and rerank on real models. reference.json has the originals' answers: see make_reference.py."""

import asyncio
import codecs
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import openai
import pytest

from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import EMBED, EmbedRequest
from tensorgate.engine import ServerCore
from tensorgate.errors import Overloaded
from tests.support.hub import stand_in_hub
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, RERANKER, linked, openai_client, pulled
from tests.support.ovms import ovms, write_config
from tests.support.server import run, serve

pytestmark = pytest.mark.timeout(FIRST_PULL_S)

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))
TEXTS, QUERY, DOCUMENTS = REFERENCE["texts"], REFERENCE["query"], REFERENCE["documents"]
WORDS = " ".join(DOCUMENTS).split()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The embedder is a flat export inside a repository, as IR; and as ONNX, by its name on the Hub."""
    import openvino

    folder = tmp_path_factory.mktemp("models")
    ir = linked(pulled(MINILM_ONNX), folder / "ir", without=("model.onnx", "tensorgate.json"))
    model = openvino.Core().read_model(pulled(MINILM_ONNX) / "model.onnx")
    openvino.save_model(model, ir / "openvino_model.xml", compress_to_fp16=False)
    linked(pulled(RERANKER), folder / "reranker", without=("tensorgate.json",))
    with serve(folder, f"onnx=hf://{MINILM_ONNX}") as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


def embed(api, given, model="onnx", **options):
    return np.array(
        [each.embedding for each in api.embeddings.create(model=model, input=given, **options).data]
    )


def rerank(server, **fields):
    return server.http.post("/v3/rerank", json={"model": "reranker", "query": QUERY} | fields)


def scores(reply):
    by_index = {each["index"]: each["relevance_score"] for each in reply.raise_for_status().json()["results"]}
    return [by_index[index] for index in sorted(by_index)]


def assert_original(vectors):
    np.testing.assert_allclose(vectors[:, ::32], REFERENCE["every_32nd_number"], atol=2e-6)


@pytest.mark.parametrize("model", ["onnx", "ir"])
@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_equal_those_of_the_original_model(api, model, encoding):
    assert_original(embed(api, TEXTS, model, encoding_format=encoding))


def test_token_ids_give_the_embedding_of_their_text_and_padding_is_not_counted(server, api):
    ids = server.http.post("/v1/tokenize", json={"model": "onnx", "text": TEXTS}).json()["tokens"]
    assert ids[0] == [101, 1037, 2158, 2003, 2652, 1996, 2858, 1012, 102]
    assert_original(embed(api, ids))
    np.testing.assert_array_equal(embed(api, ids[0]), embed(api, TEXTS[0]))
    reply = api.embeddings.create(model="onnx", input=TEXTS)
    assert (reply.model, reply.usage.prompt_tokens) == ("onnx", sum(map(len, ids)))


def test_fewer_dimensions_are_normalised_again(api):
    [start] = embed(api, TEXTS[0])[:, :64]
    np.testing.assert_allclose(
        embed(api, TEXTS[0], dimensions=64)[0], start / np.linalg.norm(start), atol=1e-6
    )


def test_truncation_keeps_the_closing_token(api):
    cut = embed(api, "word " * 600, extra_body={"truncate": True})
    np.testing.assert_array_equal(cut, embed(api, "word " * 510))


@pytest.mark.parametrize("model", ["onnx", "ir"])
def test_batched_answers_equal_the_solo_ones(server, api, model):
    def runs():
        return server.http.get(f"/v2/models/{model}/stats").json()["model_stats"][0]["execution_count"]

    pick = random.Random(0)
    requests = [[" ".join(pick.choices(WORDS, k=pick.randint(1, 30))) for _ in "ab"] for _ in range(24)]
    before = runs()
    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(lambda texts: embed(api, texts, model), requests))
    assert runs() - before < 48
    alone = [[embed(api, text, model)[0] for text in texts] for texts in requests]
    np.testing.assert_allclose(together, alone, atol=2e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "length >= 1"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": [[]]}, "input 0 has no tokens"),
        ({"input": [[5], [30522]]}, "input 1 has a token outside this model's vocabulary, 0 to 30521"),
        ({"input": [-1]}, "outside"),
        ({"input": [2**63]}, "outside"),
        ({"input": [5] * 513, "extra_body": {"truncate": True}}, "513 tokens, and the limit is 512"),
        ({"input": ["a", "word " * 511]}, "input 1 has 513 tokens"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"dimensions": 385}, "only 384"),
        ({"dimensions": 0}, "dimensions"),
        ({"model": "reranker"}, "call it at /v1/rerank"),
    ],
)
def test_a_bad_request_is_told_its_mistake(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.embeddings.create(**{"model": "onnx", "input": "a"} | fields)


def test_scores_equal_those_of_the_original_model(server):
    np.testing.assert_allclose(scores(rerank(server, documents=DOCUMENTS)), REFERENCE["scores"], rtol=1e-4)


def test_the_best_documents_come_first(server):
    reply = rerank(server, documents=[{"text": each} for each in DOCUMENTS], top_n=2, return_documents=True)
    found = [(each["index"], each["document"]["text"]) for each in reply.json()["results"]]
    assert found == [(1, DOCUMENTS[1]), (3, DOCUMENTS[3])]


def test_a_long_document_gets_the_score_of_its_best_chunk(server):
    filler = "flour " * (512 - 3 - 7)  # with the query's 7 tokens, exactly one chunk
    found = scores(rerank(server, documents=[filler + DOCUMENTS[1], DOCUMENTS[1], filler, ""]))
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert found[2] < 0.01


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a"], "top_n": 0}, "top_n"),
        ({"documents": ["a"] * 10_001}, "10001 chunks, and the limit is 10000"),
    ],
)
def test_a_bad_rerank_request_is_told_its_mistake(server, fields, message):
    reply = rerank(server, **fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def toy(folder, body="vectors = Identity(plain)", **files):
    """A model whose vector for a token is (its id, 1), before `body`. `files` are JSON, by name."""
    linked(pulled(MINILM_ONNX), folder, without=("model.onnx", "tensorgate.json"))
    text = f"""
        <ir_version: 9, opset_import: ["" : 17]>
        toy (int64[b, n] input_ids) => (float[b, n, 2] vectors)
        <int64[1] last = {{2}}, float[2] scale = {{1, 0}}, float[2] shift = {{0, 1}}> {{
            ids = Cast<to = 1>(input_ids)
            column = Unsqueeze(ids, last)
            scaled = Mul(column, scale)
            plain = Add(scaled, shift)
            {body}
        }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        file = folder / {"pooling": "1_Pooling/config.json", "modules": "modules.json"}[name]
        file.write_bytes(codecs.BOM_UTF8 + json.dumps(content, indent=1).replace("\n", "\r\n").encode())
    return folder


def modules(*kinds):
    paths = {"Pooling": "1_Pooling"}
    return [{"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, "")} for kind in kinds]


@contextmanager
def embedder(folder, **defaults):
    with ServerCore(f"m={folder}", poll_seconds=0, defaults=ModelSpec(name="", **defaults)) as engine:
        yield engine.catalog.entry("m").latest.servable


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [3, 5]),
        ({"pooling_mode_mean_tokens": True}, [6, 5]),
        ({"pooling_mode_max_tokens": True}, [9, 5]),
        ({"pooling_mode_lasttoken": True}, [6, 5]),
        ({"pooling_mode": "max"}, [9, 5]),
    ],
)
def test_pooling_and_normalising_follow_the_models_own_files(tmp_path, pooling, expected):
    with embedder(toy(tmp_path / "m", pooling=pooling, modules=modules("Transformer", "Pooling"))) as model:
        found = asyncio.run(model.infer(EmbedRequest([[3, 9, 6], [5]]), Call(task=EMBED)))
    assert found.vectors.tolist() == [[each, 1] for each in expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"modules": modules("Transformer", "Pooling", "Dense")},
            "lists Dense, which the model's file lacks",
        ),
        (
            {"pooling": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}},
            "pools by 'cls+max'",
        ),
        ({"modules": {"0": 1}}, "modules.json' cannot be read"),
    ],
)
def test_a_model_that_would_give_other_vectors_than_its_original_is_refused(tmp_path, files, message):
    with ServerCore(toy(tmp_path / "m", **files), poll_seconds=0) as engine:
        assert message in str(engine.repository.problems()[0])


def test_a_model_that_mixes_rows_is_not_batched(tmp_path):
    with embedder(toy(tmp_path / "m", "top = ReduceMax(plain)\nvectors = Sub(plain, top)")) as model:
        together, alone = (
            asyncio.run(model.infer(EmbedRequest(ids), Call(task=EMBED))).vectors
            for ids in ([[3], [900]], [[3]])
        )
        assert model.notes()["batching"].startswith("off")
    np.testing.assert_array_equal(together[0], alone[0])


def test_a_full_queue_refuses_and_a_departed_caller_frees_it():
    async def main(model):
        both = [
            asyncio.create_task(model.infer(EmbedRequest([[5] * 512] * 2000), Call(task=EMBED))) for _ in "ab"
        ]
        [refused], [running] = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        with pytest.raises(Overloaded, match="limit of 1 requests"):
            refused.result()
        running.cancel()
        await asyncio.wait([running])
        return await model.infer(EmbedRequest(TEXTS), Call(task=EMBED))

    with embedder(pulled(MINILM_ONNX), queue=QueueLimits(requests=1)) as model:
        assert_original(asyncio.run(main(model)).vectors)


def test_ovms_pulls_a_model_and_serves_it_as_its_flags_say(tmp_path, monkeypatch):
    source = ("--source_model", "org/repo", "--model_repository_path", tmp_path / "models")
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {file.name: file.read_bytes() for file in toy(tmp_path / "toy").glob("*.*")}
        done = run("ovms", "--pull", *source, "--pooling", "LAST", "--normalize", "false", "--num_streams", 1)
        assert done.returncode == 0, done.stderr
        hub.outage = 403
        with ovms(*source, "--full_precision") as server, openai_client(server, "v3") as api:
            assert embed(api, [3, 9, 6], "org/repo").tolist() == [[6, 1]]


def test_ovms_serves_a_folder_with_a_task_and_pools_by_the_first_token(tmp_path):
    flags = ("--model_path", toy(tmp_path / "toy"), "--task", "embeddings", "--normalize=false")
    with ovms("--model_name", "m", *flags) as server, openai_client(server, "v3") as api:
        assert embed(api, [3, 9, 6], "m").tolist() == [[3, 1]]
    assert not (tmp_path / "toy/graph.pbtxt").exists()


def test_a_config_file_may_name_a_flat_export(tmp_path):
    config = write_config(tmp_path / "config.json", {"name": "m", "base_path": str(toy(tmp_path / "toy"))})
    with ServerCore(config, poll_seconds=0) as engine:
        assert engine.catalog.entry("m").latest.servable.description.platform == "embeddings"
