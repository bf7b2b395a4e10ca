"""Models of tables: scikit-learn, XGBoost, LightGBM, and the folders that MLflow keeps models in.

This module tells their files from others, and imports none of those libraries. `files` reads a model,
`estimators` and `boosters` call it as its library would, and `runner` makes tensors of that.
"""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath

from msgspec import Struct

from tensorgate.backends import SIDE_FILE, Listing, Match
from tensorgate.config.files import decode
from tensorgate.config.graphs import GRAPH_FILE
from tensorgate.errors import Error

HEAD_BYTES = 4096

_PRIORITIES = {
    "skops": SIDE_FILE - 1,
    "xgboost": SIDE_FILE - 2,
    "lightgbm": SIDE_FILE - 3,
    "sklearn": SIDE_FILE - 4,
}
_PICKLE = re.compile(r".*\.(?:pkl|pickle|joblib|sav)(?:\.(?:gz|z|bz2|xz|lzma))?", re.IGNORECASE | re.DOTALL)
_BY_CONTENT = (".json", ".txt", ".model", ".bst", ".xgb", ".lgb")
_NEVER_MODELS = re.compile(
    r"(?:.*config|tokenizer|vocab|merges|labels|requirements|modules|tensorgate|added_tokens|.*_map)\.\w+"
)
"""These lie beside many models. Looking inside each would cost a request to a bucket at every poll."""
_XGBOOST = re.compile(r'\s*\{.{0,100}?learner"?\s*:?\s*\{.{0,40}?(?:attributes|gradient_booster)', re.DOTALL)
_LIGHTGBM = re.compile(r"\s*tree\s+version=v\d")
_NAMES_A_LIBRARY = re.compile(rb"sklearn|xgboost|lightgbm|imblearn|catboost|cloudpickle")
_OTHER_COMPRESSION = (b"BZh", b"\xfd7zXZ", b"\x5d\x00", b"\x04\x22\x4d\x18")


class TabularOptions(Struct, frozen=True):
    categories: dict[str, list[str | int | float | bool]] = {}
    """By column, its categories in the order of their codes, for a booster whose file does not say."""


def detector(backend: str) -> Callable[[Listing], list[Match]]:
    """A backend's `detect`. Such files are also the parts of other models, so they yield to those."""

    def detect(listing: Listing) -> list[Match]:
        if not {"model.py", GRAPH_FILE}.isdisjoint(map(str.lower, listing.files)):
            return []
        own = [file for file in listing.files if _is_for(backend, listing, file)]
        usual = [file for file in listing.files if own and PurePath(file).stem.lower() == "model"]
        if any(_is_for(each, listing, file) for file in usual for each in _PRIORITIES):
            own = [file for file in own if file in usual]  # the others are its scaler, its encoder and so on
        return [Match(file, _PRIORITIES[backend]) for file in own]

    return detect


def booster_format(head: bytes) -> str | None:
    """The library that wrote the file which begins so."""
    text = decode(head, "", errors="replace")
    return "xgboost" if _XGBOOST.match(text) else "lightgbm" if _LIGHTGBM.match(text) else None


def is_pickle(name: str) -> bool:
    return bool(_PICKLE.fullmatch(name))


def _is_for(backend: str, listing: Listing, file: str) -> bool:
    name = file.lower()
    if backend == "skops":
        return name.endswith(".skops")
    if backend == "sklearn":
        if not is_pickle(name):
            return False
        return listing.named or name.startswith("model.") or _may_hold_a_model(_head(listing, file))
    if name.endswith(".ubj") or name == "xgboost.model":
        return backend == "xgboost"
    if not name.endswith(_BY_CONTENT) or (_NEVER_MODELS.fullmatch(name) and not listing.named):
        return False
    if name.endswith(".txt" if backend == "xgboost" else ".json"):
        return False
    return booster_format(_head(listing, file)) == backend


def _may_hold_a_model(head: bytes) -> bool:
    """A pickle of data is not opened unasked."""
    with suppress(zlib.error):
        head = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(head, HEAD_BYTES)
    return head.startswith(_OTHER_COMPRESSION) or bool(_NAMES_A_LIBRARY.search(head))


def _head(listing: Listing, file: str) -> bytes:
    try:
        return listing.read(file, HEAD_BYTES)
    except Error:
        return b""
