"""The settings of a model that concern TensorFlow and LiteRT."""

from msgspec import Struct


class TensorFlowOptions(Struct, frozen=True, kw_only=True):
    tags: tuple[str, ...] = ("serve",)
    """Which of a SavedModel's graphs to load."""
    intra_op_threads: int = 0
    """0, here and below, leaves the choice to us."""
    inter_op_threads: int = 0
    any_gpu: bool = False
    """Use whatever GPUs TensorFlow finds, though the device is CPU."""
    gpu_memory_fraction: float = 0.0
    session_config: str = ""
    """A ConfigProto in text format, applied last."""
    prefer_tflite: bool = False
    """Serve `model.tflite`, not the SavedModel beside it, and key its tensors as TensorFlow Serving does."""
    interpreters: int = 0
    """LiteRT runs at the same time."""
    batching_per_version: bool = False
    """Take the batching limits from `batching_params.pbtxt` in each version's folder."""
