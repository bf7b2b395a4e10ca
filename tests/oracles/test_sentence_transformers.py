"""Embeddings, scores and tokens, against sentence-transformers and Transformers on the same folders.

Each variant is a real model with changed settings. Its folder holds both the PyTorch weights that the
libraries read and the export that Tensorgate reads.
"""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors import numpy as safetensors

from tests.support.environments import transformers_python
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, RERANKER, openai_client, pulled
from tests.support.server import serve
from tests.support.toy_encoders import modules, toy_embedder, write_files

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARY, SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, TOKENIZER = "1_Pooling/config.json", "tokenizer_config.json"

STORY = " ".join(
    f"On day {n} the river rose by {n * 7 % 31} inches, and the town's bell rang." for n in range(60)
)
ODD = [
    "",
    "  Zoë paid 12 € for a CRÈME brûlée in 東京 🙂  \n",
    "A [MASK] and a [SEP], a <mask> and a </s>, [unused3] and\ttwo  spaces\u200b\x00.",
]
TEXTS = ["A man is playing the guitar.", *ODD, STORY[:400]]
LONG = [STORY[:1300], STORY]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin has about 3.7 million inhabitants, more than any other German city.",
    *ODD,
    f"{STORY[:300]} Berlin has 3.7 million people.",
]
PROMPTS = {"prompts": {"query": "Represent the question: ", "document": "passage: ", "topic": "Topic"}}
TEMPLATE = (
    "{{ cls_token }}{% for m in messages %}{{ m.role }} says {{ m.content }} {{ unk_token }} {% endfor %}"
    "{% if add_generation_prompt %}answer now{% endif %}{{ sep_token }}"
)
MESSAGES = {
    "modality_config": {
        kind: {"method": "forward", "method_output_name": "last_hidden_state"} for kind in ("text", "message")
    },
    "module_output_name": "token_embeddings",
    "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
}
SHORT = {"max_seq_length": 40}
CROSS = {"model_type": "CrossEncoder"}


def pooling(**settings):
    return json.dumps({"word_embedding_dimension": 384, **settings})


def weights(**shapes):
    random = np.random.default_rng(0)
    arrays = {
        name.replace("_", "."): random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()
    }
    return safetensors.save(arrays)


def dense(place, before, after, activation, **settings):
    shapes = {"linear_weight": (after, before)} | (
        {"linear_bias": after} if settings.get("bias", True) else {}
    )
    if settings.get("use_residual") and before != after:
        shapes["residual_weight"] = (after, before)
    settings |= {
        "in_features": before,
        "out_features": after,
        "activation_function": f"torch.nn.{activation}",
    }
    return {f"{place}_Dense/config.json": settings, f"{place}_Dense/model.safetensors": weights(**shapes)}


