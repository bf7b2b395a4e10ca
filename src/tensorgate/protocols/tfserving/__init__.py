"""TensorFlow Serving's API, as TensorFlow Serving answers it or, under `tensorgate ovms`, as OVMS does."""

from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Endpoints
from tensorgate.protocols.tfserving.grpc import TfServingGrpc
from tensorgate.protocols.tfserving.models import Models
from tensorgate.protocols.tfserving.reload import Reloader
from tensorgate.protocols.tfserving.rest import TfServingRest


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    models = Models(engine, settings.dialect)
    return Endpoints(
        TfServingRest(engine, models, settings).routes(),
        TfServingGrpc(models, Reloader(engine, settings.dialect), settings).methods(),
        ["tfserving"],
    )
