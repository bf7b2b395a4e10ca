"""Plain JSON: `predict`, and any task that has no protocol of its own. A stream is server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from tensorgate.config.server import ServerSettings
from tensorgate.core.servable import Via
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.prediction import MAX_PREDICT_BYTES, PREDICT, PredictRequest
from tensorgate.engine import Lease, ServerCore
from tensorgate.engine.lease import wrong_task
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.bodies import check_size, read_json
from tensorgate.protocols.endpoints import MODEL_NAME, Endpoints, Request, Response, Route, admitted
from tensorgate.protocols.kserve.parameters import parse_version
from tensorgate.protocols.server_events import event, event_response

_VIA = Via("KServe", "REST", "Task")
_PREDICT = Via("KServe", "REST", "Predict")


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    model = rf"/v2/models/{MODEL_NAME}(?:/versions/(?P<version>[^/]+))?"
    return Endpoints(
        [
            Route("POST", f"{model}/tasks/(?P<task>[^/]+)", partial(_answer, engine)),
            Route("POST", f"{model}/predict", partial(_predict, engine)),
        ]
    )


async def _predict(engine: ServerCore, request: Request) -> Response:
    params, headers, body, call = request
    call.via = _PREDICT
    version = parse_version(params.get("version", ""))
    with await engine.lease_when_loaded(params["name"], version, call) as lease:
        check_size(body, MAX_PREDICT_BYTES)
        media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        return Response(await lease.run(PREDICT, PredictRequest(bytes(body), media_type.decode("latin-1"))))


async def _answer(engine: ServerCore, request: Request) -> Response:
    name, request.call.via = request.params["name"], _VIA
    version = parse_version(request.params.get("version", ""))
    lease = await engine.lease_when_loaded(name, version, request.call)
    tasks = (
        task for task in lease.description.tasks if task.name == request.params["task"] and not task.route
    )
    if (task := next(tasks, None)) and task.streams:
        return await event_response(_events(lease, task, request))
    with lease:
        if task is None:
            raise wrong_task(name, lease.description)
        return Response(msgspec.json.encode(admitted(await lease.run(task, await _read(task, request)))))


async def _events(lease: Lease, task: Task[Any, Any], request: Request) -> AsyncGenerator[bytes]:
    with lease:
        async with aclosing(lease.stream(task, await _read(task, request))) as results:
            async for result in results:
                yield event(msgspec.json.encode(admitted(result)))


async def _read(task: Task[Any, Any], request: Request) -> Any:
    return await read_json(
        request.body,
        task.request,
        lambda error: InvalidArgument(f"the body is not a request for {task.name}: {str(error)[:200]}"),
    )
