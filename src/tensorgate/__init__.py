"""Tensorgate: an inference server, and the same engine in your own process."""

__version__ = "0.1.0"
