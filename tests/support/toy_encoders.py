"""Embedding and reranking models so small that a test can work out their answers."""

import json

import onnx

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "a", "b", "c", "d", "e", "f"]
"""A word's token is its place here."""

_GRAPH = """
    <ir_version: 9, opset_import: ["" : 17]>
    toy (int64[b, n] input_ids) => (float{output})
    <int64[1] last = {{2}}, int64[1] along = {{1}}, float[2] scale = {{1, 0}}, float[2] shift = {{0, 1}}> {{
        ids = Cast<to = 1>(input_ids)
        column = Unsqueeze(ids, last)
        scaled = Mul(column, scale)
        plain = Add(scaled, shift)
        {body}
    }}"""


def _tokenizer():
    def special(word):
        return {"SpecialToken": {"id": word, "type_id": 0}}

    single = [special("[CLS]"), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]")]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]")],
            "special_tokens": {
                word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]} for word in WORDS[1:3]
            },
        },
        "model": {
            "type": "WordPiece",
            "vocab": {word: place for place, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def write_files(folder, files):
    """A dict is merged into what a JSON file holds, and None removes a file. Links are replaced."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        old = json.loads(file.read_bytes()) if isinstance(content, dict) and file.exists() else {}
        file.unlink(missing_ok=True)
        if isinstance(content, dict | list):
            file.write_text(json.dumps(old | content if old else content))
        elif content is not None:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def modules(*kinds):
    """The content of modules.json."""
    return [
        {"name": str(n), "type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""}
        for n, kind in enumerate(kinds)
    ]


def toy_embedder(folder, files=(), body="vectors = Identity(plain)", output="[b, n, 2] vectors"):
    """Its vector for a token is (the token, 1), before `body`. It takes 12 tokens."""
    config = {"architectures": ["BertModel"], "max_position_embeddings": 12}
    write_files(folder, {"config.json": config, "tokenizer.json": _tokenizer()})
    onnx.save(onnx.parser.parse_model(_GRAPH.format(body=body, output=output)), folder / "model.onnx")
    return write_files(folder, dict(files))


def toy_reranker(folder, files=()):
    """Its logit is the sum of a row's tokens, so the special tokens alone make 5."""
    toy_embedder(folder, (), "logits = ReduceSum(ids, along)", "[b, 1] logits")
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return write_files(write_files(folder, {"config.json": config}), dict(files))
