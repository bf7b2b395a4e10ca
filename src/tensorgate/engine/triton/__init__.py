"""Puts what a Triton config asks for around a loaded model or ensemble, wherever that one runs.

A request passes the cache, the config's limits, its sequence and the reshapes, in that order. Each is there
only if it has something to do.
"""

import logging
from contextlib import ExitStack

from tensorgate.config.files import prefixed
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.config.triton import FILE_NAME
from tensorgate.config.triton.completion import completed, is_binding, misfit
from tensorgate.config.triton.model_config import NATIVE, is_ragged
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.engine.triton.cache import Cached
from tensorgate.engine.triton.layers import Declared, Layer, reshaped
from tensorgate.engine.triton.sequences import SequenceBatcher
from tensorgate.engine.triton.warmup import warm_up
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)


def configure(servable: Servable, spec: Spec, stats: Stats) -> Servable:
    """It takes `servable` over, and closes it if the config cannot be applied."""
    description = servable.description
    configured = spec.triton.config is not None or NATIVE in description.native
    if not (configured and description.main_signature.typed and TENSORS in description.tasks):
        return servable
    with ExitStack() as on_failure, prefixed(repr(FILE_NAME)):
        on_failure.callback(servable.close)
        config = completed(spec, description)
        # A Python model, an ensemble and a model with ragged batches describe themselves by their config.
        own = (
            None
            if NATIVE in description.native or not isinstance(spec, ModelSpec)
            else description.main_signature
        )
        own = None if is_ragged(config) else own
        binding, problem = is_binding(spec, description), own and misfit(config, own)
        if problem and binding:
            raise ConfigError(problem)
        if problem:
            log.warning(
                "%s of model %r: %s, so the model's own tensors are served", FILE_NAME, spec.name, problem
            )
        else:
            servable = reshaped(servable, config, own) if binding else servable
            warm_up(servable, config, spec)
        if config.HasField("sequence_batching") and isinstance(spec, ModelSpec) and spec.triton.sequences:
            servable = SequenceBatcher(servable, config, spec)
        if binding:
            servable = Declared(servable, config, spec, own)
        elif isinstance(spec, ModelSpec) and spec.queue.priorities and spec.queue.priorities.overridable:
            servable = Layer(servable, queue_timeouts=True)
        remembers = servable.description.stateful or description.streams
        if config.response_cache.enable and spec.triton.cache_bytes and not remembers:
            servable = Cached(servable, spec.triton.cache_bytes, stats)
        on_failure.pop_all()
    return servable
