"""Pipelines as a config file describes them."""

from tensorgate.config.specs import Spec


class PipelineSpec(Spec, frozen=True, kw_only=True):
    pass
