"""Decoding one sequence a token at a time on plain OpenVINO, with the logits in our hands.

OpenVINO GenAI shows no logits, and has no way to change them. So Whisper is decoded here, as are the requests
to a language model that need a rule or a score which GenAI lacks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.core.tensors import Array


class Decoder:
    """One sequence's run of a decoder that optimum-intel exported. It holds that sequence's KV cache."""

    def __init__(self, compiled: Any, **inputs: Array) -> None:
        """`inputs` are the same at every step, as an encoder's result is.

        They are copied. OpenVINO would go on using a shared tensor's memory after this request has gone.
        """
        self.length = 0
        """How many tokens it has read."""
        self._request = compiled.create_infer_request()
        self._names = {name for port in compiled.inputs for name in port.names}
        self._inputs = inputs

    def read(self, tokens: Sequence[int]) -> list[Array]:
        """The outputs for those of a sequence's `tokens` that are new, with a row for each.

        The first output is the logits. The next call overwrites them all.
        """
        start = self.length if "beam_idx" in self._names else 0  # an export with no state reads all again
        places, new, self.length = np.arange(start, len(tokens)), len(tokens) - self.length, len(tokens)
        inputs = self._inputs | {
            "input_ids": np.array([tokens[start:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": places[None],
            "cache_position": places,
            "beam_idx": np.zeros(1, np.int32),
        }
        given = {name: value for name, value in inputs.items() if name in self._names}
        outputs = self._request.infer(given, share_outputs=True)
        self._inputs = {}  # the request keeps its copies
        return [output[0, ..., -new:, :] for output in outputs.values()]


def constrained(logits: Array, tokens: Sequence[int], prompt_length: int, config: Decoding) -> Array:
    """The logits after `tokens`, under the penalties and bans as Transformers and OpenAI define them."""
    scores, written = logits.astype(np.float32), len(tokens) - prompt_length
    if (penalty := config.repetition_penalty) != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if config.logit_bias:
        scores[list(config.logit_bias)] += list(config.logit_bias.values())
    if written and (config.frequency_penalty or config.presence_penalty):
        seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
        scores[seen] -= config.frequency_penalty * counts + config.presence_penalty

    def ends_with(start: Sequence[int]) -> bool:
        return not start or tokens[-len(start) :] == start

    banned = [*config.suppress_tokens, *(() if written else config.begin_suppress_tokens)]
    words = (word for word in config.bad_words_ids if word[1:] or word[0] not in config.eos_token_id)
    banned += [word[-1] for word in words if ends_with(word[:-1])]
    if size := config.no_repeat_ngram_size:
        banned += [
            tokens[end] for end in range(size - 1, len(tokens)) if ends_with(tokens[end - size + 1 : end])
        ]
    if written < (config.min_new_tokens or config.min_length - prompt_length):
        banned += config.end_tokens
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    return scores


def choose(scores: Array, config: Decoding, random: np.random.Generator) -> int:
    if not config.do_sample:
        return int(scores.argmax())
    tokens = likeliest(scores, config.top_k if config.top_k > 0 else len(scores))
    odds = np.exp(log_softmax(scores[tokens].astype(np.float64) / config.temperature))
    odds *= (odds.cumsum() - odds < config.top_p) & (odds >= config.min_p * odds[0])
    return int(random.choice(tokens, p=odds / odds.sum()))


def likeliest(scores: Array, count: int) -> Array:
    """The tokens with the highest scores, best first."""
    tokens = np.argpartition(-scores, min(count, len(scores) - 1))[:count]
    return tokens[np.argsort(-scores[tokens])]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max()
    logprobs: Array = shifted - np.log(np.exp(shifted).sum())
    return logprobs
