"""The routes of MLflow's scoring server: a table in, as JSON or CSV, and its predictions out."""

from functools import partial

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import Via
from tensorgate.core.tables import INVOKE
from tensorgate.core.tasks import TENSORS
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import wrong_task
from tensorgate.errors import Code, Error, InvalidArgument, Unavailable, brief, encodable
from tensorgate.protocols.bodies import MAX_JSON_BYTES, check_size
from tensorgate.protocols.endpoints import (
    MODEL_NAME,
    Access,
    Endpoints,
    Request,
    Response,
    Route,
    json_response,
    sized,
)
from tensorgate.protocols.failures import http_status
from tensorgate.protocols.kserve.parameters import parse_version, reply_size
from tensorgate.protocols.mlflow import codec

_VIA = Via("MLflow", "REST", "Invocations")
_ERROR_CODES = {Code.INVALID_ARGUMENT: "BAD_REQUEST", Code.INTERNAL: "INTERNAL_ERROR"}


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    paths = (rf"/v2/models/{MODEL_NAME}(?:/versions/(?P<version>[^/]+))?/invocations", "/invocations")
    routes = [Route("POST", path, partial(_invoke, engine), on_error=_refusal) for path in paths]
    return Endpoints([*routes, Route("GET", "/ping", partial(_ping, engine), Access.OPEN)])


async def _invoke(engine: ServerCore, request: Request) -> Response:
    params, headers, body, call = request
    name, call.via = params.get("name") or _only_model(engine), _VIA
    with await engine.lease_when_loaded(name, parse_version(params.get("version", "")), call) as model:
        description = model.description
        if TENSORS not in description.tasks or description.streams:
            raise wrong_task(name, description)
        check_size(body, MAX_JSON_BYTES)
        parts = (body, codec.is_csv(headers.get(b"content-type", b""), body), description.signature())
        if INVOKE in description.tasks:
            return Response(await model.run(INVOKE, await sized(len(body), codec.as_json, *parts)))
        inputs, is_frame = await sized(len(body), codec.decode, *parts)
        output = description.prediction.output if description.prediction else None
        if output and output in description.signature().outputs:
            call.outputs = (output,)
        outputs = await model.infer(inputs)
        return Response(await sized(reply_size(outputs), codec.encode, outputs, model.description, is_frame))


def _only_model(engine: ServerCore) -> str:
    """A model that has failed to load counts too, so that its requests never go to another."""
    names = list(engine.catalog.entries)
    if len(names) > 1:
        raise InvalidArgument(
            f"there are several models, {brief(sorted(names))}; post to /v2/models/NAME/invocations"
        )
    if not names:
        raise Unavailable("no model is being served")
    return names[0]


async def _ping(engine: ServerCore, request: Request) -> Response:
    return Response(b"\n", 200 if engine.can_answer() else 503)


def _refusal(error: Error) -> Response:
    """With the keys that MLflow's clients read, beside the usual one."""
    message, code = encodable(error), _ERROR_CODES.get(error.code, error.code.name)
    return json_response({"error": message, "error_code": code, "message": message}, http_status(error))
