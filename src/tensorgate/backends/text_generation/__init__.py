"""Language models, on OpenVINO GenAI's continuous batching.

Its steps hold the interpreter's lock, so each model is loaded in a process of its own. `model` takes a
request, `template` and `vocabulary` make its prompt, `batching` runs it, and `choice` makes the answer.
"""

from pathlib import Path

from msgspec.structs import replace

from tensorgate.backends.huggingface import require_genai
from tensorgate.backends.text_generation import limits, settings
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Servable


def load(spec: GenerativeSpec, path: Path, stats: Stats, pool: ThreadPool) -> Servable:
    require_genai()
    from tensorgate.backends.text_generation.model import LanguageModel

    spec = replace(spec, text=limits.workable(spec.name, spec.text))
    return LanguageModel(spec, settings.model_in(path), stats, pool.budget)
