"""Whisper models, which transcribe speech or translate it into English.

Each is loaded in a process of its own, since FFmpeg's decoders read whatever clients send.
"""

from pathlib import Path

from tensorgate.backends.huggingface import require_genai
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Servable
from tensorgate.errors import ConfigError


def load(spec: GenerativeSpec, path: Path, stats: Stats, pool: ThreadPool) -> Servable:
    require_genai()
    from tensorgate.backends.speech.model import SpeechModel

    if not (path / "openvino_encoder_model.xml").is_file():
        raise ConfigError(f"{str(path)!r} has no openvino_encoder_model.xml; `tensorgate pull` makes one")
    return SpeechModel(spec, path, stats, pool.budget)
