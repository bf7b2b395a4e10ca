"""The embeddings, rerank and tokenize routes on toy models. tests/oracles compares real ones."""

import math
import subprocess

import numpy as np
import openai
import pytest

from tests.support.environments import python_with
from tests.support.hub import stand_in_hub
from tests.support.hub_models import FIRST_PULL_S, openai_client
from tests.support.ovms import ovms, write_config
from tests.support.server import run, serve
from tests.support.toy_encoders import modules, toy_embedder, toy_reranker, write_files

LIBRARY, SETTINGS, POOLING = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
SUMS = {
    "modules.json": modules("Transformer", "Pooling"),
    POOLING: {"pooling_mode": ["mean_sqrt_len_tokens"]},
    SETTINGS: {"max_seq_length": 6},
    LIBRARY: {"prompts": {"query": "e ", "other": "f ", "passage": "d "}},
}
"""With these, `read_by` can tell the sum and the number of the tokens that the model read."""
REFUSED = {
    "lists 'CNN'": {"modules.json": modules("Transformer", "CNN", "Pooling")},
    "lists 'mine.Pooling'": {"modules.json": [*modules("Transformer"), {"type": "mine.Pooling"}]},
    "begins with 'Router'": {"modules.json": modules("Router", "Pooling")},
    "modules.json' cannot be read": {"modules.json": '{"0": 1}'},
    "pickled weights are not read": {"modules.json": modules("Transformer", "Pooling", "Dense")},
    "do not fit the model": {"modules.json": modules("Transformer")},
    "pooling_mode is ['median']": {POOLING: {"pooling_mode": "median"}},
    "default_prompt_name is 'none'": {LIBRARY: {"default_prompt_name": "none"}},
    "SparseEncoder": {LIBRARY: {"model_type": "SparseEncoder"}},
    "causal cross-encoder": {
        "config.json": {"architectures": ["Qwen3ForCausalLM"]},
        "modules.json": modules("Transformer", "LogitScore"),
        LIBRARY: {"model_type": "CrossEncoder"},
    },
    "unknown field `window`": {SETTINGS: {"window": 3}},
    "query_expansion": {SETTINGS: {"query_expansion": {"length": 3}}},
    "sets num_hidden_layers": {SETTINGS: {"config_args": {"num_hidden_layers": 2}}},
    "add_special_tokens": {SETTINGS: {"processing_kwargs": {"text": {"add_special_tokens": False}}}},
    "pooler_output": {SETTINGS: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}},
}
REFUSED_RERANKERS = {
    "has 3 classes": {"config.json": {"id2label": dict.fromkeys("012", "x")}},
    "'torch.nn.Mish' is not supported": {
        "config.json": {"sbert_ce_default_activation_function": "torch.nn.Mish"}
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    toy_embedder(folder / "m", SUMS)
    toy_embedder(folder / "bare", {SETTINGS: {"max_seq_length": 10**30}})
    own = "sentence_embedding = ReduceMax<axes = [1], keepdims = 0>(plain)"
    toy_embedder(folder / "own", (), own, "[b, 2] sentence_embedding")
    early = toy_embedder(folder / "early/0_Transformer", {SETTINGS: SUMS[SETTINGS]})
    (early / "model.onnx").rename(early.parent / "model.onnx")
    listed = [SUMS["modules.json"][0] | {"path": "0_Transformer"}, SUMS["modules.json"][1]]
    write_files(early.parent, SUMS | {"modules.json": listed, SETTINGS: None})
    toy_embedder(folder / "mixer", SUMS, "all = ReduceSum(plain)\nvectors = Sub(plain, all)")
    for name, encoding in {"marked": "utf-8-sig", "wide": "utf-16"}.items():
        for file in toy_embedder(folder / name, SUMS).rglob("*.json"):
            file.write_bytes(file.read_text().encode(encoding))
    toy_reranker(folder / "reranker")
    with serve(folder) as running:
        yield running


@pytest.fixture
def api(server):
    with openai_client(server) as client:
        yield client


def embed(api, given, model="m", **options):
    return np.array(
        [each.embedding for each in api.embeddings.create(model=model, input=given, **options).data]
    )


def read_by(api, given, model="m", **fields):
    reply = api.embeddings.create(model=model, input=given, extra_body=fields)
    total, root = reply.data[0].embedding
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == round(root**2)
    return round(total * root), round(root**2)


@pytest.mark.parametrize(
    ("given", "fields", "read"),
    [
        ("", {}, [1, 2]),
        ("a b c d e f", {"user": "someone"}, [1, 4, 5, 6, 7, 2]),
        ("a b c d", {"truncate": False}, [1, 4, 5, 6, 7, 2]),
        ("a b c d e f", {"truncation_side": "left"}, [1, 6, 7, 8, 9, 2]),
        ("a b c d e f", {"truncation_direction": "Left", "truncate_prompt_tokens": 3}, [1, 9, 2]),
        ("a b c d e f", {"truncate_prompt_tokens": -1}, [1, 4, 5, 6, 7, 2]),
        ("a", {"input_type": "search_query"}, [1, 8, 4, 2]),
        ("a", {"input_type": "document"}, [1, 4, 2]),
        ("a", {"input_type": "passage"}, [1, 7, 4, 2]),
        ("a", {"prompt_name": "other"}, [1, 9, 4, 2]),
        ("a", {"instruction": "c "}, [1, 6, 4, 2]),
        ("a", {"add_special_tokens": True, "embed_dtype": "float32", "late_chunking": False}, [1, 4, 2]),
        ([5] * 12, {"priority": -3}, [5] * 12),
        ([4, 5, 6], {"truncate_prompt_tokens": 2}, [4, 5]),
    ],
)
def test_a_requests_fields_decide_which_tokens_are_read(api, given, fields, read):
    assert read_by(api, given, **fields) == (sum(read), len(read))


@pytest.mark.parametrize("model", ["marked", "wide", "early"])
def test_settings_are_read_in_any_unicode_encoding_and_in_the_early_layout(api, model):
    assert read_by(api, "a b c d e f", model, input_type="query") == (26, 6)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_a_request_chooses_dimensions_and_normalising(api, encoding):
    def first(model, **fields):
        return embed(api, [3], model, encoding_format=encoding, extra_body=fields)[0].tolist()

    assert first("bare") == first("m", normalized=True) == pytest.approx([3 / 10**0.5, 1 / 10**0.5])
    assert first("m") == first("bare", normalize=False) == [3, 1]
    assert (first("bare", dimensions=1), first("m", output_dimension=1)) == ([1], [3])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "length >= 1"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": [[]]}, "input 0 has no tokens"),
        ({"input": [[5], [10]]}, "input 1 has a token outside this model's vocabulary, 0 to 9"),
        ({"input": [-1]}, "outside"),
        ({"input": [2**63]}, "outside"),
        ({"input": [5] * 13, "truncate": True}, "13 tokens, and the limit is 12"),
        ({"input": ["a", "a " * 5], "truncate": False}, "input 1 has 7 tokens, and the limit is 6"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": [5], "prompt_name": "other"}, "token ids cannot"),
        ({"dimensions": 3}, "only 2"),
        ({"dimensions": 0}, "dimensions"),
        ({"model": "reranker"}, "call it at /v1/rerank"),
        ({"prompt_name": "none"}, "it has query, document, other"),
        ({"model": "own", "normalize": False}, "its own pooling"),
        ({"truncate_prompt_tokens": 2}, "no room"),
        ({"truncate": True, "truncation": False}, "disagree"),
        ({"truncation_side": "left", "truncation_direction": "Right"}, "disagree"),
        ({"input_type": "clustering"}, "input_type"),
        ({"task": "retrieval.query"}, "`task` is not supported"),
        ({"late_chunking": True}, "late_chunking"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
        ({"embedding_type": "binary"}, "embedding_type"),
    ],
)
def test_a_bad_request_is_told_its_mistake(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.embeddings.create(model="m", input="a", extra_body=fields)


def test_a_model_that_mixes_rows_is_not_batched(api):
    np.testing.assert_array_equal(embed(api, [[3], [9]], "mixer")[0], embed(api, [3], "mixer")[0])


def test_queue_and_run_times_are_counted_as_for_any_model(server, api):
    embed(api, ["a", "b c"])
    [stats] = server.http.get("/v2/models/m/stats").json()["model_stats"]
    assert stats["inference_stats"]["queue"]["count"] > 0
    assert stats["inference_stats"]["compute_infer"]["ns"] > 0


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"text": ["a b"]}, [1, 4, 5, 2]),
        ({"text": "a b c", "max_length": 4}, [1, 4, 5, 2]),
        ({"text": "a b c", "max_length": 2, "add_special_tokens": False}, [4, 5]),
        ({"text": ["a", ""], "pad_to_max_length": True, "padding_side": "left"}, [[1, 4, 2], [0, 1, 2]]),
        ({"text": "a", "model": "reranker"}, [4]),
        ({"text": "a", "model": "reranker", "add_special_tokens": True}, [1, 4, 2]),
    ],
)
def test_tokenizing_keeps_the_closing_token_of_a_text_that_it_cuts(server, fields, tokens):
    assert server.http.post("/v3/tokenize", json={"model": "m"} | fields).json() == {"tokens": tokens}


