"""One choice while llama.cpp works on it: what it has read, and how it picks its next token."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorgate.backends.llama_cpp.guidance import Matcher
from tensorgate.backends.llama_cpp.projector import PictureChunk
from tensorgate.backends.text_generation import stepwise
from tensorgate.backends.text_generation.choice import Scores
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.servable import NOTHING
from tensorgate.core.tasks.generation import Finish
from tensorgate.core.tensors import Array
from tensorgate.errors import Error, Internal, InvalidArgument


class Scored(NamedTuple):
    token: int
    logprob: float
    likeliest: Scores


class Sequence:
    """A prompt, and the answer to it so far. The scheduler's thread works on it.

    Between steps, the event loop takes its `fresh` tokens. It may set `ended` at any time.
    """

    def __init__(
        self,
        prompt: list[int],
        decoding: Decoding,
        *,
        pictures: Mapping[int, PictureChunk] = NOTHING,  # type: ignore[assignment]
        matcher: Matcher | None = None,
        logprobs: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        """`pictures` are keyed by where they begin in the `prompt`, which has negative tokens for them."""
        self.tokens, self.prompt_length, self.pictures = list(prompt), len(prompt), pictures
        self.slot = -1
        self.read = 0
        """How many of its tokens the KV cache holds."""
        self.cached: int | None = None
        """How many of those it found there when it first ran."""
        self.fresh: list[Scored] = []
        self.prompt_scores: list[Scored] = []
        """Of each token of the prompt but the first, if that is asked for."""
        self.finish: Finish | None = None
        self.error: Error | None = None
        self.ended = False
        self._decoding, self._matcher, self._logprobs = decoding, matcher, logprobs
        self.scores_prompt = scores_prompt
        self._text = [token for token in prompt if token >= 0]
        self._text_in_prompt = len(self._text)
        self._end_tokens = decoding.end_tokens
        self._random = np.random.default_rng(decoding.seed % 2**32)

    @property
    def first_wanted(self) -> int:
        """The first of its tokens whose logits it has yet to see. No cache can spare it that one."""
        scoring = self.scores_prompt and len(self.prompt_scores) < self.prompt_length - 1
        return len(self.prompt_scores) if scoring else len(self.tokens) - 1

    def position(self, place: int) -> int:
        """In some models, a picture takes fewer positions than tokens."""
        return place - sum(each.tokens - each.positions for at, each in self.pictures.items() if at < place)

    def see(self, logits: Array) -> None:
        """Take the logits that follow the token at `first_wanted`."""
        try:
            if not np.isfinite(logits.max()):
                raise Internal("the model gave numbers that are not finite")
            if (place := self.first_wanted + 1) < len(self.tokens):
                self.prompt_scores.append(self._scored(self.tokens[place], logits))
            elif self._decoding.max_new_tokens:
                self._write(logits)
            else:
                self.finish, self.ended = "length", True
        except Error as error:
            self.fail(error)

    def fail(self, error: Error) -> None:
        self.error, self.ended = error, True

    def _write(self, logits: Array) -> None:
        scores = stepwise.constrained(logits, self._text, self._text_in_prompt, self._decoding)
        if self._matcher:
            scores[self._matcher.forbidden()] = -np.inf
        if scores.max() == -np.inf:
            raise InvalidArgument("min_tokens, logit_bias and the response format together allow no token")
        token = stepwise.choose(scores, self._decoding, self._random)
        self.tokens.append(token)
        self._text.append(token)
        self.fresh.append(self._scored(token, logits))
        if (
            token in self._end_tokens
            or len(self.tokens) - self.prompt_length == self._decoding.max_new_tokens
        ):
            self.finish, self.ended = "stop" if token in self._end_tokens else "length", True
        elif self._matcher:
            self._matcher.accept(token)

    def _scored(self, token: int, logits: Array) -> Scored:
        if self._logprobs is None:
            return Scored(token, 0, ())
        logprobs = stepwise.log_softmax(logits)
        likeliest = stepwise.likeliest(logprobs, self._logprobs).tolist() if self._logprobs else []
        return Scored(token, float(logprobs[token]), [(each, float(logprobs[each])) for each in likeliest])
