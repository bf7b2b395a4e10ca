"""Servables that exist once, in the parent: those with sequences, and those too large to have twice."""

from contextlib import ExitStack
from pathlib import Path

from tensorgate.config.generative import GenerativeSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.engine import ServerCore
from tensorgate.isolation.remote import ServableHost
from tensorgate.scaling.workers.holdings import Holder
from tensorgate.scaling.workers.sums import Sums
from tensorgate.scaling.workers.threads import on_own_thread


def is_common(spec: Spec) -> bool:
    if isinstance(spec, GenerativeSpec):
        return spec.task in ("text_generation", "speech2text")
    return isinstance(spec, ModelSpec) and spec.sequences is not None


class Commons:
    """In the parent: what one worker's stand-ins call."""

    def __init__(self, engine: ServerCore, holder: Holder, sums: Sums, host: ServableHost) -> None:
        self._host = host
        self._engine = engine
        self._holder = holder
        self._sums = sums

    async def hold(
        self, spec: Spec, path: Path, version: int, kind: str, location: str | None
    ) -> tuple[int, int]:
        """Workers that ask for the same spec and the same files get the same servable."""
        stats, stores = self._sums.own(spec.name, version, kind), self._engine.stores
        places = [place for place in (str(path), location, *spec.watches) if place]
        stamps = await on_own_thread(lambda: [stores[place].stamp(place) for place in places])

        def build(resources: ExitStack) -> int:
            servable = self._engine.builder(spec, path, stats)
            resources.callback(servable.close)
            resources.callback(self._host.remove, key := self._host.add(servable, stats))
            return key

        number = await self._holder.hold((spec.essence(), version, path, stamps), build)
        return number, self._holder[number]
