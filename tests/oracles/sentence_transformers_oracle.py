"""Answers cases with sentence-transformers and Transformers. It runs in their own environment.

Reads a JSON list of cases, and writes a list with each one's values and the number of tokens it read.
"""

import json
import sys
from functools import lru_cache
from pathlib import Path

import sentence_transformers
from transformers import AutoTokenizer


@lru_cache(1)
def load(kind, folder):
    if kind == "AutoTokenizer":
        return AutoTokenizer.from_pretrained(folder)
    return getattr(sentence_transformers, kind)(folder, device="cpu", local_files_only=True)


def answer(kind, folder, method, inputs, arguments):
    model = load(kind, folder)
    if kind == "AutoTokenizer":
        return {"values": model(inputs, **arguments)["input_ids"]}
    counts = []
    hook = model.register_forward_pre_hook(
        lambda _, given: counts.append(int(given[0]["attention_mask"].sum()))
    )
    values = getattr(model, method)(inputs, **arguments).tolist()
    hook.remove()
    return {"values": values, "tokens": sum(counts)}


cases, result = map(Path, sys.argv[1:])
result.write_text(json.dumps([answer(**case) for case in json.loads(cases.read_text())]))
