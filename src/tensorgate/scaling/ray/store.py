"""One store for all the fronts of a cluster, in an actor that the first use starts."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError

from tensorgate.core.expiring import MAX_AGE_S, ExpiringStore, Store
from tensorgate.errors import Unavailable

PATIENCE_S = 60.0


class ClusterStore(Store):
    def __init__(self) -> None:
        self._actor: Any = None

    async def put(self, key: str, value: bytes) -> bool:
        return bool(await self._call("put", key, value))

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._call("get", key)
        return value

    async def delete(self, key: str) -> bool:
        return bool(await self._call("delete", key))

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(PATIENCE_S):
                if self._actor:
                    try:
                        return await getattr(self._actor, method).remote(*arguments)
                    except RayError:  # it has left, or died
                        self._actor = None
                self._actor = await asyncio.to_thread(_find)
                return await getattr(self._actor, method).remote(*arguments)
        except (RayError, TimeoutError) as error:
            raise Unavailable(
                f"the cluster's store does not answer ({type(error).__name__}); retry"
            ) from None


class _Actor(ExpiringStore):
    """It outlives the front that started it, and leaves once all that it held has expired."""

    def __init__(self) -> None:
        super().__init__()
        self._leaving: asyncio.TimerHandle | None = None

    async def put(self, key: str, value: bytes) -> bool:
        if self._leaving:
            self._leaving.cancel()
        itself = ray.get_runtime_context().current_actor
        self._leaving = asyncio.get_running_loop().call_later(MAX_AGE_S, ray.kill, itself)
        return await super().put(key, value)


def _find() -> Any:
    actor: Any = ray.remote(_Actor)
    return actor.options(
        name="responses",
        namespace="tensorgate",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
    ).remote()
