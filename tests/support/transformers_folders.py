"""Variants of a real model's folder, and what Transformers answers with them."""

import json
import subprocess
from pathlib import Path

from tests.support.environments import transformers_python
from tests.support.hub_models import linked

ORACLE = Path(__file__).parents[1] / "oracles/transformers_oracle.py"


def variant(model, folder, changes, encoding="utf-8"):
    """`changes` has, by file name, a text, or the keys to set in a JSON object."""
    linked(model, folder, without=changes)
    for name, change in changes.items():
        if not isinstance(change, str):
            change = json.dumps(
                (json.loads((model / name).read_text()) if (model / name).exists() else {}) | change
            )
        (folder / name).write_text(change, encoding)
    return folder


def ask_transformers(cases, folder):
    """`cases` has, by any key, the name of one of the oracle's functions and its arguments."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    subprocess.run(
        [transformers_python(), ORACLE, folder / "cases.json", folder / "results.json"], check=True
    )
    return json.loads((folder / "results.json").read_text())
