"""The engine that every protocol and both in-process APIs call."""

from tensorgate.engine.engine import ServerCore
from tensorgate.engine.lease import Lease

__all__ = ["Lease", "ServerCore"]
