"""The list of models, and one model's object."""

import time
from typing import Any

from tensorgate.core.servable import Via
from tensorgate.core.tasks import TENSORS
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response, json_response

_RETRIEVE = Via("OpenAI", "REST", "Model", infers=False)
_STARTED = int(time.time())


async def list_all(engine: ServerCore, request: Request) -> Response:
    names = sorted(name for name, entry in engine.catalog.entries.items() if entry.latest)
    return json_response({"object": "list", "data": [_model(name) for name in names]})


async def retrieve(engine: ServerCore, request: Request) -> Response:
    name, request.call.via = request.params["name"], _RETRIEVE
    with await engine.lease_when_loaded(name, None, request.call):
        return json_response(_model(name))


def is_generative(engine: ServerCore, name: str) -> bool:
    entry = engine.catalog.entries.get(name)
    return bool(entry and (latest := entry.latest) and TENSORS not in latest.servable.description.tasks)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "tensorgate"}
