"""The routes whose tasks no model here can do. They say so, where a 404 would suggest a wrong address."""

from tensorgate.engine import ServerCore
from tensorgate.errors import Unimplemented
from tensorgate.protocols.endpoints import Request, Response


async def speech(engine: ServerCore, request: Request) -> Response:
    raise Unimplemented("speech synthesis (the task text2speech) is not supported")


async def images(engine: ServerCore, request: Request) -> Response:
    raise Unimplemented("making and editing images (the task image_generation) is not supported")
