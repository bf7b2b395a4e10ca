"""The ONNX models that suites serve. Each is built or downloaded when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks import CACHE

Tensors = dict[str, np.ndarray]


@dataclass(eq=False)
class Model:
    name: str
    fetch: Callable[[], Path]
    threads: int = 0  # For the peers' sessions; 0 leaves the choice to ONNX Runtime.

    @cached_property
    def path(self) -> Path:
        return self.fetch()

    def session(self, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])

    def answer(self, inputs: Tensors) -> Tensors:
        """What the runtime gives when called directly: the standard for every server's replies."""
        session = self.session(threads=1)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


def _write_add_one() -> Path:
    path = CACHE / "models/add_one.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    text = """
        <ir_version: 9, opset_import: ["" : 17]>
        add_one (float[batch, width] x) => (float[batch, width] y) <float one = {1}> { y = Add(x, one) }
    """
    onnx.save(onnx.parser.parse_model(text), path)
    return path


# A pool of threads gains nothing on one addition, and its spinning would take a core from the peer.
ADD_ONE = Model("add_one", _write_add_one, threads=1)
DIGITS = Model("digits", lambda: Path(__file__).parents[1] / "examples/digits/digits.onnx", threads=1)
MINILM = Model("minilm", lambda: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))


def floats(count: int) -> Tensors:
    """An input for ADD_ONE."""
    return {"x": np.random.default_rng(0).random((1, count), np.float32)}


def digit() -> Tensors:
    """An input for DIGITS."""
    return {"image": np.random.default_rng(0).integers(0, 17, (1, 8, 8)).astype(np.float32)}


def tokens(count: int) -> Tensors:
    """An input for MINILM: word pieces between [CLS] and [SEP]."""
    ids = np.array([[101, *np.random.default_rng(0).integers(2000, 20000, count - 2), 102]], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
