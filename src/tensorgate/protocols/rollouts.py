"""The state of rollouts, and the operator's commands."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

from tensorgate.config.rollouts import Percent
from tensorgate.config.server import ServerSettings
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

MAX_BODY_BYTES = 4096
Version = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Promote(Struct, forbid_unknown_fields=True):
    version: Version | None = None


class Rollback(Struct, forbid_unknown_fields=True):
    to: Version | None = None


class Traffic(Struct, forbid_unknown_fields=True):
    percent: Percent | None = None
    shadow: bool | None = None


class Label(Struct, forbid_unknown_fields=True):
    label: str
    version: Version | None


COMMANDS: dict[str, tuple[str, type[Struct]]] = {
    "promote": ("promote", Promote),
    "rollback": ("rollback", Rollback),
    "traffic": ("steer", Traffic),
    "label": ("label", Label),
}
"""By the end of its path, each command's method of `Rollouts` and the body that holds its arguments."""


def endpoints(engine: ServerCore, settings: ServerSettings) -> Endpoints:
    async def states(request: Request) -> Response:
        return json_response({"rollouts": await asyncio.to_thread(engine.rollouts.states)})

    async def status(request: Request) -> Response:
        return json_response(await asyncio.to_thread(engine.rollouts.status, request.params["name"]))

    def command(method: str, body: type[Struct]) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            arguments = request.params["name"], *astuple(_parse(request, body))
            async with one_at_a_time:
                return json_response(await asyncio.to_thread(getattr(engine.rollouts, method), *arguments))

        return handle

    one_at_a_time = asyncio.Lock()  # so that commands in line hold no threads
    model = f"/v2/rollouts/{MODEL_NAME}"
    return Endpoints(
        [
            Route("GET", "/v2/rollouts/?", states),
            *(Route("POST", f"{model}/{end}", command(*how), Access.ADMIN) for end, how in COMMANDS.items()),
            Route("GET", model, status),  # last, since a name may hold a slash
        ]
    )


def _parse(request: Request, kind: type[Struct]) -> Struct:
    if len(request.body) > MAX_BODY_BYTES:
        raise TooLarge(f"the body has {len(request.body)} bytes; the limit is {MAX_BODY_BYTES}")
    try:
        return msgspec.json.decode(bytes(request.body).decode("utf-8-sig").strip() or "{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(
            f"expected a JSON object with {list(kind.__struct_fields__)}: {error}"
        ) from None