EMBEDDERS = {
    "left": {
        TOKENIZER: {"truncation_side": "left", "model_max_length": 30},
        SETTINGS: {"max_seq_length": None},
    },
    "old_names": {
        SETTINGS: None,
        "sentence_distilbert_config.json": {"max_seq_length": 99, "tokenizer_args": {"model_max_length": 20}},
        TOKENIZER: {"do_lower_case": False, "tokenize_chinese_chars": False, "split_special_tokens": True},
    },
    "lower": {
        SETTINGS: {"do_lower_case": True, "processing_kwargs": {"text": {"max_length": 50}}},
        TOKENIZER: {
            "do_lower_case": False,
            "strip_accents": True,
            "additional_special_tokens": ["[unused3]"],
        },
        LIBRARY: {"truncate_dim": 128},
    },
    "prompts": {LIBRARY: PROMPTS | {"default_prompt_name": "topic"}, SETTINGS: SHORT | {"query_length": 16}},
    "every_pooling": {
        "modules.json": modules("Transformer", "Pooling"),
        LIBRARY: PROMPTS,
        POOLING: pooling(
            pooling_mode=["weightedmean", "lasttoken", "cls", "mean_sqrt_len_tokens", "max", "mean"],
            include_prompt=False,
        ),
    },
    "old_pooling": {
        POOLING: pooling(
            pooling_mode_lasttoken=True, pooling_mode_mean_tokens=True, pooling_mode_cls_token=True
        )
    },
    "dense": {
        "modules.json": modules(
            "Transformer", "Pooling", "Dense", "Normalize", "Dense", "LayerNorm", "Dense"
        ),
        **dense(2, 384, 64, "Tanh"),
        **dense(4, 64, 32, "GELU", bias=False, use_residual=True),
        "5_LayerNorm/config.json": {"dimension": 32},
        "5_LayerNorm/model.safetensors": weights(norm_weight=32, norm_bias=32),
        **dense(6, 32, 32, "SiLU", use_residual=True),
    },
    "template": {"chat_template.jinja": TEMPLATE, SETTINGS: MESSAGES | SHORT, LIBRARY: PROMPTS},
    "unused_template": {TOKENIZER: {"chat_template": TEMPLATE}},
    "bare": dict.fromkeys(["modules.json", SETTINGS, LIBRARY, POOLING]),
    "bare_template": {"chat_template.jinja": TEMPLATE}
    | dict.fromkeys(["modules.json", SETTINGS, LIBRARY, POOLING]),
    "pooled_cross": {
        "modules.json": modules("Transformer", "Pooling", "Dense"),
        LIBRARY: CROSS | PROMPTS | {"default_prompt_name": "query", "activation_fn": "torch.nn.Tanh"},
        SETTINGS: SHORT,
        **dense(2, 384, 1, "Identity", module_output_name="scores"),
    },
    "template_cross": {
        "modules.json": modules("Transformer", "Pooling", "Dense"),
        "chat_template.jinja": TEMPLATE,
        LIBRARY: CROSS | PROMPTS,
        SETTINGS: MESSAGES | SHORT,
        **dense(2, 384, 1, "Identity", module_output_name="scores"),
    },
}
RERANKERS = {
    "sigmoid": {
        "config.json": {"sbert_ce_default_activation_function": None},
        TOKENIZER: {"model_max_length": 32},
    },
    "tanh": {
        "config.json": {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        TOKENIZER: {
            "model_max_length": 33,
            "truncation_side": "left",
            "model_input_names": ["input_ids", "attention_mask"],
        },
    },
    "two_class_reranker": {
        "config.json": {"id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0, "yes": 1}}
    },
}
TOKENIZERS = {
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", {}),
    "multilingual": ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {}),
    "cased": ("google-bert/bert-base-cased", {}),
    "roberta": ("FacebookAI/roberta-base", {"add_prefix_space": True}),
    "t5": ("google-t5/t5-small", {}),
    "gpt2": ("distilbert/distilgpt2", {"pad_token": "<|endoftext|>", "padding_side": "left"}),
}


class Case(NamedTuple):
    model: str
    inputs: list[str] = TEXTS
    fields: dict = {}
    """Of the request."""
    method: str = "encode"
    arguments: dict = {}
    """Of the library's method."""


def rerank_case(model, query=QUERY, documents=DOCUMENTS, fields=(), **arguments):
    return Case(model, documents, {"query": query, **dict(fields)}, "predict", arguments)


EMBEDDING_CASES = [
    Case("pulled", [*TEXTS, *LONG]),
    Case("pulled", [STORY[at : at * 2] for at in range(70)]),
    Case("pulled", TEXTS, {"dimensions": 64}, arguments={"truncate_dim": 64, "normalize_embeddings": True}),
    *(Case(name) for name in EMBEDDERS if "cross" not in name and "bare" not in name),
    Case("bare", [*TEXTS, STORY], {"normalize": False}),
    Case("bare_template", TEXTS, {"normalize": False}),
    Case("prompts", TEXTS, {"input_type": "document"}, "encode_document"),
    Case("prompts", TEXTS, {"instruction": "Own: "}, arguments={"prompt": "Own: "}),
    *(
        Case(name, TEXTS, {"input_type": "query"}, "encode_query")
        for name in ("prompts", "every_pooling", "template")
    ),
    Case("every_pooling", TEXTS, {"prompt_name": "topic"}, arguments={"prompt_name": "topic"}),
]
RAW = {"raw_scores": True}
"""This model's folder names the identity, so the library gives its logits."""
RERANK_CASES = [
    rerank_case("pulled_reranker", documents=[*DOCUMENTS, f"{STORY} {DOCUMENTS[1]}"], fields=RAW),
    rerank_case("pulled_reranker", STORY[:1500], [DOCUMENTS[1], *LONG], fields=RAW),
    *(rerank_case(name) for name in ("sigmoid", "tanh", "pooled_cross", "template_cross")),
    *(rerank_case(name, STORY[:90], [STORY[:n] for n in range(20, 200, 10)]) for name in ("sigmoid", "tanh")),
    rerank_case("template_cross", fields={"prompt_name": "topic"}, prompt_name="topic"),
    rerank_case("two_class_reranker", apply_softmax=True),
]
TOKENIZE_CASES = [
    *(Case(name, TEXTS, method="tokenize") for name in TOKENIZERS),
    *(
        Case(
            name,
            TEXTS,
            {"max_length": 12, "pad_to_max_length": True},
            "tokenize",
            {"max_length": 12, "truncation": True, "padding": "max_length"},
        )
        for name in ("left", "multilingual", "gpt2")
    ),
]
CASES = sorted([*EMBEDDING_CASES, *RERANK_CASES, *TOKENIZE_CASES], key=lambda case: case.model)


def original(name, *patterns):
    patterns = ["[cmst]*.json", "1_Pooling/*", *patterns]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*/*", "coreml/*"]))


def variant(folder, source, export, files):
    for file in [*(each for each in source.rglob("*") if each.is_file()), *export]:
        link = folder / (file.name if file in export else file.relative_to(source))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.resolve())
    return write_files(folder, files)


def add_a_class(folder):
    """Class 0 gets 1.5 times the logit of class 1, so that logit alone would rank the wrong way round."""
    import openvino
    from openvino import opset13

    factors = np.array([1.5, 1], np.float32)
    arrays = safetensors.load_file(folder / "model.safetensors")
    arrays["classifier.weight"] = arrays["classifier.weight"] * factors[:, None]
    arrays["classifier.bias"] = arrays["classifier.bias"] * factors
    model = openvino.Core().read_model(pulled(RERANKER) / "openvino_model.xml")
    logits = opset13.multiply(model.get_result().input_value(0), factors[None])
    saved = safetensors.save(arrays, {"format": "pt"})
    write_files(folder, {"model.safetensors": saved, "openvino_model.xml": None, "openvino_model.bin": None})
    model = openvino.Model([logits], model.get_parameters())
    model.output().set_names({"logits"})
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By model, what the library reads."""
    root = tmp_path_factory.mktemp("models")
    found = {
        "pulled": original(MINILM, "model.safetensors"),
        "pulled_reranker": original(RERANKER, "model.safetensors"),
    }
    for name, files in EMBEDDERS.items():
        found[name] = variant(root / name, found["pulled"], [pulled(MINILM_ONNX) / "model.onnx"], files)
    for name, files in RERANKERS.items():
        found[name] = variant(
            root / name, found["pulled_reranker"], [*pulled(RERANKER).glob("openvino_model.*")], files
        )
    add_a_class(found["two_class_reranker"])
    toy = toy_embedder(tmp_path_factory.mktemp("toy")) / "model.onnx"
    for name, (source, settings) in TOKENIZERS.items():
        files = {TOKENIZER: settings, "tensorgate.json": {"task": "embeddings"}, "modules.json": None}
        found[name] = variant(root / name, original(source), [toy], files)
    return found


@pytest.fixture(scope="module")
def answers(folders, tmp_path_factory):
    kinds = {"predict": "CrossEncoder", "tokenize": "AutoTokenizer"}
    asked = [
        {
            "kind": kinds.get(case.method, "SentenceTransformer"),
            "folder": str(folders[case.model]),
            "method": case.method,
            "inputs": [[case.fields["query"], each] for each in case.inputs]
            if case.method == "predict"
            else case.inputs,
            "arguments": case.arguments,
        }
        for case in CASES
    ]
    folder = write_files(tmp_path_factory.mktemp("oracle"), {"cases.json": asked})
    script = Path(__file__).with_name("sentence_transformers_oracle.py")
    private = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [transformers_python(), "-P", script, folder / "cases.json", folder / "answers.json"]
    subprocess.run(command, check=True, env=os.environ | private)
    return json.loads((folder / "answers.json").read_text())


@pytest.fixture(scope="module")
def server(folders):
    with serve(
        folders["left"].parent, f"pulled={pulled(MINILM)}", f"pulled_reranker={pulled(RERANKER)}"
    ) as running:
        yield running


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.model for case in cases])


@each_of(EMBEDDING_CASES)
def test_embeddings_equal_those_of_sentence_transformer(answers, server, case):
    expected = answers[CASES.index(case)]
    with openai_client(server) as api:
        reply = api.embeddings.create(model=case.model, input=case.inputs, extra_body=case.fields)
    assert reply.usage.prompt_tokens == expected["tokens"]
    np.testing.assert_allclose([each.embedding for each in reply.data], expected["values"], 1e-4, 2e-5)


@each_of(RERANK_CASES)
def test_scores_equal_those_of_cross_encoder(answers, server, case):
    expected = answers[CASES.index(case)]
    reply = server.http.post("/v2/rerank", json={"model": case.model, "documents": case.inputs} | case.fields)
    assert reply.status_code == 200, reply.text
    results = sorted(reply.json()["results"], key=lambda each: each["index"])
    assert reply.json()["usage"]["total_tokens"] == expected["tokens"]
    last_class = np.reshape(expected["values"], (len(results), -1))[:, -1]
    np.testing.assert_allclose([each["relevance_score"] for each in results], last_class, 1e-4, 2e-5)


@each_of(TOKENIZE_CASES)
def test_tokens_equal_those_of_transformers(answers, server, case):
    reply = server.http.post("/v1/tokenize", json={"model": case.model, "text": case.inputs} | case.fields)
    assert reply.json() == {"tokens": answers[CASES.index(case)]["values"]}
