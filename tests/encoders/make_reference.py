"""Writes reference.json with the original models on PyTorch. It needs sentence-transformers 3."""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

TEXTS = [
    "A man is playing the guitar.",
    "Zoë paid 12 € for a crème brûlée in 東京 🙂",
    "",
    "The river rose through the night, and by morning the low fields were a lake. " * 10,
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin has about 3.7 million inhabitants, more than any other German city.",
    "A sourdough starter needs flour, water and patience.",
    "Many people who live in Berlin were born elsewhere.",
]

vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
scores = reranker.predict([(QUERY, each) for each in DOCUMENTS], activation_fct=torch.nn.Sigmoid())
reference = {
    "made_with": {name: version(name) for name in ("sentence-transformers", "torch")},
    "texts": TEXTS,
    "every_32nd_number": vectors[:, ::32].astype(float).round(7).tolist(),
    "query": QUERY,
    "documents": DOCUMENTS,
    "scores": scores.tolist(),
}
text = json.dumps(reference, indent=1, ensure_ascii=False)
Path(__file__).with_name("reference.json").write_text(f"{text}\n", encoding="utf-8")