def rerank(server, **fields):
    return server.http.post("/v3/rerank", json={"model": "reranker", "query": "a"} | fields)


def scores(reply):
    results = sorted(reply.raise_for_status().json()["results"], key=lambda each: each["index"])
    return [each["relevance_score"] for each in results]


LONG = "b " * 8 + "f " * 8 + "c"


@pytest.mark.parametrize(
    ("document", "fields", "read"),
    [
        ("", {}, 4),
        (LONG, {}, 4 + 5 * 8),
        (LONG, {"truncation_side": "left"}, 4 + 9 * 7 + 6),
        (LONG, {"query": LONG}, 5 * 9),
        (LONG, {"max_tokens_per_doc": 2}, 4 + 5 * 2),
        (LONG, {"truncate_prompt_tokens": 6}, 4 + 5 * 2),
        (LONG, {"max_chunks_per_doc": 1}, 4 + 5 * 8),
        (LONG, {"max_chunks_per_doc": 9}, 4 + 9 * 8),
        ("b", {"query": "c d", "max_tokens_per_query": 1}, 6 + 5),
        ("b", {"instruction": "f "}, 9 + 4 + 5),
        ({"title": "f", "text": "b", "author": "c"}, {}, 4 + 9 + 5),
        ({"title": "f", "text": "b", "author": "c"}, {"rank_fields": ["author", "text", "date"]}, 4 + 6 + 5),
    ],
)
def test_a_rerank_requests_fields_decide_which_tokens_are_read(server, document, fields, read):
    assert scores(rerank(server, documents=[document], raw_scores=True, **fields)) == [5 + read]


