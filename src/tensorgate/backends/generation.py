"""Language, embedding, reranking and speech models: the servables behind OpenAI's routes.

Each task has a module, imported on first use, that offers `load(spec, path, stats, pool) -> Servable`.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.encoding import (
    EMBED,
    RERANK,
    TOKENIZE,
)
from tensorgate.core.tasks.generation import GENERATE
from tensorgate.core.tasks.speech import TRANSCRIBE
from tensorgate.errors import ConfigError

MODULE_BY_TASK = {
    "text_generation": "text_generation",
    "embeddings": "encoders.embeddings",
    "rerank": "encoders.rerank",
    "speech2text": "speech",
}
TASKS: dict[str, tuple[Task[Any, Any], ...]] = {
    "text_generation": (GENERATE, TOKENIZE),
    "embeddings": (EMBED, TOKENIZE),
    "rerank": (RERANK, TOKENIZE),
    "speech2text": (TRANSCRIBE,),
}


def require_genai() -> None:
    if find_spec("openvino_genai") is None:
        raise ConfigError("this model needs OpenVINO GenAI; run: pip install 'tensorgate[genai]'")


def build(spec: GenerativeSpec, path: Path | None, stats: Stats, pool: ThreadPool, lease: Leaser) -> Servable:
    if spec.task not in MODULE_BY_TASK:
        raise ConfigError(f"the task {spec.task} is not supported; the tasks are {', '.join(MODULE_BY_TASK)}")
    if path is None:
        raise ConfigError("a generative model needs the folder that holds its files")
    module = import_module(f"{__package__}.{MODULE_BY_TASK[spec.task]}")
    servable: Servable = module.load(spec, path, stats, pool)
    return servable
