"""KServe v2, with the extensions that tritonclient uses."""

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Endpoints
from tensorgate.protocols.kserve.grpc import KServeGrpc
from tensorgate.protocols.kserve.management import Management
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.protocols.kserve.rest import KServeRest
from tensorgate.protocols.kserve.settings import Settings


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    regions = Regions(settings.shared_memory, settings.max_request_bytes)
    management, adjustable = Management(engine, settings), Settings(engine, settings)
    return Endpoints(
        KServeRest(engine, management, regions, adjustable).routes(),
        KServeGrpc(engine, management, regions, adjustable).methods(),
        ["kserve"],
    )
