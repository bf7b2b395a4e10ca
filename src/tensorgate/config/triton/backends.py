"""Which of Triton's backends we stand in for, and what their `parameters` become."""

from importlib.util import find_spec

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
FIL_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
}
_THREADS = ("intra_op_thread_count", "INFERENCE_NUM_THREADS", "TF_NUM_INTRA_THREADS", "INTRA_OP_THREAD_COUNT")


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
        case "fil":
            usual = FIL_FILES[parameter(config, "model_type", "xgboost")]
    return replace(spec, triton=replace(spec.triton, usual_file=usual or None))


def _openvino(spec: ModelSpec, config: Config) -> ModelSpec:
    """A model that has been given the config's shapes takes any batch, and so needs no padding."""
    if any(is_on(config, name) for name in _RESHAPES) and not spec.openvino.shape:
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
    frozen_alone = config.platform == "tensorflow_graphdef" and not find_spec("tensorflow")
    return replace(spec, tensorflow=options, runtime=spec.runtime or ("openvino" if frozen_alone else None))


def _count(config: Config, name: str) -> int:
    text = parameter(config, name, "0")
    if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_THREADS):
        raise ConfigError(f"parameter {name} is {brief(text)}; expected a number from 0 to {MAX_THREADS}")
    return int(text)
