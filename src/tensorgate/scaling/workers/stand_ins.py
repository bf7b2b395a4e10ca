"""In a worker: the servables that stand for those in the parent's `Commons`."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tensorgate.backends.speech import SpeechModel
from tensorgate.backends.speech.jobs import Recording, Transcript
from tensorgate.backends.text_generation import TextModel
from tensorgate.backends.text_generation.jobs import Job, Update
from tensorgate.config.generative import GenerativeSpec
from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error
from tensorgate.isolation.calls import asked, outgoing
from tensorgate.isolation.link import Link
from tensorgate.scaling.workers.commons import Condition

FOLLOW_S = 0.5
"""How old a stand-in's word on an outage may be."""


def stand_in(link: Link, spec: Spec, path: Path, stats: Stats) -> Servable:
    held = link.call_blocking("commons.hold", spec, path, stats.version, stats.kind, stats.location)
    if isinstance(spec, GenerativeSpec):
        return (_Text if spec.task == TextModel.task else _Speech)(link, *held)
    return _Stateful(link, *held)


class _StandIn(Servable):
    can_block = True

    def __init__(self, link: Link, number: int, description: Description, condition: Condition) -> None:
        self._link = link
        self._number = number
        self._description = description
        self._condition = condition
        self.pad_token = condition.pad_token
        self._following = asyncio.run_coroutine_threadsafe(self._follow(), link.loop)

    @property
    def description(self) -> Description:
        return self._description

    def outage(self) -> str | None:
        return self._condition.outage

    def notes(self) -> Mapping[str, str]:
        return {**self._condition.notes, "placement": "one copy for all workers"}

    def close(self) -> None:
        self._following.cancel()
        self._link.call_blocking("holder.release", self._number)

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(FOLLOW_S)
            with suppress(Error):
                self._condition = await self._link.call("commons.condition", self._number)


class _Stateful(_StandIn):
    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        return await asked(self._link, ("commons.infer", self._number), self._description, inputs, call)


class _Text(_StandIn, TextModel):
    def generate(self, job: Job) -> AsyncGenerator[Update]:
        return self._link.stream("commons.ask", self._number, "generate", job)

    async def tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        return list(await self._link.call("commons.ask", self._number, "tokenize", texts, add_special_tokens))


class _Speech(_StandIn, SpeechModel):
    def transcribe(self, recording: Recording, call: Call) -> AsyncGenerator[str | Transcript]:
        return self._link.stream("commons.ask", self._number, "transcribe", recording, outgoing(call))
