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
from tensorgate.config.triton.model_config import NATIVE, Config, is_ragged, stated_config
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
    description, signature = servable.description, servable.description.main_signature
    configured = spec.triton.config is not None or NATIVE in description.native
    completes = spec.triton.strict and isinstance(spec, ModelSpec) and not signature.table
    if not ((configured or completes) and signature.typed and TENSORS in description.tasks):
        return servable
    with ExitStack() as on_failure, prefixed(repr(FILE_NAME)):
        on_failure.callback(servable.close)
        config = completed(spec, description)
        servable = _declared(servable, config, spec, stats)
        remembers = servable.description.stateful or description.streams
        if config.response_cache.enable and spec.triton.cache_bytes and not remembers:
            servable = Cached(servable, spec.triton.cache_bytes, stats)
        on_failure.pop_all()
    return servable


def _declared(model: Servable, config: Config, spec: Spec, stats: Stats) -> Servable:
    if not isinstance(spec, ModelSpec):
        return Declared(reshaped(model, config, None), config, spec, None, stats)
    # A Python model has no signature but its config, and that of a ragged model describes a whole batch.
    description = model.description
    own = None if NATIVE in description.native or is_ragged(config) else description.main_signature
    binding = is_binding(spec, description)
    if problem := own and misfit(config, own):
        if binding:
            raise ConfigError(problem)
        log.warning(
            "%s of model %r: %s, so the model's own tensors are served", FILE_NAME, spec.name, problem
        )
        adapted = model
    else:
        adapted = reshaped(model, config, own)
        warm_up(adapted, config, spec)
    if spec.triton.sequences:
        adapted = SequenceBatcher(adapted, config, spec)
    # Tensors that a config lists may differ from the model's with no `reshape`: a scalar has the dims [1].
    if binding or (adapted is not model and stated_config(spec).input):
        return Declared(adapted, config, spec, own, stats)
    return (
        Layer(model, queue_timeouts=True)
        if spec.queue.priorities and spec.queue.priorities.overridable
        else model
    )
