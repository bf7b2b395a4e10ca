"""Says of a file that no backend takes what it seems to be, and what to do about it."""

import re
from pathlib import PurePath
from typing import NamedTuple

HEAD_BYTES = 4096


class _Kind(NamedTuple):
    what: str
    advice: str
    suffixes: str = ""
    start: bytes | None = None
    """A pattern for its first bytes."""
    is_model: bool = True


_KINDS = (
    _Kind(
        "a Git LFS pointer, not the file itself",
        "run `git lfs pull` in its clone",
        "",
        rb"version https://git-lfs",
    ),
    _Kind(
        "a web page, not the file itself",
        "download it again from its raw link",
        "",
        rb"(?i)\s*<(?:!doctype )?html",
    ),
    _Kind(
        "a Keras model",
        "export it with keras.saving.load_model(FILE).export('model'), and serve that folder "
        "with tensorgate[tensorflow]",
        ".h5 .hdf5 .keras",
        rb"\x89HDF",
    ),
    _Kind(
        "a PyTorch checkpoint, which has weights but not the network's code",
        "load it into the network, and serve what torch.export.save(..., 'model.pt2') writes "
        "with tensorgate[torch]",
        ".pt .pth .ckpt",
        rb"PK\x03\x04.{26}[^/]{0,200}/data\.pkl|\x80\x02\x8a\nl\xfc\x9cF",
    ),
    _Kind(
        "safetensors weights without their network",
        "convert the folder that also has config.json with `tensorgate pull FOLDER --to NEW`",
        ".safetensors",
    ),
    _Kind(
        "a GGUF file",
        "serve the model's first or only file, under a name that ends in .gguf",
        ".gguf",
        rb"GGUF",
    ),
    _Kind("a model in the format that came before GGUF", "download it again as a GGUF file", ".ggml"),
    _Kind(
        "a CatBoost model",
        "export it with model.save_model('model.onnx', format='onnx'), or save it with joblib.dump",
        ".cbm",
        rb"CBM1",
    ),
    _Kind(
        "a TensorRT plan",
        "serve the ONNX file that it was built from, with --device CUDA",
        ".plan .engine .trt",
        rb"[fp]trt",
    ),
    _Kind("a Core ML model", "export the original model to ONNX", ".mlmodel .mlpackage"),
    _Kind(
        "a PMML model", "serve the model that it was made from, saved with joblib.dump or as ONNX", ".pmml"
    ),
    _Kind(
        "a model saved by R",
        "save a booster with xgb.save or lgb.save, or call it from a model.py",
        ".rds .rdata",
    ),
    _Kind("a Darknet or Caffe model", "convert it to ONNX", ".weights .caffemodel .prototxt"),
    _Kind(
        "a part of a TensorFlow checkpoint",
        "export the model with tf.saved_model.save",
        ".index .meta .data-00000-of-00001",
    ),
    _Kind(
        "a TorchServe archive",
        "unzip it, and serve the TorchScript file inside with tensorgate[torch]",
        ".mar",
    ),
    _Kind(
        "an archive",
        "unpack it, and serve what it holds",
        ".zip .tar .tgz .gz .bz2 .xz .7z .zst",
        rb"PK\x03\x04|\x1f\x8b",
    ),
    _Kind("a pickle", "if it holds an estimator, name it model.pkl", "", rb"\x80[\x02-\x05]"),
    _Kind("the weights of a model", "serve the .xml or .pdmodel file beside it", ".bin .pdiparams"),
    _Kind(
        "a table of data, not a model",
        "serve a model, and post a CSV to it with: curl --data-binary @FILE URL/invocations",
        ".csv .tsv .parquet .xlsx .xls .feather .arrow",
        is_model=False,
    ),
    _Kind(
        "NumPy arrays, not a model", "load them in a model.py, and serve that", ".npy .npz", is_model=False
    ),
    _Kind(
        "a notebook",
        "save the model that it trains, as with joblib.dump, and serve that file",
        ".ipynb",
        is_model=False,
    ),
)
_POINTS_ELSEWHERE = _KINDS[:2]
_TREE_DUMP = re.compile(rb'booster\[0\]|\s*\[\s*\{\s*"nodeid"|\s*\{\s*"name":\s*"tree"')


def explain(name: str, head: bytes, models_only: bool = False) -> str | None:
    """One sentence, or None for a file that is nothing we know. `head` is its first bytes."""
    name = PurePath(name).name
    if _TREE_DUMP.match(head):
        return f"{name!r} seems to be a dump of trees, which cannot be loaded; save the model with save_model"
    suffix = PurePath(name).suffix.lower()
    by_start = [kind for kind in _KINDS if kind.start and re.match(kind.start, head, re.DOTALL)]
    by_name = [kind for kind in _KINDS if suffix in kind.suffixes.split()]
    # Many formats are zip files, so the name comes first, except where it says almost nothing.
    sure = [kind for kind in by_start if kind in _POINTS_ELSEWHERE or suffix == ".bin"]
    for kind in (*sure, *by_name, *by_start):
        return (
            f"{name!r} seems to be {kind.what}; {kind.advice}" if kind.is_model or not models_only else None
        )
    return None