def test_the_best_documents_come_first_with_their_own_fields(server):
    documents = ["a", {"text": "c", "id": 7}, "b"]
    reply = rerank(server, documents=documents, top_n=2, return_documents=True).json()
    assert reply["results"] == [
        {
            "index": 1,
            "relevance_score": pytest.approx(1 / (1 + math.exp(-15)), 1e-12),
            "document": documents[1],
        },
        {
            "index": 2,
            "relevance_score": pytest.approx(1 / (1 + math.exp(-14)), 1e-12),
            "document": {"text": "b"},
        },
    ]
    assert reply["usage"]["total_tokens"] == 15


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": []}, "documents"),
        ({"top_n": 0}, "top_n"),
        ({"documents": ["a"] * 10_001}, "10001 chunks, and the limit is 10000"),
        ({"documents": ["a", LONG], "truncate": False}, "document 1 has 21 tokens"),
        ({"documents": [LONG], "truncate": False, "max_chunks_per_doc": 2}, "does not fit"),
        ({"documents": [{"title": "a"}]}, "document 0 has nothing under 'text'"),
        ({"documents": [{"image": "a"}], "rank_fields": ["body"]}, "nothing under 'body'"),
        ({"relevant_spans": {"unit": "sentence"}}, "relevant_spans"),
        ({"return_embeddings": True}, "return_embeddings"),
        ({"raw_scores": False, "use_activation": False}, "disagree"),
    ],
)
def test_a_bad_rerank_request_is_told_its_mistake(server, fields, message):
    reply = rerank(server, **{"documents": ["a"]} | fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


COHERE = """
import cohere, httpx, sys
place = dict(api_key="unused", base_url=sys.argv[1], httpx_client=httpx.Client(trust_env=False))
asked = dict(model="reranker", query="a", top_n=1)
objects = [{"text": "f", "x": "a"}, {"text": "a", "x": "b"}]
old = cohere.Client(**place).rerank(**asked, documents=objects, rank_fields=["x"], return_documents=True)
new = cohere.ClientV2(**place).rerank(**asked, documents=["a f f", "b"], max_tokens_per_doc=1, priority=2)
for reply in (old, new):
    type(reply).model_validate(reply.model_dump())
print(old.results[0].index, old.results[0].document.x, new.results[0].index, new.meta.tokens.input_tokens)
"""


@pytest.mark.system
@pytest.mark.timeout(FIRST_PULL_S)
def test_both_of_coheres_clients_work(server):
    python = python_with("cohere", ["cohere>=7"])  # it holds tokenizers below the release that we test
    found = subprocess.check_output([python, "-c", COHERE, f"http://{server.address}"], text=True)
    assert found.split() == ["1", "b", "1", "10.0"]


def test_a_setting_that_cannot_be_obeyed_fails_the_load_by_its_name(tmp_path):
    messages = [*REFUSED, *REFUSED_RERANKERS]
    for n, message in enumerate(messages):
        if message in REFUSED:
            toy_embedder(tmp_path / f"m{n}", SUMS | REFUSED[message])
        else:
            toy_reranker(tmp_path / f"rerank{n}", REFUSED_RERANKERS[message])
    done = run("check", tmp_path)
    assert done.returncode
    assert [message for message in messages if message not in done.stdout + done.stderr] == []


def test_ovms_pulls_a_model_and_serves_it_as_its_flags_say(tmp_path, monkeypatch):
    source = ("--source_model", "org/repo", "--model_repository_path", tmp_path / "models")
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.files = {file.name: file.read_bytes() for file in toy_embedder(tmp_path / "toy").glob("*.*")}
        done = run("ovms", "--pull", *source, "--pooling", "LAST", "--normalize", "false", "--num_streams", 1)
        assert done.returncode == 0, done.stderr
        hub.outage = 403
        with ovms(*source, "--full_precision") as server, openai_client(server, "v3") as api:
            assert embed(api, [3, 9, 6], "org/repo").tolist() == [[6, 1]]


def test_an_ovms_embedder_reads_only_the_files_that_ovms_reads(tmp_path):
    files = {
        SETTINGS: {"max_seq_length": 3},
        LIBRARY: {"truncate_dim": 1},
        "modules.json": modules("Transformer", "CNN"),
    }
    flags = (
        "--model_path",
        toy_embedder(tmp_path / "toy", files),
        "--task",
        "embeddings",
        "--normalize=false",
    )
    with ovms("--model_name", "m", *flags) as server, openai_client(server, "v3") as api:
        assert embed(api, [3, 9, 6]).tolist() == [[3, 1]]
        assert api.embeddings.create(model="m", input="a " * 10).usage.prompt_tokens == 12
        with pytest.raises(openai.BadRequestError, match="the limit is 12"):
            embed(api, "a " * 11)
    assert not (tmp_path / "toy/graph.pbtxt").exists()


def test_a_folder_that_names_the_identity_still_scores_from_0_to_1(tmp_path):
    folder = toy_reranker(tmp_path / "reranker", {LIBRARY: {"activation_fn": "torch.nn.Identity"}})
    with serve(folder) as server:
        [logit] = scores(rerank(server, documents=[""], raw_scores=True))
        assert scores(rerank(server, documents=[""])) == [pytest.approx(1 / (1 + math.exp(-logit)))]


def test_an_ovms_reranker_scores_chunks_by_the_sigmoid(tmp_path):
    folder = toy_reranker(tmp_path / "toy", {LIBRARY: {"activation_fn": "torch.nn.Identity"}})
    with ovms("--model_name", "reranker", "--model_path", folder, "--task", "rerank") as server:
        assert scores(rerank(server, documents=[LONG], raw_scores=True)) == [5 + 4 + 9 * 8]
        assert scores(rerank(server, documents=[""])) == [pytest.approx(1 / (1 + math.exp(-9)), 1e-12)]


def test_a_config_file_may_name_a_flat_export_that_runs_in_a_child(tmp_path):
    model = {"name": "m", "base_path": str(toy_embedder(tmp_path / "toy", SUMS))}
    config = write_config(tmp_path / "config.json", model)
    with serve(config, "--isolation", "process") as server, openai_client(server) as api:
        assert read_by(api, "a") == (7, 3)
