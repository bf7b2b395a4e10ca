"""Tells the kind of an exported language model by its graphs."""

from collections.abc import Callable
from pathlib import Path

from tensorgate.backends import Context
from tensorgate.backends.huggingface import DECODER_ONLY, ENCODER_DECODER, VISION_LANGUAGE
from tensorgate.backends.text_generation.encoder_decoder import EncoderDecoderModel
from tensorgate.backends.text_generation.model import LanguageModel
from tensorgate.backends.text_generation.settings import graph_in
from tensorgate.backends.text_generation.vision import VisionLanguageModel
from tensorgate.core.servable import Servable

_KINDS: dict[str, Callable[[Path, Context], Servable]] = {
    DECODER_ONLY: LanguageModel,
    VISION_LANGUAGE: VisionLanguageModel,
    ENCODER_DECODER: EncoderDecoderModel,
}


def load(folder: Path, context: Context) -> Servable:
    return _KINDS[graph_in(folder).name](folder, context)
