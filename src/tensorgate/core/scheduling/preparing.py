"""Keeps a request out of a model's slots while the model is being compiled for its shape."""

from collections.abc import Mapping
from typing import Any

from tensorgate.core.scheduling.waiting import WaitingRoom
from tensorgate.core.servable import Call, Description, Runner, Servable
from tensorgate.core.tensors import Tensors


class Preparing(Servable):
    can_block = True

    def __init__(self, model: Servable, runner: Runner, room: WaitingRoom) -> None:
        self._model = model
        self._runner = runner
        self._room = room

    @property
    def description(self) -> Description:
        return self._model.description

    async def infer(self, inputs: Tensors, call: Call) -> Any:
        prepared = self._runner.prepare(inputs)  # held until the run ends, which keeps what it made
        if prepared is not None:
            await self._room.until(prepared, call.task.size(inputs), call)
        return await self._model.infer(inputs, call)

    def outage(self) -> str | None:
        return self._model.outage()

    def notes(self) -> Mapping[str, str]:
        return self._model.notes()

    def close(self) -> None:
        self._model.close()
