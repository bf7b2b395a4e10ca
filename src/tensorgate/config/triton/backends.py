"""Which of Triton's backends we stand in for, and what their `parameters` become."""

import os
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.completion import model_side
from tensorgate.config.triton.model_config import Config, is_on, parameter
from tensorgate.errors import ConfigError, brief

MAX_THREADS = 1024

_RESHAPES = ("RESHAPE_IO_LAYERS", "ENABLE_BATCH_PADDING")
OBEYED = {
    "": ("intra_op_thread_count",),
    "onnxruntime": ("intra_op_thread_count",),
    "openvino": ("intra_op_thread_count", "INFERENCE_NUM_THREADS", *_RESHAPES),
    "tensorflow": ("TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS", "TF_GRAPH_TAG", "TF_SIGNATURE_DEF"),
    "pytorch": ("INTRA_OP_THREAD_COUNT",),
    "fil": ("model_type", "output_class", "is_classifier", "predict_proba", "threshold"),
    "python": (),
}
"""The parameters that take effect, by backend. A Python model may read any."""
KEEP_STATE = ("python", "tensorflow", "pytorch")
"""Their models can remember a sequence themselves, by its instance and its place in the batch."""
TELLING_FILES = ("model.py", "model.savedmodel", "model.graphdef", "model.pt")
"""Each stands for one of those backends in a config that names none."""
FIL_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
}
_THREADS = ("intra_op_thread_count", "INFERENCE_NUM_THREADS", "TF_NUM_INTRA_THREADS", "INTRA_OP_THREAD_COUNT")


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def instance_counts(config: Config, device: str) -> list[int]:
    """Of each group that runs here, or 0 where it gives none.

    A count chosen for a GPU says nothing about a CPU, nor the other way round. But a Python model puts itself
    on whatever device it is told of, so a host with a GPU runs all of its groups.
    """
    groups = [group for group in config.instance_group if not group.passive]
    if config.backend == "python" and has_gpu():
        return [max(1, group.count) * max(1, len(group.gpus)) for group in groups]
    on_cpu = config.backend == "python" or device.upper().startswith("CPU")
    least = int(config.backend == "python")
    return [max(least, g.count) for g in groups if g.kind != (g.KIND_GPU if on_cpu else g.KIND_CPU)]


def configure(spec: ModelSpec, config: Config) -> ModelSpec:
    """The operator's own settings win."""
    for name in _THREADS:
        if name in OBEYED[config.backend]:
            spec = replace(spec, threads=spec.threads or _count(config, name) or None)
    usual = config.default_model_filename
    match config.backend:
        case "python":
            spec = replace(spec, file=spec.file or usual, processes=max(spec.processes, spec.slots or 1))
        case "openvino":
            spec = _openvino(spec, config)
        case "tensorflow":
            spec = _tensorflow(spec, config)
        case "pytorch" if config.runtime.endswith(".py") and not spec.file:
            usual = "model.py"
        case "fil":
            usual = FIL_FILES[parameter(config, "model_type", "xgboost")]
    return replace(spec, triton=replace(spec.triton, usual_file=usual or None))


def _openvino(spec: ModelSpec, config: Config) -> ModelSpec:
    """Given the config's shapes, a model takes any batch unpadded, as any graph does on TensorFlow."""
    reshapes = config.backend == "tensorflow" or any(is_on(config, name) for name in _RESHAPES)
    if reshapes and not spec.openvino.shape:
        shapes = {
            name: f"({','.join(map(str, each.dims))})" for name, each in model_side(config).inputs.items()
        }
        spec = replace(spec, openvino=replace(spec.openvino, shape=shapes or None))
    return replace(spec, runtime=spec.runtime or "openvino")


def _tensorflow(spec: ModelSpec, config: Config) -> ModelSpec:
    options = replace(
        spec.tensorflow,
        tags=(tag,) if (tag := parameter(config, "TF_GRAPH_TAG")) else spec.tensorflow.tags,
        signature=parameter(config, "TF_SIGNATURE_DEF") or None,
        inter_op_threads=spec.tensorflow.inter_op_threads or _count(config, "TF_NUM_INTER_THREADS"),
    )
    spec = replace(spec, tensorflow=options)
    on_openvino = spec.runtime == "openvino" if spec.runtime else not find_spec("tensorflow")
    return _openvino(spec, config) if on_openvino and config.platform == "tensorflow_graphdef" else spec


def _count(config: Config, name: str) -> int:
    text = parameter(config, name, "0")
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_THREADS):
        raise ConfigError(f"parameter {name} is {brief(text)}; expected a number from 0 to {MAX_THREADS}")
    return int(text)
