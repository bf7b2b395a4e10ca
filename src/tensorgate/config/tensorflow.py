"""The settings of a model that concern TensorFlow and LiteRT."""

from msgspec import Struct


class TensorFlowOptions(Struct, frozen=True, kw_only=True):
    tags: tuple[str, ...] = ("serve",)
    prefer_tflite: bool = False
