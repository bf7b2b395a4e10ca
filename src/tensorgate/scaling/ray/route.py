"""Calls and streams from a front to the replicas of one deployment."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tensorgate.core.servable import Call
from tensorgate.errors import Unavailable
from tensorgate.scaling.ray.keeper import DEPLOYMENT, Health
from tensorgate.scaling.ray.relay import Line
from tensorgate.scaling.ray.wire import pack_request, unpack, unpack_reply

OUTAGE_PATIENCE_S = 60.0
"""Calls wait for a replica to start, but new ones are refused once there has been none for this long."""
_LOST = (RayError, RayServeException)


class ReplicaLost(Unavailable):
    """The call may or may not have run."""


class Route:
    """Safe to use from any event loop."""

    def __init__(self, application: str, model: str, on_retry: Callable[[], None]) -> None:
        self.application = application
        self.health = Health()
        self._model = model
        self._on_retry = on_retry
        self._down_since: float | None = None
        # Serve keeps the handles that it makes itself for ever, and versions come and go.
        self._handle: Any = DeploymentHandle(DEPLOYMENT, application)
        self._calls = self._handle.options(method_name="call")
        self._streams: Any = self._handle.options(method_name="stream", stream=True)

    def observe(self, health: Health) -> None:
        """A deployment that has scaled to zero is complete, and so is not down."""
        self.health = health
        self._down_since = None if health.running or health.complete else self._down_since or monotonic()

    def outage(self) -> str | None:
        if self._down_since is None:
            return None
        return f"model {self._model!r} has no running replica"

    async def call(self, method: str, call: Call, *arguments: Any, retries: int = 0) -> Any:
        sent = self._admit()
        while True:
            response = self._calls.remote(pack_request(method, call, arguments))
            try:
                return unpack_reply(await response, call, sent)
            except _LOST as error:
                retries = self._spend(retries, error)
            except asyncio.CancelledError:
                _cancel(response)
                raise

    async def stream(
        self, method: str, call: Call, *arguments: Any, line: Line | None = None, retries: int = 0
    ) -> AsyncGenerator[Any]:
        """It is retried only until its first item."""
        sent = self._admit()
        while True:
            response = self._streams.remote(pack_request(method, call, arguments), *([line] if line else []))
            try:
                async for packed in response:
                    retries = 0
                    yield unpack_reply(packed, call, sent)
                return
            except _LOST as error:
                retries = self._spend(retries, error)
            except BaseException:
                _cancel(response)
                raise

    async def reports(self) -> list[Any]:
        """From each replica that is running. It starts none."""
        try:
            answers = await self._handle.broadcast("report").results_async(return_exceptions=True)
        except _LOST:
            return []
        return [unpack(answer) for answer in answers if not isinstance(answer, BaseException)]

    def close(self) -> None:
        self._handle.shutdown()

    def _admit(self) -> float:
        now, down_since = monotonic(), self._down_since
        if down_since and now - down_since > OUTAGE_PATIENCE_S:
            raise Unavailable(
                f"model {self._model!r} has had no running replica for {now - down_since:.0f} s"
            )
        return now

    def _spend(self, retries: int, error: Exception) -> int:
        if not retries:
            raise ReplicaLost(f"model {self._model!r} lost the replica that had this call") from error
        self._on_retry()
        return retries - 1


def _cancel(response: Any) -> None:
    with suppress(*_LOST):
        response.cancel()
