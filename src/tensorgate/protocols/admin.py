"""Admin calls: the threads that they run on, and the routes for rollouts."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from tensorgate.config.rollouts import Command, Label, Promote, Rollback, Steer
from tensorgate.config.server import ServerSettings
from tensorgate.core.scheduling.threads import on_own_thread
from tensorgate.engine import ServerCore
from tensorgate.errors import InvalidArgument, TooLarge
from tensorgate.protocols.endpoints import (
    MODEL_NAME,
    Access,
    Endpoints,
    Request,
    Response,
    Route,
    json_response,
)

T = TypeVar("T")

MAX_BODY_BYTES = 4096
MAX_CALLS_ALIKE = 4
"""Of one kind and about one name, at once. More wait in line, where they hold no thread."""
COMMANDS: dict[str, type[Command]] = {
    "promote": Promote,
    "rollback": Rollback,
    "traffic": Steer,
    "label": Label,
}


class AdminCalls:
    """Runs calls that may last as long as a load, so that they hold up neither requests nor other names."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, name: str | None, work: Callable[..., T], *arguments: Any) -> T:
        """`name` is the model that the call is about, if any. The work outlives a caller that gives up."""
        line = self._lines.setdefault((work, name), asyncio.Semaphore(MAX_CALLS_ALIKE))
        await line.acquire()
        done = on_own_thread(work, *arguments)
        done.add_done_callback(lambda _: line.release())
        return await asyncio.shield(done)


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def states(request: Request) -> Response:
        return json_response({"rollouts": await asyncio.to_thread(engine.repository.rollouts)})

    async def state(request: Request) -> Response:
        [found] = await asyncio.to_thread(engine.repository.rollouts, request.params["name"])
        return json_response(found)

    def command(kind: type[Command]) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            name, parsed = request.params["name"], _parse(request, kind)
            return json_response(await calls.run(name, engine.repository.command, name, parsed))

        return handle

    calls = AdminCalls()
    model = f"/v2/rollouts/{MODEL_NAME}"
    return Endpoints(
        [
            Route("GET", "/v2/rollouts/?", states),
            *(Route("POST", f"{model}/{end}", command(kind), Access.ADMIN) for end, kind in COMMANDS.items()),
            Route("GET", model, state),  # last, since a name may hold a slash
        ]
    )


def _parse(request: Request, kind: type[Command]) -> Command:
    if len(request.body) > MAX_BODY_BYTES:
        raise TooLarge(f"the body has {len(request.body)} bytes; the limit is {MAX_BODY_BYTES}")
    try:
        return msgspec.json.decode(bytes(request.body).decode("utf-8-sig").strip() or "{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(
            f"expected a JSON object with {list(kind.__struct_fields__)}: {error}"
        ) from None
