"""KServe v2, with the extensions that tritonclient uses."""

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Endpoints
from tensorgate.protocols.kserve.grpc import GrpcApi
from tensorgate.protocols.kserve.management import Management
from tensorgate.protocols.kserve.regions import Regions
from tensorgate.protocols.kserve.rest import RestApi
from tensorgate.protocols.kserve.rest_streams import RestStreams


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    regions = Regions(settings.shared_memory, settings.max_request_bytes)
    management = Management(engine, settings)
    return Endpoints(
        [*RestStreams(engine, regions).routes(), *RestApi(engine, management, regions).routes()],
        GrpcApi(engine, management, regions).methods(),
        ["kserve"],
    )
