"""Servables that exist once, in the parent: those with sequences, and those too large to have twice."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tensorgate.config.generative import GenerativeSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tensors import Tensors
from tensorgate.engine import ServerCore
from tensorgate.isolation.calls import Answer, answered
from tensorgate.scaling.workers.holdings import Holder
from tensorgate.scaling.workers.sums import Sums
from tensorgate.scaling.workers.threads import on_own_thread


def is_common(spec: Spec) -> bool:
    if isinstance(spec, GenerativeSpec):
        return spec.task in ("text_generation", "speech2text")
    return isinstance(spec, ModelSpec) and spec.sequences is not None


class Condition(NamedTuple):
    """What a stand-in must know without asking."""

    outage: str | None
    notes: Mapping[str, str]


class Commons:
    """In the parent: what one worker's stand-ins call."""

    def __init__(self, engine: ServerCore, holder: Holder, sums: Sums) -> None:
        self._engine = engine
        self._holder = holder
        self._sums = sums

    async def hold(
        self, spec: Spec, path: Path, version: int, kind: str, location: str | None
    ) -> tuple[int, Description, Condition]:
        """Workers that ask for the same spec and the same files get the same servable."""
        stats, stores = self._sums.own(spec.name, version, kind), self._engine.stores
        places = [place for place in (str(path), location, *spec.watches) if place]
        stamps = await on_own_thread(lambda: [stores[place].stamp(place) for place in places])

        def build(resources: ExitStack) -> Servable:
            servable = self._engine.builder(spec, path, stats)
            resources.callback(servable.close)
            return servable

        number = await self._holder.hold((spec.essence(), version, path, stamps), build)
        return number, self._holder[number].description, await self.condition(number)

    async def condition(self, number: int) -> Condition:
        servable: Servable = self._holder[number]
        return Condition(servable.outage(), dict(servable.notes()))

    async def infer(self, number: int, inputs: Tensors, call: Call) -> Answer:
        return await answered(self._holder[number], inputs, call)

    def stream(self, number: int, inputs: Any, call: Call) -> Any:
        return self._holder[number].stream(inputs, call)
