"""The engine that every protocol and both in-process APIs call."""

from tensorgate.engine.engine import Engine
from tensorgate.engine.lease import Lease

__all__ = ["Engine", "Lease"]
