from tensorgate.config.server import ServerSettings
from tensorgate.engine import Engine
from tensorgate.protocols.endpoints import Endpoints


def endpoints(engine: Engine, settings: ServerSettings) -> Endpoints:
    return Endpoints()
