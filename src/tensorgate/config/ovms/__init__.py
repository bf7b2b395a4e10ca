"""OVMS's config.json, with some optional keys of our own."""

from tensorgate.config.ovms.sources import ConfigFile, SingleModel, subconfig_specs

__all__ = ["ConfigFile", "SingleModel", "subconfig_specs"]
