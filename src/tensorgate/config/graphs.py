"""Graphs as a config file or a folder declares them."""

from tensorgate.config.specs import Spec


class GraphSpec(Spec, frozen=True, kw_only=True):
    pass
