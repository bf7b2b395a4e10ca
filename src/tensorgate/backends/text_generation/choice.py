"""Turns one sequence's tokens into the pieces of an answer."""

import codecs
from collections import deque
from collections.abc import Callable

from tensorgate.backends.text_generation.parsing import Parser
from tensorgate.backends.text_generation.reader import Reader, Reading
from tensorgate.backends.text_generation.vocabulary import Spelling
from tensorgate.core.tasks.generation import Chat, Finish, Job, Part, Piece, Text, Token


class Choice:
    """Text goes through three stages, each of which holds back what it cannot yet judge.

    The decoder waits for the rest of a character, the reader for the rest of a stop string, and the parser
    for the rest of a marker or a call. Whole and streamed answers both come this way, so they agree.
    """

    def __init__(self, index: int, job: Job, spell: Callable[[int, bool], Spelling], parser: Parser) -> None:
        self.finish: Finish | None = None
        self.generated = 0
        self._index = index
        self._job = job
        self._spell = spell
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reader = Reader()
        self._reading = self._read_to_stop()
        self._decoded = self._released = 0
        self._held: deque[tuple[int, Token]] = deque()
        """Tokens whose text is not yet out, each with the number of characters before it."""
        self._parts: list[Part] = []
        self._tokens: list[Token] = []
        self._reported = False

    def echo(self, text: str, tokens: list[Token]) -> None:
        self._parts.append(Text("content", text))
        self._tokens += tokens
        if self._job.max_tokens == 0:
            self.end("length")

    def add(self, token: int, logprob: float, is_end: bool = False) -> None:
        """`is_end` says that the token is the model's way to end its text."""
        if self.finish:
            return
        data, special = self._spell(token, not self.generated and isinstance(self._job.prompts, Chat))
        self.generated += 1
        hidden = is_end or (special and data.decode() not in self._parser.markers)
        if hidden and not self._job.keep_special_tokens:
            return
        if self._job.logprobs:
            self._held.append((self._decoded, Token(data, logprob)))
        self._feed(self._decoder.decode(data))

    def end(self, reason: Finish) -> None:
        if not self.finish:
            self._reader.ended = True
            self._feed(self._decoder.decode(b"", final=True))
        if not self.finish:
            self._conclude(reason)

    def take(self) -> Piece | None:
        """What is new since the last call."""
        if self._reported or not (self._parts or self._tokens or self.finish):
            return None
        piece = Piece(self._index, self._parts, self._tokens, self.finish)
        self._parts, self._tokens, self._reported = [], [], bool(self.finish)
        return piece

    def _feed(self, text: str) -> None:
        self._decoded += len(text)
        self._reader.unread += text
        next(self._reading, None)

    def _read_to_stop(self) -> Reading[None]:
        if stop := (yield from self._reader.until(self._job.stop, self._release)):
            self._release(stop if self._job.keep_stop else "")
            self._conclude("stop")

    def _release(self, text: str) -> None:
        self._released += len(text)
        self._parts += self._parser.feed(text)
        while self._held and self._held[0][0] < self._released:
            self._tokens.append(self._held.popleft()[1])

    def _conclude(self, reason: Finish) -> None:
        self._parts += self._parser.feed("", last=True)
        self.finish = "tool_calls" if reason == "stop" and self._parser.calls else reason
