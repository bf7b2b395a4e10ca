"""The list of models, and one model's object."""

import time
from typing import Any

from tensorgate.core.servable import Description, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import wrong_task
from tensorgate.errors import NotFound
from tensorgate.protocols.endpoints import Request, Response, json_response

_RETRIEVE = Via("OpenAI", "REST", "Model", infers=False)
_STARTED = int(time.time())


async def list_all(engine: ServerCore, request: Request) -> Response:
    latest = ((name, entry.latest) for name, entry in sorted(engine.catalog.entries.items()))
    names = [name for name, loaded in latest if loaded and _is_listed(loaded.servable.description)]
    return json_response({"object": "list", "data": [_model(name) for name in names]})


async def retrieve(engine: ServerCore, request: Request) -> Response:
    name, request.call.via = request.params["name"], _RETRIEVE
    with await engine.lease_when_loaded(name, None, request.call) as model:
        if not _is_listed(model.description):
            raise NotFound(str(wrong_task(name, model.description)))
        return json_response(_model(name))


def is_generative(engine: ServerCore, name: str) -> bool:
    entry = engine.catalog.entries.get(name)
    tasks = latest.servable.description.tasks if entry and (latest := entry.latest) else ()
    return TENSORS not in tasks and any(task.route and task != PREDICT for task in tasks)


def _is_listed(description: Description) -> bool:
    """No client of this API can call a model that has only `predict`, or its backend's own tasks."""
    return any(task.route and task != PREDICT for task in description.tasks)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "tensorgate"}
