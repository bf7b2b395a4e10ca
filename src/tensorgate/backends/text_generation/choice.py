"""Turns one sequence's tokens into the pieces of an answer."""

import codecs
from collections import deque
from collections.abc import Callable, Container, Sequence

from tensorgate.backends.huggingface.vocabulary import Spelling
from tensorgate.backends.text_generation.parsing import Parser
from tensorgate.backends.text_generation.scanner import Scan, Scanner
from tensorgate.core.tasks.generation import Chat, Finish, GenerateRequest, Part, Piece, Text, Token

Scores = Sequence[tuple[int, float]]


class Choice:
    """One answer in the making. It is given tokens, and gives out pieces of text, reasoning and tool calls.

    Text goes through three stages, each of which holds back what it cannot yet judge. The decoder waits for
    the rest of a character, the scanner for the rest of a stop string, and the parser for the rest of a
    marker or a call. Whole and streamed answers both come this way, so they agree.
    """

    def __init__(
        self,
        index: int,
        request: GenerateRequest,
        spell: Callable[[int, bool], Spelling],
        parser: Parser,
        hidden: Container[int] = (),
    ) -> None:
        """The `hidden` tokens stay out of the text, as special ones do."""
        self.finish: Finish | None = None
        self.generated = self.reasoned = 0
        """Its tokens, and those of them that are reasoning."""
        self.index = index
        self._request = request
        self._spell = spell
        self._parser = parser
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._scan = self._read_to_stop()
        self._decoded = self._released = 0
        self._held: deque[tuple[int, Token]] = deque()
        """Tokens whose text is not yet out, each with the number of characters before it."""
        self._parts: list[Part] = []
        self._tokens: list[Token] = []
        self._reported = False

    def echo(self, text: str, tokens: Sequence[tuple[int, float | None, Scores]] = ()) -> None:
        self._parts.append(Text("content", text))
        self._tokens += [self._token(*each, first=not place) for place, each in enumerate(tokens)]
        if self._request.max_tokens == 0:
            self.end("length")

    def add(self, token: int, logprob: float, likeliest: Scores = ()) -> None:
        if self.finish:
            return
        request, was_reasoning = self._request, self._parser.reasoning
        data, special = self._spell(token, first := not self.generated and isinstance(request.prompts, Chat))
        self.generated += 1
        hidden = token in self._hidden or (special and data.decode() not in self._parser.markers)
        if request.keep_special_tokens or not hidden:
            if request.logprobs is not None:
                self._held.append((self._decoded, self._token(token, logprob, likeliest, first)))
            self._feed(self._decoder.decode(data))
        elif data.decode(errors="replace") in request.stop:
            self.end("stop")
        self.reasoned += was_reasoning or self._parser.reasoning

    def end(self, reason: Finish) -> None:
        if not self.finish:
            self._scanner.ended = True
            self._feed(self._decoder.decode(b"", final=True))
        if not self.finish:
            self._conclude(reason)

    def take(self) -> Piece | None:
        """What is new since the last call."""
        if self._reported or not (self._parts or self._tokens or self.finish):
            return None
        piece = Piece(self.index, self._parts, self._tokens, self.finish)
        self._parts, self._tokens, self._reported = [], [], bool(self.finish)
        return piece

    def _token(self, token: int, logprob: float | None, likeliest: Scores, first: bool) -> Token:
        others = [Token(self._spell(each, first).data, score) for each, score in likeliest]
        return Token(self._spell(token, first).data, logprob, others)

    def _feed(self, text: str) -> None:
        self._decoded += len(text)
        self._scanner.unread += text
        next(self._scan, None)

    def _read_to_stop(self) -> Scan[None]:
        if stop := (yield from self._scanner.until(self._request.stop, self._release)):
            self._release(stop if self._request.keep_stop else "")
            self._conclude("stop")

    def _release(self, text: str) -> None:
        self._released += len(text)
        self._parts += self._parser.feed(text)
        while self._held and self._held[0][0] < self._released:
            self._tokens.append(self._held.popleft()[1])

    def _conclude(self, reason: Finish) -> None:
        self._parts += self._parser.feed("", last=True)
        self.finish = "tool_calls" if reason == "stop" and self._parser.calls else reason
