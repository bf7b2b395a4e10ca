"""What every engine of language models shares: a request's admission, and the streaming of its answer."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from time import monotonic

from tensorgate.backends import Context
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.grammars import StrictCheck
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.servable import Call, Servable
from tensorgate.core.tasks.generation import GenerateRequest, Piece, Update
from tensorgate.errors import Error, InvalidArgument, Overloaded


@dataclass(eq=False)
class Generation:
    """A prompt that is being continued. It has one choice or, in a beam search, all those of the prompt."""

    prompt: list[int]
    decoding: Decoding
    choices: list[Choice]
    stats: Stats
    latest: float
    """When it arrived, and from then on when it last gained a token."""
    stepped: asyncio.Event
    started: float | None = None
    """When its first step began."""
    error: Error | None = None
    counted: int = 0
    prompt_tokens: int = field(init=False)
    """The length of `prompt`. An engine that reads pictures corrects it before its first `report`."""
    cached_tokens: int = 0
    """Of those, how many the engine found in its cache."""
    _reported: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.prompt)

    def correct_prompt(self, tokens: int) -> None:
        """For an engine that tells the length of a prompt only after the first `report`."""
        with self.stats.lock:
            self.stats.counts["prompt_tokens", None] += tokens - self.prompt_tokens
        self.prompt_tokens = tokens

    def report(self) -> None:
        """Count the tokens of the latest step, and wake the request."""
        if not self._reported:
            self._reported = True
            with self.stats.lock:
                self.stats.counts["prompt_tokens", None] += self.prompt_tokens
        if count := sum(choice.generated for choice in self.choices) - self.counted:
            now, stats = monotonic(), self.stats
            with stats.lock:
                stats.counts["generated_tokens", None] += count
                if self.counted:
                    between = [(now - self.latest) / count] * count
                    stats.histograms["time_between_tokens_seconds", None].extend(between)
                else:
                    stats.histograms["time_to_first_token_seconds", None].add(now - self.latest)
            self.latest, self.counted = now, self.counted + count
        self.stepped.set()


Runs = Mapping[Generation, AbstractContextManager[None]]
"""A request's generations, each with the block in which it runs. Leaving the block stops it."""


class TextGenerator(Servable):
    """A language model on some engine, which supplies `prepare`. It must be called on one event loop.

    A request waits in the queue until its first step, and then holds one of the `slots`.
    Closing a stream stops its work.
    """

    def __init__(self, context: Context, slots: int, max_sequences: int) -> None:
        self._stats = context.stats
        self._admission = Admission(context.stats, context.spec.queue, slots)
        self._sequences, self._max_sequences = 0, max_sequences

    def sequences_of(self, request: GenerateRequest) -> int:
        return request.choices

    @abstractmethod
    async def prepare(self, request: GenerateRequest, arrived: float, stepped: asyncio.Event) -> Runs:
        """Check a request, and make its generations. They feed their choices, and `report` each step."""

    async def stream(self, request: GenerateRequest, call: Call) -> AsyncGenerator[Update]:
        if (sequences := self.sequences_of(request)) > (limit := self._max_sequences):
            raise InvalidArgument(f"the request asks for {sequences} sequences; the limit is {limit}")
        if self._sequences + sequences > limit:
            raise Overloaded(f"the queue of model {self._stats.name!r} is full, at {limit}; retry later")
        strict = StrictCheck(request)
        self._sequences += sequences
        try:
            with self._admission.admit(request, call) as ticket, ExitStack() as running:
                runs = await self.prepare(request, call.began, stepped := asyncio.Event())
                for run in runs.values():
                    running.enter_context(run)
                choices = [choice for each in runs for choice in each.choices]
                if request.streamed:
                    yield _update([], request, runs)
                finished = False
                while not finished:
                    await stepped.wait()
                    stepped.clear()
                    if error := next((each.error for each in runs if each.error), None):
                        raise error
                    ticket.running(next((each.started for each in runs if each.started), None))
                    finished = all(choice.finish for choice in choices)
                    # While a slow client keeps this waiting, its choices gather text for one larger piece.
                    if (finished or request.streamed) and (pieces := [p for c in choices if (p := c.take())]):
                        if strict.wanted:
                            await asyncio.to_thread(strict.see, pieces)
                        yield _update(pieces, request, runs)
        finally:
            self._sequences -= sequences


def _update(pieces: list[Piece], request: GenerateRequest, runs: Runs) -> Update:
    """A prompt counts once, however many choices continue it."""
    firsts = list(runs)[:: len(runs) * request.n // request.choices]
    choices = [choice for each in runs for choice in each.choices]
    return Update(
        pieces,
        sum(each.prompt_tokens for each in firsts),
        sum(choice.generated for choice in choices),
        sum(choice.reasoned for choice in choices),
        sum(each.cached_tokens for each in firsts),
    )
